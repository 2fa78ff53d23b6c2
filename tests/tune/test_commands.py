"""Both commands from end to end, with --local."""

import csv
import signal
from statistics import fmean

import pytest
from simulated_cuda.card import card
from studies import in_mlflow, read

from infra.cluster import on_ray
from infra.errors import Stopped
from trainer import run
from trainer.runs.folder import RunFolder
from tune import compare, sweep_lambda
from tune.study.coordinator import Coordinator

MOODY = "swept_losses:Moody"
MOODS = ["fine", "raises", "diverges", "backwards"]


@pytest.fixture(scope="module", autouse=True)
def no_ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(on_ray, "connect", lambda: pytest.fail("Ray was started"))
        yield


@pytest.fixture(scope="module")
def swept(no_ray, plugins_on_path, recipe, tmp_path_factory):
    """Six trials, which end in every way that leaves the process alive."""
    out = tmp_path_factory.mktemp("swept") / "sweep"
    flags = ["--losses", "reco", MOODY, "--lam", "0.3", "0.6", "--vary", "loss.options.mood", *MOODS]
    sweep_lambda.main(["--config", recipe, "--out", str(out), "--stop_early", "--local", "--log_model", "true", *flags])
    return out


def test_a_sweep_outlasts_its_trials(swept):
    trials = [trial for trial in read(swept / "results.json")["trials"] if trial["params"]["loss.name"] == MOODY]
    assert [trial["status"] for trial in trials] == ["complete", "failed", "diverged", "stopped"]
    assert [trial["score"] is None for trial in trials] == [False, True, True, False]
    fine, raises, _, backwards = trials
    assert 0 < backwards["steps"] < fine["steps"] == 27
    assert raises["note"] == "RuntimeError: not today"
    assert "swept_losses.py" in (swept / f"trials/{raises['number']}/error.txt").read_text()


def test_a_signal_stops_the_whole_sweep_and_is_not_taken_for_a_poor_score(recipe, tmp_path, monkeypatch, capsys):
    flags = ["--config", recipe, "--out", str(tmp_path), "--local", "--stop_early", "--lam", "0.3", "0.6"]
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="after 0 of 2 trials"):
        patch.setattr(Coordinator, "judge", lambda *_: signal.raise_signal(signal.SIGTERM))
        sweep_lambda.main(flags)
    assert [trial["status"] for trial in read(tmp_path / "study.json")["trials"]] == ["running"]
    assert list((tmp_path / "trials/0/checkpoints").iterdir())

    first, _ = sweep_lambda.main(flags)["trials"]
    assert (first["status"], first["steps"]) == ("complete", 27)
    assert "Training reco" not in capsys.readouterr().out


def test_a_trial_keeps_to_its_share_of_a_gpu(simulated, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(card, "fraction", 1.0)  # so that it is put back
    flags = ["--config", recipe, "--local", "--gpus_per_worker", "0.25", "--steps", "2", "--precision", "fp32"]
    sweep_lambda.main([*flags, "--lam", "0.3", "--loaders", "0", "--out", str(tmp_path)])
    assert RunFolder(tmp_path / "trials/0").config().gpus_per_worker == card.fraction == 0.25


def test_only_the_best_of_each_loss_keeps_weights(swept):
    holders = {file.relative_to(swept).parts[1] for file in swept.rglob("*.safetensors")}
    assert len(holders) == 2
    assert str(read(swept / "results.json")["best"]["number"]) in holders
    assert not list(swept.rglob("checkpoints"))
    assert not (swept / ".ray").exists()


def test_best_yaml_scores_what_the_sweep_said(swept, tmp_path):
    results = read(swept / "results.json")
    assert results["best"]["score"] == max(t["score"] for t in results["trials"] if t["status"] == "complete")
    run.main(["--config", str(swept / "best.yaml"), "--local", "--out", str(tmp_path)])
    assert read(tmp_path / "results.json")["metrics"]["val/score"] == pytest.approx(results["best"]["score"])


def test_the_report_has_a_plot_for_each_key_each_loss_and_each_histogram(swept, browser):
    assert (swept / "report.html").read_text().count('src="data:image/png') == 2 + 2 + 4
    assert "not today" in browser.check(swept / "report.html")


def test_mlflow_has_a_parent_with_a_child_for_each_trial(swept):
    results = read(swept / "results.json")
    parent, children = in_mlflow(swept)
    assert parent.info.status == "FINISHED"
    assert parent.data.metrics["best/val/score"] == results["best"]["score"]
    assert [each.dataset.name for each in parent.inputs.dataset_inputs] == ["captioned"]
    assert len(parent.outputs.model_outputs) == 1 and not any(each.outputs.model_outputs for each in children.values())
    for trial in results["trials"]:
        child = children[trial["number"]]
        assert child.data.tags["trial.status"] == trial["status"]
        assert child.data.metrics.get("val/score") == trial["score"]
        assert all(child.data.params[key] == str(value) for key, value in trial["params"].items())


def test_compare_pairs_a_sweep_s_winner_with_a_loss_by_seed(swept, recipe, browser, tmp_path):
    flags = ["--losses", "infonce", str(swept / "best-reco.yaml"), "--seeds", "2", "--vary", "model.dim", "8", "16"]
    results = compare.main(["--config", recipe, "--out", str(tmp_path), "--local", *flags])

    def scores(loss, dim):
        chosen = {"loss.name": loss, "model.dim": dim}.items()
        return [trial["score"] for trial in results["trials"] if chosen <= trial["params"].items()]

    with (tmp_path / "table.csv").open() as file:
        lines = [line for line in csv.DictReader(file) if line["metric"] == "score"]
    assert [line["split"] for line in lines] == ["val", "test"] * 4
    last = lines[-2]
    assert (last["loss"], last["against"], last["pairs"]) == ("best-reco", "infonce, τ 0.07, model.dim 16", "2")
    assert float(last["difference"]) == pytest.approx(fmean(scores("reco", 16)) - fmean(scores("infonce", 16)))
    assert all("test/score" in child.data.metrics for child in in_mlflow(tmp_path)[1].values())
    assert "Mean recall on captioned (test)" in browser.check(tmp_path / "report.html")


def test_folds_test_every_sample_once_with_what_its_own_fold_chose(recipe, tmp_path):
    flags = ["--config", recipe, "--out", str(tmp_path), "--local", "--steps", "9", "--losses", "infonce", "reco"]
    flags += ["--folds", "2", "--seeds", "2", "--loss.tau", "0.1", "--lam", "0", "0.3"]
    results = compare.main(flags)
    trials = [trial for trial in results["trials"] if trial["params"]["loss.name"] == "reco"]
    assert [trial["status"] for trial in results["trials"]] == ["complete"] * 10

    recalls = []
    for fold in ("1/2", "2/2"):
        *tried, repeat = (trial for trial in trials if trial["params"]["fold"] == fold)
        winner = max(tried, key=lambda trial: trial["score"])
        assert repeat["params"] == winner["params"] | {"seed": 1}
        tested = [read(tmp_path / f"trials/{trial['number']}/resampled.json") for trial in (winner, repeat)]
        recalls += [own["draws"]["captioned/test/mean_recall"][0] for own in tested]
    assert results["rows"][1]["metrics"]["captioned/test/mean_recall"]["mean"] == pytest.approx(fmean(recalls))
    assert "Chance on the 72 samples tested" in (tmp_path / "table.md").read_text()
    assert compare.main(flags) == results
