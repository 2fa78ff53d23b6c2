"""What SigLIP 2 gains on chest films and keeps on photos, with heads alone and with LoRA.

    python -m benchmarks.adapt_siglip sets/open-i sets/flickr8k FOLDER

It cuts small fixed subsets, trains with the recipe finetune-siglip, scores with `trainer.evaluate`, and writes
FOLDER/siglip.csv. Run again, it carries on. The ten lower layers of each tower never train, so their output for each
picture and text is computed once and kept in FOLDER: that changes no result, and saves most of an hour on one core.
"""

import argparse
import csv
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.siglip import modeling_siglip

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
    "heads": {"model.lora": 0, "model.freeze": "both", "steps": 96, "batch_size": 32},
    "LoRA": {f"model.frozen_{kind}_layers": FROZEN_LAYERS for kind in ("image", "text")}
    | {"steps": 32, "batch_size": 16},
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


@contextmanager
def lower_layers_once(folder: Path) -> Iterator[None]:
    """Inside the block, SigLIP's towers look up the output of their frozen layers by their input."""
    folder.mkdir(parents=True, exist_ok=True)
    files: list[Path] = []

    def note_inputs(module: torch.nn.Module, args: tuple, kwargs: dict, output: Tensor) -> None:
        if isinstance(module, modeling_siglip.SiglipVisionEmbeddings | modeling_siglip.SiglipTextEmbeddings):
            rows = args[0] if args else kwargs["input_ids"]
            files[:] = [folder / hashlib.sha256(row.contiguous().numpy()).hexdigest() for row in rows]

    def forward(self: Any, inputs_embeds: Tensor, **_: Any) -> BaseModelOutput:
        if new := [number for number, file in enumerate(files) if not file.exists()]:
            states = inputs_embeds[new]
            for layer in self.layers[:FROZEN_LAYERS]:
                states = layer(states, None)
            for number, state in zip(new, states.detach(), strict=True):
                torch.save(state.clone(), folder / "partial")
                (folder / "partial").replace(files[number])
        states = torch.stack([torch.load(file) for file in files])
        for layer in self.layers[FROZEN_LAYERS:]:
            states = layer(states, None)
        return BaseModelOutput(last_hidden_state=states)

    hook = torch.nn.modules.module.register_module_forward_hook(note_inputs, with_kwargs=True)
    with hook, patch.object(modeling_siglip.SiglipEncoder, "forward", forward):
        yield


def train(name: str, films: str, folder: Path) -> str:
    keys = SHARED | RUNS[name] | {"data": [{"path": films, "prompts": "chest"}], "out": str(folder / name)}
    run_job(Job(flags.config_from("finetune-siglip", keys), keep_checkpoints=False), track=False)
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
    with lower_layers_once(folder / "lower-layers"):
        models = {"as downloaded": MODEL} | {name: train(name, films, folder) for name in RUNS}
        rows = [score(name, model, films, photos) for name, model in models.items()]
    with (folder / "siglip.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    console.table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
