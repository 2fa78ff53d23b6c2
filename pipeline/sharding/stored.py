"""The data set that is appended to, as planning and finishing need it. It is read in pieces, never whole."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from infra.cluster.spill import Scattered, Spill, Spilled, Workspace, bucket_of, gather
from infra.nesting import parse_json
from infra.storage import Location
from pipeline.dataset.manifest import DIGESTS, INDEX, REJECTED, SPLITS, checksums_of, damaged, locate
from pipeline.dataset.reader import EXTRA, DataSet
from pipeline.dataset.signatures import read_signatures
from pipeline.formats.fetch import open_parquet, open_stream
from pipeline.formats.record import Rejection
from pipeline.formats.stream import plain_id
from pipeline.sharding.namesakes import NO_DIGEST, Namesake
from pipeline.sharding.samples import SAMPLES, Block, load
from pipeline.sharding.splits import spot_of

DIGEST = np.dtype("<u8")
ROWS_AT_ONCE = 2**15


class Stored:
    """A complete data set, whose small files have been verified. Without one, an empty data set.

    Attributes:
        files: Where its index, its rejections and its digests are, as far as it has them.
        meanings: Those of all its inputs' `Contents`.
        blocks: Its samples, once `spill` has been called.
    """

    def __init__(self, dataset: DataSet | None = None) -> None:
        self.dataset = dataset
        self.manifest = manifest = dataset.manifest if dataset is not None else {}
        self.shards: list[dict] = manifest.get("shards", [])
        self.samples: dict[str, int] = manifest.get("samples", {})
        self.classes: dict[str, list[str]] = manifest.get("classes", {})
        self.inputs: dict[str, dict] = manifest.get("inputs", {})
        self.meanings: dict[str, str] = manifest.get("meanings", {})
        self.blocks: list[Block] = []
        self.files: dict[str, Location] = {}
        if dataset is not None:
            names = [name for name in (INDEX, DIGESTS) if name in checksums_of(manifest)]
            if (dataset.location / REJECTED).is_file():
                names.append(REJECTED)
            self.files = {name: locate(dataset.location, manifest, name) for name in names}

    def __len__(self) -> int:
        return self.manifest.get("kept", 0)

    def own_splits(self) -> set[str]:
        """The splits that were its inputs' own, and not drawn."""
        if "own_splits" in self.manifest or not self.manifest:
            return set(self.manifest.get("own_splits", []))
        # An early manifest does not say. A drawn split holds one end of the line, which no train group comes into.
        reach: dict[str, tuple[float, float]] = {}
        for rows, _ in self.index():
            for split, group in zip(rows["split"].to_pylist(), rows["group"].to_pylist(), strict=True):
                low, high = reach.get(split, (1.0, 0.0))
                reach[split] = min(low, place := spot_of(group)), max(high, place)
        low, high = reach.get("train", (0.0, 1.0))
        drawn = {"test": reach.get("test", (0, 0))[1] < low, "val": reach.get("val", (1, 1))[0] > high}
        return {split for split in reach if not drawn.get(split)}

    def has_groups(self) -> bool:
        """Whether its samples have patients. An early manifest does not say, so its first samples are looked at."""
        if "has_groups" in self.manifest:
            return self.manifest["has_groups"]
        return any(not rows["group"].equals(rows["id"]) for rows, _ in islice(self.index(), 1))

    def spill(self, workspace: Workspace) -> None:
        """Read its samples into `blocks`."""
        if self.dataset is not None:
            sizes = {number: shard["samples"] for number, shard in enumerate(self.shards) if shard["samples"]}
            read = partial(_read_shard, workspace.spill, self.dataset, self.files)
            self.blocks = workspace.batches(list(workspace.map(read, list(sizes))), list(sizes.values()))

    def by_id(self, workspace: Workspace, buckets: int) -> tuple[list[list[Spilled]], list[list[Spilled]]]:
        """The fields of each sample's Namesake, and its (line, rejection), both in buckets by id."""
        samples = gather(workspace.map(partial(_scatter_by_id, workspace.spill, buckets), self.blocks), buckets)
        rejections, scattered = enumerate(self.rejections()), []
        while some := list(islice(rejections, workspace.rows_a_task(0))):
            scattered.append(
                workspace.spill.scatter_rows((bucket_of(plain_id(one[1].id), buckets), one) for one in some)
            )
        return samples, gather(scattered, buckets)

    def kept_columns(self) -> list[str]:
        if INDEX not in self.files:
            return []
        with open_parquet(self.files[INDEX]) as parquet:
            schema = parquet.schema_arrow
        return schema.field(EXTRA).type.names if EXTRA in schema.names else []

    def index(self) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Its index in pieces, each with its samples' digests."""
        if INDEX not in self.files:
            return
        start = 0
        with open_parquet(self.files[INDEX]) as parquet:
            for batch in parquet.iter_batches(ROWS_AT_ONCE, use_threads=False):
                yield pa.table(batch), _digests(self.files, start, len(batch))
                start += len(batch)

    def rejections(self) -> Iterator[Rejection]:
        """What was left out of it."""
        if REJECTED not in self.files:
            return
        with open_stream(self.files[REJECTED]) as lines:
            for line in lines:
                try:
                    yield Rejection(**parse_json(line))
                except (ValueError, TypeError):  # an early manifest has no checksum of this file
                    raise damaged(self.files[REJECTED], "a line is no rejection") from None


def _read_shard(spill: Spill, dataset: DataSet, files: dict[str, Location], number: int) -> Spilled:
    """One shard's samples, with those columns of SAMPLES that tell a new sample from them."""
    rows, (samples, pictures) = dataset.shard_rows(number), read_signatures(dataset, number)
    index = dataset.index_rows(rows.start, rows.stop).to_pydict()
    columns = {name: index[name] for name in ("id", "group", "classes", "uncertain", "images")} | {
        "split": list(map(SPLITS.index, index["split"])),
        EXTRA: list(map(json.dumps, index.get(EXTRA, [{}] * len(rows)))),
        "digest": _digests(files, rows.start, len(rows)),
        "content": samples["content"],
        "patient": samples["patient"],
        "signatures": [own.tobytes() for own in np.split(pictures, np.cumsum(samples["images"])[:-1])],
    }
    return spill.put(pa.table(columns, pa.schema(map(SAMPLES.field, columns))))


def _scatter_by_id(spill: Spill, buckets: int, block: Block) -> Scattered:
    rows = zip(*load(block, *Namesake._fields).to_pydict().values(), strict=True)
    return spill.scatter_rows((bucket_of(plain_id(row[0]), buckets), row) for row in rows)


def _digests(files: dict[str, Location], start: int, count: int) -> np.ndarray:
    if DIGESTS not in files:
        return np.full(count, NO_DIGEST, DIGEST)
    return np.frombuffer(files[DIGESTS].read_range(start * DIGEST.itemsize, count * DIGEST.itemsize), DIGEST)
