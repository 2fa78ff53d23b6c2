"""How often the verdict of `auto` claims a gain where there is nothing to learn.

    python -m benchmarks.auto_shuffled START sets/eurosat sets/flickr8k [--seeds 20]

For each seed, the classes and the captions are shuffled among the pictures of each split. `auto` then runs on all the
sets together, from START alone and with a short race. The pictures are encoded once, for the first seed.
"""

import argparse
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

from infra import console
from pipeline import DataSet, make_dataset
from trainer import train
from trainer.auto import planner, screening, top_layers
from trainer.auto.starts import Start


def shuffled(dataset: DataSet, out: Path, seed: int) -> DataSet:
    rows, rng = [], np.random.default_rng(seed)
    for split in ("train", "val", "test"):
        samples = [dataset.read(row) for row in dataset.rows(split)]
        for sample, other in zip(samples, rng.permutation(len(samples)), strict=True):
            given = {"captions": samples[other].texts, "label": samples[other].classes}
            rows.append({"image": sample.images[0], "split": split} | {key: own for key, own in given.items() if own})
    return make_dataset("table", pd.DataFrame(rows), out, local=True, quiet=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start")
    parser.add_argument("sets", nargs="+", type=DataSet)
    parser.add_argument("--seeds", type=int, default=20)
    args = parser.parse_args()

    claims, start = 0, Start.of("the start", {"model.init": args.start})
    with (
        patch.object(screening, "starts_for", return_value=[start]),
        patch.object(planner, "PASSES", 0),
        patch.object(top_layers, "NOTHING_TO_GAIN", 0),
    ):
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory() as folder, console.quiet():
                data = [shuffled(dataset, Path(folder, str(n)), seed) for n, dataset in enumerate(args.sets)]
                verdict = train(data=data, out=Path(folder, "run"), seed=seed, local=True, log_model=False)["verdict"]
            claims += verdict["gain"]["low"] > 0
            console.say(f"Seed {seed}: " + "{value:+.1f} ({low:+.1f} to {high:+.1f})".format(**verdict["gain"]))
    console.say(f"The verdict claimed a gain for {claims} of {args.seeds} seeds.")


if __name__ == "__main__":
    main()
