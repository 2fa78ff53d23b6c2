"""Failures that need no Ray. After each, the run must equal one that nothing disturbed."""

import shutil
import sys
import threading
import time
from pathlib import Path

import pytest
import yaml
from cluster.checks import assert_mirrored, assert_same_run, in_mlflow
from cluster.nodes import CHECKOUT
from cluster.services import SECRET, Process, wait_for

from infra.errors import Stopped, StorageError, UserError
from infra.storage import PARTIAL, Location
from infra.tracking import mirror, store
from pipeline.dataset.shard_cache import shard_cache
from trainer import run
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from trainer.runs.checkpoints import Checkpoints


@pytest.fixture(scope="module")
def config(tiny_config):
    """Two epochs, with dropout and batch norm."""
    return lambda **changes: tiny_config(steps=12, checkpoint_every=4, cpus_per_worker=1, **changes)


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    return train(config(out=tmp_path_factory.mktemp("unbroken")))["out"]


@pytest.fixture(autouse=True)
def eager_mirror(monkeypatch):
    monkeypatch.setattr(mirror, "SECONDS_BETWEEN_PASSES", 0.1)


def train(config, at=None, track=False):
    """`at` has something to do after some steps."""
    return run_job(Job(config), track=track, on_line=lambda line: (at or {}).get(line["step"], lambda: None)())


def saved_step(out):
    return Checkpoints(Location(out) / "checkpoints").latest()


def as_flags(config, folder):
    (folder / "config.yaml").write_text(yaml.safe_dump(config.to_dict()))
    return ["--config", str(folder / "config.yaml")]


def test_the_driver_is_killed_during_a_checkpoint(config, unbroken, s3, bucket, mlflow, tmp_path):
    flags = as_flags(config(out=bucket), tmp_path)
    s3.stalled = "step-00000008/training.safetensors"
    with Process([sys.executable, "-m", "trainer.run", *flags], tmp_path / "log", cwd=CHECKOUT) as driver:
        wait_for(lambda: s3.held, driver)
    s3.stalled = None
    assert (bucket / "checkpoints/step-00000008/model.safetensors").exists() and saved_step(bucket) == 4

    run.main(flags)
    assert_same_run(bucket, unbroken)
    assert_mirrored(mlflow.client, bucket)
    assert [child.name for child in (bucket / "checkpoints").children()] == ["step-00000008", "step-00000012"]


def test_the_disk_fills_during_a_checkpoint(config, unbroken, with_own_disk, tmp_path):
    (tmp_path / "disk").mkdir()
    with Process([*with_own_disk(tmp_path / "disk"), "sleep", 600], tmp_path / "log") as owner:
        disk = Path(f"/proc/{owner.popen.pid}/root{tmp_path}/disk")
        wait_for(lambda: shutil.disk_usage(disk).total < 1e8, owner)
        out = Location(disk / "run")

        def leave_room_for_half_a_checkpoint():
            wait_for(lambda: saved_step(out) == 4)
            room = sum((out / "checkpoints").files().values()) // 2
            (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - room))

        with pytest.raises(StorageError, match=r"step-00000008/.*No space left"):
            train(config(out=out), {7: leave_room_for_half_a_checkpoint})
        assert saved_step(out) == 4 and not [name for name in out.files() if name.endswith(PARTIAL)]

        (disk / "ballast").unlink()
        train(config(out=out))
        assert_same_run(out, unbroken)


def test_mlflow_is_down_throughout_and_the_same_command_fills_it_in(config, unbroken, mlflow, tmp_path, capsys):
    flags = as_flags(config(out=tmp_path / "run"), tmp_path)
    mlflow.is_cut = True
    run.main(flags)
    said = "".join(capsys.readouterr())
    assert said.count("is not up to date") == 1 and SECRET not in said
    assert_same_run(tmp_path / "run", unbroken)
    assert not in_mlflow(mlflow.client, tmp_path / "run")

    mlflow.is_cut = False
    run.main(flags)
    assert_mirrored(mlflow.client, tmp_path / "run")


def test_mlflow_goes_away_midway_and_catches_up_by_itself(config, unbroken, mlflow, tmp_path):
    def go_away():
        wait_for(lambda: any(found.data.metrics.get("step") == 3 for found in in_mlflow(mlflow.client, tmp_path)))
        mlflow.is_cut = True

    def come_back():
        wait_for(lambda: mlflow.dropped)
        mlflow.is_cut = False

    train(config(out=tmp_path), {3: go_away, 9: come_back}, track=True)
    assert_same_run(tmp_path, unbroken)
    assert_mirrored(mlflow.client, tmp_path)


def test_no_step_waits_for_an_mlflow_that_hangs(config, unbroken, mlflow, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
    mlflow.stalled = "log-batch"

    def answer_at_last():
        assert len(mlflow.held) == 1  # one request has been open since the first step
        mlflow.stalled = None

    train(config(out=tmp_path), {1: lambda: wait_for(lambda: mlflow.held), 12: answer_at_last}, track=True)
    assert_same_run(tmp_path, unbroken)
    assert_mirrored(mlflow.client, tmp_path)


def test_an_upload_may_take_longer_than_other_requests(mlflow, tmp_path, monkeypatch):
    monkeypatch.setitem(store.IMPATIENT, store.TIMEOUT, "3")
    monkeypatch.setenv(store.TIMEOUT, "3")
    (tmp_path / "weights").write_text("x")
    ended = mirror.Run(tmp_path.name, "slow", status="FINISHED", files=[Location(tmp_path / "weights")])
    mlflow.stalled = "PUT .*/weights"
    with mirror.Mirror(lambda: [ended]) as mirrored:
        wait_for(lambda: mlflow.held)
        time.sleep(3.5)
        mlflow.stalled = None
    assert mirrored.complete and len(mlflow.held) == 1


def test_a_database_with_no_server_keeps_its_files_in_the_shared_home(database, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "direct")
    monkeypatch.setenv("UNIRECO_HOME", bucket.uri)
    (tmp_path / "weights").write_text("x")
    ended = mirror.Run("id", "direct", status="FINISHED", files=[Location(tmp_path / "weights")])
    with mirror.Mirror(lambda: [ended]) as mirrored:
        pass
    (name,) = (bucket / "artifacts").files()
    assert mirrored.complete and name.endswith("/weights")


def test_s3_goes_away_for_a_while(config, unbroken, s3, bucket, upload, captioned):
    def go_away():
        s3.is_cut = True
        threading.Timer(8, setattr, [s3, "is_cut", False]).start()  # longer than the S3 client's own retries
        for copy in shard_cache().folder.glob("*.tar"):
            copy.unlink()

    train(config(data=[upload(captioned)], out=bucket / "run"), {4: go_away})
    assert s3.dropped
    assert_same_run(bucket / "run", unbroken)


def test_shards_damaged_in_the_cache_are_fetched_again(config, unbroken, upload, captioned, tmp_path):
    damaged = []

    def damage():
        for copy in shard_cache().folder.glob("*.tar"):
            copy.write_bytes(copy.read_bytes().replace(b"red", b"rex").replace(b"blue", b"glue"))
            damaged.append(copy)

    train(config(data=[upload(captioned)], out=tmp_path / "run"), {6: damage})
    assert len(damaged) >= 5
    assert_same_run(tmp_path / "run", unbroken)


def test_a_shard_damaged_in_the_store_is_named_and_never_trained_on(config, unbroken, upload, captioned, tmp_path):
    data = upload(captioned)
    shard = data / "shards/train-000002.tar"
    whole = shard.read_bytes()
    shard.write_bytes(whole.replace(b"number", b"lumber"))
    with pytest.raises(UserError, match=f"{shard} is damaged"):
        train(config(data=[data], out=tmp_path / "run"))

    shard.write_bytes(whole)
    train(config(data=[data], out=tmp_path / "run"))
    assert_same_run(tmp_path / "run", unbroken)


def test_a_node_with_no_internet_and_a_time_limit(config, unbroken, mlflow, tmp_path, monkeypatch):
    flags = as_flags(config(out=tmp_path / "run"), tmp_path)
    run.main([*flags, "--prepare"])
    assert not (tmp_path / "run").exists()

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="--prepare on a machine that has internet"):
        run.main([*flags, "--model.text", "never/prepared"])
    for step in (1, 2):
        with pytest.raises(Stopped) as stop:
            run.main([*flags, "--max_minutes", "1e-6"])
        assert stop.value.exit_code == 75 and saved_step(tmp_path / "run") == step
    run.main(flags)
    assert_same_run(tmp_path / "run", unbroken)
    assert_mirrored(mlflow.client, tmp_path / "run")
