"""Train the recipe chest on Open-i's reports, and score it in another hospital and on the findings that papers use.

    python -m benchmarks.second_hospital RAW WORK [--split val] [--only nih grounding findings]

- nih: zero-shot AUC on NIH ChestX-ray14, beside SigLIP 2 untrained and a probe on Open-i's labels.
- grounding: the heat maps against NIH's boxes, beside those of the recipe align.
- findings: four of Open-i's own headings and the papers' 18 findings, by cross-validation.

RAW holds the folders that `benchmarks.chest_sets` names. No NIH film is trained on. Choose settings with --split val.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from benchmarks import chest_sets
from infra import console, env, upgrade
from pipeline import DataSet, make_dataset
from trainer import load_model, train
from trainer.data.folds import Fold
from trainer.data.prompts import prompts_for
from trainer.encoding.features import FeatureCache
from trainer.evaluate import score
from trainer.evaluation.scores import Scores, auc
from trainer.evaluation.task import Split
from trainer.evaluation.tasks.zero_shot import zero_shot_classifier

PARTS = ("nih", "grounding", "findings")
SIGLIP = "google/siglip2-base-patch16-224"
OWN_FINDINGS = ["Cardiomegaly", "Pleural Effusion", "Pulmonary Atelectasis", "Opacity"]
OPEN_I_NAMES = {"Atelectasis": "Pulmonary Atelectasis", "Effusion": "Pleural Effusion", "Infiltration": "Infiltrate"}
FEWEST_POSITIVES, SEEDS, FOLDS = 20, 3, 5
PENALTIES = (1e-4, 1e-3, 1e-2)  # scikit-learn's C
LINEAR = {"model.cca_landmarks": 0}
FORMER = "the recipe of 477af60"


def former_keys(open_i: DataSet) -> dict[str, Any]:
    data = [{"path": str(open_i.location), "prompts": "chest-pairs"}]
    return upgrade.RECIPE_KEYS["chest"] | {"model.image_options": {"num_hidden_layers": 7}, "data": data}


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
    """Each film's scores, by the prompts that `unireco evaluate zero-shot` would take."""
    features = FeatureCache(load_model(model), keep=True)
    prompts = prompts_for(split.dataset, None, features.model.defaults.prompts)
    return zero_shot_classifier(features, findings, findings, prompts).scores(split.embed(features))


def show(title: str, entrants: dict[str, Scores]) -> None:
    """A row for each, with the first one's lead over it."""
    first, rows = next(iter(entrants.values())), []
    for name, own in entrants.items():
        interval = "{:.1f} to {:.1f}".format(*own.intervals()["auc"])
        lead = "" if own is first else "{:+.1f} ({:+.1f} to {:+.1f})".format(*first.gaps(own.measure, {})["auc"])
        mean, *by_finding = own.metrics().values()
        rows.append([name, mean, interval, lead, *by_finding])
    findings = [name.removeprefix("auc/")[:9] for name in first.metrics()][1:]
    console.say(f"{title}: {len(first.groups):,} samples of {len(set(first.groups)):,} patients")
    console.table(["model", "mean AUC", "95% interval", "the first's lead", *findings], rows)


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
    models[FORMER] = trained("chest", open_i, work / "small", former_keys(open_i))
    entrants = {name: zero_shot(model, split, findings) for name, model in (models | {"SigLIP 2": SIGLIP}).items()}
    entrants["probe"] = probe(work / "chest-0" / "model", open_i, split, findings)

    for view in (None, "PA"):
        scores = {name: scored(split, own, findings, view) for name, own in entrants.items()}
        show(f"{view or 'All'} films of {split}", scores)


def on_open_i(open_i: DataSet, labels: pd.DataFrame, work: Path) -> None:
    """Each study is scored by the fold that holds it out, and the folds are pooled, since some findings are rare."""
    whole, findings = Split.of(open_i, "all"), [*OWN_FINDINGS, *labels.columns]
    entrants = {}
    for name, keys in {"chest": {}, FORMER: former_keys(open_i)}.items():
        entrants[name] = scores = np.zeros((len(open_i), len(findings)))
        for number in range(1, FOLDS + 1):
            fold = f"{number}/{FOLDS}"
            model = trained("chest", open_i, work / "folds" / f"{name} {number}", keys | {"fold": fold})
            held_out = Split.of(Fold(str(open_i.location), fold), "test")
            scores[held_out.rows] = zero_shot(model, held_out, findings)

    def pooled(places: np.ndarray, columns: slice, targets: np.ndarray) -> dict[str, Scores]:
        measures = {name: auc(own[places, columns], targets, findings[columns]) for name, own in entrants.items()}
        return {name: Scores(whole.groups(places), measure) for name, measure in measures.items()}

    ids, count = pd.Index(whole.column("id")), len(OWN_FINDINGS)
    coded, listed = np.flatnonzero([own is not None for own in whole.column("classes")]), ids.isin(labels.index)
    show("Open-i's own headings", pooled(coded, slice(count), targets_of(whole, OWN_FINDINGS)[coded]))
    show("The papers' findings", pooled(np.flatnonzero(listed), slice(count, None), labels.loc[ids[listed]].to_numpy()))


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
        on_open_i(open_i, chest_sets.open_i_findings(raw), work)


if __name__ == "__main__":
    main()
