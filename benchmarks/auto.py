"""The recipe `auto` beside what an expert would try, on fixed subsets of five public data sets.

    python -m benchmarks.auto RAW WORK [--sets cifar100 eurosat] [--minutes 5] [--peers false]

RAW holds the folders cifar100, eurosat, clothing, open-i and flickr8k, as they were downloaded. `auto` runs from the
command line with an empty cache, and is timed. The peers are not. All are then scored on the whole test split:

- SigLIP 2 as it was downloaded.
- scikit-learn's logistic regression on DINOv2-small's features, with its C chosen on val.
- The fixed recipe that validates best: `align`, and `chest` for films or else SigLIP 2's heads alone.

What WORK already holds is not run again.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from benchmarks.auto_sets import NAMES, make_subset
from infra import console, env
from pipeline import DataSet
from trainer import load_model, train
from trainer.data.preview import is_grey
from trainer.encoding.features import FeatureCache
from trainer.evaluation.scores import Measure, Scores, prefixed
from trainer.evaluation.task import FrozenTask, Split
from trainer.evaluation.tasks.retrieval import Retrieval
from trainer.evaluation.tasks.zero_shot import ZeroShot

SIGLIP = "google/siglip2-base-patch16-224"
RECIPES = {
    "align": {"config": "align", "inputs.image_size": 224},
    "chest": {"config": "chest"},
    "heads": {"model.init": SIGLIP, "model.freeze": "both", "model.lora": 0, "inputs.augment": "none", "epochs": 5}
    | {"loss.name": "unicl", "optim.head_lr": 1e-4, "optim.warmup": 0.1},
}
STRENGTHS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


def run_auto(work: Path, minutes: float) -> float:
    """The seconds from the command to its last line."""
    if not (timing := work / "seconds.json").exists():
        flags = ["--data", work / "set", "--out", work / "auto", "--minutes", minutes]
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "trainer.run", *map(str, flags)], check=True)
        timing.write_text(json.dumps(time.perf_counter() - began))
    return json.loads(timing.read_text())


def best_recipe(work: Path) -> str:
    scores = {}
    for name in ("align", "chest" if is_grey(DataSet(work / "set")) else "heads"):
        with console.quiet():
            results = train(**RECIPES[name], data=work / "set", out=work / name, local=True, log_model=False)
        scores[name] = results["metrics"]["val/score"]
    return max(scores, key=scores.__getitem__)


def features_of(model: Path | str) -> FeatureCache:
    return FeatureCache(load_model(model), keep=True)


def scored(task: FrozenTask, model: Path | str) -> Scores:
    features = features_of(model)
    return task.score(features, task.split.encode(features))


def probe(task: ZeroShot, features: FeatureCache) -> Measure:
    labels, inputs, targets = task.labels, {}, {}
    for name in ("train", "val", "test"):
        split = Split.of(task.split.dataset, name)
        places, targets[name] = labels.of(split)
        inputs[name] = split.encode(features)[places].numpy()
    scaled = StandardScaler().fit(inputs["train"]).transform

    def logits(strength: float) -> dict[str, np.ndarray]:
        columns = [targets["train"]] if labels.exclusive else (targets["train"] == 1).T
        own: dict[str, list[np.ndarray]] = {"val": [], "test": []}
        for column in columns:
            model = LogisticRegression(C=strength, max_iter=300)
            is_fitted = len(set(column)) > 1 and model.fit(scaled(inputs["train"]), column)
            for name, rows in own.items():
                rows.append(model.decision_function(scaled(inputs[name])) if is_fitted else np.zeros(len(inputs[name])))
        return {name: np.column_stack(rows) for name, rows in own.items()}

    def on_val(fitted: dict[str, np.ndarray]) -> float:
        return labels.measure(fitted["val"], targets["val"])(np.ones(len(targets["val"])))[labels.metric]

    return prefixed({"zero_shot": labels.measure(max(map(logits, STRENGTHS), key=on_val)["test"], targets["test"])})


def compare(work: Path) -> list[object]:
    """The metric, each one's score, and auto's gap to the best of the others with its paired interval."""
    test, recipe = Split.of(DataSet(work / "set"), "test"), best_recipe(work)
    task = ZeroShot(test) if test.dataset.classes else Retrieval(test)
    metric, ours = task.names[-1], scored(task, work / "auto" / "model")
    peers = [scored(task, SIGLIP).measure, None, scored(task, work / recipe / "model").measure]
    if isinstance(task, ZeroShot):
        peers[1] = probe(task, features_of(work / "align" / "model"))

    def score(measure: Measure | None) -> float:
        return measure(np.ones(len(ours.groups)))[metric] if measure else 0.0

    gap = ours.gaps(max(filter(None, peers), key=score), task.sample_sizes())[metric]
    scores = [score(measure) or "" for measure in (*peers, ours.measure)]
    return [metric, *scores, recipe, "{:+.1f} ({:+.1f} to {:+.1f})".format(*gap)]


@env.applied()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("raw", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sets", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--peers", choices=["true", "false"], default="true")
    args = parser.parse_args()

    rows = []
    for name in args.sets:
        work = args.work.absolute() / name
        os.environ |= {"UNIRECO_HOME": str(work / "home"), "UNIRECO_CACHE": str(work / "cache")}
        if not (work / "set").exists():
            make_subset(name, args.raw.absolute(), work / "set")
        rows.append([name, run_auto(work, args.minutes), *(compare(work) if args.peers == "true" else [])])
    header = ["Data", "seconds", "metric", "SigLIP 2", "probe", "recipe", "auto", "which recipe", "auto less the best"]
    console.table(header[: len(rows[0])], rows)


if __name__ == "__main__":
    main()
