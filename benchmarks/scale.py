"""What a million samples cost a worker: the time to its first step, the time to resume, and its memory. Linux only.

    python -m benchmarks.scale [start] [memory]

The encoders are tiny, so that nothing hides the cost of the data. The data set has a full index, and shards that are
links to one real shard, so the disk is not measured.
"""

import argparse
import json
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import pyarrow as pa
import torch

from infra import console
from infra.errors import Stopped
from infra.storage import Location
from pipeline import DataSet
from pipeline.sharding import output
from trainer import Config
from trainer.launch.job import Job
from trainer.launch.worker import run_worker
from trainer.runs.checkpoints import Checkpoints
from trainer.runs.log import Line
from trainer.training.distributed import World

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny

SHARD_SIZE, BATCH_SIZE, LOG_EVERY = 1000, 16, 10
EARLY, LATE, ROUNDS = 10, 250_000, 7


def write_dataset(folder: Path, samples: int) -> Path:
    sizes = {"train": SHARD_SIZE}
    one = DataSet(tiny.make_set(folder / "one", shard_size=SHARD_SIZE, captions=True, classes=False, sizes=sizes))
    out, (shard,) = folder / "many", one.manifest["shards"]
    shards = [shard | {"name": f"train-{number:06d}.tar"} for number in range(samples // SHARD_SIZE)]
    (out / "shards").mkdir(parents=True)
    for each in shards:
        (out / "shards" / each["name"]).hardlink_to(folder / "one/shards" / shard["name"])

    index, numbers = pa.concat_tables([one.index] * len(shards)), np.arange(len(shards) * SHARD_SIZE)
    ids = [f"{number // SHARD_SIZE:06d}/{number:09d}.jpg" for number in numbers.tolist()]
    for name, values in {"shard": numbers // SHARD_SIZE, "id": ids, "group": ids}.items():
        field = index.schema.field(name)
        index = index.set_column(index.schema.get_field_index(name), field, pa.array(values, field.type))
    facts = {key: one.manifest[key] for key in ("rejected", "reasons", "classes", "settings")}
    output.finish(Location(out), shards, index, {}, facts)
    return out


def begin(config: Config) -> bytes:
    """What the driver does. Returns what it sends to a worker."""
    job = Job(config)
    job.run.begin(job.config, job.fingerprints, job.samples)
    return pickle.dumps(job)


def work(sent: bytes, steps: int, on_line: Callable[[Line], None] = lambda line: None) -> float:
    """Be a worker for some steps, and save. Returns the seconds from having the model to the end of the first step."""
    job, times = pickle.loads(sent), []
    model = job.model_at(job.saved_step())

    def note(line: Line) -> None:
        times.append(time.perf_counter())
        on_line(line)

    ready, step = time.perf_counter(), iter(range(1, steps + 1))
    with suppress(Stopped):
        run_worker(job, torch.device("cpu"), World(), lambda: next(step) == steps, note, model)
    return times[0] - ready


def as_if_stopped_at(step: int, run: Path, copy: Path) -> None:
    """The run's checkpoint under another step's name, with a log as long as it would be by then."""
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(run, copy)
    checkpoints = Checkpoints(Location(copy / "checkpoints"))
    checkpoints.at(checkpoints.latest()).path.rename(checkpoints.at(step).path)
    line = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    lines = [json.dumps(line | {"step": each}) + "\n" for each in range(LOG_EVERY, step + 1, LOG_EVERY)]
    (copy / "metrics.jsonl").write_text("".join(lines))


def start(config: Config, folder: Path) -> None:
    began = time.perf_counter()
    sent = begin(config.changed({"out": folder / "first"}))
    rows = [["The driver opens the data set", time.perf_counter() - began]]
    rows.append(["Model ready to first step", work(sent, 1)])
    resumes: dict[int, list[float]] = {EARLY: [], LATE: []}
    for _ in range(ROUNDS):
        for step, times in resumes.items():
            as_if_stopped_at(step, folder / "first", folder / "resumed")
            times.append(work(begin(config.changed({"out": folder / "resumed"})), 1))
    rows += [[f"The same, resuming at step {step:,}", median(times)] for step, times in resumes.items()]
    console.table(["", "seconds"], [[name, f"{seconds:.2f}"] for name, seconds in rows])
    early = resumes[EARLY]
    console.say(f"Resumes are medians of {ROUNDS}; the early ones took {min(early):.2f} to {max(early):.2f} s.")

    dataset = pickle.loads(sent).mix.members[0].dataset
    index, job = dataset.index.nbytes / len(dataset), len(sent) / len(dataset)
    console.say(f"For each sample, a process holds {index:.0f} bytes of index and {job:.0f} of order.")


def memory(config: Config, folder: Path, steps: int) -> None:
    every, rows = steps // 10, []

    def measure(line: Line) -> None:
        if line["step"] % every == 0:
            rows.append([f"{line['step']:,}", psutil.Process().memory_info().rss / 1e6])

    work(begin(config.changed({"out": folder / "long", "checkpoint_every": every // 2})), steps, measure)
    console.table(["step", "resident MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["start", "memory"], metavar="start|memory")
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=5000, help="over which memory is watched")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = tiny.config(tiny.write_text_encoder(folder / "text"), write_dataset(folder, args.samples))
        config = config.changed({"steps": 2 * LATE, "batch_size": BATCH_SIZE, "cpus_per_worker": 1})
        console.say(f"{args.samples:,} samples, in batches of {BATCH_SIZE}, on one thread.")
        if "start" in args.parts:
            start(config, folder)
        if "memory" in args.parts:
            memory(config, folder, args.steps)


if __name__ == "__main__":
    main()
