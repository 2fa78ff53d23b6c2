"""What a data set holds, from its manifest and one pass over its index."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infra import console
from infra.wording import first_few, plural
from pipeline.dataset.manifest import REJECTED, SPLITS
from pipeline.dataset.reader import DataSet
from pipeline.formats.attributes import value_of

SPLIT_HEADER = ("split", "samples", "groups", "images", "texts", "labelled", "shards")
CLASSES_TO_PRINT = 12
FINDINGS = {
    "copy": "a picture is shared with another group, so those groups were joined",
    "placeholder": "a picture is one that very many share, so it was taken for a placeholder and joins nothing",
    "burned_in": "a DICOM header says that words in the pixels identify the patient",
    "lost_frames": "a file has several frames, of which only the first was kept",
}


def split_counts(dataset: DataSet) -> list[tuple]:
    """A row under SPLIT_HEADER for each split."""
    sums = {split: np.zeros(3, np.int64) for split in SPLITS}
    groups = {split: array("q") for split in SPLITS}  # as hashes, which take 8 bytes however long a name is
    for split, part in _by_split(dataset, "group", "images", "texts", "classes"):
        groups[split].extend(map(hash, part["group"].unique().drop_null().to_pylist()))
        sums[split] += [
            pc.sum(part["images"]).as_py(),
            pc.sum(part["texts"]).as_py(),
            pc.count(part["classes"]).as_py(),
        ]
    shards, samples = Counter(shard["split"] for shard in dataset.manifest["shards"]), dataset.manifest["samples"]
    return [(split, samples[split], _distinct(groups[split]), *sums[split].tolist(), shards[split]) for split in SPLITS]


def class_counts(dataset: DataSet) -> dict[str, list[int]]:
    """Each class's number of samples in train, val and test."""
    counters = {split: Counter[str]() for split in SPLITS}
    for split, part in _by_split(dataset, "classes"):
        counts = pc.value_counts(pc.list_flatten(part["classes"])).to_pylist()
        counters[split].update({item["values"]: item["counts"] for item in counts})
    return {name: [counters[split][name] for split in SPLITS] for name in dataset.classes}


def can_train(dataset: DataSet) -> bool:
    """Whether the train split has any text or class."""
    parts = (part for split, part in _by_split(dataset, "texts", "classes") if split == "train")
    return any(pc.sum(part["texts"]).as_py() or len(pc.list_flatten(part["classes"])) for part in parts)


def print_summary(dataset: DataSet) -> None:
    """Print the counts by split, the classes and the rejections by reason."""
    manifest = dataset.manifest
    console.table(SPLIT_HEADER, [(split, *(f"{n:,}" for n in counts)) for split, *counts in split_counts(dataset)])
    values = {f"Classes of {name}": list(map(value_of, own)) for name, own in dataset.attributes.items()}
    for title, names in (values or {"Classes": list(dataset.classes)}).items():
        if names:
            console.say(f"{title} ({len(names):,}): {first_few(names, CLASSES_TO_PRINT)}")
    console.say(f"Read {manifest['read']:,} samples: kept {manifest['kept']:,}, rejected {manifest['rejected']:,}.")
    for reason, count in manifest["reasons"].items():
        console.say(f"  {count:,} {reason}")
    if manifest["rejected"]:
        console.say(f"Each is listed in {dataset.location / REJECTED}.")
    for line in describe_findings(dataset):
        console.say(line)
    print_unused(manifest.get("unused", []))


def describe_findings(dataset: DataSet) -> list[str]:
    """A sentence on each kind of thing that sharding noticed in the pictures."""
    findings = dataset.manifest.get("findings", {})
    return [
        f"In {plural(found['samples'], 'sample')}, such as {', '.join(found['examples'])}, {meaning}."
        for kind, meaning in FINDINGS.items()
        if (found := findings.get(kind))
    ]


def print_unused(lines: Sequence[str]) -> None:
    """Print what the source passed over, if anything."""
    if lines:
        console.say("Passed over:", *(f"  {line}" for line in lines))


def _by_split(dataset: DataSet, *columns: str) -> Iterator[tuple[str, pa.RecordBatch]]:
    for block in dataset.scan("split", *columns):
        for split in block["split"].unique().to_pylist():
            yield split, block.filter(pc.equal(block["split"], split))


def _distinct(hashes: array) -> int:
    values = np.frombuffer(hashes, np.int64)
    values.sort()  # in place, which np.unique is not
    return int(np.count_nonzero(values[1:] != values[:-1])) + bool(len(values))
