"""Intervals, against the textbook's where there is one, and by how often they hold the truth."""

import numpy as np
import pytest
from scipy import stats

from trainer.evaluation import intervals, scores
from trainer.evaluation.scores import Scores


def interval_of(hits, groups):
    hits = np.array(hits)
    share = Scores(list(map(str, groups)), lambda weights: {"share": 100 * weights @ hits / weights.sum()})
    return share.intervals()["share"]


def wilson(right, count):
    return 100 * np.array(stats.binomtest(right, count).proportion_ci(method="wilson"))


@pytest.mark.parametrize(("right", "count"), [(3, 6), (6, 6), (0, 6), (1, 1), (1, 20), (700, 1000)])
def test_independent_samples_get_wilsons_interval(right, count):
    assert interval_of(np.arange(count) < right, range(count)) == pytest.approx(wilson(right, count), abs=0.3)


@pytest.mark.parametrize(("right", "count"), [(3, 6), (6, 6), (50, 100)])
def test_a_patients_equal_studies_count_once(right, count):
    patients = np.arange(count).repeat(25)
    assert interval_of(patients < right, patients) == pytest.approx(wilson(right, count), abs=0.3)


def test_a_patients_unrelated_studies_count_each():
    hits = np.random.default_rng(0).random(2000) < 0.5
    assert interval_of(hits, np.arange(2000) // 10) == pytest.approx(wilson(hits.sum(), 2000), abs=0.4)


@pytest.mark.parametrize(("positives", "area"), [(1, 0.8), (3, 0.9), (10, 0.8)])
def test_the_interval_of_a_rare_classs_auc_holds_the_truth(positives, area, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 40)
    rng, held = np.random.default_rng(0), []
    targets, groups = (np.arange(80) < positives).astype(int)[:, None], list(map(str, range(80)))
    for _ in range(100):
        values = rng.standard_normal((80, 1)) + targets * 2**0.5 * stats.norm.ppf(area)
        low, high = Scores(groups, scores.auc(values, targets, ["a"])).intervals({"auc": [positives]})["auc"]
        held.append(low <= 100 * area <= high)
    assert np.mean(held) >= 0.92


def test_a_gap_gets_newcombes_interval():
    """The first example of Newcombe's table II: 56 of 70 against 48 of 80."""
    one, other = (intervals.of_share(100 * p, 100**2 * p * (1 - p) / n, n) for p, n in ((0.8, 70), (0.6, 80)))
    assert intervals.of_gap(one, other, one.variance + other.variance) == pytest.approx([5.24, 33.39], abs=0.01)


def gap_between(ours, theirs, groups):
    def share(hits):
        return lambda weights: {"share": 100 * weights @ hits / weights.sum()}

    return Scores(list(map(str, groups)), share(ours)).gaps(share(theirs), {})["share"]


@pytest.mark.parametrize(
    ("sizes", "differ"),
    [([1] * 6, 1), ([1] * 20, 0.5), ([1] * 200, 0.02), ([10] * 12, 1), ([40, 30] + [1] * 30, 1)],
    ids=["six samples", "twenty", "few differences", "patients", "two large patients"],
)
def test_a_model_that_is_no_better_seldom_seems_so(sizes, differ, monkeypatch):
    """In a share `differ` of the groups, a coin decides which model is right on all samples and which on none."""
    monkeypatch.setattr(intervals, "RESAMPLES", 30)
    rng, groups, claims = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes), 0
    for _ in range(100):
        ours = rng.random(len(sizes)) < 0.5
        theirs = ours ^ (rng.random(len(sizes)) < differ)
        gap = gap_between(ours[groups], theirs[groups], groups)
        claims += (gap.low > 0) + (gap.high < 0)  # the two models are interchangeable, so each draw counts twice
    assert claims <= 200 / 40 + 2


def test_pairing_finds_a_gap_that_separate_intervals_would_miss():
    theirs, ours = np.arange(1000) < 500, np.arange(1000) < 520
    gap = gap_between(ours, theirs, range(1000))
    assert gap == pytest.approx((2, 1.09, 2.91), abs=0.05)  # Bonett and Price's half-width is 0.91
    assert interval_of(ours, range(1000))[0] < 50


def test_a_gap_between_mean_cosines_gets_the_paired_t_interval():
    ours, theirs = np.random.default_rng(0).normal(30, 5, (2, 40))

    def mean(cosines):
        return lambda weights: {"mean": weights @ cosines / weights.sum()}

    gap = Scores(list(map(str, range(40))), mean(ours), cosines=["mean"]).gaps(mean(theirs), {})["mean"]
    assert gap[1:] == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval(), abs=0.15)
