"""How many planted faults `unireco check --model` finds, beside cleanlab on the same features.

    python -m benchmarks.check_planted PART [PART ...] MODEL SET WORK [--seeds 1 2 3]

MODEL may be `align`, for that recipe's encoders as they are downloaded. cleanlab is no dependency: install it first.
It gets out-of-fold probabilities from scikit-learn's logistic regression, at each of three penalties.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize

from benchmarks import check_sets
from infra import console, env
from infra.storage import Location
from pipeline import DataSet
from trainer import load_model, score, train
from trainer.check import check
from trainer.config.flags import config_from
from trainer.encoding.features import FeatureCache
from trainer.model.build import build_model
from trainer.model.folder import save_model
from trainer.model.run_keys import with_model_keys

SHARE, SHARE_FOR_TRAINING, COPIES = 0.05, 0.2, 100


def checked(frame: pd.DataFrame, model: str, work: Path) -> tuple[DataSet, pd.DataFrame]:
    """The frame as a data set, and the problems that the command lists."""
    dataset = check_sets.as_dataset(frame, work / "set")
    with console.quiet():
        check(str(work / "set"), str(work / "page.html"), model=model)
    return dataset, pd.read_csv(work / "page.csv")


def counts(problems: pd.DataFrame, kind: str, planted: set[str]) -> dict[str, int]:
    is_planted = problems["id"][problems["problem"] == kind].isin(planted)
    top = is_planted[: len(planted)]
    return {
        "planted": len(planted),
        "in as many top flags": top.sum(),
        "flags": len(is_planted),
        "in all": is_planted.sum(),
    }


def labels(frame: pd.DataFrame, model: str, work: Path, rng: np.random.Generator) -> dict[str, float]:
    from cleanlab.rank import get_label_quality_scores

    rows = rng.choice(len(frame), round(SHARE * len(frame)), replace=False)
    planted = set(frame["id"][rows])
    dataset, problems = checked(check_sets.with_wrong_labels(frame, rows, rng), model, work)

    features = normalize(FeatureCache(load_model(model), keep=True).images(dataset, dataset.rows("all")).numpy())
    given = np.unique([own[0] for own in dataset.index["classes"].to_pylist()], return_inverse=True)[1]
    is_planted, found = np.isin(dataset.index["id"].to_pylist(), list(planted)), {}
    for strength in (1, 10, 100):
        chances = cross_val_predict(LogisticRegression(C=strength), features, given, method="predict_proba")
        worst = get_label_quality_scores(given, chances).argsort()[: len(planted)]
        found[f"cleanlab with C={strength}"] = is_planted[worst].sum()
    return counts(problems, "label", planted) | found


def captions(
    frame: pd.DataFrame, model: str, work: Path, rng: np.random.Generator, whole: bool = False
) -> dict[str, float]:
    """Single captions change places or, with `whole`, all of a photo's. A flag is a sample."""
    places: list = [(row, slice(None)) for row in range(len(frame))]
    if not whole:
        places = [(row, at) for row, own in enumerate(frame["text"]) for at in range(len(own))]
    chosen = [places[at] for at in rng.choice(len(places), round(SHARE * len(places)), replace=False)]
    _, problems = checked(check_sets.with_swapped_texts(frame, chosen), model, work)
    return counts(problems, "caption", {frame["id"][row] for row, _ in chosen})


def copies(frame: pd.DataFrame, model: str, work: Path, rng: np.random.Generator) -> dict[str, float]:
    """A copy is found if it is listed together with its own original."""
    pictures = frame[["id", "image", "split"]].assign(label="photo")  # so that nothing else is looked for
    _, problems = checked(check_sets.with_near_copies(pictures, COPIES, rng), model, work)
    pairs = problems[["id", "other"]].to_numpy().tolist()
    found = Counter(name for pair in pairs for name in check_sets.EDITS if f"{name}:{min(pair, key=len)}" in pair)
    return {"found": found.total(), **{name: found[name] for name in check_sets.EDITS}, "flags": len(pairs)}


def training(frame: pd.DataFrame, model: str, work: Path, rng: np.random.Generator) -> dict[str, float]:
    """The test accuracy of the recipe align. Train and val have wrong labels, and page.csv is excluded whole."""
    rows = np.flatnonzero(frame["split"] != "test")
    rows = rng.choice(rows, round(SHARE_FOR_TRAINING * len(rows)), replace=False)
    noisy = check_sets.with_wrong_labels(frame, rows, rng)
    checked(noisy[noisy["split"] != "test"], model, work)
    data, accuracies = check_sets.as_dataset(noisy, work / "whole"), {}
    for name, exclude in (("everything", None), ("excluded", work / "page.csv")):
        with console.quiet():
            train("align", data=str(data.location), exclude=exclude, out=work / name, local=True)
            accuracies[name] = score("zero-shot", work / name / "model", data)["metrics"]["zero_shot/accuracy"]
    return accuracies


PARTS = {"labels": labels, "captions": captions, "copies": copies, "training": training}
PARTS["all-captions"] = lambda *arguments: captions(*arguments, whole=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("model")
    parser.add_argument("set")
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()

    env.apply()
    model, frame = args.model, check_sets.as_frame(DataSet(args.set))
    if model == "align":
        config, model = with_model_keys(config_from("align", {}))[0], str(args.work.absolute() / "align")
        save_model(build_model(config.model, config.inputs), Location(model))
    for part in args.parts:
        for seed in args.seeds:
            work = args.work / f"{part}-{Path(args.set).name}-{seed}"
            figures = PARTS[part](frame, model, work, np.random.default_rng(seed))
            print(
                f"{part}, seed {seed}:", ", ".join(f"{name} {value:g}" for name, value in figures.items()), flush=True
            )


if __name__ == "__main__":
    main()
