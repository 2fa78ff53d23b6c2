"""The first step: which of a source's records are usable, and what the input amounts to. No picture is opened."""

import hashlib
import pickle
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple, Self

from infra.cluster.spill import Scattered, Spill, Spilled, rows_in
from pipeline.dataset.signatures import group_key
from pipeline.formats.fetch import local_size
from pipeline.formats.names import name_key
from pipeline.formats.record import (
    BY_CHOICE,
    EXCLUDED_PATIENT,
    NOT_DOWNLOADED,
    Cell,
    Record,
    Rejection,
    Span,
    record_of,
)
from pipeline.formats.stream import Placed
from pipeline.formats.tables import whole_number
from pipeline.sharding import gate
from pipeline.sharding.namesakes import Namesake, Namesakes
from pipeline.sharding.settings import Settings

STORED_OTHERWISE = "differs from the stored sample"
# An update removes a sample that is rejected for one of these. After any other rejection, the stored sample stays.
UNWANTED = BY_CHOICE - {NOT_DOWNLOADED} | {"no text or class"}


def key_of(sample_id: str) -> str:
    """A sample's key in its tar. It has no dot, and sorting by it shuffles."""
    return hashlib.blake2b(sample_id.encode(), digest_size=10).hexdigest()


def digest_of(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=8).digest())


class Entry(NamedTuple):
    """A usable record.

    Attributes:
        position: In the source.
        digest: Of what the source says of it.
        namesakes: The stored samples that it may be.
        packed: All of that, as it was spilled.
    """

    position: int
    record: Record
    digest: int
    namesakes: list[Namesake]
    packed: bytes

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        position, record, digest, namesakes = pickle.loads(packed)
        return cls(position, record_of(*record), digest, list(map(Namesake._make, namesakes)), packed)


@dataclass
class InputCounts:
    """What some records amount to.

    Attributes:
        read: Their number.
        digest: Of all that they say. It is a sum, so their order plays no part.
        splits: The number of usable ones that the source puts in each split.
        namesakes: The number of usable ones that have a stored sample's id.
        classes: The number that have each spelling of a class id.
        first_met: The position at which each of those spellings is first met.
        uncertain: Each spelling of their uncertain classes.
    """

    read: int = 0
    digest: int = 0
    splits: Counter[str] = field(default_factory=Counter)
    namesakes: int = 0
    classes: Counter[str] = field(default_factory=Counter)
    first_met: dict[str, int] = field(default_factory=dict)
    uncertain: set[str] = field(default_factory=set)

    def add(self, other: "InputCounts") -> None:
        self.read += other.read
        self.digest += other.digest
        self.splits.update(other.splits)
        self.namesakes += other.namesakes
        self.classes.update(other.classes)
        self.uncertain |= other.uncertain
        for name, position in other.first_met.items():
            self.first_met[name] = min(position, self.first_met.get(name, position))


class Screened(NamedTuple):
    """One bucket after screening.

    Attributes:
        entries: Each one's position and its `Entry.packed`, by position.
        rejections: By position.
        earlier: Those of the data set's rejections that still stand, by line.
        missing: In an update, the ids of the stored samples that the source no longer has.
    """

    entries: Scattered
    rejections: Scattered
    earlier: Scattered
    missing: list[str]


@dataclass(frozen=True)
class Rejections:
    """Rejections that were spilled by position. Iterating gives them in order, and holds a bucket at a time."""

    buckets: Sequence[Sequence[Spilled]] = ()

    def __iter__(self) -> Iterator[Rejection]:
        for parts in self.buckets:
            yield from (rejection for _, rejection in sorted(rows_in(parts), key=itemgetter(0)))

    def __add__(self, other: "Rejections") -> "Rejections":
        return Rejections([*self.buckets, *other.buckets])


@dataclass(frozen=True)
class Screen:
    """Screens one bucket of records at each call, on any worker. `excluded` are the keys of groups to leave out."""

    spill: Spill
    settings: Settings
    excluded: Container[int]
    rows_a_task: int
    updates: bool

    def __call__(
        self, records: list[Placed], stored: list[Spilled], rejected: list[Spilled]
    ) -> tuple[InputCounts, Screened]:
        """`stored` and `rejected` are this bucket's share of the data set that is appended to."""
        known = Namesakes(rows_in(stored))
        namesakes_of = known.exactly if self.updates else known.of
        counts, entries, rejections = InputCounts(read=len(records)), [], []
        ids: set[str] = set()
        for position, record in records:
            if isinstance(record, Record):
                record = self._fault(record, ids) or record
            if isinstance(record, Rejection):
                counts.digest += digest_of((record.id, record.reason))
                rejections.append((position, record))
                continue
            ids.add(record.id)
            digest, namesakes = _digest(record), namesakes_of(record.id) if stored else ()
            counts.digest += digest ^ int(key_of(record.id), 16)
            counts.splits[record.split or "train"] += 1
            counts.namesakes += bool(namesakes)
            if record.classes:
                record.classes = _once_each(record.classes)
                for name in record.classes:
                    counts.classes[name] += 1
                    counts.first_met.setdefault(name, position)
            counts.uncertain.update(record.uncertain or ())
            entries.append((position, pickle.dumps((position, record.plain(), digest, namesakes))))

        # What the input holds is judged afresh. A stored sample's lost image, and another input's rejections, stand.
        judged = {whole_number(record.id) for _, record in records} if rejected else set()
        earlier = (each for each in rows_in(rejected) if each[1].image or whole_number(each[1].id) not in judged)
        missing = []
        if self.updates:
            earlier = (each for each in earlier if each[1].image and each[1].id in ids)
            missing = known.other_than(ids, (each.id for _, each in rejections if each.reason not in UNWANTED))
        scattered = self._by_position(entries), self._by_position(rejections), self._by_position(earlier)
        return counts, Screened(*scattered, missing)

    def _fault(self, record: Record, ids: Container[str]) -> Rejection | None:
        if rejection := gate.screen(record, self.settings) or excluded(record, self.excluded):
            return rejection
        return Rejection(record.id, "repeated id", "an earlier sample has this id") if record.id in ids else None

    def _by_position(self, rows: Iterable[tuple[int, object]]) -> Scattered:
        return self.spill.scatter_rows((row[0] // self.rows_a_task, row) for row in rows)


def excluded(record: Record, keys: Container[int]) -> Rejection | None:
    """The record's rejection, if its group has one of these keys."""
    if keys and group_key(group := record.group or record.id) in keys:
        return Rejection(record.id, EXCLUDED_PATIENT, f"{group} is in the other set")
    return None


def _digest(record: Record) -> int:
    """Of what the source says of a sample, in any order, with the sizes of its files on a disk, wherever they lie."""
    images = sorted((image.name, image.view or "", _size(image.uri, image.part) or 0) for image in record.images)
    document = record.document and (record.document.text, record.document.uri and local_size(record.document.uri))
    cells = list(map(whole_number, (*record.extra.values(), *record.traits.values())))
    labels = [own and sorted(own) for own in (record.classes, record.uncertain)]
    return digest_of((images, sorted(record.texts), document, labels, record.group, record.split or "train", cells))


def _size(uri: str, part: Span | Cell | Spilled | None) -> int | None:
    if part is None:
        return local_size(uri)
    return part.size if isinstance(part, Span) else None


def _once_each(classes: list[str]) -> list[str]:
    if len(classes) == 1:
        return classes
    first: dict[str, str] = {}
    for name in classes:
        first.setdefault(name_key(name), name)
    return list(first.values())
