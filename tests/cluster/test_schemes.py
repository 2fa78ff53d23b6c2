"""One suite for every storage scheme: a disk, a real S3 server, and an emulator of Google Cloud Storage."""

import os
import socket
import uuid

import pytest
import tiny
from cluster.checks import assert_same_run
from cluster.services import BUCKET, HOST
from layouts import picture

from infra import file_systems, lease
from infra.errors import Stopped, StorageError, UserError
from infra.storage import Location
from pipeline import DataSet, make_dataset
from trainer import embed, export
from trainer.launch.driver import run_job
from trainer.launch.job import Job


@pytest.fixture(params=["local", "s3", "gs"])
def scheme(request):
    if request.param != "local":
        request.getfixturevalue(request.param)
    return request.param


@pytest.fixture
def folder(scheme, tmp_path):
    """A folder that is not there yet."""
    return Location(tmp_path if scheme == "local" else f"{scheme}://{BUCKET}") / uuid.uuid4().hex


def copy(source, target):
    for name in Location(source).files():
        (target / name).write_bytes((source / name).read_bytes())
    return target


def test_what_is_written_is_read(folder, tmp_path):
    large = os.urandom(12 << 20)  # goes up in parts
    for name, data in {"a/b c+é%20.gz": b"odd", "a/deep/large": large, "empty": b""}.items():
        (folder / name).write_bytes(data)
        assert (folder / name).read_bytes() == data and (folder / name).size() == len(data)
    assert folder.files() == {"a/b c+é%20.gz": 3, "a/deep/large": len(large), "empty": 0}
    assert (folder / "a/deep/large").read_range(11 << 20, 9) == large[11 << 20 :][:9]
    with (folder / "a").local_folder() as local:
        assert (local / "deep/large").read_bytes() == large
    (folder / "a/deep/large").remove()


def test_a_folder_is_seen_though_nothing_marks_it(folder):
    for name in ("a/b/c/deep", "a/file", "a.txt", "ab/file"):
        (folder / name).write_text("x")
    assert [child.name for child in folder.children()] == ["a", "a.txt", "ab"]
    assert [(child.name, child.is_dir()) for child in (folder / "a").children()] == [("b", True), ("file", False)]
    assert folder in folder.parent.children()
    assert folder.files(recursive=False) == {"a.txt": 1}


def test_an_empty_folder_that_another_program_made_is_seen_and_removed(folder):
    system, path = (folder / "made/empty").arrow()
    system.create_dir(path)
    assert folder.children() == [folder / "made"] and (folder / "made").children() == [folder / "made/empty"]
    assert folder.files() == {}
    (folder / "made").remove()
    assert folder.children() == []


def test_what_is_missing_is_not_confused_with_a_longer_name(folder):
    (folder / "step-10/file").write_text("x")
    missing = folder / "step-1"
    assert not missing.exists() and missing.children() == [] and missing.files() == {}
    for read in (missing.read_bytes, missing.size):
        with pytest.raises(FileNotFoundError):
            read()
    missing.remove()
    assert folder.files() == {"step-10/file": 1}


def test_removing_takes_a_folder_whole_and_nothing_beside_it(folder):
    for name in ("a/b/deep", "a/file", "a.txt", "ab/file"):
        (folder / name).write_text("x")
    for _ in range(2):
        (folder / "a").remove()
    assert folder.children() == [folder / "a.txt", folder / "ab"]


def test_a_write_that_fails_leaves_the_old_file(folder):
    (folder / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), (folder / "file").writing() as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert (folder / "file").read_text() == "old" and list(folder.files()) == ["file"]


@pytest.mark.parametrize("scheme", ["s3", "gs"], indirect=True)
def test_a_store_that_stays_away_is_a_failure_and_not_a_missing_file(folder, monkeypatch):
    monkeypatch.setattr(file_systems, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(file_systems, "SECONDS_A_REQUEST", 1)
    with socket.socket() as down:
        down.bind((HOST, 0))
        for name in ("AWS_ENDPOINT_URL_S3", file_systems.GCS_EMULATOR):
            monkeypatch.setenv(name, f"http://{HOST}:{down.getsockname()[1]}")
        for action in (folder.exists, folder.children, lambda: folder.write_text("x")):
            with pytest.raises(StorageError, match=folder.name):
                action()


def test_a_bucket_that_does_not_exist_is_named_at_once(gs):
    """Not on S3: SeaweedFS makes the bucket."""
    file = Location("gs://no-such-bucket/run/file")
    assert not file.exists()
    with pytest.raises(UserError, match="no-such-bucket"):
        file.write_text("x")


def test_a_lease_keeps_out_a_second_command_and_that_of_a_lost_machine_expires(folder, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
    with lease.lease(folder), pytest.raises(lease.InUse), lease.lease(folder):
        pass
    assert not folder.files()

    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.3)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 4)  # so that the file is not rewritten as it is read below
    lost = folder / (f"{lease.PREFIX}.0123" if folder.is_remote else lease.PREFIX)
    lost.write_json({"host": "elsewhere", "pid": 1, "table": "another boot"})
    with lease.lease(folder):
        assert [(folder / name).read_json()["pid"] for name in folder.files()] == [os.getpid()]


def test_an_export_and_embeddings_are_moved_into_place_whole(folder, trained, captioned, capsys):
    for _ in range(2):
        export.main([str(trained / "model"), (folder / "export").uri, "--to", "timm"])
        embed.main([str(trained / "model"), str(captioned), (folder / "rows").uri, "--split", "val", "--local"])
    assert capsys.readouterr().out.count("is complete") == 2
    assert list((folder / "export").files()) == ["config.json", "export.json", "model.safetensors"]
    assert not [name for name in (folder / "rows").files() if "/" in name]


def test_sharding_gives_the_same_data_set(folder, tmp_path):
    raw = tiny.write_folder(tmp_path / "raw", captions=False, classes=True, sizes={"train": 6})
    make_dataset("folder", copy(raw, folder / "raw"), folder / "set", local=True)
    assert DataSet(folder / "set").fingerprint == make_dataset("folder", raw, tmp_path / "set", local=True).fingerprint


@pytest.mark.parametrize("command", ["shard", "train", "embed"])
def test_a_command_refuses_a_folder_whose_files_all_lie_deeper(command, folder, tiny_config, captioned, trained):
    (folder / "thesis/draft/one.docx").write_text("mine")
    commands = {
        "shard": lambda: make_dataset("webdataset", captioned / "shards", folder, local=True),
        "train": lambda: run_job(Job(tiny_config(out=folder)), track=False),
        "embed": lambda: embed.main([str(trained / "model"), str(captioned), str(folder), "--local"]),
    }
    with pytest.raises(UserError, match="thesis"):
        commands[command]()
    assert folder.files() == {"thesis/draft/one.docx": 4}


@pytest.fixture(scope="module")
def unbroken(tiny_config, tmp_path_factory):
    return run_job(Job(tiny_config(steps=8, out=tmp_path_factory.mktemp("unbroken"))), track=False)["out"]


@pytest.mark.slow
def test_a_stopped_run_carries_on_and_prunes_its_checkpoints(folder, tiny_config, captioned, unbroken, capsys):
    data = copy(captioned, folder / captioned.name)
    config = tiny_config(data=[data], steps=8, checkpoint_every=2, out=folder / "run")
    with pytest.raises(Stopped):
        run_job(Job(config.changed({"max_minutes": 1e-9})), track=False)
    steps = []
    run_job(Job(config), track=False, on_line=lambda line: steps.append(line["step"]))
    assert steps == list(range(2, 9))
    assert_same_run(folder / "run", unbroken)
    kept = {name.partition("/")[0] for name in (folder / "run/checkpoints").files()}
    assert kept == {"step-00000006", "step-00000008"}


@pytest.mark.parametrize(
    ("variable", "logged_in", "machine", "found"),
    [
        (None, False, "ThinkPad", False),
        (None, False, None, False),
        (None, False, "Google Compute Engine", True),
        (None, True, None, True),
        ("GOOGLE_APPLICATION_CREDENTIALS", False, None, True),
        ("GCE_METADATA_ROOT", False, None, True),
    ],
)
def test_gs_looks_for_credentials_only_where_there_are_some(variable, logged_in, machine, found, tmp_path, monkeypatch):
    """Only the choice is tested: the client that it leads to would contact Google."""
    for name in (file_systems.GCS_EMULATOR, "GOOGLE_APPLICATION_CREDENTIALS", "GCE_METADATA_ROOT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(file_systems, "PRODUCT_NAME", tmp_path / "product_name")
    monkeypatch.setattr(file_systems.fs, "GcsFileSystem", dict)
    if variable:
        monkeypatch.setenv(variable, __file__)
    if logged_in:
        Location(file_systems.GCLOUD_LOGIN).write_text("{}")
    if machine:
        file_systems.PRODUCT_NAME.write_text(machine)
    assert file_systems.gcs_client()["anonymous"] is not found


def test_a_key_file_that_is_missing_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv(file_systems.KEY_FILE, str(tmp_path / "key.json"))
    with pytest.raises(UserError, match="names no file"):
        file_systems.has_gcs_credentials()


def test_sharding_carries_on_with_a_source_that_changed_to_the_same_size(folder, monkeypatch, capsys):
    def shard(out):
        return make_dataset("folder", folder / "raw", folder / out, local=True, shard_size=1, val=0, test=0)

    for name in ("cat/0.bmp", "cat/1.bmp", "dog/0.bmp"):
        (folder / "raw" / name).write_bytes(picture(name, kind="BMP"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("pipeline.sharding.output.finish", lambda *_: 1 / 0)
        shard("half")
    (folder / "raw/cat/0.bmp").write_bytes(picture("blacked out", kind="BMP"))
    assert shard("half").fingerprint == shard("clean").fingerprint
    assert "2 of 3 batches were already decoded" in capsys.readouterr().out
