"""One attempt at a run, as the task that an executor gives to its workers."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from infra import console
from infra.cluster import Allocation
from infra.errors import Stopped
from infra.storage import Location
from trainer.config import Config
from trainer.launch.job import Job
from trainer.launch.worker import run_worker
from trainer.model.dual_encoder import DualEncoder
from trainer.runs.folder import RunFolder, Superseded
from trainer.runs.log import Line, LogReader
from trainer.training.distributed import World


class Attempt:
    """Trains from the last checkpoint. It is an `infra.cluster.executor.WorkerTask`.

    Args:
        job: The run, which has begun.
        allocation: Its workers.
        start: The step of its last checkpoint.
        model: The model at that step. A worker in another process loads its own.
        on_line: Sees each new line of the log, in this process.
    """

    collective_errors: tuple[type[Exception], ...] = (Stopped, Superseded)

    def __init__(
        self, job: Job, allocation: Allocation, start: int, model: DualEncoder, on_line: Callable[[Line], None]
    ) -> None:
        job.config = replace(job.config, cpus_per_worker=allocation.cpus)
        self.job, self.on_line = job, on_line
        self.model: DualEncoder | None = model
        self.scratch, self.stop_file = job.run.location / ".ray", job.run.stop_file
        self._log = LogReader(job.run.log_file)
        self._shown = start or -1
        self._first_lease = self._lease = job.run.lease()

    def __getstate__(self) -> dict[str, Any]:
        """A worker in another process gets no weights, and shows no lines: `follow` reads them from the log."""
        return {"job": self.job, "stop_file": self.stop_file, "model": None, "on_line": _ignore}

    def run(self, device: torch.device, should_stop: Callable[[], bool]) -> dict[str, Any] | None:
        return run_worker(self.job, device, World(self.job.config.workers), should_stop, self.on_line, self.model)

    def follow(self) -> None:
        self.model = None  # the workers have their own, so this process can free its memory
        lease = self.job.run.lease()
        if self._lease not in (lease, self._first_lease):
            console.say("A worker was lost. Carrying on from the last checkpoint.")
        self._lease = lease
        if lease == self._first_lease:
            return
        lines = self._log.lines()
        for line in lines[bisect_right(lines, self._shown, key=lambda line: line["step"]) :]:
            self._shown = line["step"]
            self.on_line(line)

    def has_started(self) -> bool:
        return self.job.run.lease() != self._first_lease

    def saved_work(self) -> str:
        return f"The last checkpoint is at step {self.job.saved_step():,} of {self.job.steps:,}."


def _ignore(line: Line) -> None:
    pass


def shared_places(config: Config, run: RunFolder) -> list[Location]:
    """The files and folders that every worker of a run must see."""
    models = [name for name in (config.model.image, config.model.text, config.model.init) if name]
    data = [entry.path for entry in [*config.data, *(config.val.data or [])]]
    return [*map(Location, data), *(Location(name) for name in models if name.startswith("/")), run.location]
