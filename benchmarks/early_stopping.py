"""A search that stops poor trials early, beside the same search with every trial run to its end.

    python -m benchmarks.early_stopping DATASET

Both search λ from 0.02 to 20 and τ from 0.01 to 1, with small.yaml on frozen features. The cost is counted in
training steps, so the machine need not be quiet.
"""

import argparse
import tempfile

from benchmarks import SMALL
from infra import cluster, console
from tune import sweep_lambda

SEARCH = "--model.freeze both --losses reco infonce --lam 0.02 20 --tau 0.01 1"
WAYS = {"in full": "--stop_early false --val.every 0", "stopping early": "--stop_early true"}


def search(dataset: str, trials: int, way: str) -> list[dict]:
    with tempfile.TemporaryDirectory() as out:
        flags = [
            "--config",
            SMALL,
            *SEARCH.split(),
            *way.split(),
            "--data",
            dataset,
            "--trials",
            str(trials),
            "--out",
            out,
        ]
        return sweep_lambda.main(flags)["trials"]


def best(trials: list[dict], loss: str) -> float:
    return max(t["score"] for t in trials if t["status"] == "complete" and t["params"]["loss.name"] == loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--trials", type=int, default=24)
    args = parser.parse_args()
    with cluster.connect():
        searches = {name: search(args.dataset, args.trials, way) for name, way in WAYS.items()}

    steps = {name: sum(trial["steps"] for trial in trials) for name, trials in searches.items()}
    rows = [
        [name, steps[name], *(f"{best(trials, loss):.2f}" for loss in ("reco", "infonce"))]
        for name, trials in searches.items()
    ]
    console.say()
    console.table(["search", "steps", "best reco", "best infonce"], rows)
    console.say(f"Stopping early took {steps['stopping early'] / steps['in full']:.0%} of the steps.")


if __name__ == "__main__":
    main()
