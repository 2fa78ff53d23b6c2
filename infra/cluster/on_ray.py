"""The executor that uses Ray: Ray Data maps work, Ray Train runs workers, and Ray Tune runs trials."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from infra.cluster import capacity
from infra.cluster.connection import connect, is_private
from infra.cluster.executor import Allocation, Executor, Map, Plan, Result, Trials, WorkerTask
from infra.cluster.here import LocalExecutor
from infra.cluster.parallel import map_on_ray, pool_on_ray, share_on_ray
from infra.cluster.shared_paths import require_shared
from infra.errors import UserError
from infra.storage import Location
from infra.wording import plural

MAX_CPUS_PER_WORKER = 12
CPUS_FOR_A_WORKER = 4  # when their number is left open and there is no GPU


class RayExecutor(Executor):
    """Uses the user's cluster, or else a private Ray on this machine. Ray is imported only once it is needed."""

    in_this_process = False

    def or_simpler(self) -> Executor:
        # A Ray of our own with one worker would only add half a minute.
        if is_private() and self.workers is None and self.allocate().workers == 1:
            return LocalExecutor(self.workers, self.cpus_per_worker, self.gpus_per_worker, self.wait)
        return self

    def check(self) -> None:
        if is_private():
            self.allocate()

    @contextmanager
    def start(self, *shared: Location, runs: int = 1) -> Iterator[Allocation]:
        with connect():
            allocation = self.allocate(runs)  # first, so that the nodes that it waits for are asked about `shared` too
            require_shared(*shared)
            yield allocation

    def allocate(self, runs: int = 1) -> Allocation:
        """Fit as many runs side by side as possible, and then share out the CPUs among their workers."""
        gpus = self._wait_for_gpus()
        least = {"CPU": self.cpus_per_worker or 1, "GPU": gpus}
        workers = self.workers or self._count_workers(gpus)
        at_once = min(capacity.room_for(least) // workers, runs)
        choices = [self.cpus_per_worker] if self.cpus_per_worker else range(MAX_CPUS_PER_WORKER, 0, -1)
        cpus = next(cpus for cpus in choices if capacity.room_for(least | {"CPU": cpus}) >= at_once * workers)
        return Allocation(workers, cpus, gpus, at_once)

    def describe(self, allocation: Allocation) -> str:
        return f"in {plural(allocation.workers, 'Ray worker')}, on {'GPU' if allocation.gpus else 'CPU'}"

    def map(
        self, work: Callable[[Plan], Result], plans: Sequence[Plan], allocation: Allocation | None = None
    ) -> Iterator[Result]:
        return map_on_ray(work, plans, allocation) if plans else iter(())

    def pool(self, allocation: Allocation) -> AbstractContextManager[Map]:
        return pool_on_ray(allocation)

    def share(self, value: Result) -> Callable[[], Result]:
        return share_on_ray(value)

    def run_workers(self, task: WorkerTask, allocation: Allocation, should_stop: Callable[[], bool]) -> Any:
        from infra.cluster import ray_train

        return ray_train.run_workers(task, allocation, should_stop, self.wait)

    def run_trials(self, trials: Trials, allocation: Allocation, scratch: Location) -> None:
        from infra.cluster import ray_tune

        ray_tune.run_trials(trials, allocation, scratch)

    def _wait_for_gpus(self) -> float:
        """The GPUs of each worker, once the workers of one run fit on the cluster."""
        workers = self.workers or 1
        gpus = int(capacity.has_gpus()) if self.gpus_per_worker is None else self.gpus_per_worker
        if workers > 1 and 0 < gpus < 1:
            raise UserError("Several workers cannot share a GPU. Set gpus_per_worker to 1.")
        capacity.require(workers, {"CPU": self.cpus_per_worker or 1, "GPU": gpus}, self.wait)
        if self.gpus_per_worker is None and not gpus and capacity.has_gpus():  # nodes with GPUs joined meanwhile
            return self._wait_for_gpus()
        return gpus

    def _count_workers(self, gpus: float) -> int:
        """One worker for each GPU, or else for every few CPUs."""
        if 0 < gpus < 1:
            return 1
        cpus = self.cpus_per_worker or (1 if gpus else CPUS_FOR_A_WORKER)
        return max(capacity.room_for({"CPU": cpus, "GPU": gpus}), 1)
