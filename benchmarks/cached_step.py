"""A training step on cached features or activations, beside the same step through the frozen layers.

    python -m benchmarks.cached_step DATASET

It trains the heads of small.yaml, and the top two image layers of `align`. Each run is timed by its own log.
"""

import argparse
import tempfile
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks import SMALL
from infra import console
from trainer import load_model
from trainer.config import flags
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from trainer.runs.log import Line
from trainer.training import cached

STEPS_A_LINE = 4
SHARED = {"inputs.augment": "none", "val.data": [], "precision": "fp32", "local": True, "log_every": STEPS_A_LINE}
TOP_LAYERS = {"model.freeze": "text", "model.frozen_image_layers": 10, "model.head_init": "random"}
# A recipe and its changes. With top layers, the first line of the log is the epoch that fills the cache.
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "heads": (SMALL, {"model.freeze": "both"}),
    "top two layers": ("align", TOP_LAYERS | {"batch_size": 16, "max_samples": 16 * STEPS_A_LINE}),
}


def run(name: str, dataset: str, steps: int) -> tuple[list[Line], dict]:
    """The log and the final weights."""
    recipe, changes = RUNS[name]
    lines: list[Line] = []
    with tempfile.TemporaryDirectory() as out:
        keys = SHARED | changes | {"data": [dataset], "steps": steps, "out": out}
        run_job(Job(flags.config_from(recipe, keys), keep_checkpoints=False), track=False, on_line=lines.append)
        return lines, load_model(f"{out}/model").state_dict()


def compare(name: str, dataset: str, steps: int) -> list[object]:
    """The samples a second without and with the caches, their ratio, and how far the losses and weights differ."""
    fast, fast_weights = run(name, dataset, steps)
    with patch.object(cached, "MAX_FEATURES", 0):
        slow, slow_weights = run(name, dataset, steps)
    rates = [median(line["samples_per_second"] for line in lines[1:]) for lines in (slow, fast)]  # less the warm-up
    loss_gap = max(abs(ours["loss"] / theirs["loss"] - 1) for ours, theirs in zip(fast, slow, strict=True))
    weight_gap = max(float((fast_weights[key] - weight).abs().max()) for key, weight in slow_weights.items())
    return [name, *rates, rates[1] / rates[0], f"{loss_gap:.1e}", f"{weight_gap:.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_args()

    columns = ["what trains", "samples/s", "cached", "ratio", "losses differ by", "weights by"]
    console.table(columns, [compare(name, args.dataset, args.steps) for name in args.runs])


if __name__ == "__main__":
    main()
