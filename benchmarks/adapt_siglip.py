"""What SigLIP 2 gains on chest films and keeps on photos, with heads alone and with LoRA.

    python -m benchmarks.adapt_siglip sets/open-i sets/flickr8k FOLDER

It cuts small fixed subsets, trains on the films, scores with `trainer.evaluate`, and writes
FOLDER/siglip.csv. Run again, it carries on.
"""

import argparse
import csv
import json
from pathlib import Path
from typing import Any

from infra import console
from pipeline import make_dataset
from pipeline.dataset.reader import DataSet
from trainer import evaluate
from trainer.config import flags
from trainer.launch.driver import run_job
from trainer.launch.job import Job

MODEL = "google/siglip2-base-patch16-224"
FINDINGS = {
    "Cardiomegaly": "cardiomegaly",
    "Opacity": "lung opacity",
    "Pleural Effusion": "pleural effusion",
    "Pulmonary Atelectasis": "atelectasis",
    "normal": "no finding",
}
# The first so many studies of each split that are normal, and that have one of the findings. None is all of them.
FILMS = {"train": (80, 176), "val": (50, None), "test": (None, None)}
PHOTOS, CAPTIONS = 100, 2
FROZEN_LAYERS = 10
SHARED = {"inputs.augment": "none", "precision": "fp32", "val.every": 0, "keep": "last", "local": True}
RUNS: dict[str, dict[str, Any]] = {
    "heads": {"model.freeze": "both", "steps": 96, "batch_size": 32},
    "LoRA": {f"model.frozen_{kind}_layers": FROZEN_LAYERS for kind in ("image", "text")}
    | {"model.lora": 8, "steps": 32, "batch_size": 16},
}


def cut_films(open_i: str, folder: Path) -> str:
    """The first image of each chosen study, labelled with FINDINGS alone."""
    dataset, rows = DataSet(open_i), {}
    classes = dataset.index["classes"].to_pylist()
    known = [[FINDINGS[name] for name in names or () if name in FINDINGS] for names in classes]
    for split, counts in FILMS.items():
        normal = [row for row in dataset.rows(split) if known[row] == ["no finding"]]
        ill = [row for row in dataset.rows(split) if known[row] and "no finding" not in known[row]]
        rows[split] = [(row, {"labels": known[row]}) for row in normal[: counts[0]] + ill[: counts[1]]]
    return _shard(dataset, rows, folder / "films", label_column="labels")


def cut_photos(flickr8k: str, folder: Path) -> str:
    dataset = DataSet(flickr8k)
    rows = [(row, {"captions": dataset.read(row).texts[:CAPTIONS]}) for row in dataset.rows("test")[:PHOTOS]]
    return _shard(dataset, {"test": rows}, folder / "photos", text_column="captions")


def _shard(dataset: DataSet, rows: dict[str, list], out: Path, **columns: Any) -> str:
    if not (out / "manifest.json").exists():
        for split, chosen in rows.items():
            (raw := out.with_suffix(".raw") / split).mkdir(parents=True, exist_ok=True)
            for row, _ in chosen:
                (raw / f"{row}.jpg").write_bytes(dataset.read(row).images[0])
            lines = [json.dumps({"file_name": f"{row}.jpg"} | cells) for row, cells in chosen]
            (raw / "metadata.jsonl").write_text("\n".join(lines))
        make_dataset("folder", out.with_suffix(".raw"), out, local=True, val=0, test=0, quiet=True, **columns)
    return str(out)


def train(name: str, films: str, folder: Path) -> str:
    keys = SHARED | RUNS[name] | {"data": [{"path": films, "prompts": "chest"}], "out": str(folder / name)}
    run_job(Job(flags.config_from(None, keys | {"model.init": MODEL}), keep_checkpoints=False), track=False)
    return str(folder / name / "model")


def score(name: str, model: str, films: str, photos: str) -> dict[str, object]:
    row: dict[str, object] = {"model": name}
    for column, metric, results in (
        ("open_i_auc", "zero_shot/auc", evaluate.score("zero-shot", model, films, prompts="chest")),
        ("flickr8k_mean_recall", "mean_recall", evaluate.score("retrieval", model, photos)),
    ):
        values = (results["metrics"][metric], *results["intervals"][metric])
        row |= {column + end: round(value, 1) for end, value in zip(("", "_low", "_high"), values, strict=True)}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("open_i")
    parser.add_argument("flickr8k")
    parser.add_argument("folder", type=lambda name: Path(name).absolute())
    args = parser.parse_args()
    folder = args.folder

    films, photos = cut_films(args.open_i, folder), cut_photos(args.flickr8k, folder)
    models = {"as downloaded": MODEL} | {name: train(name, films, folder) for name in RUNS}
    rows = [score(name, model, films, photos) for name, model in models.items()]
    with (folder / "siglip.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    console.table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
