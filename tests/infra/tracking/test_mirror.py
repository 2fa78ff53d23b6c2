import multiprocessing
import shutil
import socket
import sqlite3
import time
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra.tracking import mirror
from infra.tracking.mirror import Mirror, Run, legal
from infra.tracking.store import Store

LINES = [{"step": step, "loss": 1 / step} for step in range(1, 4)]


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    """Three processes make it at once, as the trials of a sweep or two users might."""
    file = tmp_path_factory.mktemp("store") / "mlflow.db"
    processes = multiprocessing.get_context("spawn")
    makers = [processes.Process(target=Store(f"sqlite:///{file}", None, "unireco").create) for _ in range(3)]
    for maker in makers:
        maker.start()
    for maker in makers:
        maker.join()
    assert [maker.exitcode for maker in makers] == [0, 0, 0]
    return file


@pytest.fixture
def store(empty_store, tmp_path, monkeypatch):
    """A store of the test's own, named by a relative path."""
    shutil.copy(empty_store, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
    return Store.from_environment()


def send(run):
    with Mirror(lambda: [run]) as mirrored:
        pass
    return mirrored.complete


def only_run(store):
    client, experiment = store.open()
    [run] = client.search_runs([experiment])
    return run.data, sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "loss"))


def test_a_later_mirror_carries_on_the_same_run(store, tmp_path):
    assert store.uri == f"sqlite:///{tmp_path}/mlflow.db"
    params = {"prompts": "a photo of " * 2000}
    many = [{"step": step, "loss": 1.0} for step in range(1, 1201)]
    assert send(Run("id", "name", params, {"workers": 1}, many[:3], "KILLED"))
    assert send(Run("id", "name", params, {"workers": 2}, many, "FINISHED"))
    data, steps = only_run(store)
    assert steps == list(range(1, 1201))
    assert data.tags["workers"] == "2"
    assert data.params["prompts"].startswith("a photo of")


def test_awkward_names_are_mirrored_apart(store):
    names = ["recall@5", "recall_5", "recall#5", "auc/Mass (left)", "auc/Mass [left]", "a//b", "/a", "a/..", "肺"]
    assert send(Run("id", "name", lines=[{"step": 1} | {name: float(n) for n, name in enumerate(names)}]))
    metrics = only_run(store)[0].metrics
    assert [metrics[legal(name)] for name in names] == list(range(len(names)))


@given(st.text(max_size=300))
def test_mlflow_takes_any_name_once_it_is_legal(name):
    from mlflow.utils.validation import _validate_metric_name

    _validate_metric_name(legal(name))
    assert len(legal(name)) <= 250


def test_a_locked_store_gives_one_warning_and_catches_up_later(store, monkeypatch, capsys):
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 0.5)
    store.open()
    with closing(sqlite3.connect(store.file.path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with Mirror(lambda: [Run("id", "name", lines=LINES)]) as first:
            pass
        assert not first.complete
    first._thread.join()
    assert capsys.readouterr().err.count("warning:") == 1
    assert send(Run("id", "name", lines=LINES, status="FINISHED"))
    assert only_run(store)[1] == [1, 2, 3]


@pytest.mark.parametrize("listens", [False, True], ids=["down", "silent"])
def test_a_server_that_fails_gives_one_warning_without_the_password(listens, monkeypatch, capsys):
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(mirror, "SECONDS_BETWEEN_PASSES", 0.01)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{server.getsockname()[1]}")
        with Mirror(lambda: [Run("id", "name", lines=LINES)]) as mirrored:
            time.sleep(0.2)
    warnings = capsys.readouterr().err
    assert not mirrored.complete
    assert warnings.count("warning:") == 1
    assert "secret" not in warnings
