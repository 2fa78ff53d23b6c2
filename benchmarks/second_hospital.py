"""Train the recipe chest on Open-i's reports, and score it in another hospital and on the findings that papers use.

    python -m benchmarks.second_hospital RAW WORK [--split val] [--only nih grounding findings]

- nih: zero-shot AUC on NIH ChestX-ray14, beside SigLIP 2 untrained and a probe on Open-i's labels.
- grounding: the heat maps against NIH's boxes, beside those of the recipe align.
- findings: Open-i's 18 findings, by cross-validation.

RAW holds the folders that `benchmarks.chest_sets` names. No NIH film is trained on. Choose settings with --split val.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks import chest_sets
from infra import console, env, upgrade
from pipeline import DataSet, make_dataset
from trainer import load_model, train
from trainer.encoding.features import FeatureCache
from trainer.evaluate import score
from trainer.evaluation.scores import Scores, auc
from trainer.evaluation.task import Split
from trainer.evaluation.tasks.zero_shot import ZeroShot
from tune import compare

PARTS = ("nih", "grounding", "findings")
SIGLIP = "google/siglip2-base-patch16-224"
OWN_FINDINGS = ["Cardiomegaly", "Pleural Effusion", "Pulmonary Atelectasis", "Opacity"]
OPEN_I_NAMES = {"Atelectasis": "Pulmonary Atelectasis", "Effusion": "Pleural Effusion", "Infiltration": "Infiltrate"}
FEWEST_POSITIVES, SEEDS = 20, 3
PENALTIES = (1e-4, 1e-3, 1e-2)  # scikit-learn's C
LINEAR = {"model.cca_landmarks": 0}
SMALL = upgrade.RECIPE_KEYS["chest"] | {"model.image_options": {"num_hidden_layers": 7}}  # the recipe of 477af60


def trained(recipe: str, open_i: DataSet, out: Path, keys: dict[str, Any]) -> Path:
    usual = {"data": [str(open_i.location)], "val.classes": OWN_FINDINGS, "log_model": False}
    train(recipe, out=str(out), local=True, **usual | keys)
    return out / "model"


def targets_of(split: Split, findings: list[str]) -> np.ndarray:
    return np.array([[name in (own or ()) for name in findings] for own in split.column("classes")], dtype=int)


def common_findings(split: Split) -> list[str]:
    names = list(split.dataset.classes)
    return [
        name for name, count in zip(names, targets_of(split, names).sum(0), strict=True) if count >= FEWEST_POSITIVES
    ]


def scored(split: Split, scores: np.ndarray, findings: list[str], view: str | None = None) -> Scores:
    """The AUCs of all the split's films, or of those of one view."""
    views = np.array(split.dataset.extra("view"))[split.rows]
    places = np.flatnonzero(views == (view or views))
    return Scores(split.groups(places), auc(scores[places], targets_of(split, findings)[places], findings))


def zero_shot(model: Path | str, split: Split, findings: list[str]) -> np.ndarray:
    """Each film's scores, as `unireco evaluate zero-shot` gives them."""
    features = FeatureCache(load_model(model), keep=True)
    task = ZeroShot(split, classes=findings)
    return task.run(features, None).items[1]  # type: ignore[arg-type]


def probe(model: Path, open_i: DataSet, split: Split, findings: list[str]) -> np.ndarray:
    """Logistic regression on the same features, from Open-i's labels. NIH's val split chooses its penalty."""
    features, known, val = (
        FeatureCache(load_model(model), keep=True),
        Split.of(open_i, "train"),
        Split.of(split.dataset, "val"),
    )
    inputs, of_val, of_split = (each.encode(features).numpy() for each in (known, val, split))
    centre, spread = inputs.mean(0), inputs.std(0).mean()
    basis = np.linalg.qr((inputs - centre).T)[0]  # the same fit, in fewer dimensions
    inputs, of_val, of_split = ((each - centre) @ basis / spread for each in (inputs, of_val, of_split))
    labels = targets_of(known, [OPEN_I_NAMES.get(name, name) for name in findings]).T
    fits = [[LogisticRegression(C=penalty, max_iter=300).fit(inputs, own) for own in labels] for penalty in PENALTIES]

    def scores(fit: list[LogisticRegression], rows: np.ndarray) -> np.ndarray:
        return np.stack([each.decision_function(rows) for each in fit], axis=1)

    return scores(max(fits, key=lambda fit: scored(val, scores(fit, of_val), findings).metrics()["auc"]), of_split)


def on_nih(open_i: DataSet, split: Split, work: Path) -> None:
    findings = common_findings(split)
    models = {
        f"chest, seed {seed}": trained("chest", open_i, work / f"chest-{seed}", {"seed": seed}) for seed in range(SEEDS)
    }
    models["without landmarks"] = trained("chest", open_i, work / "linear", LINEAR)
    former = {"data": [{"path": str(open_i.location), "prompts": "chest-pairs"}]}
    models["the recipe of 477af60"] = trained("chest", open_i, work / "small", SMALL | former)
    entrants = {name: zero_shot(model, split, findings) for name, model in (models | {"SigLIP 2": SIGLIP}).items()}
    entrants["probe"] = probe(work / "chest-0" / "model", open_i, split, findings)

    for view in (None, "PA"):
        ours, rows = scored(split, entrants["chest, seed 0"], findings, view), []
        for name, scores in entrants.items():
            own = scored(split, scores, findings, view)
            interval = "{:.1f} to {:.1f}".format(*own.intervals()["auc"])
            lead = "{:+.1f} ({:+.1f} to {:+.1f})".format(*ours.gaps(own.measure, {})["auc"])
            mean, *by_finding = own.metrics().values()
            rows.append([name, mean, interval, lead, *by_finding])
        console.say(f"{view or 'All'} films of {split}: {len(ours.groups):,}, of {len(set(ours.groups)):,} patients")
        console.table(["model", "mean AUC", "95% interval", "lead of seed 0", *(name[:6] for name in findings)], rows)
    score("zero-shot", work / "chest-0" / "model", open_i, classes=OWN_FINDINGS, against=work / "small" / "model")


@env.applied()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("raw", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--split", choices=("val", "test"), default="test", help="of NIH")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()

    raw, work = args.raw.absolute(), args.work.absolute()
    open_i, nih = make_dataset("open-i", raw / "open-i", work / "open-i", local=True), chest_sets.nih(raw, work / "nih")
    if "nih" in args.only:
        on_nih(open_i, Split.of(nih, args.split), work)
    if "grounding" in args.only:
        for recipe in ("chest", "align"):
            model = trained(recipe, open_i, work / f"{recipe}-0", {"seed": 0})
            score("grounding", model, nih, split=args.split, boxes=str(raw / "nih" / "BBox_List_2017.csv"))
    if "findings" in args.only:
        data = chest_sets.open_i_findings(raw, open_i, work / "open-i-findings").location
        words = "--config chest --losses infonce --loss.tau 0.1 --val.min_positives 1 --folds 5 --seeds 1 --local"
        compare.main([*words.split(), "--data", str(data), "--out", str(work / "folds")])


if __name__ == "__main__":
    main()
