"""A row's classes: from cells that name them, from numbers that the schema names, or from columns of yes and no."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from infra.errors import UserError
from pipeline.formats.attributes import attribute_named, class_of
from pipeline.formats.names import name_key
from pipeline.formats.tables import NotText, Row, as_text, fold, whole_number
from pipeline.formats.tables.base import listed
from pipeline.sources.table.values import as_list, composed, cut_labels, labels_in, unbracketed

YES, NO, UNCERTAIN = 1, 0, -1
WORDS = {
    **dict.fromkeys(("yes", "y", "true", "ja", "wahr", "oui", "vrai", "sí", "verdadero"), YES),
    **dict.fromkeys(("no", "n", "false", "nein", "falsch", "non", "faux", "falso"), NO),
}
BLANKS = ("", "na", "n/a", "nan", "null", "-")
ANSWERS = WORDS | {
    **dict.fromkeys(("1", "x", "✓", "t", "present", "positive"), YES),
    **dict.fromkeys(("0", "f", "absent", "negative", *BLANKS), NO),
    **dict.fromkeys(("-1", "?", "uncertain", "unsure", "maybe"), UNCERTAIN),
}
VECTOR = "a vector of 0 and 1; give each class a column and name them all in --label_column, or list the classes' names"
# A column of such a name holds classes, and is not itself the name of one.
GENERIC_HEADER = re.compile(
    r".*(label|class|categor|target|answer|result|truth).*|choices?|finding|diagnosis|value|y|gt|\d+"
)
LISTS_SHARE = 0.25  # a column in which more of the filled cells list several labels is no attribute


class BadLabel(UserError):
    """A cell that gives no label, in a table whose other rows may."""


def written(value: object) -> str:
    """A cell as it is counted and compared. Objects, and lists of anything but numbers, are all alike."""
    if isinstance(value, list) and all(isinstance(item, int | float) for item in value):
        return str(value).casefold()
    try:
        return unicodedata.normalize("NFKC", as_text(value)).casefold().replace("−", "-")
    except NotText:
        return "[]"


class LabelReader:
    """Reads the label columns of a data set's tables. Call `count` for each column, then `decide`, then `read`.

    Args:
        separators: The characters between the labels in a cell.
        ignored: Labels that mean nothing.
        several: Whether each table has several label columns.

    Attributes:
        findings: The class that each column of yes and no stands for, by the column's name.
        attributes: If the columns are attributes, the name of each one's, by the column's folded name.
    """

    def __init__(self, separators: str, ignored: Collection[str], several: bool) -> None:
        self.separators, self.several = separators, several
        self.ignored = {whole_number(name_key(label)) for label in ignored}
        self.findings: dict[str, str] = {}
        self.attributes: dict[str, str] = {}
        self._answers = ANSWERS
        self._spellings: dict[str, list[str]] = defaultdict(list)  # of each column, by its folded name
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)  # of its values, likewise
        self._split: set[str] = set()  # the columns whose cells may hold several labels
        self._bracketed: set[str] = set()  # those with lists such as [cat, dog], where [cat] is one too
        self._vectors: dict[str, Counter[bool]] = defaultdict(Counter)  # whether each cell of numbers is a vector

    def count(self, column: str, values: Counter[str]) -> None:
        """Take note of how often one table's column has each `written` value."""
        self._spellings[fold(column)].append(column)
        for value, count in values.items():
            self._counts[fold(column)][whole_number(value)] += count
        if any(whole_number(value) == value for value in values if value):
            self._split.add(column)  # if not, 1,0 is a number with a decimal comma, and not two labels
        for value, count in values.items():
            if (inner := unbracketed(value)) != value and len(cut_labels(inner, self.separators)) > 1:
                self._bracketed.add(column)
            items = as_list(value) or cut_labels(inner, self.separators)
            numbers = [whole_number(str(item)) for item in items]
            if all(number.removeprefix("-").isdecimal() for number in numbers):
                self._vectors[column][len(numbers) > 1 and set(numbers) <= {"0", "1", "-1"}] += count

    def decide(self) -> list[str]:
        """Decide which columns hold yes and no. Returns lines for the user.

        Raises:
            UserError: A column holds vectors. One cell cannot tell: among others, [0, 1] is two numbered classes.
        """
        for column, cells in self._vectors.items():
            if column in self._split and cells[True] > 0.9 * cells.total():
                raise UserError(f"The labels in {column!r} are {VECTOR}.")
        counts = {columns[0]: self._counts[key] for key, columns in self._spellings.items()}
        has_t = any("t" in own for own in counts.values())
        for first, own in counts.items():
            is_female = "f" in own and ("m" in own or not has_t)  # or some other class, and not false
            if not (self.several and is_female) and _holds_answers(first, own, self.several):
                self.findings |= dict.fromkeys(self._spellings[fold(first)], composed(first))
        if not self.findings:
            named = {column: own for column, own in counts.items() if not GENERIC_HEADER.fullmatch(fold(column))}
            numbers = [column for column, own in named.items() if set(own) - {""} == {"0", "1"}]
            cure = "Several such columns would each be a class, named by its header."
            return [f"The classes are the 0 and 1 of {column!r}. {cure}" for column in numbers]
        found = {answer for column in self.findings for answer in self._counts[fold(column)]}
        meaning = ", and -1 is uncertain" if "-1" in found else ""
        if found == {"1", "-1"}:  # as in CelebA
            self._answers, meaning = ANSWERS | {"-1": NO}, ", and since no cell is 0 or blank, -1 is no"
        names = [column for column in counts if column in self.findings]
        return [f"Columns of yes and no are classes named by their headers{meaning}: {listed(names)}."]

    def find_attributes(self, columns: Sequence[str]) -> list[str]:
        """After `decide`: make these label columns attributes, if they are such. Returns lines for the user.

        They stay one set of classes if most hold yes and no, if they are numbered places for labels, such as tag_1 and
        tag_2, or if one holds lists.
        """
        names = {fold(column): attribute_named(column) for column in reversed(columns)}
        keys = list(dict.fromkeys(map(fold, columns)))
        answers = {fold(column) for column in self.findings}
        named = [key for key in keys if key not in answers]
        filled_answers = [key for key in answers if set(self._counts[key]) - set(BLANKS)]
        if len(keys) < 2 or not named or len(named) < len(filled_answers):
            return []
        if len({re.sub(r"\d+$", "", key) or key for key in keys}) == 1 and self._share_labels(named):
            return []
        if lists := [names[key] for key in named if self._holds_lists(self._counts.get(key, Counter()))]:
            return [
                f"The label columns are one set of classes, and not attributes, since many cells of {lists[0]!r} list "
                "several. If each cell is one name, give --label_separators ''."
            ]
        self.attributes = {key: names[key] for key in keys}
        return [f"A sample has one class of each of these attributes: {listed(list(self.attributes.values()))}."]

    def meanings(self) -> dict[str, str]:
        """What `decide` chose, for each column that has a filled cell."""
        found = {
            f"the column {key!r}": "yes and no" if self._spellings[key][0] in self.findings else "names of classes"
            for key, counts in self._counts.items()
            if set(counts) - set(BLANKS)
        }
        if self.several:
            found["the label columns"] = "attributes" if self.attributes else "one set of classes"
        if any("-1" in self._counts[fold(column)] for column in self.findings):
            found["-1"] = "no" if self._answers["-1"] == NO else "uncertain"
        return found

    def keeps(self, label: str) -> bool:
        """Whether a label is neither blank nor ignored."""
        return bool(key := name_key(label)) and key not in self.ignored

    def read(self, row: Row, columns: Mapping[str, Sequence[str] | None]) -> tuple[list[str] | None, list[str] | None]:
        """A row's classes, or None if it is not labelled, and its uncertain classes, or None if it cannot have any.

        Args:
            row: The row.
            columns: The label columns, each with the ids of the classes that its numbers stand for, if it has such.

        Raises:
            BadLabel, NotText: A cell cannot be read.
        """
        if self.attributes:
            values = {column: self._value(row, column, ids) for column, ids in columns.items()}
            found = [class_of(self.attributes[fold(column)], value) for column, value in values.items() if value]
            return list(filter(self.keeps, found)) or None, None
        classes: list[str] = []
        uncertain: list[str] = []
        answered = is_empty_list = False
        for column, ids in columns.items():
            value = row.cells.get(column)
            if not ids and (name := self.findings.get(column)):
                {YES: classes, UNCERTAIN: uncertain, NO: []}[self._answer(value, column)].append(name)
                answered = True
                continue
            items = as_list(value)
            is_empty_list |= items == []
            labels = self._labels(value, items, None if ids else column)
            if ids:
                labels = _named(labels, ids)
            elif self.several:  # the 2 of one column is not the 2 of another
                labels = [f"{column} {label}" if re.fullmatch(r"[-\d.]+", label) else label for label in labels]
            classes += labels
        classes = list(filter(self.keeps, classes))
        is_labelled = classes or answered or is_empty_list
        return classes if is_labelled else None, list(filter(self.keeps, uncertain)) if answered else None

    def _answer(self, value: object, column: str) -> int:
        answer = self._answers.get(whole_number(written(value)))
        if answer is None:
            raise BadLabel(f"{column!r} is not yes, no, 1, 0, -1 or blank")
        return answer

    def _value(self, row: Row, column: str, ids: Sequence[str] | None) -> str:
        """An attribute's value, or "" if the row lacks it. A cell is one name, such as "Tops, Tees and Blouses"."""
        value = row.cells.get(column)
        if not ids and column in self.findings:
            # A blank means no only where nothing else does, as in a column of ticks.
            answers = {self._answers.get(each) for each in self._counts[fold(column)] if each not in BLANKS}
            if written(value) in BLANKS and answers != {YES}:
                return ""
            return {YES: "yes", NO: "no", UNCERTAIN: ""}[self._answer(value, column)]
        labels = self._labels(value, as_list(value), None)
        labels = _named(labels, ids) if ids else labels
        return ", ".join(label for label in labels if self.keeps(label) and label.casefold() not in BLANKS)

    def _holds_lists(self, counts: Counter[str]) -> bool:
        """Whether many cells list labels. A comma is part of a name, unless what it separates is also a whole cell."""
        lists = filled = 0
        for value, count in counts.items():
            parts = cut_labels(value, self.separators) if whole_number(value) == value else [value]
            is_list = len(parts) > 1 and ("," not in value or any(part in counts for part in parts))
            lists += count if is_list or value.startswith("[") else 0
            filled += count if value not in BLANKS else 0
        return lists > LISTS_SHARE * filled

    def _share_labels(self, keys: Sequence[str]) -> bool:
        """Whether the columns draw on one list of labels, as tag_1 and tag_2 do, and option_1 and option_2 need not."""
        first, *others = (set(self._counts.get(key, ())) - set(BLANKS) for key in keys)
        later = set().union(*others)
        return 2 * len(first & later) >= min(len(first), len(later))

    def _labels(self, value: object, items: list | None, column: str | None) -> list[str]:
        """A cell's labels. Without a `column`, a text is not cut into several."""
        if items is None:
            text = composed(as_text(value))
            if text.startswith(("['", '["', "[{", "{'", '{"')):
                raise BadLabel("its labels start as a list or an object does, but cannot be read as one")
            text = unbracketed(text) if column in self._bracketed else text
            labels = cut_labels(text, self.separators if column in self._split else "")
        else:
            labels = labels_in(items)
        labels = [whole_number(label.strip()) for label in labels]
        if items and len(labels) > 2 and set(labels) <= {"0", "1"}:
            raise BadLabel(f"its labels are {VECTOR}")
        return labels


def _holds_answers(column: str, counts: Counter[str], several: bool) -> bool:
    """Whether a column holds yes and no. A stray cell rejects its row, and does not change the column's meaning."""
    filled = Counter({value: count for value, count in counts.items() if value not in BLANKS})
    if not several:
        # One column of 0 and 1 is as often two numbered classes, so it takes words, or marks among blanks.
        is_marked = "" in counts and set(filled) in ({"1"}, {"x"}, {"1", "0", "-1"})
        is_worded = sum(filled[word] for word in WORDS) > 0.95 * filled.total()
        return (is_marked or is_worded) and not GENERIC_HEADER.fullmatch(fold(column))
    others = sum(count for value, count in filled.items() if value not in ANSWERS)
    if others > 1 and all(re.fullmatch(r"-?\d+", value) for value in filled):
        return False  # grades, most of which may be 0; one other number is a row of totals
    if others > max(1, 0.05 * filled.total()) and YES not in map(ANSWERS.get, filled):
        return False  # such as no, mild and severe
    return not others or 2 * others < filled.total()


def _named(labels: Iterable[str], ids: Sequence[str]) -> list[str]:
    """The ids of the classes that these numbers stand for."""
    numbers = [int(label) for label in labels if label.isdecimal()]  # -1 means unlabelled
    if beyond := [number for number in numbers if number >= len(ids)]:
        raise BadLabel(f"the label {beyond[0]} has no name in the schema")
    return [ids[number] for number in numbers]
