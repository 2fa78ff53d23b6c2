"""What a loader costs a core, beside the bare decoding of the same JPEGs.

    python -m benchmarks.loader [--profile] [DATASET ...]

A loader that feeds a GPU reads, checks, decodes, cuts and tokenizes, and the card resizes. That part runs on the host,
so it is measured without a card. Each figure includes the copy into shared memory. Without a data set, the pictures
are generated: photos for small.yaml, and films for `mimic-reco`.
"""

import argparse
import cProfile
import io
import pstats
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from statistics import median

import torch
from PIL import Image

from benchmarks import SMALL
from benchmarks.workload import WORKLOADS, Workload, prepare
from infra import console
from trainer import Config
from trainer.config import flags
from trainer.data.batches import RawBatches
from trainer.data.triplets import Triplets
from trainer.launch.job import Job

BATCH_SIZE, BATCHES, ROUNDS = 64, 8, 7


def bare(jpegs: list[bytes]) -> None:
    for jpeg in jpegs:
        Image.open(io.BytesIO(jpeg)).load()


def loader(batches: RawBatches, device: str) -> None:
    batches.device = torch.device(device)
    for index in range(BATCHES):
        ForkingPickler.loads(ForkingPickler.dumps(batches[index]))


def milliseconds(work: Callable[[], None]) -> float:
    began = time.process_time()
    work()
    return 1e3 * (time.process_time() - began) / (BATCHES * BATCH_SIZE)


def measure(name: str, config: Config, profile: bool) -> list[object]:
    job = Job(config)
    triplets = Triplets(job.mix, slice(None))
    batches = RawBatches(triplets, job.model_at(0), job.config.samples_at_once())
    jpegs = [triplet.jpeg for index in range(BATCHES) for triplet in triplets.draw(index)]
    works = [partial(bare, jpegs), partial(loader, batches, "cuda"), partial(loader, batches, "cpu")]
    rounds = [[milliseconds(work) for work in works] for _ in range(ROUNDS)]
    if profile:
        with cProfile.Profile() as profiler:
            works[1]()
        pstats.Stats(profiler).strip_dirs().sort_stats("tottime").print_stats(14)
    floor, for_gpu, for_cpu = map(median, zip(*rounds, strict=True))
    return [name, *(f"{figure:.2f}" for figure in (floor, for_gpu, for_gpu / floor, for_cpu, for_cpu / floor))]


def generated(workload: Workload, folder: str) -> Config:
    """The text encoder is cut down, as only its tokenizer works here."""
    small = Workload(workload.recipe, workload.mode, workload.spread, WORKLOADS["small"].bert)
    return prepare(small, Path(folder), BATCH_SIZE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="*", metavar="DATASET", help="data sets to load as small.yaml does")
    parser.add_argument("--profile", action="store_true", help="also show where a GPU's loader spends its time")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for path in args.datasets:
        config = flags.config_from(SMALL, {"data": [path], "batch_size": BATCH_SIZE, "val.data": []})
        rows.append(measure(Path(path).name, config, args.profile))
    for name, workload in {} if args.datasets else zip(("photos", "films"), WORKLOADS.values(), strict=True):
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(name, generated(workload, scratch), args.profile))
    console.say("Milliseconds of CPU time a sample")
    console.table(["", "decoding", "for a GPU", "over decoding", "for a CPU", "over decoding"], rows)


if __name__ == "__main__":
    main()
