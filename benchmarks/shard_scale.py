"""How the time and memory of `pipeline.shard` on Ray grow with ten times the samples, start-up aside. Linux only.

    python -m benchmarks.shard_scale

The input is a table that names 64×64 JPEG files. Memory is the peak resident size that the kernel has seen.
"""

import argparse
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from infra import cluster, console
from pipeline import make_dataset

WARM_UP = 1000


def write_images(folder: Path, count: int) -> None:
    for number in range(count):
        file = folder / f"{number // 1000}/{number}.jpg"
        if number % 1000 == 0:
            file.parent.mkdir()
            first = file
            Image.fromarray(np.random.default_rng(number).integers(0, 256, (64, 64, 3), np.uint8)).save(file)
        else:
            file.hardlink_to(first)


def shard(folder: Path, count: int) -> tuple[float, float]:
    """Seconds taken and megabytes written."""
    table = folder / f"{count}.csv"
    with table.open("w") as file:
        file.write("image,caption,label\n")
        file.writelines(
            f"{n // 1000}/{n}.jpg,noise on a small square with the number {n},{n % 10}\n" for n in range(count)
        )
    start = time.perf_counter()
    dataset = make_dataset("table", table, folder / f"out-{count}", quiet=True)
    elapsed = time.perf_counter() - start
    assert len(dataset) == count
    return elapsed, sum(each["bytes"] for each in dataset.manifest["shards"]) / 1e6


def peak_megabytes() -> tuple[float, float]:
    """Of this process, which is the driver, and of the largest that it has started."""
    parents, peaks = {}, {}
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError, KeyError):
            facts = dict(re.findall(r"(\w+):\s+(\d+)", status.read_text()))
            peaks[int(facts["Pid"])], parents[int(facts["Pid"])] = int(facts["VmHWM"]) / 1e3, int(facts["PPid"])

    def is_ours(pid: int) -> bool:
        return pid in parents and (parents[pid] == os.getpid() or is_ours(parents[pid]))

    return peaks[os.getpid()], max(peak for pid, peak in peaks.items() if is_ours(pid))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=20_000, help="of the smaller job")
    counts = [parser.parse_args().samples * factor for factor in (1, 10)]
    with tempfile.TemporaryDirectory() as scratch, cluster.connect():
        folder = Path(scratch)
        write_images(folder, max(*counts, WARM_UP))
        shard(folder, WARM_UP)
        rows = [[f"{count:,}", *shard(folder, count), *peak_megabytes()] for count in counts]
    console.table(["samples", "seconds", "shards, MB", "driver's peak, MB", "largest other process, MB"], rows)
    console.say(f"Ten times the samples took {rows[1][1] / rows[0][1]:.1f} times as long.")


if __name__ == "__main__":
    main()
