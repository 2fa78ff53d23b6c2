"""Tells a CSV that `predict` wrote, which it may replace, from one that holds somebody's own work.

A CSV has no place for a mark, so the file is known by its content. It has the expected header, its scores have all
their digits, and its column `predicted` follows from them. A typed row or a corrected label breaks that, and so does
saving the file from a spreadsheet.
"""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from infra.output_file import claim_file
from infra.spreadsheet import write_rows
from infra.storage import Location
from trainer.model.classifier import GRID, Classifier


@contextmanager
def claim_predictions(file: Location, header: list[str], classifier: Classifier) -> Iterator[None]:
    """Hold the file for the block. Raises UserError if it exists and is not what `predict` wrote under this header."""
    write_rows(first_line := io.StringIO(), [header])

    def is_ours(head: bytes) -> bool:
        if not head.startswith(first_line.getvalue().encode()[: len(head)]):
            return False
        with file.local_file() as path, path.open(encoding="utf-8", newline="") as text:
            rows = csv.reader(text, strict=True)
            try:
                return len(next(rows)) == len(header) and _are_untouched(rows, len(header), classifier)
            except (ValueError, csv.Error):  # a word in place of a score, or text that is not UTF-8
                return False

    with claim_file(file, "an unchanged CSV of these classes from predict", is_ours, "OUT"):
        yield


def _are_untouched(rows: Iterator[list[str]], width: int, classifier: Classifier) -> bool:
    """Whether some classifier of these classes could have given these rows. It may be an earlier model's."""
    count, is_calibrated = len(classifier.classes), classifier.calibration is not None
    has_errors = width > len(classifier.columns())
    lowest_chosen, highest_other = np.full(count, np.inf), np.full(count, -np.inf)
    names_likeliest = True
    for row in rows:
        if len(row) != width:
            return False
        if has_errors and row[-1]:
            if any(row[1:-1]):
                return False
            continue
        cells = row[1 : count + 1]
        scores = np.array(cells, dtype=float)
        if list(map(repr, scores.tolist())) != cells:
            return False
        if not is_calibrated:
            if (scores * GRID % 1).any():
                return False
            continue
        named = f"|{row[count + 1]}|"
        chosen = np.array([f"|{name}|" in named or named.startswith(f"|'{name}|") for name in classifier.classes])
        if row[count + 1] not in (classifier.names_of(chosen), f"'{classifier.names_of(chosen)}"):
            return False
        names_likeliest &= bool((chosen == (scores == scores.max())).all() and abs(scores.sum() - 1) < 1e-9)
        np.minimum(lowest_chosen, scores, out=lowest_chosen, where=chosen)
        np.maximum(highest_other, scores, out=highest_other, where=~chosen)
    if classifier.calibration and classifier.calibration.thresholds is not None:
        return bool((highest_other < lowest_chosen).all())  # each class has some threshold
    return names_likeliest
