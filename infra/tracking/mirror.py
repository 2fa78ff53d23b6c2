"""Mirror runs to MLflow. The run folder holds everything, so an outage loses nothing and stops nothing."""

import hashlib
import json
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from infra import console
from infra.storage import Location
from infra.tracking import failures
from infra.tracking.store import Store, time_to_upload

ID_TAG = "unireco.id"
FILES_TAG, MISSING = "unireco.files", "missing"  # on a run that has ended, but whose upload failed
SECONDS_BETWEEN_PASSES = 5
PATIENCE_SECONDS = 20  # at the end, for a store that does not answer
METRICS_A_REQUEST, LONGEST_VALUE, LONGEST_NAME = 1000, 5000, 200
MODEL = "model"  # the name of a run's logged model, which makes its address runs:/RUN_ID/model
FIRST_SECTION = "0-main"  # MLflow sorts its charts by the prefix of their names, and those without one come last
DIGEST_LENGTH = 12  # of a data set's fingerprint


class Input(NamedTuple):
    """A data set that a run reads. `context` is "training" or "validation"."""

    name: str
    fingerprint: str
    place: Location
    context: str
    samples: int


@dataclass
class Run:
    """A run as MLflow should show it."""

    id: str  # ours; it finds the MLflow run again, from any machine
    name: str
    params: Mapping[str, Any] = field(default_factory=dict)  # settings that can never change
    tags: Mapping[str, Any] = field(default_factory=dict)  # those that can
    lines: Sequence[Mapping[str, float]] = ()  # each with a "step", ascending
    status: str = "RUNNING"  # or FINISHED, KILLED, FAILED
    files: Sequence[Location] = ()  # sent when it is not running
    parent: str | None = None  # the id of a run that comes earlier in the list
    main_metrics: Sequence[str] = ()  # they are also charted in FIRST_SECTION
    inputs: Sequence[Input] = ()
    model: Callable[[Path], None] | None = None  # writes an MLflow model into a new folder; sent with the files


@dataclass
class _Sent:
    """What MLflow has of a run."""

    run_id: str
    step: int
    tags: dict[str, str]
    params: set[str]
    status: str = ""
    inputs: Sequence[Input] = ()


class Mirror:
    """A context manager whose thread keeps MLflow up to date with what `runs()` returns.

    A failure of MLflow is never raised. There is one warning for transient failures, and one for permanent
    ones. Either way the thread tries again every few seconds, and once more when the block ends.
    """

    def __init__(self, runs: Callable[[], Iterable[Run]]) -> None:
        import mlflow  # noqa: F401 (importing beside the main thread's imports could deadlock)

        self.runs, self.store = runs, Store.from_environment()
        self.complete = False  # after the block: whether MLflow has everything
        self._sent: dict[str, _Sent] = {}
        self._client: Any = None
        self._warned: set[bool] = set()  # the values of `transient`
        self._opened = False
        self._closing, self._has_tried = threading.Event(), threading.Event()
        self._answered_at: float | None = time.monotonic()  # when the store last answered; None in `_without_deadline`
        self._thread = threading.Thread(target=self._follow, name="unireco-mirror", daemon=True)

    def __enter__(self) -> Self:
        self.store.warn_if_fleeting()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        closed = time.monotonic()
        with console.progress("Sending to MLflow"):
            while self._thread.is_alive():
                self._thread.join(0.1)
                if (answered := self._answered_at) and time.monotonic() - max(answered, closed) > PATIENCE_SECONDS:
                    self._warn(TimeoutError("it does not answer"))
                    return

    def wait_for_first_pass(self) -> None:
        """Before a timing. To open or make the store takes seconds, in which this process's other threads crawl."""
        self._has_tried.wait(PATIENCE_SECONDS)

    def _follow(self) -> None:
        while not self._closing.is_set():
            self._pass()
            self._has_tried.set()
            self._closing.wait(SECONDS_BETWEEN_PASSES)
        self.complete = self._pass()

    def _pass(self) -> bool:
        """Send all that is new. Returns whether MLflow has everything."""
        error = self._attempt()
        if error and not failures.is_transient(error):
            error = self._attempt()  # afresh, as someone may have deleted the run, or made the experiment just now
        if error:
            self._warn(error)
        return error is None

    def _attempt(self) -> Exception | None:
        try:
            if self._client is None:
                self._open()
            runs = list(self.runs())
            for run in runs:
                self._send(run)
            self._end([run for run in runs if run.status != "RUNNING"])
        except Exception as error:  # MLflow raises every kind, and none may reach training
            self._client = None
            self._sent.clear()  # a request may have arrived although its answer did not
            return error
        return None

    def _open(self) -> None:
        with self._without_deadline():
            self.store.create()
        self._client, self._experiment = self.store.open()
        if not self._opened:
            self.store.warn_if_files_stay_here(self._client.get_experiment(self._experiment).artifact_location)
            self._opened = True

    def _warn(self, error: Exception) -> None:
        if (transient := failures.is_transient(error)) in self._warned:
            return
        self._warned.add(transient)
        again = "the same command with the same --out"
        console.warn(
            f"MLflow at {self.store} is not up to date ({failures.cause(error)}). Nothing is lost: it catches up if "
            f"it is back before this command ends, or else when you run {again}."
            if transient
            else f"MLflow at {self.store} is not up to date, and waiting will not help. "
            f"{failures.cause_and_cure(error)} Nothing is lost: {again} then fills it in."
        )

    def _send(self, run: Run) -> None:
        """Send the run's settings and new metrics."""
        from mlflow.entities import Param

        sent = self._sent.get(run.id) or self._find_or_create(run)
        self._sent[run.id] = sent
        if params := [Param(key, value) for key, value in _texts(run.params).items() if key not in sent.params]:
            self._client.log_batch(sent.run_id, params=params)
            sent.params |= {param.key for param in params}
        if run.inputs != sent.inputs:  # MLflow passes over those that it has
            self._client.log_inputs(sent.run_id, list(map(_dataset_input, run.inputs)))
            sent.inputs = run.inputs
        self._set_tags(sent, _texts(run.tags))
        for lines in _requests([_with_main(line, run) for line in run.lines if line["step"] > sent.step]):
            self._client.log_batch(sent.run_id, metrics=[metric for line in lines for metric in _metrics(line)])
            sent.step, self._answered_at = int(lines[-1]["step"]), time.monotonic()
        if run.status == "RUNNING" and sent.status != run.status:
            self._client.update_run(sent.run_id, status=run.status)
            sent.status = run.status
        self._answered_at = time.monotonic()

    def _end(self, runs: Sequence[Run]) -> None:
        """Send each run's files, then its status. A failed upload is raised last, so that no run stays RUNNING."""
        failure: Exception | None = None
        for run in runs:
            sent = self._sent[run.id]
            missing = sent.tags.get(FILES_TAG) == MISSING
            if run.status == sent.status and not missing:
                continue
            if failure is None:  # the next upload would only wait as long again
                try:
                    self._send_files(run, sent)
                except Exception as error:
                    failure = error
            if failure or missing:
                self._set_tags(sent, {FILES_TAG: MISSING if failure else "sent"})
            if run.status != sent.status:
                self._client.set_terminated(sent.run_id, run.status)
                sent.status = run.status
            self._answered_at = time.monotonic()
        if failure:
            raise failure

    def _set_tags(self, sent: _Sent, tags: Mapping[str, str]) -> None:
        from mlflow.entities import RunTag

        if changed := {key: value for key, value in tags.items() if sent.tags.get(key) != value}:
            self._client.log_batch(sent.run_id, tags=[RunTag(*tag) for tag in changed.items()])
            sent.tags |= changed

    def _find_or_create(self, run: Run) -> _Sent:
        found = _find(self._client, self._experiment, run.id)
        if found is None:
            tags = {ID_TAG: run.id} | ({"mlflow.parentRunId": self._sent[run.parent].run_id} if run.parent else {})
            found = self._client.create_run(self._experiment, tags=tags, run_name=run.name)
        status = "" if found.info.status == "RUNNING" else found.info.status
        step = int(found.data.metrics.get("step", -1))
        return _Sent(found.info.run_id, step, dict(found.data.tags), set(found.data.params), status)

    def _send_files(self, run: Run, sent: _Sent) -> None:
        with self._without_deadline():
            for file in run.files:
                _upload(self._client, sent.run_id, file)
            if run.model:
                self._send_model(run.model, sent)

    def _send_model(self, write: Callable[[Path], None], sent: _Sent) -> None:
        """A run has one logged model. An attempt that failed may have left it without its files."""
        from mlflow.entities import LoggedModelOutput

        client = self._client
        if found := client.search_logged_models(
            [self._experiment], f"source_run_id = '{sent.run_id}' AND name = '{MODEL}'"
        ):
            model_id = found[0].model_id
        else:
            model_id = client.create_logged_model(self._experiment, MODEL, sent.run_id).model_id
            client.log_outputs(sent.run_id, [LoggedModelOutput(model_id, max(sent.step, 0))])
        with tempfile.TemporaryDirectory(prefix="unireco-") as folder, time_to_upload():
            write(Path(folder))
            client.log_model_artifacts(model_id, folder)
        client.finalize_logged_model(model_id, "READY")

    @contextmanager
    def _without_deadline(self) -> Iterator[None]:
        """A block that `__exit__` waits for, however long it takes."""
        self._answered_at = None
        try:
            yield
        finally:
            self._answered_at = time.monotonic()


def add_to_run(run_id: str, metrics: Mapping[str, float], files: Sequence[Location], folder_name: str) -> None:
    """Add later scores to a run, and files to a folder of its artifacts, if the store has the run. It never raises."""
    store = Store.from_environment()
    if store.file and not store.file.exists():
        return
    try:
        client, experiment = store.open()
        if found := _find(client, experiment, run_id):
            step = found.data.metrics.get("step", 0)
            client.log_batch(found.info.run_id, metrics=_metrics({"step": step, **metrics})[1:])
            for file in files:
                _upload(client, found.info.run_id, file, folder_name)
    except Exception as error:
        cure = f"{failures.cause(error)}. Wait for it to be back."
        if not failures.is_transient(error):
            cure = failures.cause_and_cure(error)
        console.warn(f"These scores are not in MLflow at {store}. {cure} The same command then adds them.")


def legal(name: str) -> str:
    """The name, changed so that MLflow accepts it. A changed name ends in a hash, so that two never become one."""
    parts = (re.sub(r"[^\w\-. ]+", "_", part).strip("_. ") or "_" for part in name.split("/"))
    clean = "/".join(parts)[:LONGEST_NAME]
    return name if clean == name else f"{clean}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _find(client: Any, experiment: str, run_id: str) -> Any:
    found = client.search_runs([experiment], f"tags.`{ID_TAG}` = '{legal(run_id)}'", order_by=["start_time"])
    return found[0] if found else None


def _texts(values: Mapping[str, Any]) -> dict[str, str]:
    return {legal(key): str(value)[:LONGEST_VALUE] for key, value in values.items()}


def _dataset_input(data: Input) -> Any:
    from mlflow.entities import Dataset, DatasetInput, InputTag

    kind = data.place.uri.partition(":")[0] if data.place.is_remote else "local"
    source, profile = json.dumps({"uri": data.place.uri}), json.dumps({"num_rows": data.samples})
    dataset = Dataset(data.name, data.fingerprint[:DIGEST_LENGTH], kind, source, profile=profile)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", data.context)])


def _with_main(line: Mapping[str, float], run: Run) -> dict[str, float]:
    main = {f"{FIRST_SECTION}/{name.replace('/', '_')}": line[name] for name in run.main_metrics if name in line}
    return {**main, **line}


def _metrics(line: Mapping[str, float]) -> list[Any]:
    """A line as MLflow's metrics. `step` is one of them: its latest value tells a later mirror where to carry on."""
    from mlflow.entities import Metric

    now = int(time.time() * 1000)
    return [Metric(legal(name), float(value), now, int(line["step"])) for name, value in line.items()]


def _requests(lines: Sequence[Mapping[str, float]]) -> Iterator[list[Mapping[str, float]]]:
    """Group whole lines into requests, so that a step is never half sent."""
    request: list[Mapping[str, float]] = []
    for line in lines:
        if request and sum(map(len, request)) + len(line) > METRICS_A_REQUEST:
            yield request
            request = []
        request.append(line)
    if request:
        yield request


def _upload(client: Any, run_id: str, place: Location, folder: str | None = None) -> None:
    """Upload a file into this folder of the run's artifacts. A missing one is passed over."""
    if place.is_file():
        with place.local_file() as file, time_to_upload():
            client.log_artifact(run_id, str(file), folder)
