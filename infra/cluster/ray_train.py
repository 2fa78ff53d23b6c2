"""Run a task on Ray Train's workers. Ray only starts and restarts them; the task keeps its own checkpoints."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, get_context
from ray.train.torch import TorchTrainer, get_device

from infra import console, env
from infra.cluster.capacity import CapacityWatch
from infra.cluster.executor import Allocation, WorkerTask
from infra.cluster.failures import FailureNote, as_failure, is_lost_peer
from infra.cluster.parallel import attempt, result_of
from infra.cluster.relay import ProgressRelay
from infra.cluster.rendezvous import LoopbackTorchConfig
from infra.devices import choose_device
from infra.errors import Failure, Stopped, StorageError

MAX_RESTARTS = 10
POLL_SECONDS = 0.5
SLOW_START_SECONDS = 120


def run_workers(
    task: WorkerTask, allocation: Allocation, should_stop: Callable[[], bool], patience: float | None
) -> Any:
    """Run the task on the workers while this process follows them. A lost node is awaited for `patience` seconds."""
    capacity = CapacityWatch(allocation.workers, allocation.resources, patience)
    relay = ProgressRelay(task.scratch / f"{uuid.uuid4().hex}.progress")
    slow_after: float | None = time.monotonic() + SLOW_START_SECONDS
    outcome: Future = Future()
    # In a thread, so that Ray leaves our signal handlers alone.
    threading.Thread(target=_launch, args=(task, allocation, relay, outcome), name="unireco-ray", daemon=True).start()
    try:
        while not (should_stop() or wait([outcome], POLL_SECONDS).done):
            task.follow()
            relay.show()
            capacity.check()
            if slow_after and time.monotonic() > slow_after:
                slow_after = None
                if not task.has_started():
                    console.say("Waiting for Ray to start the workers. Other jobs may hold what they need.")
    except (Exception, SystemExit):  # `follow` ended the run, or a lost node was not replaced
        _stop_workers(task, capacity, outcome)
        raise
    _stop_workers(task, capacity, outcome)
    task.follow()
    # A signal to the whole process group also ends a private Ray, before the workers can report that they stopped.
    if should_stop() and (not outcome.done() or outcome.exception()):
        raise Stopped(f"Stopped. {task.saved_work()}")
    return result_of(outcome.result())


def _stop_workers(task: WorkerTask, capacity: CapacityWatch, outcome: Future) -> None:
    if not outcome.done():
        task.stop_file.write_text("")
        if task.has_started() and not capacity.is_short:
            wait([outcome])


def _launch(task: WorkerTask, allocation: Allocation, relay: ProgressRelay, outcome: Future) -> None:
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    file_system, path = task.scratch.arrow()
    name = uuid.uuid4().hex  # under an old name Ray would resume by itself
    note = FailureNote(task.scratch / f"{name}.failure.json")
    try:
        is_cuda = allocation.gpus > 0 and _device_of_a_worker(allocation.gpus).type == "cuda"
        trainer = TorchTrainer(
            lambda: _work(task, allocation, is_cuda, note, relay),
            torch_config=LoopbackTorchConfig("nccl" if is_cuda else "gloo"),  # Ray would take NCCL for Apple's GPU too
            scaling_config=ScalingConfig(
                num_workers=allocation.workers, use_gpu=allocation.gpus > 0, resources_per_worker=allocation.resources
            ),
            run_config=RunConfig(
                name=name,
                storage_path=path,
                storage_filesystem=file_system,
                failure_config=FailureConfig(max_failures=MAX_RESTARTS),
            ),
        )
        result = trainer.fit().return_value
        task.scratch.remove()
        outcome.set_result(result)
    except TrainingFailedError as error:
        cause = str(error).strip().rpartition("\n")[2]
        advice = "If their memory ran out, set a smaller micro_batch or fewer loaders. The same command carries on."
        outcome.set_result(Failure(f"Workers were lost {MAX_RESTARTS + 1} times, the last with: {cause} {advice}"))
    except BaseException as error:
        outcome.set_exception(error)


def _device_of_a_worker(gpus: float) -> torch.device:
    """Ray counts cards that torch cannot use, and Ray Train would fail on one before any code of ours runs."""
    return result_of(ray.get(ray.remote(attempt).options(num_cpus=0, num_gpus=gpus).remote(choose_device, gpus)))


@env.applied()  # a Ray that the user's program started has not inherited the variables
def _work(task: WorkerTask, allocation: Allocation, is_cuda: bool, note: FailureNote, relay: ProgressRelay) -> Any:
    """A failure that starting again would not mend is returned, since Ray restarts a worker that raises."""
    if failure := note.read():
        return failure
    stop, ended = threading.Event(), threading.Event()

    def listen() -> None:  # in a thread, since the task must not wait for an object store
        while not ended.wait(POLL_SECONDS):
            relay.send()
            with suppress(StorageError):
                if task.stop_file.exists():
                    stop.set()

    if get_context().get_world_rank() == 0:
        threading.Thread(target=listen, daemon=True).start()
    try:
        if is_cuda:
            torch.cuda.set_device(get_device())  # a worker sees the cards of all the workers on its node
        device = choose_device(allocation.gpus)
        return task.run(get_device() if is_cuda else device, stop.is_set)
    except Exception as error:
        if is_lost_peer(error):
            raise
        if allocation.workers == 1 or isinstance(error, task.collective_errors):
            return as_failure(error)
        # The others may be waiting for this rank. Raising makes Ray end them, and their successors find the note.
        note.write(as_failure(error))
        raise
    finally:
        ended.set()
