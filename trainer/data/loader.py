"""Make batches ahead of their use, in other processes or in threads, and move them to the device."""

import os
import signal
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from infra.cores import usable_cores
from infra.errors import Failure

MAX_LOADERS = 8
MAX_PREFETCH_BYTES = 2**32  # of batches that wait in shared or pinned memory
SILENT_SECONDS = 600  # a loader that gives no batch for this long is taken to hang


class Batches(Protocol):
    """Batches by their numbers. Each is on the host, and has `to(device)`."""

    @property
    def is_remote(self) -> bool: ...

    def __getitem__(self, index: int) -> Any: ...


def default_loaders(device: torch.device, cpus: float | None = None) -> int:
    """How many loaders suit a worker with `cpus` cores. On a CPU they would only take cores from the model."""
    spare = int(cpus or usable_cores()) - 1
    return min(max(spare, 0), MAX_LOADERS) if device.type == "cuda" else 0


def load(
    batches: Batches, indices: range, loaders: int, device: torch.device, batch_bytes: int = 1
) -> Generator[Any, None, None]:
    """The batches with these numbers on the device, made by `loaders` processes, or by this one if that is 0.

    Each loader works two batches ahead. If batches of `batch_bytes` would then take more than MAX_PREFETCH_BYTES, it
    works one ahead, and after that there are fewer loaders.

    Raises:
        Failure: Making a batch failed, or a loader died or hangs.
    """
    ahead = max(MAX_PREFETCH_BYTES // batch_bytes, 1)
    loaders = min(loaders, ahead)
    # An object store's client has threads, which a fork would leave behind.
    start_method = "spawn" if loaders and batches.is_remote else None
    loader: DataLoader = DataLoader(
        _FailuresAsValues(batches),
        sampler=indices,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=loaders,
        prefetch_factor=min(ahead // loaders, 2) if loaders else None,
        pin_memory=device.type == "cuda",
        timeout=SILENT_SECONDS if loaders else 0,
        worker_init_fn=_ignore_stop_signals,
        multiprocessing_context=start_method,
        generator=torch.Generator(),  # otherwise it would draw its seed from the global generator
    )
    with closing(_from_processes(loader) if loaders else (batch for batch in loader)) as made:
        for batch in made:
            if isinstance(batch, Failure):
                raise batch
            yield batch.to(device)


def load_in_threads(batches: Batches, indices: range, threads: int, device: torch.device) -> Generator[Any, None, None]:
    """As `load`, with no time to start. Pillow and torch release the GIL, so decoding goes on beside the model."""
    with ThreadPoolExecutor(threads, "unireco-loader") as pool:
        coming: deque[Future] = deque()
        for index in indices:
            coming.append(pool.submit(batches.__getitem__, index))
            if len(coming) > threads:
                yield coming.popleft().result().to(device)
        while coming:
            yield coming.popleft().result().to(device)


def _from_processes(loader: DataLoader) -> Generator[Any, None, None]:
    iterator: Any = iter(loader)
    try:
        yield from iterator
    except RuntimeError as error:
        if not str(error).startswith(("DataLoader timed out", "DataLoader worker", "Pin memory thread")):
            raise
        raise Failure(
            f"A loader process died or hangs: {str(error).splitlines()[0].rstrip('. ')}. If memory or /dev/shm ran "
            "out, give the job more, or lower loaders; with loaders 0 there are none."
        ) from None
    finally:
        # Private, as torch only stops its loaders when the iterator is collected, and then with a SIGTERM.
        with suppress(RuntimeError):  # torch reports a loader that dies meanwhile, which would hide the first error
            iterator._shutdown_workers()
        for process in iterator._workers:
            process.kill()
            process.join()


class _FailuresAsValues(torch.utils.data.Dataset):
    """Returns a Failure instead of raising it, since a DataLoader would bury its message in a traceback."""

    def __init__(self, batches: Batches) -> None:
        self.batches = batches

    def __getitem__(self, index: int) -> Any:
        try:
            return self.batches[index]
        except Failure as failure:
            return failure


def _unchanged(batch: Any) -> Any:
    return batch


def _ignore_stop_signals(_: int) -> None:
    """Ctrl-C, Slurm and systemd signal every process, and the loaders must live until the run has saved."""
    os.setpgrp()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
