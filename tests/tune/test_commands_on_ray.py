"""Both commands from end to end, on one Ray."""

import csv
import json
import os
import subprocess
import sys
import time
from statistics import fmean

import pytest

from infra import cluster
from infra.tracking.mirror import ID_TAG
from infra.tracking.store import Store
from trainer import run
from tune import compare, sweep_lambda

pytestmark = pytest.mark.ray

MOODY = "swept_losses:Moody"
MOODS = ["fine", "raises", "diverges", "dies", "backwards"]


@pytest.fixture(scope="module", autouse=True)
def ray(plugins_on_path):
    with cluster.connect():
        import ray

        yield ray


@pytest.fixture(scope="module")
def one_at_a_time(ray):
    """Flags that give a trial half of the CPUs and more, so that only one process imports torch."""
    return ["--cpus_per_worker", str(ray.cluster_resources()["CPU"] // 2 + 1)]


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_all_is_given_back(ray):
    wait_for(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 60)
    wait_for(lambda: all(group["state"] == "REMOVED" for group in ray.util.placement_group_table().values()), 60)


def read(file):
    return json.loads(file.read_text())


def in_mlflow(folder):
    """A study's parent run, and its children by their trials' numbers."""
    client, experiment = Store.from_environment().open()
    (parent,) = client.search_runs([experiment], f"tags.`{ID_TAG}` = '{read(folder / 'study.json')['id']}'")
    children = client.search_runs([experiment], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    return parent, {int(child.info.run_name.partition(":")[0]): child for child in children}


@pytest.fixture(scope="module")
def swept(ray, recipe, tmp_path_factory):
    """Nine trials, two at a time, of which each ends in its own way."""
    out = tmp_path_factory.mktemp("swept") / "sweep"
    flags = ["--losses", "reco", MOODY, "--lam", "0.3", "0.6", "1.0", "0.0", "--vary", "loss.options.mood", *MOODS]
    half = max(ray.cluster_resources()["CPU"] // 2, 1)
    sweep_lambda.main(["--config", recipe, "--out", str(out), "--stop_early", "--cpus_per_worker", str(half), *flags])
    return out


def test_a_sweep_outlasts_its_trials_and_gives_everything_back(swept, ray):
    trials = read(swept / "results.json")["trials"]
    moody = {trial["params"]["loss.options.mood"]: trial for trial in trials if trial["params"]["loss.name"] == MOODY}
    assert len(trials) == 9
    assert [moody[mood]["status"] for mood in MOODS] == ["complete", "failed", "diverged", "failed", "stopped"]
    assert [moody[mood]["score"] is None for mood in MOODS] == [False, True, True, True, False]
    assert 0 < moody["backwards"]["steps"] < moody["fine"]["steps"] == 27
    assert moody["raises"]["note"] == "RuntimeError: not today"
    assert "swept_losses.py" in (swept / f"trials/{moody['raises']['number']}/error.txt").read_text()
    assert "died" in moody["dies"]["note"]
    assert_all_is_given_back(ray)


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


def test_the_report_holds_its_three_figures_and_fetches_nothing(swept):
    report = (swept / "report.html").read_text()
    assert report.count('src="data:image/png') == report.count("src=") == 3
    assert "not today" in report
    assert "href=" not in report


def test_mlflow_has_a_parent_with_a_child_for_each_trial(swept):
    results = read(swept / "results.json")
    parent, children = in_mlflow(swept)
    assert parent.info.status == "FINISHED"
    assert parent.data.metrics["best/val/score"] == results["best"]["score"]
    for trial in results["trials"]:
        child = children[trial["number"]]
        assert child.data.tags["trial.status"] == trial["status"]
        assert child.data.metrics.get("val/score") == trial["score"]
        assert all(child.data.params[key] == str(value) for key, value in trial["params"].items())


@pytest.mark.thorough
def test_trials_with_two_workers_each_stop_fail_and_give_everything_back(ray, recipe, tmp_path):
    flags = ["--losses", MOODY, "--vary", "loss.options.mood", "fine", "backwards", "diverges", "--stop_early"]
    half = ray.cluster_resources()["CPU"] // 2
    sizes = ["--workers", "2", "--cpus_per_worker", str(half), "--steps", "630", "--log_every", "70"]
    results = sweep_lambda.main(["--config", recipe, "--out", str(tmp_path), *sizes, *flags])
    assert [trial["status"] for trial in results["trials"]] == ["complete", "stopped", "diverged"]
    assert_all_is_given_back(ray)


@pytest.mark.thorough
def test_a_killed_search_carries_on_and_repeats_no_finished_trial(ray, recipe, one_at_a_time, tmp_path, capsys):
    flags = ["--config", recipe, "--out", str(tmp_path), "--lam", "0.1", "2", "--trials", "7", *one_at_a_time]
    joined = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    with subprocess.Popen([sys.executable, "-m", "tune.sweep_lambda", *flags], env=joined) as driver:
        try:
            wait_for(lambda: (tmp_path / "trials/2/run.json").exists() or driver.poll() is not None)
        finally:
            driver.kill()
    before = read(tmp_path / "study.json")["trials"]
    logs = [tmp_path / f"trials/{trial['number']}/metrics.jsonl" for trial in before if trial["status"] != "running"]
    written = [log.stat().st_mtime_ns for log in logs]
    assert 2 <= len(logs) < 7

    results = sweep_lambda.main(flags)
    said = capsys.readouterr().out.splitlines()
    assert said[3].startswith(f"Trial {len(logs)} ")  # and nothing of Ray's before it
    assert [log.stat().st_mtime_ns for log in logs] == written
    assert [trial["params"] for trial in results["trials"][: len(before)]] == [trial["params"] for trial in before]
    assert len({trial["params"]["loss.lam"] for trial in results["trials"]}) == 7
    assert {trial["status"] for trial in results["trials"]} <= {"complete", "stopped"}
    assert sorted(in_mlflow(tmp_path)[1]) == list(range(7))

    assert sweep_lambda.main(flags) == results
    assert "is complete" in capsys.readouterr().out
    assert_all_is_given_back(ray)


def test_compare_pairs_a_sweep_s_winner_with_a_loss_by_seed(swept, recipe, one_at_a_time, tmp_path):
    flags = ["--losses", "infonce", str(swept / "best-reco.yaml"), "--seeds", "2", "--vary", "model.dim", "8", "16"]
    results = compare.main(["--config", recipe, "--out", str(tmp_path), *one_at_a_time, *flags])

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


def test_folds_test_every_sample_once_with_what_its_own_fold_chose(recipe, one_at_a_time, tmp_path):
    flags = ["--config", recipe, "--out", str(tmp_path), *one_at_a_time, "--steps", "9", "--losses", "infonce", "reco"]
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
