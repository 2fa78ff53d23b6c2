"""The names of classes that a source numbers, or whose folders have ids."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from infra.errors import UserError
from infra.storage import Location
from infra.wording import counted
from pipeline.formats.names import name_key, readable_name
from pipeline.formats.tables import fold, whole_number
from pipeline.sources.name_files import read_entries

SEPARATOR = re.compile(r"\s*[\t,;:=|]\s*|\s+")
NUMBERED_LINE = re.compile(r"""["']?(\d{1,6})(?:\.0)?["']? *[\t,;:=|]\s*(.*)""")
NAME_FIRST = re.compile(r"(.*\D)[\t,;:=|] ?(\d{1,6})")
HEADERS = {"name", "names", "class", "classes", "classname", "classnames", "label", "labels", "category", "categories"}
LONGEST_ID = 255  # of a folder's name


class ClassNames(NamedTuple):
    """The names of each class, by its id, and lines for the user on what was not used."""

    classes: dict[str, list[str]]
    unused: list[str]


def needs_name(class_id: str) -> bool:
    """Whether a class's id would mean nothing in a prompt: it is a number, or a WordNet id."""
    return bool(re.fullmatch(r"\d+|n\d{8}", class_id))


def numbered_classes(names: Sequence[str]) -> dict[str, list[str]]:
    """One class for each name, in the same order, so that the Nth is the source's class N.

    A class's id is its name. If the name is blank it is its number, and if two have it, it is `name (number)`.
    """
    counts = Counter(name.casefold() for name in names)
    classes: dict[str, list[str]] = {}
    taken = set(counts)
    for number, name in enumerate(names):
        class_id = name
        if not name or counts[name.casefold()] > 1:
            class_id = f"{name} ({number})" if name else str(number)
            while class_id.casefold() in taken:
                class_id += f" ({number})"
            taken.add(class_id.casefold())
        classes[class_id] = [] if class_id == name else [readable_name(name) or str(number)]
    return classes


def names_by_number(file: Location, encoding: str) -> list[str]:
    """The names of the classes 0, 1, 2…: one a line, or each after its number. A blank line keeps its place."""
    lines = read_entries(file, encoding)
    written = [line for line in lines if fold(line)]
    numbered = [match for line in written if (match := NUMBERED_LINE.fullmatch(line))]
    pairs = [(match[1], match[2]) for match in numbered]
    pairs = pairs or [(match[2], match[1]) for line in written if (match := NAME_FIRST.fullmatch(line))]
    if 2 * len(pairs) <= len(written):  # a title and a header may stand above
        return [_unquoted(line) for line in _without_header(lines)]
    names = {int(number): _unquoted(name.rstrip(",;")).replace("\t", ", ") for number, name in pairs}
    return [names.get(number, "") for number in range(max(names) + 1)]


def names_by_id(file: Location, encoding: str, ids: Collection[str]) -> ClassNames:
    """The names that a file gives to the classes `ids`, which are folders' names or a table's labels.

    Each line starts with an id, followed by its names. For ids that count from 0 or 1, a line may be a name alone.

    Raises:
        UserError: The file names no class, has a blank name, or leaves out one whose id is no name.
    """
    lines = read_entries(file, encoding)
    id_of = {_key(class_id): class_id for class_id in ids} | {name_key(class_id): class_id for class_id in ids}
    bare = [_key(line.rstrip("\t,; ")) for line in lines if line.endswith(("\t", ",", ";"))]
    if blank := [id_of[key] for key in bare if key in id_of]:
        raise UserError(f"{file} gives no name to {counted(blank, 'class')}. Write each one's name after its id.")
    names: dict[str, list[str]] = {}
    unmatched = []
    for line in filter(None, lines):
        # Keras's imagenet_class_index.json has a number before each WordNet id.
        if found := _named(line, id_of) or _named(re.sub(r"^\d+\t(?=n\d{8}\t)", "", line), id_of):
            names[found[0]] = found[1]
        else:
            unmatched.append(line)
    if by_position := _by_position(_without_header(lines), ids, named=len(names)):
        names, unmatched = by_position, []

    # Two folders whose names look the same are one class.
    names = {class_id: names[own] for class_id in ids if (own := id_of[name_key(class_id)]) in names}
    unnamed = [class_id for class_id in ids if not names.get(class_id)]
    # A list of the ids alone is harmless if they are words, and not if they are codes such as c01.
    are_codes = len(unnamed) == len(ids) and all(re.search(r"\d", class_id) for class_id in ids)
    if meaningless := list(filter(needs_name, unnamed)) or ((are_codes or not names) and unnamed):
        raise UserError(
            f"{file} gives no name to {counted(meaningless, 'class')}. "
            f"Give --class_names a file with a line for each, such as `{meaningless[0]} sea lion, seal`."
        )
    unused = [f"{counted(unmatched, 'line')} of {file.name}: no class has that id."] if unmatched else []
    if unnamed:
        unused.append(f"{counted(unnamed, 'class')}: no name in {file.name}, so the id is the name.")
    return ClassNames({class_id: names.get(class_id, []) for class_id in ids}, unused)


def _key(class_id: str) -> str:
    """Spreadsheets drop leading zeros."""
    class_id = name_key(whole_number(_unquoted(class_id)))
    return (class_id.lstrip("0") or "0") if class_id.isdigit() else class_id


def _named(line: str, id_of: dict[str, str]) -> tuple[str, list[str]] | None:
    """The class that a line names, and its names. An id may hold spaces, so the longest is taken."""
    for cut in reversed(list(SEPARATOR.finditer(line[: LONGEST_ID + 3]))):
        start = line[: cut.start()]
        class_id = id_of.get(start.casefold()) or id_of.get(_key(start))
        if class_id and (names := _synonyms(line[cut.end() :], cut[0].strip())):
            return class_id, names
    if line.casefold() in id_of and not needs_name(line):
        return id_of[line.casefold()], []
    name_first = NAME_FIRST.fullmatch(line)
    if name_first and (class_id := id_of.get(_key(name_first[2]))) and (names := _synonyms(name_first[1])):
        return class_id, names
    return None


def _by_position(lines: list[str], ids: Collection[str], named: int) -> dict[str, list[str]]:
    """If the lines are names alone: the first is that of class 0 or, if the classes count from 1, of class 1."""
    numbers = {int(class_id): class_id for class_id in ids if class_id.isdecimal() and len(class_id) < 10}
    if 2 * named >= len(ids) or len(numbers) < len(ids):
        return {}
    if len(lines) != len(ids):
        lines = list(filter(None, lines))
    first = min(numbers)
    if first > 1 or sorted(numbers) != list(range(first, first + len(lines))):
        return {}  # any other count could be off by one
    return {numbers[number]: names for number, line in enumerate(lines, first) if (names := _synonyms(line))}


def _synonyms(text: str, separator: str = "") -> list[str]:
    names = re.split(f"[,\t{re.escape(separator)}]", _unquoted(text.strip().rstrip(",;")))
    return [name for name in map(_unquoted, names) if name]


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1].replace('""', '"').strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _without_header(lines: list[str]) -> list[str]:
    return lines[1:] if lines and fold(lines[0]) in HEADERS else lines
