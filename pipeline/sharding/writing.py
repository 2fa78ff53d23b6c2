"""The last step: copy each shard's samples into its tar, and spill its part of the index."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from infra.cluster.spill import Spill, Spilled
from infra.errors import StorageError
from infra.storage import Location
from pipeline.dataset.manifest import SHARDS, UNFINISHED, signatures_name
from pipeline.dataset.reader import EXTRA, INDEX_SCHEMA
from pipeline.dataset.signatures import SAMPLE, Signatures
from pipeline.formats import tars
from pipeline.formats.fetch import read_ahead, read_span
from pipeline.sharding.copies import EXAMPLES
from pipeline.sharding.decoding import pack_sample
from pipeline.sharding.samples import load, pictures_of
from pipeline.sharding.shuffle import ShardPlan
from pipeline.sharding.stored import DIGEST


class WrittenShard(NamedTuple):
    """A finished shard.

    Attributes:
        entry: What the manifest says of it.
        rows: Its rows of the index, and their digests.
        kept_columns: The names of those that its samples have.
        findings: The count and some ids of its samples that have "burned_in" text or "lost_frames".
    """

    entry: dict
    rows: Spilled
    kept_columns: list[str]
    findings: dict[str, dict]


@dataclass
class Written:
    """The new shards, in order."""

    shards: list[WrittenShard]

    def __len__(self) -> int:
        return sum(shard.entry["samples"] for shard in self.shards)

    def ids(self) -> Iterator[str]:
        return (name for table, _ in self.index(0) for name in table["id"].to_pylist())

    def index(self, first: int) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Each shard's rows of the index and their digests, if the first is shard number `first`."""
        for number, shard in enumerate(self.shards, first):
            table, digests = shard.rows.load()
            numbers = pa.array(np.full(len(table), number, np.int32))
            yield table.set_column(INDEX_SCHEMA.get_field_index("shard"), "shard", numbers), digests


@dataclass(frozen=True)
class ShardWriter:
    """Writes one planned shard at each call, on any worker. A second call leaves the same bytes.

    Attributes:
        classes: The data set's.
        renumbered: Whether some had other numbers when the samples were decoded.
    """

    out: Location
    spill: Spill
    classes: Mapping[str, list[str]]
    renumbered: bool

    def __call__(self, plan: ShardPlan) -> WrittenShard:
        table = load(plan.parts)
        sizes, crc32s, checksum = [], [], hashlib.sha256()
        with (self.out / SHARDS / plan.name).writing() as partial, partial.open("wb") as tar:
            for data, crc32 in self._samples(table):
                tar.write(data)
                checksum.update(data)
                sizes.append(len(data))
                crc32s.append(crc32)
            tar.write(tars.END_OF_TAR)
            checksum.update(tars.END_OF_TAR)
            entry = {"name": plan.name, "split": plan.split, "samples": len(table), "bytes": tar.tell()}
        entry |= {"sha256": checksum.hexdigest(), "signatures": self._write_signatures(plan.name, table)}

        places = {"offset": np.cumsum(sizes) - sizes, "size": sizes, "crc32": crc32s, "shard": [0] * len(table)}
        columns = dict(zip(table.column_names, table.columns, strict=True)) | places
        index = pa.table(columns | {"split": [plan.split] * len(table)}, INDEX_SCHEMA)
        cells = json.loads(f"[{','.join(table[EXTRA].to_pylist())}]")
        if kept := list(dict.fromkeys(name for own in cells for name in own)):
            index = index.append_column(EXTRA, pa.array(cells, pa.struct(dict.fromkeys(kept, pa.string()))))
        found = {kind: table["id"].filter(table[kind]).to_pylist() for kind in ("burned_in", "lost_frames")}
        findings = {kind: {"samples": len(ids), "examples": ids[:EXAMPLES]} for kind, ids in found.items() if ids}
        return WrittenShard(entry, self.spill.put((index, table["digest"].to_numpy().astype(DIGEST))), kept, findings)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    def _samples(self, table: pa.Table) -> Iterator[tuple[bytes, int]]:
        """Each sample's tar members, and their CRC-32."""
        rows = table.select(["batch", "offset", "size", "crc32", "changed", "key", "group", "classes"]).to_pylist()
        folder = (self.out / UNFINISHED).uri

        def read(row: dict) -> bytes:
            file = f"{folder}/{row['batch']}.members"
            try:
                data = read_span(file, row["offset"], row["size"])
            except FileNotFoundError:
                data = b""
            if zlib.crc32(data) != row["crc32"]:
                raise StorageError(f"{file} was changed or deleted while in use. Run the command again.")
            return data

        for row, data in zip(rows, read_ahead(read, rows, remote=self.out.is_remote), strict=True):
            if row["changed"] or self.renumbered:
                jpegs, text, facts = tars.members(data)
                facts |= {"group": row["group"], "classes": row["classes"]}
                data = pack_sample(
                    row["key"], jpegs, text if facts["texts"] else "", facts, self.classes, self._numbers
                )
                row["crc32"] = zlib.crc32(data)
            yield data, row["crc32"]

    def _write_signatures(self, shard: str, table: pa.Table) -> str:
        samples = np.empty(len(table), SAMPLE)
        for name in SAMPLE.names or ():
            samples[name] = table[name].to_numpy()
        data = Signatures(samples, pictures_of(table)[0]).to_bytes()
        (self.out / signatures_name(shard)).write_bytes(data)
        return hashlib.sha256(data).hexdigest()


def summed_findings(findings: Iterable[dict[str, dict]]) -> dict[str, dict]:
    """The findings of several parts of a data set as one."""
    total: dict[str, dict] = {}
    for kind, own in (item for each in findings for item in each.items()):
        before = total.get(kind, {"samples": 0, "examples": []})
        examples = [*before["examples"], *own["examples"]][:EXAMPLES]
        total[kind] = {"samples": before["samples"] + own["samples"], "examples": examples}
    return total
