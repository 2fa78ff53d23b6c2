"""Run trials on Ray Tune. Tune places them and restarts lost ones; the coordinator makes every decision."""

import logging
import os
import signal
import threading
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from infra.errors import Failure
from infra.storage import Location
from tune.study.coordinator import Coordinator
from tune.study.folder import FAILED
from tune.study.trial import run_trial

RESTARTS = 1  # of a trial whose process died. An exception is caught in the trial, and is no reason to restart.
# A trial that only waits for its workers must not hold a CPU that they need. Tune wants it to hold something.
TOKEN = {"CPU": 0, "memory": 2**20}
LOST = {"status": FAILED, "note": "Its process died, perhaps for lack of memory."}


def run_trials(coordinator: Coordinator, scratch: Location) -> None:
    """Run the coordinator's trials until none is left, time is up, or a signal comes. Tune's files go in `scratch`."""
    os.environ.setdefault("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")  # each trial has its own log
    os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")  # the new one prints a table however quiet it is told to be
    for name in ("ray.tune", "ray.air", "ray.train"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    share = coordinator.share
    file_system, path = scratch.arrow()
    with warnings.catch_warnings(action="ignore"), _terminate_as_interrupt(), _failures_unwrapped():
        tune.Tuner(
            tune.with_resources(_trainable, tune.PlacementGroupFactory([share.each if share.workers == 1 else TOKEN])),
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(coordinator),
                num_samples=-1,
                max_concurrent_trials=share.at_once,
                reuse_actors=True,  # importing torch takes longer than a trial on cached features
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=uuid.uuid4().hex,
                storage_path=path,
                storage_filesystem=file_system,
                failure_config=tune.FailureConfig(max_failures=RESTARTS),
                verbose=0,
            ),
        ).fit()
    scratch.remove()


def _trainable(given: dict[str, Any]) -> dict[str, Any]:
    return {"outcome": run_trial(given["spec"], tune.report)}


class _Searcher(Searcher):
    """Passes Tune's events on to the coordinator."""

    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__()
        self.coordinator = coordinator
        self.numbers: dict[str, int] = {}

    def __getstate__(self) -> dict:
        return {}  # Tune pickles its searcher, for a way of resuming that we do not use

    def suggest(self, trial_id: str) -> dict[str, Any] | str:
        if (begun := self.coordinator.begin()) is None:
            return Searcher.FINISHED
        self.numbers[trial_id], spec = begun
        return {"spec": spec}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if trial_id not in self.numbers:
            return
        if outcome := {key.removeprefix("outcome/"): v for key, v in result.items() if key.startswith("outcome/")}:
            self.coordinator.end(self.numbers.pop(trial_id), outcome)
        else:
            self.coordinator.judge(self.numbers[trial_id], result["stage"], result["score"])

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        if error and trial_id in self.numbers:
            self.coordinator.end(self.numbers.pop(trial_id), LOST)


@contextmanager
def _failures_unwrapped() -> Iterator[None]:
    """Raise the coordinator's own Failure, such as a full disk, as it is. Tune wraps it in a TuneError."""
    try:
        yield
    except tune.TuneError as error:
        cause = error.__context__
        while cause and not isinstance(cause, Failure):
            cause = cause.__context__
        raise cause or error from None


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """Turn SIGTERM into SIGINT, the only signal at which Tune stops cleanly. Both handlers are restored after."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
