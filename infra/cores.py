"""The cores and memory that this process may use. `os` gives the machine's, also inside a container or a Slurm job."""

import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
# Each holds a quota of CPU time and the period that it is for: in cgroup v2, and in cgroup v1.
QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
MEMORY_FILES = ("memory.max", "memory/memory.limit_in_bytes")  # likewise


def usable_cores() -> int:
    """The cores that this process may run on, or its container's CPU limit if that is lower."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in QUOTA_FILES:
        if (CGROUP / names[0]).is_file():
            quota, period = " ".join((CGROUP / name).read_text() for name in names).split()
            if quota.isdecimal():  # "max" and "-1" mean that there is no limit
                return min(cores, math.ceil(int(quota) / int(period)))
    return cores


def usable_memory() -> int:
    """The bytes of the machine's memory, or its container's limit if that is lower."""
    limits = [(CGROUP / name).read_text().strip() for name in MEMORY_FILES if (CGROUP / name).is_file()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdecimal, limits))])
