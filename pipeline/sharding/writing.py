"""Write a plan's shards, on Ray Data or here. Each one's part of the index is spilled, and only counts come back."""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from infra import console
from infra.cluster.parallel import map_plans
from infra.cluster.spill import Spill, Spilled
from pipeline.dataset.reader import EXTRA, INDEX_SCHEMA
from pipeline.sharding.screen import Rejections
from pipeline.sharding.shuffle import ShardPlan
from pipeline.sharding.stored import DIGEST
from pipeline.sharding.writer import CONTENT, Receipt


class WrittenShard(NamedTuple):
    """A finished shard.

    Attributes:
        entry: What the manifest says of it.
        rows: Its rows of the index, and their digests.
        rejections: What the gate left out of it, if anything.
        kept_columns: The names of those that its samples have.
        repeats: Those of the probes that it holds.
        reused: An earlier attempt wrote it.
    """

    entry: dict
    rows: Spilled
    rejections: Spilled | None
    kept_columns: list[str]
    repeats: tuple[int, ...]
    reused: bool


@dataclass
class Written:
    """The new shards, in order, and what the gate rejected."""

    shards: list[WrittenShard]
    rejections: Rejections

    def __len__(self) -> int:
        return sum(shard.entry["samples"] for shard in self.shards)

    def index(self, first: int) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Each shard's rows of the index and their digests, if the first is shard number `first`."""
        for number, shard in enumerate(self.shards, first):
            table, digests = shard.rows.load()
            numbers = pa.array(np.full(len(table), number, np.int32))
            yield table.set_column(INDEX_SCHEMA.get_field_index("shard"), "shard", numbers), digests


def write_shards(
    plans: Sequence[ShardPlan], writer: Callable[[ShardPlan], Receipt], spill: Spill, local: bool, probes: Set[int]
) -> Written:
    """`probes` are the `content_of` some samples to look out for."""
    counts = {plan.name: plan.count for plan in plans}
    results: dict[str, WrittenShard] = {}
    done = 0
    with console.progress("Sharding", sum(counts.values())) as report:
        for shard in map_plans(partial(_write, writer, spill, probes), plans, local=local):
            results[shard.entry["name"]] = shard
            done += counts[shard.entry["name"]]
            report(done)
    if reused := sum(shard.reused for shard in results.values()):
        console.say(f"Carried on: {reused:,} of {len(plans):,} shards were already written.")

    # A shard that the gate emptied is kept if others follow it, so that a range of names in braces has no gap.
    shards = [results[plan.name] for plan in plans]
    last_filled = {shard.entry["split"]: number for number, shard in enumerate(shards) if shard.entry["samples"]}
    return Written(
        [shard for number, shard in enumerate(shards) if number <= last_filled.get(shard.entry["split"], -1)],
        Rejections([[shard.rejections] for shard in shards if shard.rejections]),
    )


def _write(writer: Callable[[ShardPlan], Receipt], spill: Spill, probes: Set[int], plan: ShardPlan) -> WrittenShard:
    receipt = writer(plan)
    rows, digests = receipt.rows, plan.digests()
    table = pa.Table.from_pylist(rows, INDEX_SCHEMA)
    if kept := list(dict.fromkeys(name for row in rows for name in row[EXTRA])):
        kind = pa.struct(dict.fromkeys(kept, pa.string()))
        table = table.append_column(EXTRA, pa.array([row[EXTRA] for row in rows], kind))
    index = table, np.array([digests[row["id"]] for row in rows], DIGEST)
    parts = spill.scatter({0: index} | ({1: list(enumerate(receipt.rejections))} if receipt.rejections else {}))
    facts = {"samples": len(rows), "bytes": receipt.bytes, "sha256": receipt.sha256}
    entry = {"name": plan.name, "split": plan.split, **facts}
    repeats = tuple(probes & {row.get(CONTENT) for row in rows})
    return WrittenShard(entry, parts[0], parts.get(1), kept, repeats, receipt.reused)
