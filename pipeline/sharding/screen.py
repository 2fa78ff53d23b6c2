"""The first step of planning: which of a source's records are usable and new, and what the input amounts to."""

import hashlib
import pickle
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import pyarrow as pa

from infra.cluster.spill import Scattered, Spill, Spilled, bucket_of, rows_in
from infra.errors import UserError
from pipeline.dataset.manifest import SPLITS
from pipeline.formats.fetch import any_remote, local_size
from pipeline.formats.record import EXCLUDED_PATIENT, Cell, ImageRef, Record, Rejection, Span
from pipeline.formats.stream import Placed, plain_id
from pipeline.formats.tables import whole_number
from pipeline.sharding import gate
from pipeline.sharding.settings import Settings

NO_DIGEST = 0  # of a stored sample whose data set recorded none
STORED_OTHERWISE = "differs from the stored sample"
ENTRIES = pa.schema(
    {
        "position": pa.int64(),
        "key": pa.string(),
        "id": pa.large_string(),
        "group": pa.large_string(),
        "split": pa.int8(),  # its place in SPLITS
        "pack": pa.large_string(),
        "digest": pa.uint64(),
        "record": pa.large_binary(),  # `Record.plain`, pickled, and not opened again before its shard is written
    }
)


def key_of(sample_id: str) -> str:
    """A sample's key in its tar. It has no dot, and sorting by it shuffles."""
    return hashlib.blake2b(sample_id.encode(), digest_size=10).hexdigest()


def digest_of(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=8).digest())


@dataclass
class Census:
    """What some records amount to.

    Attributes:
        read: Their number.
        digest: Of all that they say. It is a sum, so their order plays no part.
        new: The number that are usable, and not stored yet.
        known: The number that the data set already holds.
        unseen: How many of those have a picture of unknown size, so that only their ids and labels tell.
        has_groups: Whether any usable record names its group.
        own_splits: The splits that the source puts usable records in.
        classes: Each spelling of a class id among the new ones, with the position at which it is first met.
        uncertain: Each spelling of their uncertain classes.
    """

    read: int = 0
    digest: int = 0
    new: int = 0
    known: int = 0
    unseen: int = 0
    has_groups: bool = False
    own_splits: set[str] = field(default_factory=set)
    classes: dict[str, int] = field(default_factory=dict)
    uncertain: set[str] = field(default_factory=set)

    def add(self, other: "Census") -> None:
        self.read += other.read
        self.digest += other.digest
        self.new += other.new
        self.known += other.known
        self.unseen += other.unseen
        self.has_groups |= other.has_groups
        self.own_splits |= other.own_splits
        self.uncertain |= other.uncertain
        for name, position in other.classes.items():
            self.classes[name] = min(position, self.classes.get(name, position))


class Screened(NamedTuple):
    """One bucket after screening.

    Attributes:
        entries: A table of ENTRIES.
        groups: By group: this bucket's number, and each group's most held-out split and number of samples.
        rejections: By position.
        earlier: Those of the data set's rejections that still stand, by line.
    """

    entries: Spilled
    groups: Scattered
    rejections: Scattered
    earlier: Scattered


@dataclass(frozen=True)
class Rejections:
    """Rejections that were spilled by position. Iterating gives them in order, and holds a bucket at a time."""

    buckets: Sequence[Sequence[Spilled]] = ()

    def __iter__(self) -> Iterator[Rejection]:
        for parts in self.buckets:
            yield from (rejection for _, rejection in sorted(rows_in(parts), key=itemgetter(0)))

    def __add__(self, other: "Rejections") -> "Rejections":
        return Rejections([*self.buckets, *other.buckets])


def scatter_rejections(spill: Spill, rejections: Iterable[tuple[int, Rejection]], rows_a_task: int) -> Scattered:
    return spill.scatter_rows((placed[0] // rows_a_task, placed) for placed in rejections)


@dataclass(frozen=True)
class Screen:
    """Screens one bucket of records at each call, on any worker. Those of the `excluded` groups are rejected."""

    spill: Spill
    settings: Settings
    excluded: Container[str]
    buckets: int
    rows_a_task: int

    def __call__(
        self, records: list[Placed], number: int, stored: list[Spilled], rejected: list[Spilled]
    ) -> tuple[Census, Screened]:
        """`stored` and `rejected` are this bucket's share of the data set that is appended to."""
        known = _Known(rows_in(stored))
        census, entries, rejections = Census(read=len(records)), [], []
        ids: set[str] = set()
        for position, record in records:
            if isinstance(record, Record):
                record = self._fault(record, ids) or record
            if isinstance(record, Rejection):
                census.digest += digest_of((record.id, record.reason))
                rejections.append((position, record))
                continue
            ids.add(record.id)
            key, digest, split = key_of(record.id), _digest(record), record.split or "train"
            census.digest += digest ^ int(key, 16)
            census.own_splits.add(split)
            census.has_groups |= record.group not in (None, "", record.id)
            is_same = known.holds(record.id, digest) if stored else None
            if is_same:
                census.known += 1
                census.unseen += _is_unseen(record.images[0])
            elif is_same is not None:
                detail = "the data set holds a sample of this id, which stays as it is"
                rejections.append((position, Rejection(record.id, STORED_OTHERWISE, detail)))
            else:
                record.group = record.group or record.id
                if record.classes:
                    record.classes = _once_each(record.classes)
                    for name in record.classes:
                        census.classes.setdefault(name, position)
                census.uncertain.update(record.uncertain or ())
                facts = (position, key, record.id, record.group, SPLITS.index(split), _pack_of(record), digest)
                entries.append((*facts, pickle.dumps(record.plain())))
        census.new = len(entries)

        # What the input holds is judged afresh. A stored sample's lost image, and another input's rejections, stand.
        judged = {whole_number(record.id) for _, record in records} if rejected else set()
        earlier = (each for each in rows_in(rejected) if each[1].image or whole_number(each[1].id) not in judged)
        columns = list(zip(*entries, strict=True)) or [()] * len(ENTRIES)
        return census, Screened(
            self.spill.put(pa.table(columns, schema=ENTRIES)),
            self._scatter_groups(columns[ENTRIES.names.index("group")], columns[ENTRIES.names.index("split")], number),
            scatter_rejections(self.spill, rejections, self.rows_a_task),
            scatter_rejections(self.spill, earlier, self.rows_a_task),
        )

    def _fault(self, record: Record, ids: Container[str]) -> Rejection | None:
        if (group := record.group or record.id) in self.excluded:
            return Rejection(record.id, EXCLUDED_PATIENT, f"{group} is in the other set")
        if rejection := gate.screen(record, self.settings):
            return rejection
        return Rejection(record.id, "repeated id", "an earlier sample has this id") if record.id in ids else None

    def _scatter_groups(self, groups: Sequence[str], splits: Sequence[int], number: int) -> Scattered:
        """Counts travel, and not records, so that one huge group overloads no task."""
        counts = Counter(zip(groups, splits, strict=True)).items()
        rows = ((group_bucket(group, self.buckets), (group, split, count, number)) for (group, split), count in counts)
        return self.spill.scatter_rows(rows)


def group_bucket(group: str, buckets: int) -> int:
    """A data set may hold the patient 102 as 102.0, so the two meet in one bucket."""
    return bucket_of(whole_number(group), buckets)


def _digest(record: Record) -> int:
    """Of what the source says of a sample, in any order, with the sizes of its files on a disk, wherever they lie."""
    images = sorted((image.name, image.view or "", _size(image.uri, image.part) or 0) for image in record.images)
    document = record.document and (record.document.text, record.document.uri and local_size(record.document.uri))
    cells = list(map(whole_number, (*record.extra.values(), *record.traits.values())))
    labels = [own and sorted(own) for own in (record.classes, record.uncertain)]
    return digest_of((images, sorted(record.texts), document, labels, record.group, record.split or "train", cells))


def _size(uri: str, part: Span | Cell | None) -> int | None:
    if part is None:
        return local_size(uri)
    return part.size if isinstance(part, Span) else None


def _is_unseen(image: ImageRef) -> bool:
    """Whether `_size` cannot tell."""
    return isinstance(image.part, Cell) or (image.part is None and any_remote([image.uri]))


class _Known:
    """One bucket of the stored samples, given as (id, digest). Each can stand for one record of the input."""

    def __init__(self, samples: Iterable[tuple[str, int]]) -> None:
        self.namesakes: dict[str, dict[str, int]] = defaultdict(dict)
        self.taken: set[str] = set()
        for sample_id, digest in samples:
            self.namesakes[plain_id(sample_id)][whole_number(sample_id)] = digest

    def holds(self, sample_id: str, digest: int) -> bool | None:
        """Whether a record is the stored sample of its id. None if it is new, and its id is free."""
        plain, own = plain_id(sample_id), whole_number(sample_id)
        digests = self.namesakes.get(plain, {})
        # When a namesake joins the source, the stored `1` may come to be called `a.tar/1`, and the reverse.
        names = [own, *(digests if own == plain else [plain])]
        match = next((name for name in names if digests.get(name) == digest), None)
        if digests.get(own) == NO_DIGEST:
            match = own
        if match in self.taken or (own not in digests and digests.get(plain) == NO_DIGEST):
            raise UserError(
                f"Several samples of the input are called {plain}, and the data set did not record which of them it "
                "holds. Shard the whole input into a new folder."
            )
        if match is None:
            return False if own in digests else None
        self.taken.add(match)
        return True


def _once_each(classes: list[str]) -> list[str]:
    """Class ids match in any letter case."""
    if len(classes) == 1:
        return classes
    first: dict[str, str] = {}
    for name in classes:
        first.setdefault(name.casefold(), name)
    return list(first.values())


def _pack_of(record: Record) -> str | None:
    """The Parquet row group or gzipped tar that holds the record's image. Such a pack is read from its start."""
    image = record.images[0]
    if isinstance(image.part, Cell):
        return f"{image.uri}#{image.part.row_group}"
    return image.uri if isinstance(image.part, Span) and image.part.gzipped else None
