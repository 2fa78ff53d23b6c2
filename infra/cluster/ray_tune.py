"""Run trials on Ray Tune. Tune places them and restarts lost ones; the caller makes every decision."""

import logging
import os
import signal
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from infra import signals
from infra.cluster.executor import Allocation, Trials
from infra.errors import Failure
from infra.storage import Location

RESTARTS = 1  # of a trial whose process died. An exception is caught in the trial, and is no reason to restart.
# A trial that only waits for its workers must not hold a CPU that they need. Tune wants it to hold something.
NEXT_TO_NOTHING = {"CPU": 0, "memory": 2**20}


def run_trials(trials: Trials, allocation: Allocation, scratch: Location) -> None:
    """`Executor.run_trials`. A trial with one worker is that worker, and one with more starts them on Ray Train."""
    os.environ.setdefault("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")  # each trial has its own log
    os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")  # the new one prints a table however quiet it is told to be
    for name in ("ray.tune", "ray.air", "ray.train"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    resources = allocation.resources if allocation.workers == 1 else NEXT_TO_NOTHING
    file_system, path = scratch.arrow()
    # SIGINT is the only signal at which Tune stops cleanly.
    as_interrupt = signals.handled_by(lambda *_: signal.raise_signal(signal.SIGINT), [signal.SIGTERM])
    with warnings.catch_warnings(action="ignore"), as_interrupt, _failures_unwrapped():
        tune.Tuner(
            tune.with_resources(_trainable, tune.PlacementGroupFactory([resources])),
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(trials),
                num_samples=-1,
                max_concurrent_trials=allocation.at_once,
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
    return {"outcome": given["function"](tune.report)}


class _Searcher(Searcher):
    """Passes Tune's events on to the trials."""

    def __init__(self, trials: Trials) -> None:
        super().__init__()
        self.trials = trials
        self.numbers: dict[str, int] = {}

    def __getstate__(self) -> dict:
        return {}  # Tune pickles its searcher, for a way of resuming that we do not use

    def suggest(self, trial_id: str) -> dict[str, Any] | str:
        if (begun := self.trials.begin()) is None:
            return Searcher.FINISHED
        self.numbers[trial_id], function = begun
        return {"function": function}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if trial_id not in self.numbers:
            return
        if outcome := {key.removeprefix("outcome/"): v for key, v in result.items() if key.startswith("outcome/")}:
            self.trials.end(self.numbers.pop(trial_id), outcome)
        else:
            self.trials.judge(self.numbers[trial_id], result["stage"], result["score"])

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        if error and trial_id in self.numbers:
            self.trials.end(self.numbers.pop(trial_id), None)


@contextmanager
def _failures_unwrapped() -> Iterator[None]:
    """Raise a Failure of the driver's own, such as a full disk, as it is. Tune wraps it in a TuneError."""
    try:
        yield
    except tune.TuneError as error:
        cause = error.__context__
        while cause and not isinstance(cause, Failure):
            cause = cause.__context__
        raise cause or error from None
