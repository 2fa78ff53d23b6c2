"""A failure of the storage is reported as one, and never as damage, a missing file or a wrong name."""

import errno
import os
import shutil
import sys

import layouts
import pytest

from infra import cli, file_systems
from infra.checksums import read_sealed
from infra.errors import StorageError
from infra.storage import Location
from pipeline import DataSet, make_dataset
from trainer.evaluation.leaks import training_sets
from trainer.model import hub
from trainer.runs import lineage
from trainer.runs.folder import RunFolder


@pytest.fixture(params=[errno.EIO, errno.EACCES], ids=["a failing disk", "a refusal"])
def unreadable(request, monkeypatch):
    """`unreadable(ending)` makes each file whose name ends so fail when it is opened."""
    real = file_systems.file_system("file", os.getpid())

    class Failing:
        def __init__(self, ending):
            self.ending = ending

        def __getattr__(self, name):
            return getattr(real, name)

        def open_input_file(self, path):
            if path.endswith(self.ending):
                raise OSError(request.param, os.strerror(request.param))
            return real.open_input_file(path)

    return lambda ending: monkeypatch.setattr(file_systems, "file_system", lambda *_: Failing(ending))


def test_a_stored_file_that_cannot_be_read_is_not_damaged(unreadable, trained):
    unreadable(("run.json", "config.yaml"))
    for read in (lambda: read_sealed(Location(trained / "run.json")), RunFolder(trained).config):
        with pytest.raises(StorageError):
            read()


def test_a_tar_that_cannot_be_read_is_not_left_out(unreadable, captioned, tmp_path):
    (tmp_path / "raw").mkdir()
    for number, tar in enumerate(sorted(captioned.glob("shards/*.tar"))):
        shutil.copy(tar, tmp_path / "raw" / f"{number}.tar")
    unreadable("/0.tar")
    with pytest.raises(StorageError, match=r"0\.tar"):
        make_dataset("webdataset", tmp_path / "raw", tmp_path / "out", local=True, max_rejected=1)


def test_a_training_set_that_cannot_be_read_is_not_called_gone(unreadable, trained, captioned, labelled, capsys):
    scored, history = DataSet(captioned), lineage.of_model(str(trained / "model"))
    unreadable(f"{labelled}/manifest.json")
    assert training_sets(history, [scored])["labelled"] is None
    out, err = capsys.readouterr()
    assert "gone" not in out and "labelled was not checked" in err


def test_a_folder_on_a_failing_disk_is_not_taken_for_empty(tmp_path, monkeypatch):
    table = layouts.table(tmp_path / "raw")

    def scandir(folder):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="Input/output error"):
        patch.setattr(os, "scandir", scandir)
        make_dataset("table", table, tmp_path / "out", local=True)


def test_a_full_disk_during_a_download_is_no_wrong_name(tmp_path):
    with pytest.raises(StorageError, match="No space"), hub.loading("model.text", str(tmp_path)):
        raise OSError("Can't load the model") from OSError(errno.ENOSPC, "No space left on device")


def test_a_failing_disk_under_any_library_ends_a_command_with_one_line(monkeypatch, capsys):
    def main(argv):
        raise OSError(errno.ESTALE, "Stale file handle", "/mnt/films")

    monkeypatch.setattr(sys, "argv", ["command"])
    with pytest.raises(SystemExit, match="1"):
        cli.run(main)
    assert capsys.readouterr().err == "error: The storage failed at /mnt/films: Stale file handle.\n"
