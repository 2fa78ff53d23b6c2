"""The fixed data sets of `benchmarks.claims`.

They are made from the folders open-i, rsicd, flickr8k, cifar100, cifar10, eurosat, clothing and imagenet. The last has
one photo of each of ImageNet's classes (github.com/EliSchwartz/imagenet-sample-images). RSICD's lists of files and
captions are those of github.com/xiaoyuan1996/AMFMN and github.com/Jbarata98/remote-sensing-image-captioning.
"""

import json
import random
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from benchmarks.auto_sets import captioned, evenly
from pipeline import DataSet, make_dataset

TEXT_QUERIES = Path(__file__).parents[1] / "docs" / "results" / "open-i-queries.csv"
IMAGE_QUERIES = 20  # of each finding
UNSEEN = ("cifar10", "eurosat", "clothing", "rsicd-classes")
# RSICD's file names run these words together.
SECOND_WORDS = re.compile("(?<=.)(?=field|residential|station|tanks)|(?<=bare)")


def open_i(raw: Path, sets: Path) -> None:
    """Open-i with val and test splits large enough for precision, and the table of its queries."""
    make_dataset("open-i", raw / "open-i", sets / "open-i", views="frontal", val=950, test=950, local=True)
    dataset, texts = DataSet(sets / "open-i"), pd.read_csv(TEXT_QUERIES)
    val = pd.DataFrame({column: dataset.take(column, dataset.rows("val")).to_pylist() for column in ("id", "classes")})
    films = val.explode("classes").rename(columns={"id": "image", "classes": "class"}).sample(frac=1, random_state=0)
    films = films[films["class"].isin(texts["class"])].groupby("class").head(IMAGE_QUERIES)
    pd.concat([texts, films]).to_csv(sets / "open-i-queries.csv", index=False)


def rsicd(raw: Path, sets: Path) -> None:
    """RSICD with its official splits. The train list includes val, whose own list is named as if it were test."""
    folder, rows = raw / "rsicd", []
    val = {Path(file).name for file in json.loads((folder / "TEST_IMGPATHS_rsicd.json").read_text())}
    for split in ("train", "test"):
        names, captions = ((folder / f"{split}_{kind}.txt").read_text().splitlines() for kind in ("filename", "caps"))
        for number, name in enumerate(dict.fromkeys(names)):
            five = captions[5 * number : 5 * number + 5]
            rows.append((str(folder / "RSICD_images" / name), five, "val" if name in val else split))
    make_dataset("table", pd.DataFrame(rows, columns=["image", "captions", "split"]), sets / "rsicd", local=True)


def transfer(raw: Path, sets: Path) -> None:
    """3,000 captioned pictures, 3,000 labelled ones, and the four sets of UNSEEN, which have no train split."""
    photos = captioned(raw / "flickr8k", {"train": 3000, "dev": 100, "test": 300})
    make_dataset("table", photos, sets / "captions", local=True)
    cifar = evenly(raw / "cifar100" / "train", 2100)
    labelled = [*cifar[:2000], *sorted((raw / "imagenet").glob("*.JPEG"))]
    _shard({"train": labelled, "val": cifar[2000:], "test": evenly(raw / "cifar100" / "test", 500)}, sets / "labels")

    scenes = sorted((raw / "rsicd" / "RSICD_images").glob("*_*.jpg"))  # the other files' names have no class
    files = {
        "cifar10": evenly(raw / "cifar10" / "test", 700),
        "eurosat": evenly(raw / "eurosat", 700),
        "clothing": evenly(raw / "clothing" / "train", 700),
        "rsicd-classes": random.Random(0).sample(scenes, 700),
    }
    for name in UNSEEN:
        _shard({"val": files[name][:200], "test": files[name][200:]}, sets / name)


def _shard(splits: Mapping[str, Sequence[Path]], out: Path) -> None:
    rows = [(str(file), _class_of(file), split) for split, files in splits.items() for file in files]
    make_dataset("table", pd.DataFrame(rows, columns=["image", "label", "split"]), out, label_separators="", local=True)


def _class_of(file: Path) -> str:
    if file.parent.name == "imagenet":  # such as n01484850_great_white_shark
        return file.stem.partition("_")[2]
    if file.parent.name == "RSICD_images":  # such as storagetanks_12
        return SECOND_WORDS.sub(" ", file.stem.partition("_")[0])
    return file.parent.name
