"""Rows that have the same id become one sample."""

import hashlib
from collections import Counter

from pipeline.formats.fetch import fetch
from pipeline.formats.record import ImageRef, Record, Rejection
from pipeline.formats.stream import Placed
from pipeline.sharding.splits import most_held_out
from pipeline.sources.kept_columns import fill_blanks


def name_embedded(rows: list[Placed]) -> list[Placed]:
    """Give other ids to embedded images that share a path, as they often do, without having the same bytes."""
    records = [row for _, row in rows if isinstance(row, Record) and row.images and row.images[0].part]
    counts = Counter(record.id for record in records)
    doubtful = {record.images[0]: record for record in records if counts[record.id] > 1}
    digests = {
        image: hashlib.sha256(data if isinstance(data, bytes) else b"").digest() for image, data in fetch(doubtful)
    }
    variants: dict[str, dict[bytes, ImageRef]] = {}
    for image, record in doubtful.items():
        seen = variants.setdefault(record.id, {})
        record.images[0] = seen.setdefault(digests[image], image)
        if digests[image] != next(iter(seen)):
            record.id += f"#{digests[image].hex()[:12]}"
    return rows


def merge(count: int, rows: list[Placed]) -> list[Placed]:
    """Make one sample of the rows with the same id. Samples follow the rejected rows, of `count` rows in all."""
    merged: list[Placed] = []
    samples: dict[str, tuple[int, list[Record]]] = {}
    for position, row in rows:
        if isinstance(row, Rejection):
            merged.append((position, row))
        else:
            samples.setdefault(row.id, (count + position, []))[1].append(row)
    return merged + [(position, parts[0] if len(parts) == 1 else _join(parts)) for position, parts in samples.values()]


def _join(parts: list[Record]) -> Record | Rejection:
    sample = Record(parts[0].id, list(dict.fromkeys(image for part in parts for image in part.images)))
    sample.texts = [text for part in parts for text in part.texts]
    if len(sample.images) > 1:
        sample.texts = list(dict.fromkeys(sample.texts))  # a study's report stands beside each of its images
    if any(part.classes is not None for part in parts):
        sample.classes = [name for part in parts for name in part.classes or []]
    if any(part.uncertain is not None for part in parts):
        doubted = dict.fromkeys(name for part in parts for name in part.uncertain or [])
        present = set(sample.classes or [])
        sample.uncertain = [name for name in doubted if name not in present]
    if reports := {part.document.text: part.document for part in parts if part.document}:
        sample.document = next(iter(reports.values()))._replace(text="\n\n".join(reports))
    groups = list(dict.fromkeys(part.group for part in parts if part.group))
    if len(groups) > 1:
        return Rejection(sample.id, "in two groups", f"its rows name the groups {groups[0]!r} and {groups[1]!r}")
    sample.group = groups[0] if groups else None
    for part in parts:
        fill_blanks(sample, part)
        if part.split:
            sample.split = most_held_out(sample.split or "train", part.split)
    return sample
