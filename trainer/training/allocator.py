"""Keeps a CPU training step from paying for fresh pages."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def reuse_freed_memory() -> None:
    """Make glibc keep freed memory, so that the process stays at its peak size.

    Otherwise it gives each large block back to the kernel, which clears it again for the next step's activations.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
