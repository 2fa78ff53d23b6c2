"""Runs one trial: a call of `train` that tells the driver its scores."""

import time
import traceback
from dataclasses import dataclass, field
from typing import Any

from infra.cluster.executor import ReportScore
from infra.errors import Failure, Stopped
from trainer.config import Config
from trainer.data.mix import Mix
from trainer.data.pinned import PinnedDataSets
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from trainer.launch.progress import has_collapsed
from trainer.runs.folder import RunFolder
from trainer.runs.log import Line, LogReader
from trainer.training.optimizer import warmup_steps
from trainer.training.step import Diverged
from tune.study import heldout
from tune.study.folder import ERROR_FILE
from tune.study.trial import COMPLETE, DIVERGED, FAILED, RUNNING, STOPPED

STAGES = 9  # equal parts of a trial. Trials of different lengths are compared at the same stage.


@dataclass
class TrialSpec:
    """What a trial's process is sent: its config, whether to report scores for early stopping, and when to save."""

    config: Config
    stop_early: bool
    deadline: float | None  # on the wall clock
    pinned: PinnedDataSets = field(default_factory=PinnedDataSets)  # the study's data
    resamples: bool = False  # score the test split now, so that the study need not keep a model for each fold and seed


def run_trial(spec: TrialSpec, report: ReportScore) -> dict[str, Any]:
    """Train one trial, and return its `score`, `steps`, `status` and `note`. An error becomes a status.

    The driver stops a trial with the run's stop file, since Tune's own way gives it no time to release its workers.

    Args:
        spec: The trial.
        report: Sends a `stage` and its `score` to the driver, and returns once that has judged it.
    """
    run, metric = RunFolder(str(spec.config.out)), spec.config.val.metric
    status, note, was_judged = COMPLETE, "", False

    def on_line(line: Line) -> None:
        nonlocal was_judged
        step = line["step"]
        if spec.stop_early and metric in line and warmup_steps(job.config.optim, job.steps) < step < job.steps:
            if not run.stop_file.exists():
                was_judged = True
                report({"stage": STAGES * step // job.steps, "score": line[metric]})
            if run.stop_file.exists():
                raise Stopped

    try:
        job = Job(_config_of(spec), keep_checkpoints=False, pinned=spec.pinned)
        if not run.is_finished():  # the study may have deleted a finished trial's model
            run_job(job, track=False, on_line=on_line)
        if spec.resamples:
            heldout.resample(run, spec.pinned).write(run)
    except Stopped:
        out_of_time = spec.deadline is not None and time.time() > spec.deadline
        if run.results() and not spec.resamples:  # workers do not wait to be judged, and may have reached the end
            status = COMPLETE
        elif was_judged and run.stop_file.exists() and not out_of_time:
            status = STOPPED
        else:  # it was interrupted, and carries on from its checkpoint next time
            status = RUNNING
    except Diverged as error:
        status, note = DIVERGED, str(error).partition(". ")[0] + "."
    except Exception as error:
        status, note = FAILED, _cause(error)
        (run.location / ERROR_FILE).write_text(traceback.format_exc())
    return _outcome(LogReader(run.log_file).lines(), spec.config, status, note)


def _config_of(spec: TrialSpec) -> Config:
    """The trial's config, with validations for early stopping and the time that is left."""
    changes: dict[str, Any] = {}
    if spec.stop_early and not spec.config.val.every:
        changes["val.every"] = -(-Mix(spec.config, spec.pinned).steps // STAGES)
    if spec.deadline is not None:
        changes["max_minutes"] = max(spec.deadline - time.time(), 1e-3) / 60
    return spec.config.changed(changes)


def _cause(error: Exception) -> str:
    last_line = str(error).strip().rpartition("\n")[2]  # a worker's traceback may come before it
    return last_line if isinstance(error, Failure) else f"{type(error).__name__}: {last_line}"[:300]


def _outcome(lines: list[Line], config: Config, status: str, note: str) -> dict[str, Any]:
    """The score is that of the model that the trial keeps."""
    scores = [line[config.val.metric] for line in lines if config.val.metric in line]
    scored = status in (COMPLETE, STOPPED)
    if scored and has_collapsed(lines[-1]):
        note = "Collapsed: nearly all cosines are below zero."
    steps = lines[-1]["step"] if lines else 0
    score = None
    if scored:
        score = max(scores) if config.keep == "best" else scores[-1]
    return {"score": score, "steps": steps, "note": note, "status": status}
