import csv
import io

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

from tune.reports import tables
from tune.reports.estimates import ComparisonRow, estimate_rows

SCORE = "val/score"


def row(loss, scores, first_seed=0, **params):
    return ComparisonRow(loss, params, {seed: {SCORE: score} for seed, score in enumerate(scores, first_seed)})


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), min_size=2, max_size=8))
def test_a_difference_is_the_paired_t_test(pairs):
    first, second = zip(*pairs, strict=True)
    assume(len({b - a for a, b in pairs}) > 1)
    estimate = estimate_rows([row("a", first), row("b", second)])[1].metrics[SCORE]
    expected = stats.ttest_rel(second, first)
    assert estimate.standard_error == pytest.approx(stats.sem(second))
    assert estimate.difference.interval == pytest.approx(tuple(expected.confidence_interval()))
    assert (estimate.difference.verdict == "within noise") == (expected.pvalue > 0.05)


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        (row("b", [11, 21.1, 30.9]), "better"),  # the seeds spread ten times as far as the gap
        (row("b", [9, 19.1, 28.9]), "worse"),
        (row("b", [11, 19, 31]), "within noise"),
        (row("b", [10, 20, 30]), "within noise"),
        (row("b", [99, 99], first_seed=2), "needs two seeds"),
    ],
)
def test_only_shared_seeds_decide_the_verdict(other, verdict):
    rows = estimate_rows([row("a", [10, 20, 30]), other])
    assert other.metrics[SCORE].difference.verdict == verdict
    assert f", {verdict} |" in tables.markdown(tables.Comparison(rows, SCORE))


def test_a_row_is_set_against_the_first_loss_at_its_own_setting():
    rows = estimate_rows([row(loss, [1, 2], dim=dim) for loss in "ab" for dim in (8, 16)])
    assert [each.against for each in rows] == [None, None, "a, dim 8", "a, dim 16"]
    assert [each.against for each in estimate_rows(rows[:2])] == [None, "a, dim 8"]


def test_a_name_stays_text_in_every_table():
    rows = estimate_rows([row("a", [1, 2]), row("=1|<b>", [2, 4])])
    assert list(csv.DictReader(io.StringIO(tables.csv_text(rows))))[1]["loss"] == "'=1|<b>"
    assert r"| =1\|\<b> |" in tables.markdown(tables.Comparison(rows, SCORE))
    assert "<b>" not in "".join(tables.html(tables.Comparison(rows, SCORE)))


def test_with_folds_an_interval_covers_patients_and_seeds():
    """Two losses that are equally good: 95% of the intervals should hold zero, where seeds alone miss most."""
    rng, held = np.random.default_rng(0), {"both": 0, "seeds": 0}
    for _ in range(200):
        patients = rng.normal(size=(2, 1, 100)) + rng.normal(size=(2, 3, 1)) * 0.03  # [loss, seed, patient]
        weights = np.vstack([np.ones(100), rng.multinomial(100, [0.01] * 100, 200)]) / 100
        draws = patients @ weights.T
        for kind in held:
            rows = [row(loss, own[:, 0]) for loss, own in zip("ab", draws, strict=True)]
            for each, own in zip(rows, draws, strict=True) if kind == "both" else ():
                each.resampled = {seed: {SCORE: values} for seed, values in enumerate(own)}
            held[kind] += estimate_rows(rows)[1].metrics[SCORE].difference.verdict == "within noise"
    assert 182 <= held["both"] <= 198
    assert held["seeds"] < 130
