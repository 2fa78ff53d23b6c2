"""The metrics, and what a task measured.

A metric is written as a Measure: a function from each item's weight to percentages by name. Weights of one give the
score. A bootstrap resample, or a subgroup, is only another set of weights.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainer.evaluation import intervals
from trainer.evaluation.intervals import Gap

IGNORED = -1  # a target that is neither positive nor negative

Measure = Callable[[np.ndarray], dict[str, float]]


@dataclass
class Scores:
    """What a task measured.

    Attributes:
        groups: Each item's group. An item is a scored sample or, in `precision`, a query.
        measure: Gives the metrics for the items' weights, with NaN for any that is undefined.
        details: More keys of results.json.
        items: Each item's own results, in the form that the task's `predictions` reads.
        cosines: The metrics that are 100 times a mean cosine. All others lie from 0 to 100.
    """

    groups: Sequence[str]
    measure: Measure
    details: dict[str, Any] = field(default_factory=dict)
    items: Any = None
    cosines: Collection[str] = ()

    def metrics(self) -> dict[str, float]:
        measured = self.measure(np.ones(len(self.groups)))
        return {name: float(value) for name, value in measured.items() if not math.isnan(value)}

    def intervals(self, sizes: Mapping[str, Sequence[float]] | None = None) -> dict[str, list[float]]:
        """The 95% interval of each metric. `sizes` is what `Task.sample_sizes` gives."""
        groups, ends = intervals.effective_groups(self.groups), {}
        for name, (value, variance) in intervals.bootstrap(self.measure, self.groups).items():
            if name in self.cosines:
                estimate = intervals.of_cosine(value, variance, groups)
            else:
                estimate = intervals.of_share(value, variance, groups, (sizes or {}).get(name, ()))
            ends[name] = [estimate.low, estimate.high]
        return ends

    def gaps(self, other: Measure, sizes: Mapping[str, Sequence[float]]) -> dict[str, Gap]:
        """Each metric less that of `other`, a measure of the same items. Both are resampled together, by group."""

        def measure(weights: np.ndarray) -> dict[str, float]:
            ours, theirs = self.measure(weights), other(weights)
            return {name: value - theirs[name] for name, value in ours.items() if name in theirs}

        groups, gaps = intervals.effective_groups(self.groups), {}
        for name, (value, variance) in intervals.bootstrap(measure, self.groups).items():
            if name in self.cosines:  # half of a gap between two has a cosine's range
                half = intervals.of_cosine(value / 2, variance / 4, groups)
                gaps[name] = Gap(value, 2 * half.low, 2 * half.high)
            else:
                gaps[name] = intervals.of_paired_gap(value, variance, groups, sizes.get(name, ()))
        return gaps


def percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else math.nan


def accuracy(scores: np.ndarray, targets: np.ndarray, classes: Sequence[str]) -> Measure:
    """Top-1 accuracy, in all and by class. A tie for first place is a miss."""
    own = np.take_along_axis(scores, targets[:, None], axis=1)
    hits = (scores >= own).sum(1) == 1
    present, numbers = np.unique(targets, return_inverse=True)  # of many classes, most may have no sample here
    names = [f"accuracy/{classes[number]}" for number in present]

    def measure(weights: np.ndarray) -> dict[str, float]:
        right, seen = np.bincount(numbers, weights * hits), np.bincount(numbers, weights)
        by_class = dict(zip(names, map(percent, right, seen), strict=True))
        return {"accuracy": percent(right.sum(), seen.sum())} | by_class

    return measure


def auc(
    scores: np.ndarray, targets: np.ndarray, classes: Sequence[str], counted: Sequence[str] | None = None
) -> Measure:
    """The area under the ROC curve of each class that has positives and negatives, and their mean.

    Args:
        scores: [samples, classes].
        targets: [samples, classes] of 1, 0, or IGNORED.
        classes: Their names.
        counted: The classes in the mean. Default: all.
    """
    defined = np.flatnonzero((targets == 1).any(0) & (targets == 0).any(0)).tolist()
    scores, targets, names = scores[:, defined], targets[:, defined], [f"auc/{classes[at]}" for at in defined]
    # Each score's rank among its class's distinct scores, as a cell of one [classes, samples] table.
    cells = np.stack([np.unique(own, return_inverse=True)[1] + at * len(own) for at, own in enumerate(scores.T)])
    sides = [(cells[side], np.nonzero(side)[1]) for side in ((targets == 1).T, (targets == 0).T)]
    in_mean = names if counted is None else [f"auc/{name}" for name in counted]

    def measure(weights: np.ndarray) -> dict[str, float]:
        positives, negatives = (np.bincount(own, weights[at], cells.size).reshape(cells.shape) for own, at in sides)
        beaten = negatives.cumsum(1) - negatives / 2  # a tie counts half
        areas = map(percent, (positives * beaten).sum(1), positives.sum(1) * negatives.sum(1))
        by_class = dict(zip(names, areas, strict=True))
        return {"auc": defined_mean([by_class[name] for name in in_mean])} | by_class

    return measure


def defined_mean(values: Sequence[float]) -> float:
    """The mean of the values that are not NaN. It is NaN if all are."""
    defined = [value for value in values if not math.isnan(value)]
    return math.fsum(defined) / len(defined) if defined else math.nan


def mean_of(measures: Sequence[Measure]) -> Measure:
    """The mean of several measures of the same items and metrics."""

    def measure(weights: np.ndarray) -> dict[str, float]:
        each = [one(weights) for one in measures]
        return {name: defined_mean([own[name] for own in each]) for name in each[0]}

    return measure if len(measures) > 1 else measures[0]


def prefixed(measures: dict[str, Measure]) -> Measure:
    """Several measures of the same items as one, each under its own prefix."""
    return lambda weights: {
        f"{prefix}/{name}": value for prefix, measure in measures.items() for name, value in measure(weights).items()
    }
