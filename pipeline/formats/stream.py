"""A source's records, spilled in buckets by id, for tasks to take one bucket at a time."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

from infra.cluster.spill import Scattered, Spill, Spilled, Workspace, bucket_of, gather, rows_in
from pipeline.formats.record import Record, Rejection
from pipeline.formats.tables import whole_number

# What a source adds to tell apart samples of one name: the tar before it, or a digest of an embedded image after it.
QUALIFIER = re.compile(r"^.*\.(tar|tar\.gz|tgz)/|#[0-9a-f]{12}$", re.IGNORECASE)

Placed = tuple[int, Record | Rejection]  # with its position in the source, by which the source's order is restored
Step = Callable[[list[Placed]], list[Placed]]
Result = TypeVar("Result")


def plain_id(sample_id: str) -> str:
    """What stays of an id when other samples are added to the source, or when pandas writes 102 as 102.0."""
    return whole_number(QUALIFIER.sub("", sample_id) if "#" in sample_id or ".t" in sample_id.lower() else sample_id)


def scatter_by_id(spill: Spill, records: Iterable[Placed], buckets: int) -> Scattered:
    return spill.scatter_rows((bucket_of(plain_id(placed[1].id), buckets), placed) for placed in records)


@dataclass(frozen=True)
class RecordStream:
    """Records that share a `plain_id` share a bucket. Iterating gives them all in order, and so holds them all.

    Attributes:
        workspace: Where the tasks run.
        count: The number of records that were scattered. Positions are below twice this.
        buckets: The parts of each bucket.
        steps: What is done to a bucket's records, which are in the source's order, each time that it is loaded.
    """

    workspace: Workspace
    count: int
    buckets: list[list[Spilled]]
    steps: tuple[Step, ...] = ()

    @classmethod
    def of(cls, records: Iterable[Record | Rejection], workspace: Workspace) -> "RecordStream":
        """The stream of a source that reads in memory. One that is a stream already is given back."""
        if isinstance(records, RecordStream):
            return records
        placed = list(enumerate(records))
        buckets = workspace.buckets(len(placed))
        return cls(workspace, len(placed), gather([scatter_by_id(workspace.spill, placed, buckets)], buckets))

    def __iter__(self) -> Iterator[Record | Rejection]:
        placed = [each for parts in self.buckets for each in _load(parts, self.steps)]
        return (record for _, record in sorted(placed, key=itemgetter(0)))

    def then(self, step: Step) -> "RecordStream":
        return replace(self, steps=(*self.steps, step))

    def each(self, change: Callable[[Record], Record | Rejection]) -> "RecordStream":
        """The stream with every record changed. Rejections stay as they are."""
        return self.then(partial(_change_each, change))

    def map(self, work: Callable[..., Result], *arguments: Sequence[Any]) -> Iterator[Result]:
        """Yield, for each bucket, `work` of its records and of its item in each of `arguments`."""
        return self.workspace.map(partial(_run, work, self.steps), list(zip(self.buckets, *arguments, strict=True)))


def _load(parts: list[Spilled], steps: Sequence[Step]) -> list[Placed]:
    records = list(rows_in(parts))
    for step in steps:
        records = step(records)
    return records


def _run(work: Callable[..., Result], steps: Sequence[Step], plan: tuple) -> Result:
    return work(_load(plan[0], steps), *plan[1:])


def _change_each(change: Callable[[Record], Record | Rejection], records: list[Placed]) -> list[Placed]:
    return [(position, change(record) if isinstance(record, Record) else record) for position, record in records]
