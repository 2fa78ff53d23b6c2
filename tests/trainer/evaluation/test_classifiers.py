"""Calibration, thresholds, stratified draws, and carrying on."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_curve

from infra.errors import UserError
from trainer.evaluate import main
from trainer.evaluation.classifiers.calibration import fit_calibration
from trainer.evaluation.classifiers.draws import draw_stratified
from trainer.evaluation.saved_work import SavedWork

seeds = st.integers(0, 2**31)


def test_calibration_finds_the_true_probabilities():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(20_000, 3)) * [1, 2, 0.5] + [-3, 0, 1]
    truth = 1 / (1 + np.exp(-logits))
    targets = np.where(rng.random(truth.shape) < 0.2, -1, rng.random(truth.shape) < truth)
    scores = logits / 50 + 0.3  # as small as cosines
    assert np.abs(fit_calibration(scores, targets).probabilities(scores) - truth).mean() < 0.01

    truth = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    classes = (rng.random((len(truth), 1)) > truth.cumsum(1)).sum(1)
    assert np.abs(fit_calibration(scores, classes).probabilities(scores) - truth).mean() < 0.01


def test_a_class_that_is_scored_backwards_gets_its_prevalence_and_spoils_no_other():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(300, 6))
    truth = 1 / (1 + np.exp(-(scores * [-1, 1, 1, 1, 1, 1] - [0, 2, 2, 2, 2, 2])))
    probabilities = fit_calibration(scores, (rng.random(truth.shape) < truth).astype(np.int8)).probabilities(scores)
    assert probabilities[:, 0].std() < 0.01
    assert np.abs(probabilities - truth)[:, 1:].mean() < 0.03


@given(seeds, st.integers(2, 40))
def test_calibration_keeps_the_order_and_cuts_where_youdens_index_is_greatest(seed, count):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(count, 5)).round(1)
    scores[:, 4] = 0.25
    useful, backwards, random = scores[:, 0] > 0, scores[:, 1] < 0, rng.random(count) < 0.3
    targets = np.stack([useful, backwards, random, np.zeros(count), random], 1).astype(np.int8)
    calibration = fit_calibration(scores, targets)
    probabilities = calibration.probabilities(scores)
    assert ((probabilities > 0) & (probabilities < 1)).all()
    for at in range(5):
        ranks = [np.unique(side[:, at], return_inverse=True)[1].tolist() for side in (scores, probabilities)]
        assert ranks[0] == ranks[1]
    decided = calibration.decide(probabilities)
    assert not decided[:, 3].any()
    for at, truth in ((0, useful), (2, random)):
        if 0 < truth.sum() < count and (best := np.subtract(*roc_curve(truth, scores[:, at])[1::-1]).max()) > 0:
            assert decided[truth, at].mean() - decided[~truth, at].mean() == pytest.approx(best)


@given(seeds)
def test_a_stratified_draw_takes_whole_groups_in_their_proportions(seed):
    kinds = np.random.default_rng(seed).permutation([0] * 5 + [1] * 95 + [2] * 900).repeat(2)
    groups, positive = [str(number // 2) for number in range(2000)], kinds[:, None] == [0, 1]
    drawn = draw_stratified(groups, positive, 2, (seed, 0))
    assert len(drawn) == 40 and set(drawn ^ 1) == set(drawn)
    assert np.bincount(kinds[drawn], minlength=3)[0] == 2
    assert 2 <= (kinds[drawn] == 1).sum() <= 6
    assert set(drawn) != set(draw_stratified(groups, positive, 2, (seed, 1)))


def test_draws_are_averaged_and_each_has_every_class(evaluate, model, labelled, capsys):
    results = evaluate("probe", model, labelled, "--fractions", 8, 100, "--draws", 3)
    draws = results["selection"]["labels_8"]["draws"]
    assert [each["not_learned"] for each in draws] == [[]] * 3
    assert results["protocol"]["fractions"]["labels_8"]["samples"] == 4
    assert results["metrics"]["labels_8/accuracy"] == pytest.approx(np.mean([each["score"] for each in draws]))
    assert "with 8% of the labels is the mean of 3 draws" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "saves"), [("ce", 3), ("ce", 9), ("supcon", 8)])
def test_an_interrupted_finetune_carries_on_to_the_same_result(
    model, labelled, tmp_path, monkeypatch, capsys, loss, saves
):
    def run(out, *more):
        flags = ["--fractions", "50", "100", "--steps", "5", "--batch_size", "8", "--loss", loss, "--lr", "0.003"]
        main(["finetune", str(model), str(labelled), *flags, "--out", str(tmp_path / out), *more])
        return {file.name: file.read_bytes() for file in (tmp_path / out).iterdir()}

    def save_and_stop(self, *arguments):
        save(self, *arguments)
        done.append(arguments[0])
        if len(done) == saves:
            raise KeyboardInterrupt

    unbroken, save, done = run("unbroken"), SavedWork.save, []
    monkeypatch.setattr(SavedWork, "is_due", lambda self: True)
    monkeypatch.setattr(SavedWork, "save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        run("broken")
    with pytest.raises(UserError, match="other settings"):
        run("broken", "--seed", "1")
    carried = run("broken")

    assert len(done) == 11  # each step once, and the first fraction's scores
    assert "Carrying on labels_" in capsys.readouterr().out
    assert carried.keys() == unbroken.keys()
    assert json.loads(carried["results.json"]) == json.loads(unbroken["results.json"])
    assert carried["predictions.csv"] == unbroken["predictions.csv"]


def test_a_failure_before_any_work_leaves_the_folder_free(model, labelled, tmp_path):
    with pytest.raises(UserError, match="has 4 layers"):
        main(["finetune", str(model), str(labelled), "--frozen_image_layers", "9", "--out", str(tmp_path)])
    assert not list(tmp_path.iterdir())
