"""The last step of planning: sort each split by key, which shuffles it, and cut it into shards."""

import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa

from infra.cluster.spill import Scattered, Spill, Spilled, Workspace, gather
from pipeline.dataset.manifest import SPLITS
from pipeline.formats.record import Record, record_of
from pipeline.sharding.grouping import LEFT_OUT, Assigned, Pack

PACKS_SHUFFLED_TOGETHER = 8


@dataclass(frozen=True)
class ShardPlan:
    """One shard, and where its records are spilled for the worker that will write it."""

    name: str
    split: str
    count: int
    parts: Sequence[Spilled]

    @property
    def packed_records(self) -> bytes:
        return b"".join(self._column("record"))

    def records(self) -> Iterator[Record]:
        return (record_of(*pickle.loads(each)) for each in self._column("record"))

    def digests(self) -> dict[str, int]:
        """Of what the source says of each sample, by id."""
        return dict(zip(self._column("id"), self._column("digest"), strict=True))

    def _column(self, name: str) -> Iterator:
        for part in self.parts:
            yield from part.load()[name].to_pylist()


class Pools:
    """The runs of a split that are each sorted by key: a few packs at a time, so that no shard has to read them all.

    Attributes:
        numbers: The pool of each pack in each split. Pools are numbered in the order in which they are written.
        sizes, starts: Each pool's number of samples, and the number in the pools before it.
        totals: The number of samples in each split.
    """

    def __init__(self, assigned: Iterable[Assigned]) -> None:
        counts: Counter[Pack] = Counter()
        least: dict[Pack, str] = {}
        for each in assigned:
            for pack, (count, key) in each.packs.items():
                counts[pack] += count
                least[pack] = min(key, least.get(pack, key))

        self.numbers: dict[Pack, int] = {}
        self.totals = dict.fromkeys(SPLITS, 0)
        first = 0
        for split in range(len(SPLITS)):
            # By least key, so not by where they lie.
            packs = sorted((pack for pack in counts if pack[0] == split and pack[1]), key=least.__getitem__)
            self.numbers[split, None] = first
            self.numbers |= {pack: first + place // PACKS_SHUFFLED_TOGETHER for place, pack in enumerate(packs)}
            first += len(packs) // PACKS_SHUFFLED_TOGETHER + 1
        self.sizes = np.zeros(first, np.int64)
        for pack, count in counts.items():
            self.sizes[self.numbers[pack]] += count
            self.totals[SPLITS[pack[0]]] += count
        self.starts = np.cumsum(self.sizes) - self.sizes


def cut_shards(
    workspace: Workspace,
    assigned: Sequence[Assigned],
    respelled: Mapping[str, str],
    shard_size: int,
    existing: Mapping[str, int],
) -> list[ShardPlan]:
    """The shards, in order.

    Args:
        workspace: Where the tasks run.
        assigned: The entries, with their splits.
        respelled: The spelling that the data set has for each class id that some record spells otherwise.
        shard_size: Samples in a shard.
        existing: The number of shards that each split already has.
    """
    pools, spill = Pools(assigned), workspace.spill
    shards = [
        (f"{split}-{existing.get(split, 0) + start // shard_size:06d}.tar", split, min(shard_size, total - start))
        for split, total in pools.totals.items()
        for start in range(0, total, shard_size)
    ]
    scatter = partial(_scatter_in_order, spill, pools, respelled, workspace.rows_a_task(sum(pools.totals.values())))
    scattered, sizes = [], Counter[int]()
    for parts, counts in workspace.map(scatter, [(each.entries, each.verdicts) for each in assigned]):
        scattered.append(parts)
        sizes.update(counts)

    buckets = gather(scattered)
    starts = accumulate((sizes[bucket] for bucket in range(len(buckets))), initial=0)
    plans = [(parts, start) for parts, start in zip(buckets, starts, strict=False) if parts]
    ends = np.cumsum([count for _, _, count in shards])
    pieces = gather(workspace.map(partial(_sort_and_cut, spill, ends), plans))
    return [ShardPlan(*shard, parts) for shard, parts in zip(shards, pieces, strict=True)]


def _scatter_in_order(
    spill: Spill, pools: Pools, respelled: Mapping[str, str], rows_a_task: int, plan: tuple[Spilled, Spilled]
) -> tuple[Scattered, dict[int, int]]:
    """Scatter entries to buckets that follow each other as the shards will. Also returns how many went to each."""
    splits, renamed = plan[1].load()
    entries = plan[0].load().filter(splits != LEFT_OUT)
    packs = zip(splits[splits != LEFT_OUT].tolist(), entries["pack"].to_pylist(), strict=True)
    pool = np.array([pools.numbers[pack] for pack in packs], np.int64)
    # Keys are spread evenly, so a key tells roughly where in its pool it will stand.
    share = np.array([int(key[:6], 16) for key in entries["key"].to_pylist()], np.int64)
    buckets = (pools.starts[pool] + (pools.sizes[pool] * share >> 24)) // rows_a_task

    records = entries["record"]
    if renamed or respelled:
        records = pa.array([_respell(each, renamed, respelled) for each in records.to_pylist()], records.type)
    table = entries.select(["key", "id", "digest"]).append_column("pool", [pool]).append_column("record", records)
    tables = _by_bucket(table, buckets)
    return spill.scatter(tables), {bucket: len(own) for bucket, own in tables.items()}


def _sort_and_cut(spill: Spill, ends: np.ndarray, plan: tuple[list[Spilled], int]) -> Scattered:
    """Sort one bucket, which has `plan[1]` samples before it, and scatter it to the shards that end at `ends`."""
    table = pa.concat_tables(part.load() for part in plan[0]).combine_chunks()
    table = table.sort_by([("pool", "ascending"), ("key", "ascending")]).drop_columns(["pool", "key"])
    return spill.scatter(_by_bucket(table, np.searchsorted(ends, plan[1] + np.arange(len(table)), side="right")))


def _by_bucket(table: pa.Table, buckets: np.ndarray) -> dict[int, pa.Table]:
    """Each bucket's rows, in order. They are copied, since a slice is pickled with the whole table."""
    order = np.argsort(buckets, kind="stable")
    numbers, starts = np.unique(buckets[order], return_index=True)
    return {
        number: table.take(rows) for number, rows in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False)
    }


def _respell(pickled: bytes, groups: Mapping[str, str], classes: Mapping[str, str]) -> bytes:
    record = record_of(*pickle.loads(pickled))
    record.group = record.group and groups.get(record.group, record.group)
    record.classes = record.classes and [classes.get(name, name) for name in record.classes]
    record.uncertain = record.uncertain and [classes.get(name, name) for name in record.uncertain]
    return pickle.dumps(record.plain())
