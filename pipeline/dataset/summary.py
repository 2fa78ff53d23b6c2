"""What a data set holds, from its manifest and index alone."""

from collections import Counter
from collections.abc import Sequence

import pyarrow.compute as pc

from infra import console
from pipeline.dataset.manifest import REJECTED, SPLITS
from pipeline.dataset.reader import DataSet

SPLIT_HEADER = ("split", "samples", "groups", "images", "texts", "labelled", "shards")
CLASSES_TO_PRINT = 12


def split_counts(dataset: DataSet) -> list[tuple]:
    """A row under SPLIT_HEADER for each split."""
    rows = []
    for split in SPLITS:
        part = dataset.index.filter(pc.field("split") == split)
        groups = pc.count_distinct(part["group"]).as_py()
        images, texts = (pc.sum(part[name]).as_py() or 0 for name in ("images", "texts"))
        shards = sum(shard["split"] == split for shard in dataset.manifest["shards"])
        rows.append((split, len(part), groups, images, texts, len(part) - part["classes"].null_count, shards))
    return rows


def class_counts(dataset: DataSet) -> dict[str, list[int]]:
    """Each class's number of samples in train, val and test."""
    counters = []
    for split in SPLITS:
        classes = pc.list_flatten(dataset.index.filter(pc.field("split") == split)["classes"])
        counters.append(Counter({item["values"]: item["counts"] for item in pc.value_counts(classes).to_pylist()}))
    return {name: [counter[name] for counter in counters] for name in dataset.classes}


def can_train(dataset: DataSet) -> bool:
    """Whether the train split has any text or class."""
    train = dataset.index.filter(pc.field("split") == "train")
    return bool(pc.sum(train["texts"]).as_py() or len(pc.list_flatten(train["classes"])))


def print_summary(dataset: DataSet) -> None:
    """Print the counts by split, the classes and the rejections by reason."""
    manifest = dataset.manifest
    console.table(SPLIT_HEADER, [(split, *(f"{n:,}" for n in counts)) for split, *counts in split_counts(dataset)])
    if names := list(dataset.classes):
        more = ", …" if len(names) > CLASSES_TO_PRINT else ""
        console.say(f"Classes ({len(names):,}): {', '.join(names[:CLASSES_TO_PRINT])}{more}")
    console.say(f"Read {manifest['read']:,} samples: kept {manifest['kept']:,}, rejected {manifest['rejected']:,}.")
    for reason, count in manifest["reasons"].items():
        console.say(f"  {count:,} {reason}")
    if manifest["rejected"]:
        console.say(f"Each is listed in {dataset.location / REJECTED}.")
    print_unused(manifest.get("unused", []))


def print_unused(lines: Sequence[str]) -> None:
    """Print what the source passed over, if anything."""
    if lines:
        console.say("\n  ".join(["Passed over:", *lines]))
