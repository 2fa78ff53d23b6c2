"""The files that label and name the classes of ImageNet and Tiny ImageNet."""

import importlib.util
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from infra.storage import Location
from pipeline.formats.tables import open_table, read_rows
from pipeline.sources.files import base_name, matching

KAGGLE_ROOT = "ILSVRC/Data/CLS-LOC"


def is_synset(name: str) -> bool:
    return bool(re.fullmatch(r"n\d{8}", name))


def kaggle_file(root: Location, name: str) -> Location | None:
    """One of the files that Kaggle's ImageNet keeps at its top."""
    top = Location(root.uri.removesuffix(f"/{KAGGLE_ROOT}"))
    return top / name if (top / name).is_file() else None


def val_classes(root: Location, names: Sequence[str], images: Sequence[str]) -> tuple[Location | None, dict[str, str]]:
    """The file that labels a val split which has no class folders, and the class of each image that it lists."""
    classes: dict[str, str] = {}
    if file := kaggle_file(root, "LOC_val_solution.csv"):
        rows = read_rows(file, ["ImageId", "PredictionString"])
        classes = {row["ImageId"]: row["PredictionString"].partition(" ")[0] for row in rows}
    elif found := matching(names, r"val_annotations\.txt"):
        file = root / found[0]
        table = open_table(file, [], numbers=["0", "1"])
        classes = {_stem(row.text("0")): row.text("1") for row in table.sound_rows(["0", "1"])}
        images = [name for name in images if name.startswith(posixpath.dirname(found[0]))]
    return file, {name: label for name in images if classes and (label := classes.get(_stem(name)))}


def timm_synsets() -> Location | None:
    """timm's file with the names of ImageNet's synsets. Importing timm would take seconds."""
    timm = importlib.util.find_spec("timm")
    file = Path(timm.origin).parent / "data/_info/imagenet_synset_to_lemma.txt" if timm and timm.origin else None
    return Location(file) if file and file.is_file() else None


def _stem(name: str) -> str:
    return posixpath.splitext(base_name(name))[0]
