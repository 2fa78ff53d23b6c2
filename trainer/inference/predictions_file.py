"""Tells a CSV that `predict` wrote, which it may replace, from one that holds somebody's own work.

A CSV has no place for a mark, so the file is known by its content. It has the expected header, its scores have all
their digits, and the predicted classes follow from them. A typed row or a corrected label breaks that, and so does
saving the file from a spreadsheet.
"""

import csv
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from infra.output_file import claim_file
from infra.spreadsheet import csv_lines
from infra.storage import Location
from trainer.model.classifier import GRID, Classifier
from trainer.model.predictor import Predictor


@contextmanager
def claim_predictions(file: Location, header: list[str], predictor: Predictor) -> Iterator[None]:
    """Hold the file for the block. Raises UserError if it exists and is not what `predict` wrote under this header."""
    first_line = csv_lines([header]).encode()

    def is_ours(head: bytes) -> bool:
        if not head.startswith(first_line[: len(head)]):
            return False
        with file.local_file() as path, path.open(encoding="utf-8", newline="") as text:
            rows = csv.reader(text, strict=True)
            try:
                return len(next(rows)) == len(header) and _are_untouched(rows, len(header), predictor)
            except (ValueError, csv.Error):  # a word in place of a score, or text that is not UTF-8
                return False

    with claim_file(file, "an unchanged CSV of these classes from predict", is_ours, "OUT"):
        yield


def _are_untouched(rows: Iterator[list[str]], width: int, predictor: Predictor) -> bool:
    """Whether some classifier of these classes could have given these rows. It may be an earlier model's."""
    classifier, calibration = predictor.classifier, predictor.classifier.calibration
    count, has_errors = len(classifier.classes), width > len(predictor.columns())
    lowest_chosen, highest_other = np.full(count, np.inf), np.full(count, -np.inf)
    for row in rows:
        if len(row) != width:
            return False
        if has_errors and row[-1]:
            if any(row[1:-1]):
                return False
            continue
        cells, tags = row[1 : count + 1], row[count + 1 :][: len(classifier.tags)]
        scores = np.array(cells, dtype=float)
        flag = row[count + 1 + len(tags)] if predictor.outliers else "False"
        if list(map(repr, scores.tolist())) != cells or flag not in ("True", "False"):
            return False
        if not calibration:
            if (scores * GRID % 1).any():
                return False
            continue
        if flag == "True":
            if any(tags):
                return False
            continue
        chosen, likeliest = _named(tags, classifier), calibration.decide(scores[None])[0]
        if any(cell not in (own, f"'{own}") for cell, own in zip(tags, classifier.tags_of(chosen), strict=True)):
            return False
        has_threshold = np.ones(count, bool)
        for group in calibration.exclusive_groups:
            if (chosen[group] != likeliest[group]).any() or abs(scores[group].sum() - 1) > 1e-9:
                return False
            has_threshold[group] = False
        np.minimum(lowest_chosen, scores, out=lowest_chosen, where=has_threshold & chosen)
        np.maximum(highest_other, scores, out=highest_other, where=has_threshold & ~chosen)
    return bool((highest_other < lowest_chosen).all())  # some threshold explains each class


def _named(tags: list[str], classifier: Classifier) -> np.ndarray:
    """Whether each class is named in a row's cells of predicted classes."""
    chosen = np.zeros(len(classifier.classes), bool)
    for cell, words in zip(tags, classifier.tags.values(), strict=True):
        for at, word in words.items():
            chosen[at] = f"|{word}|" in f"|{cell}|" or f"|{cell}|".startswith(f"|'{word}|")
    return chosen
