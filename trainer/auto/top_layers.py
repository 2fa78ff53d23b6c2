"""The last stage of `auto`: an ordinary run in which the leader's top layers train, or on a GPU its whole model."""

import math
import time
from typing import Any

from infra import console
from infra.cluster import Allocation, Executor
from infra.errors import Failure, Stopped
from trainer.auto import budget
from trainer.auto.contender import Contender
from trainer.auto.race import best_of
from trainer.auto.record import COMPLETE, FAILED, RUNNING, STOPPED, Candidate, RaceRecord
from trainer.auto.starts import over
from trainer.config import Config
from trainer.launch.driver import run_job
from trainer.launch.job import VALIDATIONS, Job
from trainer.model.activations import ActivationCache
from trainer.runs.folder import RunFolder, remove_saved
from trainer.runs.log import LogReader
from trainer.training.step import Diverged

LAYERS, BATCH_SIZE = 2, 32
TOP = {"model.freeze": "text", "optim.lr": 1e-4, "optim.warmup": 0.1}
WHOLE = {"model.freeze": "none", "optim.lr": 1e-5, "optim.warmup": 0.1, "inputs.augment": "crop", "micro_batch": "auto"}
FEWEST_EPOCHS, MOST_EPOCHS = 3, 10
PASSES_A_STEP = 3.0  # the cost of training a layer, in forward passes
NOTHING_TO_GAIN = 99.5  # a score on val


def try_within(
    seconds: float, leader: Contender, record: RaceRecord, asked: Config, executor: Executor, allocation: Allocation
) -> None:
    """Add the run to the record's candidates, if it fits in `seconds`. It is kept in the run folder's trial/.

    Args:
        seconds: The time that it may take.
        leader: The start of the best candidate.
        record: Gets the candidate.
        asked: The user's keys, which say how many workers train.
        executor, allocation: Those that encoded.
    """
    record.check_max_minutes()
    usable = seconds * min(asked.workers / allocation.workers, 1)  # the pace is that of all the workers that encoded
    if not (chosen := record.decide("layers", lambda: _choose(usable, leader, record, bool(allocation.gpus)))):
        return
    if record.candidates[-1].kind != "layers":
        record.candidates.append(Candidate(leader.name, "layers", slot=("layers", 0), samples=leader.samples, **chosen))
    if (candidate := record.candidates[-1]).status != RUNNING:
        return
    run, began = RunFolder(record.run.trial), time.monotonic()
    seconds += budget.OVERRUN * record.limit
    minutes = max(min(seconds, record.until_stop), 1) / 60
    machine = {"out": str(run.location), "workers": asked.workers, "max_minutes": minutes}
    try:
        with console.quiet():
            config, pinned = leader.config_with(candidate.keys), leader.workload.pinned.unopened()
            job = Job(config.changed(machine), keep_checkpoints=False, pinned=pinned)
            results = run_job(job, track=False, executor=executor if executor.in_this_process else None)
        candidate.status, candidate.score = COMPLETE, results["metrics"][asked.val.metric]
    except Stopped:
        if time.monotonic() - began < seconds:  # by a signal, or by the scheduler's limit
            raise record.stopped() from None
        candidate.status = STOPPED
    except Diverged:
        candidate.status = FAILED
    except Failure as error:  # such as a GPU that is too small. The race's winner is still there.
        console.warn(f"The leader's layers could not be trained. {error}")
        candidate.status = FAILED
    candidate.lines = [line for line in LogReader(run.log_file).lines() if asked.val.metric in line]
    candidate.seconds = time.monotonic() - began
    record.save()
    console.say(candidate.line())


def adopt(job: Job) -> None:
    """Make the run in trial/ the job's own, which has the same keys. A kill on the way leaves it to be done again."""
    run, trial = job.run, RunFolder(job.run.trial)
    if trial.is_finished():
        job.begin()
        for name in sorted(trial.location.files(), key=lambda name: name == trial.LAST):
            if name.startswith(("model/", "best/")) or name in (
                trial.log_file.name,
                trial.parent_file.name,
                trial.LAST,
            ):
                (trial.location / name).move_to(run.location / name)


def discard(run: RunFolder) -> None:
    """Delete the weights in trial/. Its settings and its log stay."""
    trial = RunFolder(run.trial)
    remove_saved(trial.checkpoints, trial.model, trial.best)


def least_seconds(leader: Contender) -> float:
    """The time that the shortest run of the top layers would take. It is endless if they cannot be trained so."""
    once, an_epoch = _cost_of_top(leader)
    return once + FEWEST_EPOCHS * an_epoch


def _choose(seconds: float, leader: Contender, record: RaceRecord, on_gpu: bool) -> dict[str, Any] | None:
    """The `keys` and `settings` of the most thorough run that fits, or None."""
    own = record.of_start(leader.name)
    best, heads = best_of(own), best_of([each for each in own if each.kind == "heads"])
    if not (best and heads) or (best.score or 0) >= NOTHING_TO_GAIN:
        return None
    keys = heads.keys
    if best.kind == "probe":  # layers that train under a head that fits keep more of what they know (Kumar et al. 2022)
        keys = over(leader.first_keys("heads"), {key: best.keys[key] for key in best.keys if key.startswith("model.")})

    def epochs_for(once: float, an_epoch: float) -> int:
        return int(min(max(seconds - once, 0) / an_epoch, MOST_EPOCHS))

    if on_gpu and (epochs := epochs_for(*_cost(leader, 1.0, leader.pace.text))) >= FEWEST_EPOCHS:
        return {"keys": over(keys, WHOLE, {"epochs": epochs}), "settings": f"the whole model, for {epochs} epochs"}
    if (epochs := epochs_for(*_cost_of_top(leader))) < FEWEST_EPOCHS:
        return None
    # On a CPU there is time for few epochs, and smaller batches give them more steps.
    size = keys["batch_size"] if on_gpu else min(keys["batch_size"], BATCH_SIZE)
    top = {"epochs": epochs, "batch_size": size, "model.frozen_image_layers": _depth(leader) - LAYERS}
    return {"keys": over(keys, TOP, top), "settings": f"the top {LAYERS} image layers, for {epochs} epochs"}


def _depth(leader: Contender) -> int:
    """The layers of its image tower, or 0 if their activations cannot be cached."""
    return len(ActivationCache(leader.features.model.image.requires_grad_(False)).lower)


def _cost_of_top(leader: Contender) -> tuple[float, float]:
    depth = 0 if leader.must_augment else _depth(leader)  # augmented pictures have no activations to cache
    return _cost(leader, LAYERS / depth, 0) if depth > LAYERS else (math.inf, math.inf)


def _cost(leader: Contender, share: float, text: float) -> tuple[float, float]:
    """The seconds that a run takes once, and for each epoch.

    Args:
        leader: Its start.
        share: Of the image tower that trains.
        text: The seconds of a pass over a text, if that tower trains.
    """
    load, picture, limit = leader.workload, leader.pace.picture, leader.keys["val.max_samples"]
    val, trained = load.val.count(limit), share * picture + text
    # Every picture passes the lower layers once. The verdict then has to encode its own with the new ones.
    pictures = leader.samples * load.train.pictures + val + load.test.count(limit)
    once = pictures * picture + VALIDATIONS * val * trained + budget.seconds_to_save(leader)
    return once, leader.samples * trained * PASSES_A_STEP
