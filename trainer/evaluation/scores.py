"""Metrics as functions of how often each item counts. Once each gives the score, and resampling gives its interval."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

RESAMPLES = 1000

Measure = Callable[[np.ndarray], dict[str, float]]


@dataclass
class Scores:
    """`measure(weights)` gives percentages, and NaN for what is undefined. `groups` names each item's group."""

    groups: Sequence[str]
    measure: Measure
    details: dict[str, Any] = field(default_factory=dict)  # what else the task found, for results.json

    def metrics(self) -> dict[str, float]:
        measured = self.measure(np.ones(len(self.groups)))
        return {name: float(value) for name, value in measured.items() if not math.isnan(value)}

    def intervals(self) -> dict[str, list[float]]:
        """95% percentile intervals. Whole groups are resampled, since one patient's studies are not independent."""
        distinct, numbers = np.unique(np.array(self.groups, dtype=object), return_inverse=True)
        rng, count = np.random.default_rng(0), len(distinct)
        draws = [
            self.measure(np.bincount(rng.integers(count, size=count), minlength=count)[numbers].astype(float))
            for _ in range(RESAMPLES)
        ]
        return {name: np.nanpercentile([draw[name] for draw in draws], [2.5, 97.5]).tolist() for name in self.metrics()}


def percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else math.nan


def accuracy(scores: np.ndarray, targets: np.ndarray, classes: Sequence[str]) -> Measure:
    """Top-1 accuracy, in all and by class. A tie for first place is a miss."""
    own = np.take_along_axis(scores, targets[:, None], axis=1)
    hits = (scores >= own).sum(1) == 1

    def measure(weights: np.ndarray) -> dict[str, float]:
        right = np.bincount(targets, weights * hits, len(classes))
        seen = np.bincount(targets, weights, len(classes))
        by_class = {f"accuracy/{name}": percent(*counts) for name, *counts in zip(classes, right, seen, strict=True)}
        return {"accuracy": percent(right.sum(), seen.sum())} | by_class

    return measure


def auc(scores: np.ndarray, targets: np.ndarray, classes: Sequence[str]) -> Measure:
    """The area under each class's ROC curve, and the mean of those that exist. Targets are 1, 0, or -1 to ignore."""
    levels = [np.unique(column, return_inverse=True)[1] for column in scores.T]

    def area(level: np.ndarray, target: np.ndarray, weights: np.ndarray) -> float:
        positives, negatives = (np.bincount(level, weights * (target == value)) for value in (1, 0))
        beaten = negatives.cumsum() - negatives / 2  # a tie counts half
        return percent((positives * beaten).sum(), positives.sum() * negatives.sum())

    def measure(weights: np.ndarray) -> dict[str, float]:
        by_class = {f"auc/{name}": area(levels[at], targets[:, at], weights) for at, name in enumerate(classes)}
        defined = [value for value in by_class.values() if not math.isnan(value)]
        return {"auc": math.fsum(defined) / len(defined) if defined else math.nan} | by_class

    return measure


def prefixed(measures: dict[str, Measure]) -> Measure:
    """Several measures of the same items as one, each under its own prefix."""
    return lambda weights: {
        f"{prefix}/{name}": value for prefix, measure in measures.items() for name, value in measure(weights).items()
    }
