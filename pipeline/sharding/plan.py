"""From a source's records to planned shards: screened, split and shuffled, before any image is opened."""

import hashlib
import math
import pickle
import zlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from pipeline.dataset.manifest import SPLITS
from pipeline.formats.record import EXCLUDED_PATIENT, Cell, Contents, Record, Rejection, Span
from pipeline.sharding import gate, splits
from pipeline.sharding.settings import Settings

SHARDS_WANTED = 32  # so that a small data set still keeps many workers busy
SHARD_SIZES = (100, 1000)
PACKS_SHUFFLED_TOGETHER = 8


@dataclass(frozen=True)
class ShardPlan:
    """The records of one shard, pickled and compressed for the worker that will write it."""

    name: str
    split: str
    count: int
    packed_records: bytes

    def records(self) -> Iterator[Record]:
        return map(pickle.loads, pickle.loads(zlib.decompress(self.packed_records)))


@dataclass
class ShardingPlan:
    """Every shard, the records that are already rejected, the classes, and the splits that the source has."""

    shards: list[ShardPlan]
    rejections: list[Rejection]
    classes: dict[str, list[str]]
    own_splits: set[str]


class _Entry(NamedTuple):
    """A record as the driver holds it: pickled, since there may be millions."""

    key: str
    group: str
    split: str
    pack: str | None
    record: bytes


def key_of(sample_id: str) -> str:
    """A sample's key in its tar. It has no dot, and sorting by it shuffles."""
    return hashlib.blake2b(sample_id.encode(), digest_size=10).hexdigest()


def make_plan(contents: Contents, settings: Settings, excluded: Container[str] = ()) -> ShardingPlan:
    """Put each usable record in a split and a shard. Those of the `excluded` groups are rejected."""
    spellings = {name.casefold(): name for name in reversed(contents.classes)}
    entries, rejections = _screen(contents.records, settings, excluded, spellings)
    own_splits = {entry.split for entry in entries}

    homes: dict[str, str] = {}
    for entry in entries:
        homes[entry.group] = splits.most_held_out(entry.split, homes.get(entry.group, "train"))
    written = contents.written_groups
    train = Counter(written.get(entry.group, entry.group) for entry in entries if homes[entry.group] == "train")
    amounts = {"val": settings.val, "test": settings.test}
    drawn = splits.draw(train, {split: amount for split, amount in amounts.items() if split not in own_splits})

    members: dict[str, list[_Entry]] = {split: [] for split in SPLITS}
    for entry in entries:
        if entry.split == homes[entry.group]:
            members[drawn.get(written.get(entry.group, entry.group), entry.split)].append(entry)
        else:
            detail = f"it is in {entry.split}, and its group {entry.group} is also in {homes[entry.group]}"
            rejections.append(Rejection(pickle.loads(entry.record).id, "group in two splits", detail))

    least, most = SHARD_SIZES
    shard_size = settings.shard_size or min(max(math.ceil(len(entries) / SHARDS_WANTED), least), most)
    shards = [shard for split in SPLITS for shard in _cut(split, _shuffle(members[split]), shard_size)]
    classes = {name: names for name, names in contents.classes.items() if spellings[name.casefold()] == name}
    for name in sorted(set(spellings.values()) - set(classes)):
        classes[name] = [name.replace("_", " ")]
    return ShardingPlan(shards, rejections, classes, own_splits)


def _screen(
    records: Iterable[Record | Rejection], settings: Settings, excluded: Container[str], spellings: dict[str, str]
) -> tuple[list[_Entry], list[Rejection]]:
    """Separate the usable records from the rejected. A class id takes the spelling in which it was first met."""
    entries: dict[str, _Entry] = {}
    rejections = []
    for record in records:
        if isinstance(record, Rejection):
            rejections.append(record)
        elif (record.group or record.id) in excluded:
            rejections.append(
                Rejection(record.id, EXCLUDED_PATIENT, f"{record.group or record.id} is in the other set")
            )
        elif rejection := gate.screen(record, settings):
            rejections.append(rejection)
        elif (key := key_of(record.id)) in entries:
            rejections.append(Rejection(record.id, "repeated id", "an earlier sample has this id"))
        else:
            record.group = record.group or record.id
            if record.classes:
                record.classes = list(dict.fromkeys(spellings.setdefault(c.casefold(), c) for c in record.classes))
            entries[key] = _Entry(key, record.group, record.split or "train", _pack_of(record), pickle.dumps(record))
    return list(entries.values()), rejections


def _pack_of(record: Record) -> str | None:
    """The Parquet row group or gzipped tar that holds the record's image. Such a pack is read from its start."""
    image = record.images[0]
    if isinstance(image.part, Cell):
        return f"{image.uri}#{image.part.row_group}"
    return image.uri if isinstance(image.part, Span) and image.part.gzipped else None


def _shuffle(entries: list[_Entry]) -> list[_Entry]:
    """Sort by key, which shuffles, but a few packs at a time, so that no shard has to read them all."""
    entries.sort()
    packs = dict.fromkeys(entry.pack for entry in entries if entry.pack)  # by least key, so not by where they lie
    pools = {pack: number // PACKS_SHUFFLED_TOGETHER for number, pack in enumerate(packs)}
    return sorted(entries, key=lambda entry: pools[entry.pack] if entry.pack else 0)


def _cut(split: str, entries: list[_Entry], shard_size: int) -> Iterator[ShardPlan]:
    remaining = (entry.record for entry in entries)
    for number in range(math.ceil(len(entries) / shard_size)):
        records = list(islice(remaining, shard_size))
        yield ShardPlan(f"{split}-{number:06d}.tar", split, len(records), zlib.compress(pickle.dumps(records), 1))
