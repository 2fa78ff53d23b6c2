"""What `unireco check` finds wrong with samples, and the CSV that lists it."""

from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from infra.spreadsheet import csv_lines
from pipeline.dataset.reader import DataSet

COPY, NEAR_COPY, LABEL, CAPTION = "copy", "near-copy", "label", "caption"
HEADER = ("id", "problem", "score", "other")


class Problem(NamedTuple):
    """A reason to leave one sample out. Of two twins, only the one to leave out has it.

    Attributes:
        row: The sample's number.
        score: How sure it is, from 0 to 1.
        twin: For a copy or a near copy, the number of the sample to keep.
        images: Which picture of the sample, and of its twin, is meant.
        given, likelier: For a label, the class that the sample has and the one that suits it better. Where a sample may
            have any number of classes, one of the two is empty.
        text: For a caption, its place among the sample's texts, or None if they all fit badly.
    """

    row: int
    score: float
    twin: int | None = None
    images: tuple[int, int] = (0, 0)
    given: str = ""
    likelier: str = ""
    text: int | None = None


@dataclass
class Findings:
    """The problems of each kind that was looked for, and sentences on how, or why not."""

    problems: dict[str, list[Problem]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def keeping_order(dataset: DataSet) -> np.ndarray:
    """All rows, in the order in which one of several twins is kept. Held-out samples come first, so scores stay."""
    return np.concatenate([dataset.rows(split) for split in ("test", "val", "train")])


def split_numbers(dataset: DataSet) -> np.ndarray:
    """For each sample, a number that only its split has."""
    numbers = np.zeros(len(dataset), np.int8)
    numbers[dataset.rows("val")], numbers[dataset.rows("test")] = 1, 2
    return numbers


def first_equal(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each value, the place of the first that equals it, when they are taken in this `order`."""
    _, first, inverse = np.unique(values[order], return_index=True, return_inverse=True)
    places = np.empty(len(values), np.int64)
    places[order] = order[first[inverse]]
    return places


def find_identical(dataset: DataSet, pictures: np.ndarray, contents: np.ndarray) -> list[Problem]:
    """Samples with a picture that another split has, or with all the pictures and texts of another sample.

    One picture with other texts is no problem within a split, since a table may give each caption its own row.

    Args:
        dataset: The data set.
        pictures: A digest of each picture, in order.
        contents: A digest of each sample's pictures and texts.
    """
    order, splits, counts = keeping_order(dataset), split_numbers(dataset), dataset.column("images")
    twins = first_equal(contents, order)
    found = {row: Problem(row, 1.0, int(twins[row])) for row in np.flatnonzero(twins != np.arange(len(twins))).tolist()}

    rows = np.repeat(np.arange(len(dataset)), counts)
    views = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    kept = first_equal(pictures, np.argsort(-splits[rows], kind="stable"))
    for picture in np.flatnonzero(splits[rows] != splits[rows[kept]]):
        row, other = int(rows[picture]), kept[picture]
        found[row] = Problem(row, 1.0, int(rows[other]), (int(views[picture]), int(views[other])))
    return list(found.values())


def as_csv(dataset: DataSet, findings: Findings) -> str:
    """A line for each problem, the surest first."""
    found = [(kind, problem) for kind, own in findings.problems.items() for problem in own]
    found.sort(key=lambda each: -each[1].score)
    ids = dataset.take("id", [problem.row for _, problem in found]).to_pylist()
    twins = iter(dataset.take("id", [problem.twin for _, problem in found if problem.twin is not None]).to_pylist())
    lines = (
        (name, kind, round(problem.score, 4), problem.likelier if problem.twin is None else next(twins))
        for name, (kind, problem) in zip(ids, found, strict=True)
    )
    return csv_lines(chain([HEADER], lines))


def is_list_of_problems(head: bytes) -> bool:
    return head.startswith(f"{','.join(HEADER)}\n".encode())
