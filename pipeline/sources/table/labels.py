"""A row's classes: from cells that name them, from numbers that the schema names, or from columns of yes and no."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from infra.errors import UserError
from pipeline.formats.tables import NotText, Row, as_text, fold, whole_number
from pipeline.sources.table.values import as_list, composed, labels_in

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
# A column of such a name holds classes, and is not itself the name of one.
GENERIC_HEADER = re.compile(r".*(label|class|categor|target|answer|result|truth).*|finding|diagnosis|value|y|gt|\d+")


class BadLabel(UserError):
    """A cell that gives no label, in a table whose other rows may."""


def written(value: object) -> str:
    """A cell as it is counted and compared. Lists and objects are all alike."""
    try:
        return unicodedata.normalize("NFKC", as_text(value)).casefold().replace("−", "-")
    except NotText:
        return "[]"


@dataclass
class LabelReader:
    """Reads the label columns of one table.

    Args:
        separators: The characters between the labels in a cell.
        ignored: Labels that mean nothing.
    """

    separators: str
    ignored: Collection[str]
    findings: dict[str, str] = field(default_factory=dict, init=False)  # the class of each column of yes and no
    unsplit: set[str] = field(default_factory=set, init=False)  # the columns whose cells are one label each
    answers: Mapping[str, int] = field(default_factory=ANSWERS.copy, init=False)

    def __post_init__(self) -> None:
        self.ignored = {whole_number(composed(label.strip())).casefold() for label in self.ignored}

    def survey(self, values: Mapping[str, Counter[str]]) -> list[str]:
        """Decide how to read each column, from how often it has each `written` value. Returns lines for the user."""
        counts: dict[str, Counter[str]] = {column: Counter() for column in values}
        for column, own in values.items():
            for value, count in own.items():
                counts[column][whole_number(value)] += count
            if all(whole_number(value) != value for value in own if value):
                self.unsplit.add(column)  # 1,0 is then a number with a decimal comma, and not two labels
        several = len(counts) > 1
        self.findings = {name: composed(name) for name, own in counts.items() if _holds_answers(name, own, several)}
        if not self.findings:
            named = {column: own for column, own in counts.items() if not GENERIC_HEADER.fullmatch(fold(column))}
            numbers = [column for column, own in named.items() if set(own) - {""} == {"0", "1"}]
            cure = "Several such columns would each be a class, named by its header."
            return [f"The classes are the 0 and 1 of {column!r}. {cure}" for column in numbers]
        found = {answer for column in self.findings for answer in counts[column]}
        meaning = ", and -1 is uncertain" if "-1" in found else ""
        if found == {"1", "-1"}:  # as in CelebA
            self.answers, meaning = ANSWERS | {"-1": NO}, ", and since no cell is 0 or blank, -1 is no"
        return [f"Columns of yes and no are classes named by their headers{meaning}."]

    def keeps(self, label: str) -> bool:
        return bool(label) and label.casefold() not in self.ignored

    def read(self, row: Row, columns: Mapping[str, Sequence[str] | None]) -> tuple[list[str] | None, list[str] | None]:
        """A row's classes, or None if it is not labelled, and its uncertain classes, or None if it cannot have any.

        Args:
            row: The row.
            columns: The label columns, each with the ids of the classes that its numbers stand for, if it has such.

        Raises:
            BadLabel, NotText: A cell cannot be read.
        """
        classes: list[str] = []
        uncertain: list[str] = []
        answered = is_empty_list = False
        for column, ids in columns.items():
            value = row.cells.get(column)
            if not ids and (name := self.findings.get(column)):
                answer, answered = self.answers.get(whole_number(written(value))), True
                if answer is None:
                    raise BadLabel(f"{column!r} is {as_text(value)[:40]!r}, and not yes, no, 1, 0, -1 or blank")
                {YES: classes, UNCERTAIN: uncertain, NO: []}[answer].append(name)
                continue
            items = as_list(value)
            is_empty_list |= items == []
            labels = self._labels(value, items, split=not ids and column not in self.unsplit)
            if ids:
                labels = _named(labels, ids)
            elif len(columns) > 1:  # the 2 of one column is not the 2 of another
                labels = [f"{column} {label}" if re.fullmatch(r"[-\d.]+", label) else label for label in labels]
            classes += labels
        classes = list(filter(self.keeps, classes))
        is_labelled = classes or answered or is_empty_list
        return classes if is_labelled else None, list(filter(self.keeps, uncertain)) if answered else None

    def _labels(self, value: object, items: list | None, split: bool) -> list[str]:
        if items is None:
            text = composed(as_text(value))
            if text.startswith(("['", '["', "[{", "{'", '{"')):
                raise BadLabel(f"its labels start as a list or an object does, and are none: {text[:60]!r}")
            labels = re.split(f"[{re.escape(self.separators)}]", text) if split and self.separators else [text]
        else:
            labels = labels_in(items)
        labels = [whole_number(label.strip()) for label in labels]
        if items and len(labels) > 2 and set(labels) <= {"0", "1"}:
            raise BadLabel("its labels are a vector of 0 and 1; give each class a column, or list the classes' names")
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
    return not others or 2 * others < filled.total()


def _named(labels: Iterable[str], ids: Sequence[str]) -> list[str]:
    numbers = [int(label) for label in labels if label.isdecimal()]  # -1 means unlabelled
    if beyond := [number for number in numbers if number >= len(ids)]:
        raise BadLabel(f"the label {beyond[0]} has no name in the schema")
    return [ids[number] for number in numbers]
