"""Read a file of class names, whether it is plain text, JSON, a table or a workbook."""

from collections.abc import Iterator
from typing import Any

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.names import tidy_name
from pipeline.formats.tables import NotText, as_text, fold, open_table
from pipeline.formats.text import read_json, read_text
from pipeline.sources.files import extension

ID_COLUMNS = ("folder", "wnid", "synset", "class_id", "label_id", "id", "index", "number", "code", "label", "class")
NAME_COLUMNS = (
    "name",
    "names",
    "class_name",
    "label_name",
    "display_name",
    "description",
    "category",
    "class",
    "label",
)


def read_entries(file: Location, encoding: str) -> list[str]:
    """A file's entries: each a line of text, or an id and its names with tabs between. Blank ones keep their place.

    An id whose name is blank keeps the tab after it.
    """
    if not file.is_file():
        raise UserError(f"There is no file {file}. Check --class_names.")
    if extension(file.name) == "json":
        try:
            lines = list(_json_lines(read_json(file, encoding)))
        except NotText as error:
            raise UserError(f"{file} is no list of names, or mapping from ids to names: {error}.") from None
    elif pairs := _pairs_under_header(file, encoding):
        lines = [f"{class_id}\t{' '.join(name.split())}" for class_id, name in pairs]
    elif extension(file.name) == "xlsx":
        table = open_table(file, [], numbers=["0"])
        rows = {row.number: "\t".join(map(row.text, table.columns)) for row in table.sound_rows(table.columns)}
        lines = [rows.get(number, "") for number in range(1, max(rows, default=0) + 1)]
    else:
        lines = read_text(file, encoding).split("\n")
    lines = list(map(_tidy, lines))
    while lines and not lines[-1]:
        lines.pop()
    return lines


def _tidy(line: str) -> str:
    cells = list(map(tidy_name, line.strip().split("\t")))
    is_blank_name = len(cells) == 1 and cells[0] and line.rstrip(" ").endswith("\t")
    return f"{cells[0]}\t" if is_blank_name else "\t".join(cells)


def _pairs_under_header(file: Location, encoding: str) -> list[tuple[str, str]]:
    """Each row's id and name, if the file is a table whose header says which is which."""
    table = open_table(file, [*ID_COLUMNS, *NAME_COLUMNS], encoding)
    ids = table.find(*ID_COLUMNS)
    names = table.find(*(name for name in NAME_COLUMNS if ids and name != fold(ids)))
    if not ids or not names:
        return []
    pairs = [(row.id(ids), row.id(names)) for row in table.sound_rows([ids, names])]
    # Under the header `class,label`, either may be the number.
    is_swapped = all(name.isdecimal() and not class_id.isdecimal() for class_id, name in pairs)
    return [(name, class_id) for class_id, name in pairs] if is_swapped else pairs


def _json_lines(document: Any) -> Iterator[str]:
    """A list of names, or a mapping from an id to its names or, as in a model's label2id, from a name to its number."""
    if isinstance(document, dict):
        document = document.get("id2label", document)
    if not isinstance(document, dict):
        yield from map(as_text, document if isinstance(document, list) else [document])
        return
    for key, value in document.items():
        names = list(map(as_text, value if isinstance(value, list) else [value]))
        if isinstance(value, int) and not key.isdigit():
            key, names = str(value), [key]
        yield "\t".join([key, *names])
