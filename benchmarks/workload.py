"""A recipe with generated shards and random weights of the right shapes, so that timing it needs no network."""

import csv
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks import SMALL
from pipeline import make_dataset
from trainer import Config
from trainer.config.flags import config_from

SAMPLES, SHARD_SIZE, PICTURES = 512, 64, 16
MEDIAN_WORDS = 11
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


@dataclass(frozen=True)
class Workload:
    recipe: str  # or a YAML file
    mode: str  # of the pictures
    spread: float  # the standard deviation of the log of a text's length
    bert: dict[str, int]
    changes: dict[str, Any] = field(default_factory=dict)  # to the recipe's keys

    def tiny(self) -> "Workload":
        """The same recipe with towers that take a step in milliseconds, to try a benchmark out."""
        bert = {"vocab_size": 99, "hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 7}
        return replace(self, bert=bert, changes={"model.image": "test_resnet", "inputs.image_size": 32})


# The lengths follow Flickr8k's captions and the sentences of Open-i's reports. The encoders are MiniLM and BERT-base.
WORKLOADS = {
    "small": Workload(
        SMALL,
        "RGB",
        0.34,
        {"vocab_size": 30522, "hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
    ),
    "paper": Workload("mimic-reco", "L", 0.52, {"vocab_size": 28996}),
}


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU with {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"


def picture(seed: int, mode: str) -> Image.Image:
    """Smooth shapes with grain, 256 pixels on the short side as in a shard."""
    rng = np.random.default_rng(seed)
    shapes = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((320, 256), Image.Resampling.BICUBIC)
    grainy = np.asarray(shapes) + rng.normal(0, 4, (256, 320, 1))
    return Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).convert(mode)


def prepare(workload: Workload, folder: Path, batch_size: int) -> Config:
    """The recipe as a run that never ends, validates or saves."""
    words = [f"w{number}" for number in range(workload.bert["vocab_size"] - len(SPECIAL_TOKENS))]
    _write_text_encoder(workload, words, folder / "text")
    _write_dataset(workload, words, folder / "data", max(SAMPLES, batch_size))
    changes = {
        "data": [str(folder / "data")],
        "batch_size": batch_size,
        "steps": 10**6,
        "checkpoint_every": 10**6,
        "local": True,
        "model.text": str(folder / "text"),
        "model.pretrained": False,
        "model.frozen_batch_norm": False,  # open_clip cannot freeze it in layers that train
        "val.data": [],
    }
    return config_from(workload.recipe, changes | workload.changes)


def _write_text_encoder(workload: Workload, words: list[str], folder: Path) -> None:
    from transformers import BertConfig, BertModel, BertTokenizer
    from transformers.utils import logging

    logging.disable_progress_bar()
    BertTokenizer(vocab={word: number for number, word in enumerate(SPECIAL_TOKENS + words)}).save_pretrained(folder)
    BertModel(BertConfig(**workload.bert)).save_pretrained(folder)  # open_clip insists on a file of weights


def _write_dataset(workload: Workload, words: list[str], out: Path, samples: int) -> None:
    """Each sample has one text, which no other has: both trainers read the same, and nothing is saved on repeats."""
    rng = np.random.default_rng(0)
    for number in range(PICTURES):
        picture(number, workload.mode).save(out.with_name(f"{number}.jpg"), quality=95)
    lengths = np.ceil(rng.lognormal(np.log(MEDIAN_WORDS), workload.spread, samples)).astype(int)
    table = out.with_suffix(".csv")
    with table.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["id", "image", "caption"])
        for number, length in enumerate(lengths):
            text = " ".join(words[index] for index in rng.integers(len(words), size=length))
            rows.writerow([number, f"{number % PICTURES}.jpg", text])
    make_dataset("table", table, out, id_column="id", local=True, shard_size=SHARD_SIZE, val=0, test=0, quiet=True)
