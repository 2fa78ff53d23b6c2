import http.server
import multiprocessing
import shutil
import socket
import sqlite3
import threading
import time
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra.storage import Location
from infra.tracking import mirror
from infra.tracking.mirror import Input, Mirror, Run, legal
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


def test_settings_and_data_sets_that_come_late_are_sent_once(store, tmp_path):
    run = Run("id", "name")
    mirrored = Mirror(lambda: [run])
    assert mirrored._pass()
    run.params, run.inputs = {"steps": 3}, [Input("photos", "ab" * 32, Location("s3://bucket/photos"), "training", 7)]
    assert mirrored._pass() and send(run)
    client, experiment = store.open()
    [found] = client.search_runs([experiment])
    [data] = found.inputs.dataset_inputs
    assert found.data.params == {"steps": "3"}
    assert (data.dataset.source_type, data.dataset.source) == ("s3", '{"uri": "s3://bucket/photos"}')


def test_a_model_whose_upload_failed_is_logged_once(store, tmp_path, monkeypatch):
    def write(folder):
        shutil.copy(tmp_path / "MLmodel", folder)

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "with files")
    run = Run("id", "name", lines=LINES, status="FINISHED", model=write)
    assert not send(run)
    (tmp_path / "MLmodel").touch()
    assert send(run)
    client, experiment = Store.from_environment().open()
    [model] = client.search_logged_models([experiment])
    assert model.status == "READY" and len(list(tmp_path.glob("artifacts/**/MLmodel"))) == 1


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
    assert "secret" not in warnings and "catches up" in warnings


def lasting_warning(capsys):
    (warning,) = capsys.readouterr().err.splitlines()
    assert "waiting will not help" in warning and "catches up" not in warning
    return warning


@pytest.mark.parametrize("cure", ["restore", "rename"])
def test_a_deleted_experiment_is_named_and_each_cure_works(cure, store, monkeypatch, capsys):
    from click.testing import CliRunner
    from mlflow.cli import cli

    client, experiment = store.open()
    client.delete_experiment(experiment)
    run = Run("id", "name", lines=LINES, status="FINISHED")
    assert not send(run)
    variable, _, *arguments = lasting_warning(capsys).split("`")[1].split()
    if cure == "restore":
        assert CliRunner(env=dict([variable.split("=")])).invoke(cli, arguments).exit_code == 0
    else:
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "second")
    assert send(run) and only_run(Store.from_environment())[1] == [1, 2, 3]


@pytest.mark.parametrize("deleted", ["run", "experiment"])
def test_what_is_deleted_midway(deleted, store, capsys):
    """A run is made again. An experiment is not."""
    run = Run("id", "name", lines=LINES[:1])
    mirrored, (client, experiment) = Mirror(lambda: [run]), store.open()
    assert mirrored._pass()
    run.lines = LINES
    if deleted == "run":
        client.delete_run(client.search_runs([experiment])[0].info.run_id)
        assert mirrored._pass() and only_run(store)[1] == [1, 2, 3] and not capsys.readouterr().err
    else:
        client.delete_experiment(experiment)
        assert not mirrored._pass() and "was deleted" in lasting_warning(capsys)


def test_a_folder_as_store_works_or_says_how_it_would(tmp_path, monkeypatch, capsys):
    from mlflow import environment_variables

    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(tmp_path / "mlruns"))
    run = Run("id", "name", lines=LINES, status="FINISHED")
    if hasattr(environment_variables, "MLFLOW_ALLOW_FILE_STORE"):  # older releases take a folder as it is
        assert not send(run) and "MLFLOW_ALLOW_FILE_STORE=true" in lasting_warning(capsys)
        monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    assert send(run) and only_run(Store.from_environment())[1] == [1, 2, 3]


@pytest.mark.parametrize(
    ("uri", "cure"),
    [
        ("databricks", "MLFLOW_EXPERIMENT_NAME to one such as /Users/"),  # refused before any request
        ("htp://127.0.0.1", "set MLFLOW_TRACKING_URI"),
        ("sqlite:///garbled.db", "not a database"),
    ],
)
def test_a_store_that_can_never_work_says_so(uri, cure, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "garbled.db").write_text("not SQLite's" * 100)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert not send(Run("id", "name")) and cure in lasting_warning(capsys)


@pytest.mark.parametrize(
    ("status", "body", "said"),
    [
        (503, "Busy", "catches up"),
        (429, "Slow down", "catches up"),
        (401, "Who are you?", "MLFLOW_TRACKING_PASSWORD"),
        (403, "Invalid Host header - possible DNS rebinding attack detected", "--allowed-hosts"),
        (200, "<html>Some other site</html>", "set MLFLOW_TRACKING_URI"),
    ],
)
def test_the_cure_fits_the_servers_answer(status, body, said, monkeypatch, capsys):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(body.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        assert not send(Run("id", "name"))
        server.shutdown()
    (warning,) = capsys.readouterr().err.splitlines()
    assert said in warning and ("catches up" in warning) != ("waiting will not help" in warning)


def test_runs_whose_files_cannot_be_sent_end_all_the_same_and_get_them_later(store, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "with files")
    (tmp_path / "artifacts").write_text("a file where the folder should be")
    (tmp_path / "results.json").write_text("{}")
    files = [Location(tmp_path / "results.json")]
    runs = [Run(name, name, lines=LINES, status="FINISHED", files=files) for name in "ab"]
    client, experiment = Store.from_environment().open()

    def mirror_all():
        with Mirror(lambda: runs):
            pass
        return [(run.info.status, run.data.tags[mirror.FILES_TAG]) for run in client.search_runs([experiment])]

    assert mirror_all() == [("FINISHED", "missing")] * 2 and "artifacts" in lasting_warning(capsys)
    (tmp_path / "artifacts").unlink()
    assert mirror_all() == [("FINISHED", "sent")] * 2
    assert len(list(tmp_path.glob("artifacts/**/results.json"))) == 2
