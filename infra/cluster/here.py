"""The executor of `--local`: all work runs in this process, one piece after another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from infra import console
from infra.cluster.executor import Allocation, Executor, Map, Plan, Result, Trials, WorkerTask
from infra.storage import Location

if TYPE_CHECKING:
    import torch


class LocalExecutor(Executor):
    """Needs no Ray. It imports torch only if the work may use a GPU, so sharding does without that too."""

    in_this_process = True

    def check(self) -> None:
        self.allocate()

    @contextmanager
    def start(self, *shared: Location, runs: int = 1) -> Iterator[Allocation]:
        yield self.allocate()

    def describe(self, allocation: Allocation) -> str:
        return f"in this process, on {'GPU' if allocation.gpus else 'CPU'}"

    def map(
        self, work: Callable[[Plan], Result], plans: Sequence[Plan], allocation: Allocation | None = None
    ) -> Iterator[Result]:
        return map(work, plans)

    @contextmanager
    def pool(self, allocation: Allocation) -> Iterator[Map]:
        yield map

    def share(self, value: Result) -> Callable[[], Result]:
        return lambda: value

    def run_workers(self, task: WorkerTask, allocation: Allocation, should_stop: Callable[[], bool]) -> Any:
        return task.run(self._device(), should_stop)

    def run_trials(self, trials: Trials, allocation: Allocation, scratch: Location) -> None:
        while begun := trials.begin():
            number, function = begun
            with console.quiet():  # as on Ray, where a trial's own lines do not reach the driver
                outcome = function(partial(_report, trials, number))
            trials.end(number, outcome)

    def allocate(self, runs: int = 1) -> Allocation:
        on_gpu = self.gpus_per_worker != 0 and self._device().type != "cpu"
        return Allocation(1, self.cpus_per_worker, self.gpus_per_worker or int(on_gpu))

    def _device(self) -> "torch.device":
        from infra.devices import choose_device

        return choose_device(self.gpus_per_worker)


def _report(trials: Trials, number: int, report: dict[str, float]) -> None:
    trials.judge(number, int(report["stage"]), report["score"])
