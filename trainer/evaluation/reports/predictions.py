"""What a task gives for predictions.csv and report.html, besides its metrics."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from infra.page import Html
from infra.spreadsheet import write_rows
from infra.storage import Location
from trainer.model.classifier import Classifier

PREDICTIONS = "predictions.csv"
MISTAKES_SHOWN, ANSWERS_SHOWN = 12, 3


class Answer(NamedTuple):
    """A picture that a query was ranked against: its sample's row in the data set, and the words below it."""

    row: int
    label: str
    is_right: bool


class Mistake(NamedTuple):
    """One of the worst errors.

    Attributes:
        picture: A sample's row in the data set, or else a JPEG or no picture.
        lines: What went wrong. The first is its heading.
        answers: For a query, what came back.
        with_texts: Whether the sample's texts follow the lines.
    """

    picture: int | bytes | None
    lines: list[str]
    answers: Sequence[Answer] = ()
    with_texts: bool = True


class Worst(NamedTuple):
    """The worst few of `total` errors. `what` names them all, as in "errors"."""

    mistakes: list[Mistake]
    total: int
    what: str


@dataclass
class Predictions:
    """Each sample's scores, and what the report shows of them.

    Attributes:
        header: The columns of predictions.csv.
        rows: Its rows, which are read once.
        mistakes: The worst errors, by heading.
        sections: More of the report, such as curves.
        details: More keys of results.json. They hold nothing of any one sample.
        files: More files for the folder, by name.
        classifier: A calibrated classifier to store.
    """

    header: list[str]
    rows: Iterable[Sequence[object]]
    mistakes: dict[str, Worst]
    sections: list[Html] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    classifier: Classifier | None = None

    def write_csv(self, file: Location) -> None:
        with file.writing() as partial, partial.open("w", encoding="utf-8", newline="") as text:
            write_rows(text, [self.header])
            write_rows(text, self.rows)
