"""The time and memory of retrieval's ranking, beside open_clip's. Needs the extra `open-clip`. Linux only.

    python -m benchmarks.ranking

Each row is a new process on one thread, with random pairs of 512-wide embeddings. Memory is its peak resident size,
torch and the embeddings included. Ours also computes the intervals.
"""

import argparse
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from open_clip_train.metrics import get_clip_metrics
from torch import Tensor

from infra import console
from trainer.evaluation.ranking import ranks
from trainer.evaluation.scores import Scores
from trainer.evaluation.tasks.retrieval import recall
from trainer.losses import normalize

WIDTH = 512
NOISE = 6  # so that recall is neither 0 nor 100


def unireco(images: Tensor, texts: Tensor) -> float:
    numbers = np.arange(len(images))
    pairs = np.stack([numbers, numbers], 1)
    scores = Scores([str(number) for number in numbers], recall(*ranks(images, texts, pairs), pairs))
    scores.intervals()
    return scores.metrics()["text_to_image/recall_1"]


def open_clip(images: Tensor, texts: Tensor) -> float:
    return 100 * get_clip_metrics(images, texts, 1.0)["text_to_image_R@1"]


def measure(rank: Callable[[Tensor, Tensor], float], count: int) -> tuple[str, float, float]:
    """Recall at 1, CPU seconds and peak megabytes."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    images = normalize(torch.randn(count, WIDTH))
    texts = normalize(images + NOISE * normalize(torch.randn(count, WIDTH)))
    start = time.process_time()
    score = rank(images, texts)
    seconds = time.process_time() - start
    return f"{score:.2f}", seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=50_000, help="the peer runs at a fifth of this")
    pairs = parser.parse_args().pairs
    runs = [(open_clip, pairs // 5), (unireco, pairs // 5), (unireco, pairs)]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        results = [pool.submit(measure, *run).result() for run in runs]
    rows = [[rank.__name__, f"{count:,}", *result] for (rank, count), result in zip(runs, results, strict=True)]
    console.table(["ranking", "pairs", "recall at 1", "CPU seconds", "peak, MB"], rows)
    (_, peer_seconds, peer_peak), (_, seconds, peak), _ = results
    console.say(
        f"Beside open_clip: {seconds / peer_seconds:.2f} times the time, {peak / peer_peak:.2f} times the memory."
    )


if __name__ == "__main__":
    main()
