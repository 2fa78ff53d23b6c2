"""What a finished run leaves, on disk and in MLflow."""

import json
import shutil

import pytest
import runs
import tiny
import yaml

from trainer import Config, load_model, train
from trainer.config import OptimConfig
from trainer.encoding.features import FeatureCache
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from trainer.launch.progress import ProgressPrinter
from trainer.training.optimizer import schedule

CURVES = {"loss", "tau", "cosine/positive", "cosine/negative", "gradient_norm", "lr", "samples_per_second", "data_wait"}


def test_a_run_learns_from_captions_and_labels_at_once(trained):
    results = json.loads((trained / "results.json").read_text())
    scores = results["metrics"]
    recall, accuracy = scores["captioned/val/mean_recall"], scores["labelled/val/zero_shot/accuracy"]
    assert (results["format"], results["steps"]) == (2, 60)
    assert scores["val/score"] == pytest.approx((recall + accuracy) / 2)
    assert recall > 60  # chance is 44
    assert accuracy > 70  # chance is 25

    model = load_model(trained / "model")
    cosines = (
        model.embed_images([tiny.draw(c, "square", 1) for c in tiny.COLOURS]) @ model.embed_texts(["a blue square"]).T
    )
    assert list(tiny.COLOURS)[cosines.argmax()] == "blue"


def test_mlflow_has_the_settings_data_curves_scores_and_model(trained, captioned):
    client, [run] = runs.in_mlflow(trained)
    history = client.get_metric_history(run.info.run_id, "loss")
    assert run.info.status == "FINISHED"
    assert run.data.params["loss.name"] == "unicl"
    assert run.data.params["data.0.fingerprint"] == json.loads((captioned / "manifest.json").read_text())["fingerprint"]
    assert CURVES | {"val/score"} <= set(run.data.metrics)
    first, second, *_ = sorted(run.data.metrics.items())  # the order of MLflow's charts
    assert (first[1], second[1]) == (run.data.metrics["loss"], run.data.metrics["val/score"])
    assert sorted((m.step, m.value) for m in history) == [(line["step"], line["loss"]) for line in runs.log(trained)]
    files = {file.path for file in client.list_artifacts(run.info.run_id)} - {"evaluations"}  # of other tests
    assert files == {"config.yaml", "metrics.jsonl", "results.json"}  # the weights are in the logged model alone
    [output] = client.get_run(run.info.run_id).outputs.model_outputs
    assert client.get_logged_model(output.model_id).status == "READY"
    inputs = {each.dataset.name: each for each in run.inputs.dataset_inputs}
    assert inputs.keys() == {"captioned", "labelled"} and inputs["captioned"].tags[0].value == "training"
    assert run.data.params["data.0.fingerprint"].startswith(inputs["captioned"].dataset.digest)


def test_the_model_folder_names_no_local_path(trained, tmp_path_factory):
    for file in (trained / "model").iterdir():
        assert str(tmp_path_factory.getbasetemp()).encode() not in file.read_bytes(), file.name


def test_config_yaml_makes_the_same_run_again(trained, tmp_path, capsys):
    copy = shutil.copytree(trained, tmp_path / "run")
    results = train(Config(**yaml.safe_load((copy / "config.yaml").read_text()) | {"out": copy}))
    assert results["steps"] == 60
    assert "is complete" in capsys.readouterr().out


def test_best_is_the_model_at_the_best_validation(tiny_config, tmp_path):
    # Warm-up takes the whole run, up to a rate that wrecks the model.
    changes = {"optim.lr": 1.0, "optim.warmup": 1, "val.every": 1, "checkpoint_every": 1}
    job, kept = Job(tiny_config(changes, steps=8, out=tmp_path / "run")), {}
    run_job(job, track=False, on_line=lambda line: kept.update({line["step"]: line["val/score"]}))
    best = json.loads((tmp_path / "run" / "results.json").read_text())["best"]
    assert (best["step"], best["score"]) == max(kept.items(), key=lambda item: item[1])
    assert best["step"] < 8

    scores = job.validator.score(FeatureCache(load_model(tmp_path / "run" / "best"), keep=False, precision="fp32"))
    assert scores["val/score"] == pytest.approx(best["score"])


def test_training_never_reads_the_test_split(tiny_config, captioned, tmp_path):
    copy = shutil.copytree(captioned, tmp_path / "set")
    for shard in (copy / "shards").glob("test-*.tar"):
        shard.write_bytes(bytes(shard.stat().st_size))
    assert run_job(Job(tiny_config(data=[copy], out=tmp_path / "run")), track=False)["metrics"]["val/score"] > 0


def test_the_rate_rises_and_then_falls_along_a_cosine():
    shares = [schedule(OptimConfig(warmup=0.2), step, 10) for step in range(1, 11)]
    assert shares == pytest.approx([0.5, 1, 1, 0.962, 0.854, 0.691, 0.5, 0.309, 0.146, 0.038], abs=1e-3)


def test_a_collapse_is_warned_of_once(tiny_config, tmp_path, capsys):
    watch = ProgressPrinter(Job(tiny_config(out=tmp_path / "run")), lambda done, note: None)
    watch({"step": 3, "lam": 0.6, "cosine/negatives_above_zero": 0.3, "cosine/positive": 0.4})
    assert not capsys.readouterr().err
    for step in (4, 5):
        watch({"step": step, "lam": 0.6, "cosine/negatives_above_zero": 0.0, "cosine/positive": -0.2})
    assert capsys.readouterr().err.count("below zero") == 1
