"""The memory that each loss's forward and backward pass adds at a large batch, and whether tiles change the result.

    python -m benchmarks.loss_memory

On a CPU it is the rise in peak resident size (Linux only), and on a GPU that in allocated memory. Both count the
inputs' gradients. At a smaller batch, the same is measured with the dense matrix and for open_clip's ClipLoss.
"""

import argparse
import ctypes
import re
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.workload import best_device, hardware
from infra import console
from trainer import losses

CLASSES = 1000
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


class Pass(NamedTuple):
    mebibytes: int
    seconds: float
    results: tuple[Tensor, ...]  # the value and the gradients


def peak_bytes(device: torch.device, reset: bool = False) -> int:
    if device.type == "cuda":
        torch.cuda.synchronize()
        if reset:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated()
    if reset:
        ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier pass freed would be used again unseen
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def one_pass(loss: Loss, size: int, dim: int, device: torch.device) -> Pass:
    torch.manual_seed(0)
    image, text = (torch.randn(size, dim, device=device, requires_grad=True) for _ in range(2))
    labels = torch.randint(-CLASSES, CLASSES, (size,), device=device)  # half have a class
    before, began = peak_bytes(device, reset=True), time.perf_counter()
    value = loss(image, text, labels)
    gradients = torch.autograd.grad(value, [image, text])
    return Pass((peak_bytes(device) - before) >> 20, time.perf_counter() - began, (value.detach(), *gradients))


def clip_loss(image: Tensor, text: Tensor, _: Tensor) -> Tensor:
    from open_clip.loss import ClipLoss

    return ClipLoss()(F.normalize(image), F.normalize(text), 1 / 0.07)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--losses", nargs="+", choices=losses.LOSSES, default=losses.LOSSES)
    parser.add_argument("--batch_size", type=int, default=32_768)
    parser.add_argument("--dense_size", type=int, default=6144, help="a batch at which the dense matrix fits")
    parser.add_argument("--dim", type=int, default=512)
    flags = parser.parse_args()
    device, large, small, rows = best_device(), flags.batch_size, flags.dense_size, []

    for name in flags.losses:
        loss = losses.make_loss(name).to(device)
        with patch.object(losses, "TILE_ENTRIES", small**2):
            dense = one_pass(loss, small, flags.dim, device)
        tiled = one_pass(loss, small, flags.dim, device)
        error = max(float((a - b).norm() / b.norm()) for a, b in zip(tiled.results, dense.results, strict=True))
        added, seconds = one_pass(loss, large, flags.dim, device)[:2]
        rows.append([name, added, seconds, tiled.mebibytes, dense.mebibytes, f"{error:.0e}"])
    if find_spec("open_clip"):
        one_pass(clip_loss, 8, flags.dim, device)  # its import is not part of it
        rows.append(["open_clip", "", "", "", one_pass(clip_loss, small, flags.dim, device).mebibytes, ""])
    console.say(f"{flags.dim} dimensions, {hardware(device)}")
    console.table(["loss", f"MiB at {large:,}", "seconds", f"MiB at {small:,}", "dense", "relative difference"], rows)


if __name__ == "__main__":
    main()
