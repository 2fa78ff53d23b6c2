"""95% intervals that hold for small counts and for samples that come in groups, such as a patient's studies.

The percentiles of a bootstrap fail at small counts: 6 of 6 gets no width. So the bootstrap of the groups gives only a
metric's variance. That becomes an effective sample size (Korn and Graubard 1998), and the interval is Wilson's (1927)
for that size. For independent samples this is the usual Wilson interval: 3 of 6 is 19 to 81, and 6 of 6 is 61 to 100.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple, TypeVar

import numpy as np

RESAMPLES = 1000
Z = NormalDist().inv_cdf(0.975)

Name = TypeVar("Name", bound=Hashable)


class ScoreInterval(NamedTuple):
    """A metric in percent, its bootstrap variance, and the ends of its interval."""

    value: float
    variance: float
    low: float
    high: float


class Gap(NamedTuple):
    """How many points one model scores above another on the same samples, and the ends of the interval."""

    value: float
    low: float
    high: float


def effective_groups(groups: Iterable[Hashable]) -> float:
    """How many groups of equal size these items are worth (Kish 1965). `groups` has each item's group."""
    sizes = Counter(groups).values()
    return sum(sizes) ** 2 / sum(size**2 for size in sizes) if sizes else 0.0


def bootstrap(
    measure: Callable[[np.ndarray], Mapping[Name, float]], groups: Sequence[str]
) -> dict[Name, tuple[float, float]]:
    """The value of each metric that is not NaN, and its variance over resamples of whole groups."""
    values = {name: value for name, value in measure(np.ones(len(groups))).items() if not math.isnan(value)}
    distinct, numbers = np.unique(np.array(groups, dtype=object), return_inverse=True)
    rng, count, centre = np.random.default_rng(0), len(distinct), np.array(list(values.values()))
    moments = np.zeros((3, len(values)))  # running sums, since there may be many thousands of classes
    for _ in range(RESAMPLES):
        drawn = measure(np.bincount(rng.integers(count, size=count), minlength=count)[numbers].astype(float))
        deviations = np.array([drawn[name] for name in values]) - centre
        moments += np.nan_to_num([~np.isnan(deviations), deviations, deviations**2])
    means, squares = moments[1:] / moments[0].clip(min=1)
    variances = (squares - means**2).clip(min=0).tolist()
    return {name: (float(values[name]), variance) for name, variance in zip(values, variances, strict=True)}


def of_share(value: float, variance: float, groups: float, parts: Sequence[float] = ()) -> ScoreInterval:
    """The interval of a metric that lies from 0 to 100.

    Args:
        value: The metric.
        variance: Its bootstrap variance.
        groups: The effective number of groups that were scored.
        parts: If the metric rests on only some of them, their effective number. A mean has one for each of its terms.
    """
    share, parts = min(max(value / 100, 0), 1), parts or [groups]
    size = support(groups, parts)
    if (spread := share * (1 - share)) > 1e-12:
        # A few groups may agree by luck, so the variance gains that of one more group of the widest possible spread.
        size = max(size, 1 / (variance / 100**2 / spread + sway(parts) ** 2))
    centre = (share * size + Z**2 / 2) / (size + Z**2)
    reach = Z * math.sqrt(spread * size + Z**2 / 4) / (size + Z**2)
    low, high = max(100 * (centre - reach), 0.0), min(100 * (centre + reach), 100.0)
    return ScoreInterval(value, variance, min(low, value), max(high, value))


def support(groups: float, parts: Sequence[float]) -> float:
    """The number of groups that a metric rests on, however they score. The arguments are those of `of_share`."""
    return min(groups, len(parts) ** 2 / sum(1 / part for part in parts)) if parts else groups


def sway(parts: Sequence[float]) -> float:
    """The share of its range by which one more group in each term may move a mean. `parts` is that of `of_share`."""
    return math.sqrt(sum(part**-2 for part in parts)) / len(parts)


def of_paired_gap(value: float, variance: float, groups: float, parts: Sequence[float] = ()) -> Gap:
    """Student's interval of the gap between two models on the same samples. The arguments are those of `of_share`.

    The few groups on which two models differ may all favour one by luck. So the variance gains that of two more groups,
    of which each model wins one outright (after Bonett and Price 2012).
    """
    from scipy.special import stdtrit

    size, reach = support(groups, parts), 200.0
    if size >= 2:
        variance = variance * size / (size - 1) + 2 * (100 * sway(parts or [groups])) ** 2
        reach = float(stdtrit(size - 1, 0.975)) * math.sqrt(variance)
    return Gap(value, min(max(value - reach, -100.0), value), max(min(value + reach, 100.0), value))


def of_cosine(value: float, variance: float, groups: float) -> ScoreInterval:
    """Student's interval of a mean that lies from -100 to 100."""
    from scipy import stats

    reach = 200.0
    if groups >= 2:
        reach = float(stats.t.ppf(0.975, groups - 1)) * math.sqrt(variance * groups / (groups - 1))
    return ScoreInterval(value, variance, max(value - reach, -100.0), min(value + reach, 100.0))


def of_mean(terms: Sequence[Sequence[float]]) -> list[float]:
    """The mean of independent figures and its interval (Zou and Donner 2008). Each is a value, and its low and high."""
    values, lows, highs = np.array(terms).T
    mean = float(values.mean())
    return [mean, mean - math.dist(values, lows) / len(terms), mean + math.dist(values, highs) / len(terms)]


def of_gap(one: ScoreInterval, other: ScoreInterval, variance: float) -> list[float]:
    """The interval of `one` less `other`, made from their own (Newcombe 1998). `variance` is that of the gap.

    The two are correlated if a group has samples on both sides.
    """
    scale = 2 * math.sqrt(one.variance * other.variance)
    correlation = min(max((one.variance + other.variance - variance) / scale, -1), 1) if scale > 1e-9 else 0

    def reach(first: float, second: float) -> float:
        return math.sqrt(max(first**2 + second**2 - 2 * correlation * first * second, 0))

    gap = one.value - other.value
    return [
        gap - reach(one.value - one.low, other.high - other.value),
        gap + reach(one.high - one.value, other.value - other.low),
    ]
