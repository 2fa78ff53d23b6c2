"""What an executor does. `here.py` has the one that works in this process, and `on_ray.py` the one that uses Ray."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from infra.storage import Location

if TYPE_CHECKING:
    import torch

Plan = TypeVar("Plan")
Result = TypeVar("Result")

Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]  # as `Executor.map`
ReportScore = Callable[[dict[str, float]], None]  # takes a trial's "stage" and its "score" at that stage
TrialFunction = Callable[[ReportScore], dict[str, Any]]


@dataclass(frozen=True)
class Allocation:
    """The resources that an executor has reserved.

    Attributes:
        workers: The number of processes that work on one run.
        cpus: The CPUs of each worker. None means that this process has the machine to itself.
        gpus: The GPUs of each worker: 0, 1 or a fraction.
        at_once: The number of runs, such as the trials of a sweep, that fit side by side.
    """

    workers: int
    cpus: float | None
    gpus: float
    at_once: int = 1

    @property
    def resources(self) -> dict[str, float]:
        """What each worker needs, under Ray's names."""
        return {kind: amount for kind, amount in {"CPU": self.cpus, "GPU": self.gpus}.items() if amount}


class WorkerTask(Protocol):
    """Work that all workers do together, such as one attempt at a training run. Ray's workers get it as a pickle.

    Attributes:
        scratch: A folder that all workers see, for the executor's own files.
        stop_file: Workers in other processes save and stop once this file exists.
        collective_errors: The errors that all workers raise together, so that none is left waiting for another.
    """

    scratch: Location
    stop_file: Location
    collective_errors: tuple[type[Exception], ...]

    def run(self, device: "torch.device", should_stop: Callable[[], bool]) -> Any:
        """Do one worker's part. The first worker's return value is the result."""

    def follow(self) -> None:
        """Show what workers in other processes have done since the last call. An error from here stops them."""

    def has_started(self) -> bool:
        """Whether the workers have begun, and so may have something to save."""

    def saved_work(self) -> str:
        """A sentence that says how much of the work is saved."""


class Trials(Protocol):
    """Decides which trial runs next and which stops early. Its methods are called in the driver's process."""

    def begin(self) -> tuple[int, TrialFunction] | None:
        """The next trial's number and function, or None if no more should begin."""

    def judge(self, number: int, stage: int, score: float) -> None:
        """Take a score that a trial has reported. The trial waits until this returns."""

    def end(self, number: int, outcome: Mapping[str, Any] | None) -> None:
        """Take what a trial's function returned, or None if its process died."""


@dataclass(frozen=True)
class Executor(ABC):
    """Runs work with the resources that a command asks for. `infra.cluster.make_executor` makes one.

    Attributes:
        in_this_process: Whether the work runs in the caller's own process, one piece after another.
        workers: The number of processes for one run. With None, as many as fit.
        cpus_per_worker: With None, an even share of a node.
        gpus_per_worker: With None, 1 if there are GPUs.
        wait: Seconds to wait for a cluster to grow. With None, only a cluster that autoscales is waited for.
    """

    in_this_process: ClassVar[bool]

    workers: int | None = 1
    cpus_per_worker: float | None = None
    gpus_per_worker: float | None = None
    wait: float | None = None

    def or_simpler(self) -> "Executor":
        """This executor, or one that would do the same work with the same resources and start sooner."""
        return self

    @abstractmethod
    def check(self) -> None:
        """Raise UserError if this machine cannot run the workers. A cluster is checked later, by `start`."""

    @abstractmethod
    def allocate(self, runs: int = 1) -> Allocation:
        """The resources that `start` would reserve now."""

    @abstractmethod
    def start(self, *shared: Location, runs: int = 1) -> AbstractContextManager[Allocation]:
        """Reserve the workers for a block. Blocks may be nested.

        Args:
            shared: The files and folders that the workers will read or write.
            runs: The number of runs that each need these workers. As many as fit will run at once.

        Raises:
            UserError: The workers do not fit, or some of them cannot see a shared place.
        """

    @abstractmethod
    def describe(self, allocation: Allocation) -> str:
        """Where the work runs, as the end of a sentence: "in 2 Ray workers, on GPU"."""

    @abstractmethod
    def map(
        self, work: Callable[[Plan], Result], plans: Sequence[Plan], allocation: Allocation | None = None
    ) -> Iterator[Result]:
        """Yield `work(plan)` for each plan, in any order. Plans and results are small; the work stores what is large.

        A plan may run twice, so the work must be safe to repeat. With an `allocation`, each of its workers keeps one
        copy of `work`, with whatever that loads. Without one, each plan takes one CPU.
        """

    @abstractmethod
    def pool(self, allocation: Allocation) -> AbstractContextManager[Map]:
        """Inside `start`, yield a `map` whose workers last for the whole block, and so can keep what they load."""

    @abstractmethod
    def share(self, value: Result) -> Callable[[], Result]:
        """Inside `start`, return a small function that gives a large value, in any process. It must not be changed."""

    @abstractmethod
    def run_workers(self, task: WorkerTask, allocation: Allocation, should_stop: Callable[[], bool]) -> Any:
        """Run the task on every worker, and return its result. The workers save and stop once `should_stop()`."""

    @abstractmethod
    def run_trials(self, trials: Trials, allocation: Allocation, scratch: Location) -> None:
        """Run trials until `trials` begins no more, or a signal comes. The executor's own files go in `scratch`."""
