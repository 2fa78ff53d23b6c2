"""Which device a process computes on: a CUDA card, Apple silicon's GPU, or the CPU."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.backends import cuda

from infra.errors import UserError

# Only torch's own allocator raises OutOfMemoryError. The driver, cuBLAS, cuDNN, Triton and Metal say it in a message.
OUT_OF_MEMORY = re.compile(
    r"out of memory|_ALLOC(ATION)?_FAILED"
    r"|(CUBLAS|CUDNN)_STATUS_NOT_INITIALIZED"  # there was no room for the library's handle
    r"|unable to find (an engine|a valid cuDNN algorithm)",  # there was no room for any algorithm's workspace
    re.IGNORECASE,
)

cudnn: Any = torch.backends.cudnn  # its settings are made at run time, so no type checker sees them


def count_gpus() -> int:
    """The GPUs of this machine. Apple silicon has one, which is how Ray counts it too."""
    # device_count asks NVML, so it also counts a card whose driver is too old for is_available.
    return torch.cuda.device_count() or int(torch.backends.mps.is_available())


def choose_device(gpus: float | None = None) -> torch.device:
    """The device of a process that has reserved this many GPUs.

    Args:
        gpus: 0 gives the CPU, and more than 0 a GPU. With a fraction, the process is limited to that share of the
            GPU's memory from now on. None gives a GPU if this machine has one.

    Raises:
        UserError: A GPU is asked for and there is none, or there is one that this build of torch cannot use.
    """
    if gpus == 0 or not count_gpus():
        if gpus:
            raise UserError(
                f"gpus_per_worker asks for a GPU, and torch {torch.__version__} sees none on this machine. "
                "Set it to 0 to use the CPU, or see docs/install.md for a build of torch that suits the GPU."
            )
        return torch.device("cpu")
    device = torch.device("cuda" if torch.cuda.device_count() else "mps")
    if device.type == "cuda":
        _check_cuda()
    if gpus and gpus < 1:  # Ray schedules by the fraction but does not enforce it
        torch.get_device_module(device).set_per_process_memory_fraction(gpus)
    return device


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor from the host. The host waits for the copy unless the device is a CUDA card.

    On mps, a copy that is not waited for can read memory that was freed meanwhile (pytorch/pytorch issue 189690).
    """
    return tensor.to(device, non_blocking=device.type == "cuda")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error, or the one that caused it, says that the GPU's memory ran out. All are RuntimeErrors."""
    if isinstance(error, torch.OutOfMemoryError) or OUT_OF_MEMORY.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


@contextmanager
def reliable_kernels() -> Iterator[None]:
    """Keep a CUDA card from two kinds of kernel for the length of the block, which must include any backward pass.

    TF32, which cuDNN uses by default, would give fp32 ten bits of precision. cuDNN's attention can give NaN gradients
    for masked texts of 64 tokens (pytorch/pytorch issue 196678), so torch's flash and memory-efficient kernels run.
    """
    precisions, attention = (cudnn.conv.fp32_precision, cuda.matmul.fp32_precision), cuda.cudnn_sdp_enabled()
    _set_fp32_precision("ieee", "ieee")
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        _set_fp32_precision(*precisions)
        cuda.enable_cudnn_sdp(attention)


def _set_fp32_precision(convolutions: str, products: str) -> None:
    # torch has an old and a new form of each setting, and reading the old one raises if the two disagree.
    cudnn.allow_tf32, cuda.matmul.allow_tf32 = convolutions == "tf32", products == "tf32"
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = convolutions
    cuda.matmul.fp32_precision = products


def _check_cuda() -> None:
    try:
        torch.ones(1, device="cuda").add(1).item()  # a build may lack kernels for an old card
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise UserError("The GPU has no free memory. End what uses it, or set CUDA_VISIBLE_DEVICES.") from None
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise UserError(
            f"This machine has a GPU that torch {torch.__version__} cannot use: {cause}. Install a build of torch "
            "that suits the GPU and its driver (docs/install.md), or set CUDA_VISIBLE_DEVICES= to use the CPU."
        ) from None
