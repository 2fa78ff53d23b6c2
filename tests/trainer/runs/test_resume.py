import json
import multiprocessing
import os
import shutil
import signal

import pytest
import runs
import tiny

from infra.errors import Failure, Stopped, UserError
from trainer import train
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from trainer.losses import LOSSES
from trainer.runs.folder import RunFolder

# Dropout, batch norm and augmentation are all on. An epoch is 6 steps.
SETTINGS = {"steps": 20, "inputs.augment": "convirt", "val.every": 5, "cpus_per_worker": 1}
VARIANTS = ("infonce", "oc", "unireco")  # each has the same state as another loss


def finish(config):
    return run_job(Job(config), track=False)


def stop_after(config, step, number=signal.SIGTERM):
    """A signal during `step - 1` is obeyed at the end of `step`."""
    with pytest.raises(Stopped, match=f"saved at step {step} of"):
        run_job(Job(config), track=False, on_line=lambda line: line["step"] == step - 1 and signal.raise_signal(number))


@pytest.fixture(scope="module")
def unbroken(tiny_config, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    finish(tiny_config(SETTINGS, out=out))
    return out


@pytest.fixture
def stopped(tiny_config, tmp_path):
    """The Config of a run that has checkpoints at steps 4 and 7."""
    config = tiny_config(SETTINGS, out=tmp_path / "run", checkpoint_every=4)
    stop_after(config, 7)
    return config


def assert_same_run(run, unbroken):
    runs.assert_same_weights(run / "model", unbroken / "model")
    assert runs.log(run) == runs.log(unbroken)
    assert (run / "results.json").read_text() == (unbroken / "results.json").read_text()
    if (run / "best").exists() or (unbroken / "best").exists():
        runs.assert_same_weights(run / "best", unbroken / "best")


def test_stops_at_and_after_an_epochs_end_change_nothing(tiny_config, unbroken, tmp_path):
    config = tiny_config(SETTINGS, out=tmp_path / "run")
    for step, number in ((3, signal.SIGINT), (6, signal.SIGTERM), (9, signal.SIGINT)):
        stop_after(config, step, number)
    seen = []
    run_job(Job(config.changed({"loaders": 1})), track=False, on_line=lambda line: seen.append(line["step"]))
    assert seen == list(range(10, 21))
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.parametrize("loss", [pytest.param(n, marks=[pytest.mark.thorough] * (n in VARIANTS)) for n in LOSSES])
@pytest.mark.slow
def test_a_killed_run_ends_bit_for_bit_in_one_mlflow_run(loss, tiny_config, captioned, labelled, trained, tmp_path):
    config = tiny_config(SETTINGS | {"loss.name": loss}, data=[captioned, labelled], steps=10, checkpoint_every=4)
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["trainer", "mlflow", "timm", "transformers.models.bert.modeling_bert"])
    victim = processes.Process(
        target=runs.die_at_step_7, args=(config.changed({"out": tmp_path / "run"}), dict(os.environ))
    )
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL

    train(config.changed({"out": tmp_path / "run"}))
    finish(config.changed({"out": tmp_path / "unbroken"}))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    client, [run] = runs.in_mlflow(tmp_path / "run")
    assert run.info.status == "FINISHED"
    assert sorted(m.step for m in client.get_metric_history(run.info.run_id, "loss")) == list(range(1, 11))


def test_a_checkpoint_without_its_marker_does_not_count(stopped, unbroken, tmp_path, capsys):
    newest = tmp_path / "run" / "checkpoints" / "step-00000007"
    (newest / "checkpoint.json").unlink()
    (newest / "training.safetensors").write_bytes(b"half")
    with (tmp_path / "run" / "metrics.jsonl").open("a") as log:
        log.write('{"step": 8, "lo')
    finish(stopped)
    assert "Carrying on from step 4" in capsys.readouterr().out
    assert_same_run(tmp_path / "run", unbroken)
    assert sorted(folder.name[-2:] for folder in newest.parent.iterdir()) == ["16", "20"]


def test_a_run_and_its_data_can_move(stopped, unbroken, captioned, tmp_path):
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    finish(stopped.changed({"out": moved, "data": [shutil.copytree(captioned, tmp_path / "copy" / "captioned")]}))
    assert_same_run(moved, unbroken)


def test_a_changed_setting_or_data_set_is_refused_by_name(stopped, tmp_path):
    before = runs.log(tmp_path / "run")
    with pytest.raises(UserError, match=r"loss\.lam was 0\.6 and is now 0\.1"):
        Job(stopped.changed({"loss.lam": 0.1}))
    rebuilt = tiny.make_set(tmp_path / "captioned", captions=True, classes=False, sizes={"train": 40})
    with pytest.raises(UserError, match=r"data was captioned \(48 samples.*is now captioned \(40 samples"):
        Job(stopped.changed({"data": [rebuilt]}))
    assert runs.log(tmp_path / "run") == before


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-00000007/checkpoint.json"])
def test_a_later_format_is_refused(stopped, tmp_path, file):
    file = tmp_path / "run" / file
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="format version 99"):
        finish(stopped)


def test_a_worker_of_an_earlier_attempt_cannot_write(tiny_config, tmp_path):
    job = Job(tiny_config(out=tmp_path / "run", checkpoint_every=3))
    with pytest.raises(Failure, match="later attempt"):
        run_job(job, track=False, on_line=lambda line: line["step"] == 3 and RunFolder(tmp_path / "run").take_lease())
    assert job.saved_step() == 0
    assert len(runs.log(tmp_path / "run")) == 3


def test_max_minutes_saves_and_stops(tiny_config, tmp_path):
    job = Job(tiny_config(out=tmp_path / "run", max_minutes=1e-6))
    with pytest.raises(Stopped) as stop:
        run_job(job, track=False)
    assert (stop.value.exit_code, job.saved_step()) == (75, 1)
