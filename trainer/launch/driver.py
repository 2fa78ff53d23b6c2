"""From a Config to a finished run: check all that can be checked, then train here or on Ray, mirrored to MLflow."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

from infra import console, signals
from infra.cluster import Executor
from infra.errors import Damaged, Stopped
from infra.home import warn_if_fleeting
from infra.tracking.mirror import Mirror, Run
from trainer.config import Config
from trainer.data.overview import describe, describe_exclusion
from trainer.data.preview import warn_if_enlarged
from trainer.evaluation.verdict import Judge
from trainer.launch.attempt import Attempt, shared_places
from trainer.launch.job import Job
from trainer.launch.mlflow_run import MirroredRun
from trainer.launch.progress import ProgressPrinter
from trainer.launch.verdict import judge_run
from trainer.model.dual_encoder import DualEncoder
from trainer.model.folder import CONFIG, ModelFolder
from trainer.runs import lineage
from trainer.runs.folder import remove_saved
from trainer.runs.log import Line
from trainer.training.batch_norm import live_batch_norms


def run_manual(config: Config) -> dict[str, Any]:
    """Train with these keys as they are, or carry on the run in `config.out`. Returns what `train` does."""
    job = Job(config)
    judge = Judge(job.config, job.pinned) if job.config.watch else None  # which refuses a bad set before training
    for warning in job.pinned.left_out("run"):
        console.warn(warning)
    with job.run.claim():
        # Again, since another command may have written here before we held the lease.
        job.run.require_same_run(job.config, job.fingerprints, job.samples)
        results = run_job(job, track=True)
        return results | {"verdict": judge_run(job, judge)} if judge else results


def run_job(
    job: Job, *, track: bool, on_line: Callable[[Line], None] = lambda line: None, executor: Executor | None = None
) -> dict[str, Any]:
    """Train to the end. The caller has claimed the run folder, or the folder that it lies in.

    Args:
        job: The run.
        track: Mirror it to MLflow.
        on_line: Sees each line of the log as it comes, and can end the run by raising.
        executor: Default: the one that its keys ask for.
    """
    config, run = job.config, job.run
    if (results := run.results()) and _has_its_model(job):
        console.say(f"The run in {run.location} is complete.")
        remove_unkept(job)  # a kill may have come just before that
        with _mirror(job, track, status="FINISHED"):
            return results | {"out": config.out}

    if run.record_file.exists():
        run.take_lease()  # a killed command's workers may still run, and must add no checkpoint once one is chosen
    began = time.monotonic()
    start, model = job.resume()  # on Ray too: a model that cannot be built is refused before anything starts
    with ExitStack() as stack:
        executor = executor or config.resources().executor()
        allocation = stack.enter_context(executor.start(*shared_places(config, run)))
        job.begin()
        if config.model.init and not start:
            lineage.of_model(config.model.init).write(run.parent_file)  # that model may later move, or go
        run.reopen()
        job.checkpoints.remove_after(start)
        _announce(job, model, start, executor.describe(allocation), on_gpu=allocation.gpus > 0)
        stack.enter_context(_mirror(job, track, status="RUNNING"))
        should_stop = stack.enter_context(_stop_requests(began, config.max_minutes))
        watch = ProgressPrinter(job, stack.enter_context(console.progress("Training", job.steps, start)))

        def show(line: Line) -> None:
            watch(line)
            on_line(line)

        attempt = Attempt(job, allocation, start, model, show)
        del model  # so that the attempt can free it when the workers are in other processes
        try:
            results = executor.run_workers(attempt, allocation, should_stop)
        except Stopped as stop:
            raise Stopped(f"{stop} To carry on, run the same command with --out {run.location}") from None
    assert results
    remove_unkept(job)  # only now, since workers that Ray restarts at the last moment need a checkpoint
    return results | {"out": config.out}


def remove_unkept(job: Job) -> None:
    """Delete the weights that a finished run does not need. With `keep best`, that is all but model/."""
    if job.config.keep == "best":
        remove_saved(job.run.checkpoints, job.run.best)
    elif not job.keep_checkpoints:
        remove_saved(job.run.checkpoints)


def _has_its_model(job: Job) -> bool:
    """Whether a complete run's model/ is sound. If it is not, the last checkpoint can give it again."""
    try:
        if not ModelFolder(job.run.model).is_finished():
            raise Damaged(job.run.model / CONFIG, "it is missing")
        job.load_saved(job.run.model)
        if (history := job.run.model / lineage.FILE).is_file():
            lineage.Lineage.read(history)
    except Damaged as damage:
        if not job.saved_step():
            cure = "The run has no checkpoint to make it from. Restore it from a copy, or train into a new --out."
            raise Damaged(damage.file, damage.cause, cure) from None
        console.warn(f"{damage.file} is damaged ({damage.cause}), so the model is made again from a checkpoint.")
        return False
    return True


def _announce(job: Job, model: DualEncoder, start: int, where: str, on_gpu: bool) -> None:
    config = job.config
    data = " + ".join(f"{name} ({samples:,})" for name, samples in job.samples.items())
    console.say(f"Training {config.loss.name} on {data}: {job.steps:,} steps of {config.batch_size}, {where}.")
    if config.model.init:
        model_keys, inputs = config.model, config.inputs
        console.say(
            f"The model is {config.model.init}: {model_keys.image} at {inputs.image_size} px ({inputs.resize}), "
            f"and {model_keys.text} on at most {inputs.max_tokens} tokens."
        )
    for line in describe_exclusion(job.mix):
        console.say(line)
    if start:
        console.say(f"Carrying on from step {start:,}.")
    else:
        console.say(*(line for member in job.mix.members for line in describe(member, config.inputs)))
    for member in job.mix.members:
        warn_if_enlarged(member.dataset, config.inputs.image_size)
    for warning in job.warnings:
        console.warn(warning)
    warn_if_fleeting(job.run.location, "The run folder", "Give --out on a shared mount or in an object store.")
    for note in job.validator.notes():
        console.say(note)
    if not job.validator.names:
        console.warn("No val split has texts or two classes to tell apart, so the run will not be scored.")
    if config.shard_weights and not config.shards_among(config.workers):
        cause = "there is one worker" if config.workers == 1 else "both towers are frozen"
        console.warn(f"shard_weights divides nothing, since {cause}.")
    shared = config.samples_at_once() * (config.workers if on_gpu and config.sync_batch_norm else 1)
    if shared < config.batch_size and live_batch_norms(model):
        console.warn(
            f"Batch norm takes its statistics from {shared} samples at a time, not the batch's {config.batch_size}, "
            "so results depend on workers and micro_batch. model.frozen_batch_norm keeps its stored ones."
        )
    elif config.micro_batch == "auto" and on_gpu and live_batch_norms(model):
        console.warn(
            "If micro_batch auto divides the batch, batch norm takes its statistics from each part, so results depend "
            "on the GPU's memory. model.frozen_batch_norm keeps its stored ones."
        )


def _mirror(job: Job, track: bool, status: str) -> AbstractContextManager[object]:
    if not track:
        return nullcontext()
    run = MirroredRun(job.run)
    return mirrored(lambda status: [run(status)], status)


@contextmanager
def mirrored(runs: Callable[[str], list[Run]], status: str = "RUNNING") -> Iterator[Mirror | None]:
    """Keep MLflow, if it is installed, up to date with `runs(status)`. How the block ends sets the last status."""
    if not find_spec("mlflow"):
        yield None
        return
    with Mirror(lambda: runs(status)) as mirror:
        try:
            yield mirror
            status = "FINISHED"
        except BaseException as error:
            status = "KILLED" if isinstance(error, Stopped | KeyboardInterrupt) else "FAILED"
            raise


@contextmanager
def _stop_requests(began: float, max_minutes: float | None) -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether to save and stop. A second Ctrl-C stops without saving."""
    asked = has_begun = False

    def should_stop() -> bool:
        nonlocal has_begun
        has_begun = True
        return asked or (max_minutes is not None and time.monotonic() - began > 60 * max_minutes)

    def on_signal(number: int, frame: object) -> None:
        nonlocal asked
        if asked and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not (asked or has_begun):  # there is nothing to save, and encoding a data set may take an hour
            asked = True
            raise Stopped("Stopped before the first step.")
        asked = True

    with signals.handled_by(on_signal):
        yield should_stop
