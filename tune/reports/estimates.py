"""Means over seeds, and differences paired by seed. Runs with one seed share their batches and first weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from tune.study.plan import Params, label

CONFIDENCE = 0.95
BETTER, WORSE, NOISE, UNKNOWN = "better", "worse", "within noise", "needs two seeds"


@dataclass(frozen=True)
class Difference:
    """A row's mean gap to its baseline over the `pairs` of runs that share a seed, with its 95% interval."""

    mean: float
    pairs: int
    interval: tuple[float, float] | None
    verdict: str


@dataclass(frozen=True)
class Estimate:
    """One metric of one row: its mean over seeds, and its difference from the baseline."""

    mean: float
    standard_error: float | None
    difference: Difference | None


@dataclass
class ComparisonRow:
    """One loss at one setting. `estimate_rows` fills in `against`, the baseline's name, and `metrics`."""

    loss: str
    params: Params  # those that vary, by which a row finds its baseline
    scores: dict[int, dict[str, float]]  # by seed, then by metric
    held: Params = field(default_factory=dict)  # its λ or τ, if that does not vary
    against: str | None = None
    metrics: dict[str, Estimate] = field(default_factory=dict)

    def __str__(self) -> str:
        return label(self.loss, self.settings)

    @property
    def settings(self) -> Params:
        return self.held | self.params

    def by_seed(self, metric: str) -> dict[int, float]:
        return {seed: own[metric] for seed, own in self.scores.items() if metric in own}


def estimate_rows(rows: list[ComparisonRow]) -> list[ComparisonRow]:
    """Fill in each row's baseline and estimates, and return the rows."""
    for row in rows:
        baseline = _baseline(row, rows)
        row.against = None if baseline is None else str(baseline)
        for metric in dict.fromkeys(name for own in row.scores.values() for name in own):
            ours, theirs = row.by_seed(metric), baseline.by_seed(metric) if baseline else {}
            gaps = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
            values = list(ours.values())
            row.metrics[metric] = Estimate(fmean(values), standard_error(values), difference(gaps) if gaps else None)
    return rows


def standard_error(values: Sequence[float]) -> float | None:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def difference(gaps: Sequence[float]) -> Difference:
    """The mean gap, with Student's interval."""
    from scipy import stats

    mean, error = fmean(gaps), standard_error(gaps)
    if error is None:
        return Difference(mean, len(gaps), None, UNKNOWN)
    reach = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(gaps) - 1)) * error
    verdict = NOISE if abs(mean) <= reach else BETTER if mean > 0 else WORSE
    return Difference(mean, len(gaps), (mean - reach, mean + reach), verdict)


def _baseline(row: ComparisonRow, rows: Sequence[ComparisonRow]) -> ComparisonRow | None:
    """The row to subtract: the first loss at the same setting. Failing that, or with one loss, the first row."""
    firsts = [other for other in rows if other.loss == rows[0].loss]
    if row.loss == rows[0].loss:
        return rows[0] if len(firsts) == len(rows) and row is not rows[0] else None
    alike = (first for first in firsts if all(row.params.get(key, v) == v for key, v in first.params.items()))
    return next(alike, rows[0])
