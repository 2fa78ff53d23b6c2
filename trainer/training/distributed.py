"""The training processes, and all that passes between them. With one process every method is a no-op."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from infra.errors import Failure


class World:
    def __init__(self, size: int = 1) -> None:
        """With a size above 1, every rank makes this at the same point, inside a process group."""
        self.size = size
        self.rank = dist.get_rank() if size > 1 else 0
        # Flags go over CPU sockets, so that agreeing on one never waits for a GPU.
        self._flags: Any = dist.new_group(backend="gloo") if size > 1 else None

    def local_rows(self, batch_size: int) -> slice:
        """This rank's rows of a global batch."""
        each = batch_size // self.size
        return slice(self.rank * each, (self.rank + 1) * each)

    def all_gather(self, mine: Tensor) -> Tensor:
        """All ranks' rows, in rank order."""
        if self.size == 1:
            return mine
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(everyone, mine)
        return torch.cat(everyone)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks, in one exchange."""
        if self.size == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))

    @contextmanager
    def sync_failures(self) -> Iterator[None]:
        """A Failure in the block on any rank is raised on all, so that none is left waiting for the others."""
        if self.size == 1:
            yield
            return
        mine = None
        try:
            yield
        except Failure as failure:
            mine = failure
        failed = torch.tensor(int(mine is not None))
        dist.all_reduce(failed, group=self._flags)
        if failed:
            failures: list[Failure | None] = [None] * self.size
            dist.all_gather_object(failures, mine, group=self._flags)
            raise next(failure for failure in failures if failure)
