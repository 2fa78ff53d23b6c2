"""Which step model/ holds, and where its weights go."""

import pytest
import runs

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
    results, lines = run_job(Job(config), track=False), runs.log(tmp_path)
    kept = lines[1]
    assert results["kept_step"] == kept["step"] == 2
    assert results["metrics"]["val/score"] == pytest.approx(kept["val/score"])
    assert results["last"]["val/score"] == lines[-1]["val/score"]

    runs.assert_same_weights(tmp_path / "model", tmp_path / "best")
    defaults = load_model(tmp_path / "model").defaults
    assert (defaults.tau, defaults.bias) == (kept["tau"], kept["bias"]) != (lines[-1]["tau"], lines[-1]["bias"])
    assert f"| Training | {kept['step']} of 8 steps" in (tmp_path / "model" / "README.md").read_text()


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
    files = MirroredRun(folder)("FINISHED").files
    assert "results.json" in files and ("model" in files) == is_sent
