"""What an update does besides appending: it cuts the samples that are gone, or corrected, out of their shards.

A corrected sample is then appended like a new one. A shard keeps its name, so that a reader of the tars needs no index,
and its former bytes go to `earlier/`, where the old manifest finds them.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infra.cluster.spill import Workspace
from infra.errors import UserError
from infra.wording import first_few, plural
from pipeline.dataset.manifest import SHARDS, copy_of, damaged, shard_copy, signatures_name
from pipeline.dataset.reader import DataSet
from pipeline.dataset.signatures import Signatures, read_signatures
from pipeline.formats.fetch import open_stream
from pipeline.formats.record import Rejection
from pipeline.sharding.plan import ShardingPlan
from pipeline.sharding.samples import replaced
from pipeline.sharding.stored import Stored

DAMAGED_TAR = "damaged tar"
ROW_NUMBER = re.compile(r":\d+$")  # how an id ends if nothing better is known of its row


def require_whole_source(plan: ShardingPlan, stored: Stored, max_removed: float) -> None:
    """Refuse to remove samples that the input may lack only because it is damaged, or is a part of the source."""
    first = next(stored.index())[0]["id"][0].as_py()
    if re.search(r"\.parquet:\d+$", first):
        raise UserError(
            f"This data set's ids are row numbers, such as {first}, which change when a row is removed. "
            "To update it, shard it into a new folder with --id_column."
        )
    if not plan.missing:
        return
    lacking = f"The input lacks {plural(len(plan.missing), 'stored sample')}, such as {first_few(plan.missing, 3)}"
    # Rows that could not be read before were never samples. What a damaged tar held cannot be counted.
    before = Counter(each.reason for each in stored.rejections() if _hides_samples(each) and each.reason != DAMAGED_TAR)
    unread = [each for each in plan.rejections if _hides_samples(each)]
    if more := Counter(each.reason for each in unread) - before:
        example = [each for each in unread if each.reason in more][-1]
        raise UserError(
            f"{lacking}, but a part of it cannot be read, and may hold them: {example}. Nothing was changed. "
            "Fix the input, or give --append to add its new samples and remove none."
        )
    if len(plan.missing) > (max_removed if max_removed > 1 else max_removed * len(stored)):
        raise UserError(
            f"{lacking}. That is {len(plan.missing) / len(stored):.1%} of the data set, and --max_removed is "
            f"{max_removed:g}, so nothing was changed. If the input holds only new rows, give --append. If those "
            f"samples are really gone, give --max_removed {max(len(plan.missing), 2)}."
        )


@dataclass(frozen=True)
class Removal:
    """Stored samples to cut out of their shards: their numbers, ascending, and each one's shard and size."""

    rows: np.ndarray
    shards: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, stored: Stored, ids: Sequence[str]) -> "Removal":
        """Of the stored samples that have any of these ids."""
        wanted, found, start = pa.array(ids, pa.large_string()), [np.zeros((3, 0), np.int64)], 0
        for table, _ in stored.index() if ids else ():
            places = np.flatnonzero(pc.is_in(table["id"].cast(wanted.type), wanted))
            found.append(np.stack([start + places, *(table[name].to_numpy()[places] for name in ("shard", "size"))]))
            start += len(table)
        return cls(*np.concatenate(found, axis=1))

    def __len__(self) -> int:
        return len(self.rows)

    def cut_shards(self, stored: Stored, workspace: Workspace) -> list[dict]:
        """Write the shards that lose samples again. Returns what the manifest is to say of every stored shard."""
        if stored.dataset is None or not len(self):
            return stored.shards
        numbers, starts = np.unique(self.shards, return_index=True)
        plans = list(zip(numbers.tolist(), np.split(self.rows, starts[1:]), strict=True))
        sizes = [len(rows) for _, rows in plans]
        entries = workspace.run("Removing samples", partial(_cut_shard, stored.dataset), plans, sizes)
        changed = dict(zip(numbers.tolist(), entries, strict=True))
        return [changed.get(number, shard) for number, shard in enumerate(stored.shards)]

    def cut_index(self, pieces: Iterable[tuple[pa.Table, np.ndarray]]) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """The pieces of `Stored.index` without these samples. Those that followed one in its shard have moved up."""
        bytes_before, start = np.cumsum([0, *self.sizes]), 0
        for table, digests in pieces:
            rows = np.arange(start, start := start + len(table))
            first_of_shard = np.searchsorted(self.shards, table["shard"].to_numpy())
            moved = bytes_before[np.searchsorted(self.rows, rows)] - bytes_before[first_of_shard]
            stays = ~np.isin(rows, self.rows)
            yield replaced(table, offset=table["offset"].to_numpy() - moved).filter(pa.array(stays)), digests[stays]


def restore_shards(dataset: DataSet) -> None:
    """Put back the shards that a killed update had already cut."""
    for number, shard in enumerate(dataset.manifest["shards"]):
        file = dataset.location / SHARDS / shard["name"]
        if dataset.shard_file(number) != file:
            name = signatures_name(shard["name"])
            if "signatures" in shard:
                copy_of(dataset.location, name, shard["signatures"]).copy_to(dataset.location / name)
            dataset.shard_file(number).copy_to(file)  # last, since its size is what shows that it was cut


def _hides_samples(rejection: Rejection) -> bool:
    """Whether it is of something that could not be read far enough to tell which sample it is."""
    is_unread = rejection.reason in (DAMAGED_TAR, "malformed row", "row too large")
    return is_unread or (rejection.image is None and bool(ROW_NUMBER.search(rejection.id)))


def _cut_shard(dataset: DataSet, plan: tuple[int, np.ndarray]) -> dict:
    """Write a shard and its signatures without the samples of these numbers. A second call leaves the same bytes."""
    (number, removed), folder = plan, dataset.location
    shard, rows = dataset.manifest["shards"][number], dataset.shard_rows(number)
    stays = ~np.isin(rows, removed)
    signatures, name = read_signatures(dataset, number), signatures_name(shard["name"])
    if "signatures" in shard:
        copy_of(folder, name, shard["signatures"]).write_bytes(signatures.to_bytes())

    file, copy = folder / SHARDS / shard["name"], shard_copy(folder, shard)
    if file.size() == shard["bytes"]:
        file.copy_to(copy)
    old, new = hashlib.sha256(), hashlib.sha256()
    sizes = dataset.take("size", rows).to_pylist()
    with open_stream(copy) as stream, file.writing() as partial, partial.open("wb") as tar:
        for size, is_kept in zip([*sizes, shard["bytes"] - sum(sizes)], [*stays, True], strict=True):
            data = stream.read(size)
            old.update(data)
            if is_kept:
                new.update(data)
                tar.write(data)
        if old.hexdigest() != shard["sha256"]:
            raise damaged(file, "its checksum is not the manifest's")
        entry = shard | {"samples": int(stays.sum()), "bytes": tar.tell(), "sha256": new.hexdigest()}

    data = Signatures(signatures.samples[stays], signatures.pictures[stays[signatures.owners()]]).to_bytes()
    (folder / name).write_bytes(data)
    return entry | {"signatures": hashlib.sha256(data).hexdigest()}
