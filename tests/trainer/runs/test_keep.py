"""Which step model/ holds, and where its weights go."""

import pytest
import runs
import torch

from infra.errors import Stopped
from trainer import load_model
from trainer.auto.command import run
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from trainer.launch.mlflow_run import MirroredRun
from trainer.runs.folder import RunFolder

WRECKING = {"steps": 8, "optim.lr": 1.0, "optim.warmup": 0, "keep": "best"}
# Among two samples every validation scores 100, and of equal scores the first is the best.
FIRST_IS_BEST = {"val.every": 2, "val.max_samples": 2, "val.metric": "captioned/val/text_to_image/recall_5"}


@pytest.mark.parametrize("lora", [0, 2])
def test_the_model_is_the_best_step_with_its_own_temperature_and_bias(tiny_config, tmp_path, lora):
    keys = FIRST_IS_BEST | {"keep": "best", "loss.name": "sigmoid", "model.lora": lora}
    config = tiny_config(keys, steps=8, out=tmp_path)

    def stop_near_the_end(line):
        if line["step"] == 7:
            raise Stopped

    with pytest.raises(Stopped):  # so that the best model comes from the disk
        run_job(Job(config.changed({"checkpoint_every": 6})), track=False, on_line=stop_near_the_end)
    best = runs.weights(tmp_path / "best")
    results, lines = run_job(Job(config), track=False), runs.log(tmp_path)
    kept = lines[1]
    assert results["kept_step"] == kept["step"] == 2
    assert results["metrics"]["val/score"] == pytest.approx(kept["val/score"])
    assert results["last"]["val/score"] == lines[-1]["val/score"]

    torch.testing.assert_close(runs.weights(tmp_path / "model"), best, atol=0, rtol=0)
    assert [file.parent.name for file in tmp_path.rglob("model.safetensors")] == ["model"]
    defaults = load_model(tmp_path / "model").defaults
    assert (defaults.tau, defaults.bias) == (kept["tau"], kept["bias"]) != (lines[-1]["tau"], lines[-1]["bias"])
    assert f"| Training | {kept['step']} of 8 steps" in (tmp_path / "model" / "README.md").read_text()

    run_job(Job(config.changed({"out": tmp_path / "unbroken"})), track=False)  # its best model never reaches the disk
    runs.assert_same_weights(tmp_path / "unbroken/model", tmp_path / "model", 1e-6)
    assert load_model(tmp_path / "unbroken/model").defaults == defaults


def test_a_run_that_only_harms_its_start_keeps_the_start(trained, tiny_config, tmp_path, capsys):
    keys = {"model.init": str(trained / "model")}
    run(tiny_config(WRECKING | keys, out=tmp_path).layers)
    runs.assert_same_weights(tmp_path / "model", trained / "model")
    assert load_model(tmp_path / "model").defaults == load_model(trained / "model").defaults
    printed = capsys.readouterr()
    assert "No step validated better" in printed.out and "worse" not in printed.err


@pytest.mark.parametrize(
    ("uri", "log_model", "is_sent"),
    [
        ("sqlite:///mlflow.db", None, True),
        ("sqlite:///mlflow.db", False, False),
        ("http://127.0.0.1:5000", None, False),
        ("postgresql://127.0.0.1/mlflow", None, False),
        ("http://127.0.0.1:5000", True, True),
    ],
)
def test_weights_go_to_a_server_only_when_asked(trained, uri, log_model, is_sent, monkeypatch):
    folder = RunFolder(trained)
    config = folder.config().changed({"log_model": log_model})
    monkeypatch.setattr(folder, "config", lambda: config)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert bool(MirroredRun(folder)("FINISHED").model) == is_sent


def test_a_data_set_that_only_validates_is_an_input_too(tiny_config, labelled, tmp_path):
    run_job(Job(tiny_config({"val.data": [labelled]}, steps=1, out=tmp_path)), track=False)
    inputs = [(each.name, each.context, each.samples) for each in MirroredRun(RunFolder(tmp_path))("RUNNING").inputs]
    assert inputs == [("captioned", "training", 48), ("labelled", "validation", 12)]
