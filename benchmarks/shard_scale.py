"""How the time and memory of `unireco shard` grow with the samples, start-up aside. Linux only.

    python -m benchmarks.shard_scale --samples 20000 200000
    python -m benchmarks.shard_scale --samples 1000000 10000000 --no_pictures
    python -m benchmarks.shard_scale --samples 200000 1000000 --no_pictures --local

The input is one CSV file, with a caption, a label and a patient for each 64×64 JPEG file. All the files are one
picture, which is taken for a placeholder. With --no_pictures, no picture is opened, each has a signature of its own and
the tars stay empty; all else is done, from reading the table to finding copies and writing the manifest.
Each size runs in a new process. A process's peak is its resident size, which varies by several megabytes between runs.
So the driver's growth is taken from its allocations: the peak that tracemalloc sees, which has NumPy's arrays, plus the
peak of Arrow's pool. With --local the driver also runs the tasks, so nothing is traced.
"""

import argparse
import hashlib
import io
import multiprocessing
import os
import re
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from PIL import Image

from infra import cluster, console
from pipeline import make_dataset
from pipeline.formats.dicom import FileFacts
from pipeline.formats.images import Picture
from pipeline.formats.record import Reading
from pipeline.formats.signatures import SIGNATURE
from pipeline.sharding import job, output
from pipeline.sharding.decoding import Decoder
from pipeline.sharding.gate import Admitted

FILES_A_FOLDER = 1000
WARM_UP = 1000


class Measured(NamedTuple):
    seconds: float
    planning_seconds: float
    allocated_bytes: float
    driver_bytes: float
    worker_bytes: float
    spill_bytes: float


class NoPictures(Decoder):
    """Opens no file. Each sample gets a signature of noise, and no tar members."""

    def _digest_inputs(self, entries):
        return b""

    def _through_gate(self, entries):
        for entry in entries:
            record = entry.record
            signature = hashlib.shake_128(record.id.encode()).digest(SIGNATURE.itemsize)
            images = {record.images[0]: Picture(b"", signature, FileFacts())}
            yield entry, Admitted(record, Reading(record.texts[0], record.texts), images)

    def _members(self, row, sample, numbers):
        return b""


def write_input(root: Path, count: int) -> Path:
    pictures = root / "pictures"
    pictures.mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(pictures / "0.jpg")
    for number in range(1, FILES_A_FOLDER):
        (pictures / f"{number}.jpg").hardlink_to(pictures / "0.jpg")
    for folder in range(count // FILES_A_FOLDER + 1):
        (root / str(folder)).symlink_to(pictures)
    with (root / "table.csv").open("w") as file:
        file.write("image,caption,label,patient\n")
        for n in range(count):
            folder, name = divmod(n, FILES_A_FOLDER)
            file.write(f"{folder}/{name}.jpg,noise on a small square with the number {n},{n % 10},{n // 3}\n")
    return root / "table.csv"


def measure(count: int, local: bool, no_pictures: bool) -> Measured:
    seen = {}

    def decode_all(*arguments, real=job.decode_all):
        seen["planned"] = time.perf_counter()
        return real(*arguments)

    def finish(out, *arguments, real=output.finish):
        seen["spill"] = sum(file.stat().st_size for file in out.path.rglob("*.spill"))
        seen["worker"] = peak_bytes()[1]
        return real(out, *arguments)

    with ExitStack() as stack, redirect_stdout(io.StringIO()):
        stack.enter_context(patch.object(job, "decode_all", decode_all))
        stack.enter_context(patch.object(output, "finish", finish))
        if no_pictures:
            stack.enter_context(patch.object(job, "Decoder", NoPictures))
        roots = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2)]
        if not local:
            stack.enter_context(cluster.connect())
        for root, samples in zip(roots, (WARM_UP, count), strict=True):
            table, start = write_input(root, samples), time.perf_counter()
            if root == roots[-1] and not local:  # after the warm-up, so that imports do not count
                tracemalloc.start()
            assert len(make_dataset("table", table, root / "out", local=local)) == samples
        seconds = time.perf_counter() - start
        allocated = tracemalloc.get_traced_memory()[1] + pa.default_memory_pool().max_memory()
        return Measured(seconds, seen["planned"] - start, allocated, peak_bytes()[0], seen["worker"], seen["spill"])


def peak_bytes() -> tuple[int, int]:
    """Of this process, which is the driver, and of the largest that it has started."""
    parents, peaks = {}, {}
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError, KeyError):
            facts = dict(re.findall(r"(\w+):\s+(\d+)", status.read_text()))
            peaks[int(facts["Pid"])], parents[int(facts["Pid"])] = int(facts["VmHWM"]) * 1024, int(facts["PPid"])

    def is_ours(pid: int) -> bool:
        return pid in parents and (parents[pid] == os.getpid() or is_ours(parents[pid]))

    return peaks[os.getpid()], max((peak for pid, peak in peaks.items() if is_ours(pid)), default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, nargs=2, default=[20_000, 200_000], help="of the two jobs")
    parser.add_argument("--local", action="store_true", help="without Ray")
    parser.add_argument("--no_pictures", action="store_true", help="open no picture, and leave the tars empty")
    flags = parser.parse_args()
    report(flags.samples, flags.local, flags.no_pictures)


def report(counts: list[int], local: bool, no_pictures: bool) -> None:
    sizes = ["driver's allocations", "driver's peak", "largest other process", "spill"]
    header = ["samples", "seconds", "before decoding", *(f"{size}, MB" for size in sizes)]
    results = []
    for count in counts:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results.append(result := process.submit(measure, count, local, no_pictures).result())
        console.table(header, [[f"{count:,}", *result[:2], *(size / 1e6 for size in result[2:])]])
    (few, many), (small, large) = counts, results
    console.say(f"{many / few:g} times the samples took {large.seconds / small.seconds:.1f} times as long.")
    if not local:
        growth = (large.allocated_bytes - small.allocated_bytes) / (many - few)
        console.say(f"The driver's allocations grew by {growth:.1f} bytes a sample.")


if __name__ == "__main__":
    from benchmarks import shard_scale  # under the name by which Ray's workers can import NoPictures

    shard_scale.main()
