"""Which device a model runs on, and in which precision."""

from typing import Literal

import torch

from infra.errors import UserError

Precisions = Literal["auto", "fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(gpus: float | None = None) -> torch.device:
    """This machine's GPU if it has one, and otherwise its CPU.

    Args:
        gpus: The value of `gpus_per_worker`. 0 asks for the CPU, and more than 0 for a GPU.

    Raises:
        UserError: A GPU is asked for and there is none, or there is one that this build of torch cannot use.
    """
    # device_count asks NVML, so it also counts a card whose driver is too old for is_available.
    if gpus == 0 or not (torch.cuda.is_available() or torch.cuda.device_count()):
        if gpus:
            raise UserError(
                f"gpus_per_worker asks for a GPU, and torch {torch.__version__} sees none on this machine. "
                "Set it to 0 to use the CPU, or see docs/install.md for a build of torch that suits the card."
            )
        return torch.device("cpu")
    try:
        torch.ones(1, device="cuda").add(1).item()  # a build may lack kernels for an old card
    except torch.OutOfMemoryError:
        raise UserError("The GPU has no free memory. End what uses it, or set CUDA_VISIBLE_DEVICES.") from None
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise UserError(
            f"This machine has a GPU that torch {torch.__version__} cannot use: {cause}. Install a build of torch "
            "that suits the card and its driver (docs/install.md), or set CUDA_VISIBLE_DEVICES= to use the CPU."
        ) from None
    return torch.device("cuda")


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The type that the towers compute in. "auto" is bf16 if the hardware has it, else fp16 on a GPU and fp32."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Private, since torch has no public test that tells a CPU's own bf16 from the much slower emulation.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision in `dtype`. With fp32 it turns off any autocast that surrounds it."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
