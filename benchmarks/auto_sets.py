"""Fixed subsets of five public data sets, of 900 to 2,000 pictures each, for `benchmarks.auto`."""

import random
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, zip_longest
from pathlib import Path

import pandas as pd

from pipeline import make_dataset

NAMES = ("cifar100", "eurosat", "clothing", "open-i", "flickr8k")


def make_subset(name: str, raw: Path, out: Path) -> None:
    """Shard the subset of the data set that lies, as it was downloaded, in raw/NAME."""
    folder = raw / name
    if name == "open-i":
        make_dataset("open-i", _frontal_films(folder, out.with_name("open-i-raw")), out, val=300, test=500, local=True)
        return
    if name == "flickr8k":
        make_dataset("table", captioned(folder, {"train": 400, "dev": 200, "test": 300}), out, local=True)
        return
    if name == "cifar100":
        both = evenly(folder / "train", 1000)
        splits = {"train": both[:700], "val": both[700:], "test": evenly(folder / "test", 500)}
    elif name == "eurosat":
        every = evenly(folder, 1100)
        splits = {"train": every[:500], "val": every[500:700], "test": every[700:]}
    else:
        sizes = {"train": 500, "validation": 200, "test": 372}
        splits = {split: evenly(folder / split, size) for split, size in sizes.items()}
    rows = [(str(file), file.parent.name, split) for split, files in splits.items() for file in files]
    make_dataset("table", pd.DataFrame(rows, columns=["image", "label", "split"]), out, local=True)


def evenly(folder: Path, count: int) -> list[Path]:
    """Random files, from each class's folder in turn."""
    by_class, rng = defaultdict(list), random.Random(0)
    for file in sorted(folder.glob("*/*"), key=str):
        by_class[file.parent.name].append(file)
    for files in by_class.values():
        rng.shuffle(files)
    in_turn: Iterable[Path | None] = chain.from_iterable(zip_longest(*by_class.values()))
    return list(filter(None, in_turn))[:count]


def captioned(folder: Path, sizes: dict[str, int]) -> pd.DataFrame:
    texts, captions = folder / "Flickr8k_text", defaultdict(list)
    for line in (texts / "Flickr8k.token.txt").read_text().splitlines():
        key, caption = line.split("\t")
        captions[key.partition("#")[0]].append(caption)
    rows = [
        (str(folder / "Flicker8k_Dataset" / file), captions[file], split)
        for split, size in sizes.items()
        for file in sorted((texts / f"Flickr_8k.{split}Images.txt").read_text().split())[:size]
    ]
    return pd.DataFrame(rows, columns=["image", "captions", "split"])


def _frontal_films(folder: Path, out: Path) -> Path:
    """Open-i's layout, with one frontal film of each of its first 2,000 studies."""
    files = {file.name: file for file in folder.rglob("*.png")}
    views, reports = (pd.read_csv(folder / f"indiana_{table}.csv") for table in ("projections", "reports"))
    views = views[(views.projection == "Frontal") & views.filename.isin(files)].drop_duplicates("uid", keep="last")[
        :2000
    ]
    (out / "images").mkdir(parents=True, exist_ok=True)
    for name in views.filename:
        (out / "images" / name).write_bytes(files[name].read_bytes())
    views.to_csv(out / "indiana_projections.csv", index=False)
    reports[reports.uid.isin(views.uid)].to_csv(out / "indiana_reports.csv", index=False)
    return out
