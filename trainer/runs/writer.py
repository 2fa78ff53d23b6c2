"""Writes to the run folder beside training, so that no step waits for a disk or an object store."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from trainer.runs.folder import RunFolder


class BackgroundWriter:
    """One thread with at most one job. It checks the lease before each write, and its failures surface in `wait`."""

    def __init__(self, run: RunFolder, lease: str) -> None:
        self.run, self._lease = run, lease
        self._thread = ThreadPoolExecutor(1, "unireco-writer")
        self._job: Future | None = None

    def check_lease(self) -> None:
        self.run.check_lease(self._lease)

    def submit(self, *writes: Callable[[], None]) -> None:
        """Start these writes, in order, once the previous job is done."""

        def job() -> None:
            for write in writes:
                self.check_lease()
                write()

        self.wait()
        self._job = self._thread.submit(job)

    def write(self, *writes: Callable[[], None]) -> None:
        """As `submit`, and return when they are done."""
        self.submit(*writes)
        self.wait()

    def is_idle(self) -> bool:
        """Whether no job is running. Raises the failure of one that has ended."""
        if self._job and self._job.done():
            self.wait()
        return self._job is None

    def wait(self) -> None:
        job, self._job = self._job, None
        if job:
            job.result()

    def close(self) -> None:
        """Let a checkpoint that is being written become whole, however training ended."""
        self._thread.shutdown()
