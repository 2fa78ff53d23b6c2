"""The data set that is appended to, as planning and finishing need it. It is read in pieces, never whole."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, islice

import numpy as np
import pyarrow as pa

from infra.cluster.spill import Scattered, Spill, Spilled, Workspace, bucket_of, gather
from infra.nesting import parse_json
from infra.storage import Location
from pipeline.dataset.manifest import DIGESTS, INDEX, REJECTED, SPLITS, checksums_of, damaged, locate
from pipeline.dataset.reader import EXTRA
from pipeline.formats.fetch import open_parquet, open_stream
from pipeline.formats.record import Rejection
from pipeline.formats.stream import plain_id
from pipeline.sharding.screen import NO_DIGEST, group_bucket
from pipeline.sharding.splits import spot_of

DIGEST = np.dtype("<u8")
ROWS_AT_ONCE = 2**15


class Stored:
    """A complete data set, whose small files have been verified. Without arguments, an empty one.

    Attributes:
        files: Where its index, its rejections and its digests are, as far as it has them.
        meanings: Those of all its inputs' `Contents`.
    """

    def __init__(self, folder: Location | None = None, manifest: dict | None = None) -> None:
        self.manifest = manifest = manifest or {}
        self.shards: list[dict] = manifest.get("shards", [])
        self.samples: dict[str, int] = manifest.get("samples", {})
        self.classes: dict[str, list[str]] = manifest.get("classes", {})
        self.inputs: dict[str, dict] = manifest.get("inputs", {})
        self.meanings: dict[str, str] = manifest.get("meanings", {})
        self.files: dict[str, Location] = {}
        if folder:
            names = [name for name in (INDEX, DIGESTS) if name in checksums_of(manifest)]
            names += [REJECTED] * (folder / REJECTED).is_file()
            self.files = {name: locate(folder, manifest, name) for name in names}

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
                reach[split] = min(low, place := spot_of(group)[0]), max(high, place)
        low, high = reach.get("train", (0.0, 1.0))
        drawn = {"test": reach.get("test", (0, 0))[1] < low, "val": reach.get("val", (1, 1))[0] > high}
        return {split for split in reach if not drawn.get(split)}

    def has_groups(self) -> bool:
        """Whether any of its first samples is in a group other than itself."""
        return any(not rows["group"].equals(rows["id"]) for rows, _ in islice(self.index(), 1))

    def scatter(
        self, workspace: Workspace, buckets: int
    ) -> tuple[list[list[Spilled]], list[list[Spilled]], list[list[Spilled]]]:
        """Its (id, digest) by id, its (group, split) by group, and its (line, rejection) by id."""
        plans = []
        if INDEX in self.files:
            with open_parquet(self.files[INDEX]) as parquet:
                sizes = [parquet.metadata.row_group(number).num_rows for number in range(parquet.num_row_groups)]
            plans = workspace.batches(list(zip(range(len(sizes)), accumulate(sizes, initial=0), strict=False)), sizes)
        samples = list(workspace.map(partial(_scatter_samples, workspace.spill, self.files, buckets), plans))

        rejections, scattered = enumerate(self._rejections()), []
        while some := list(islice(rejections, workspace.rows_a_task(0))):
            scattered.append(
                workspace.spill.scatter_rows((bucket_of(plain_id(one[1].id), buckets), one) for one in some)
            )
        ids, groups = (gather((pair[side] for pair in samples), buckets) for side in (0, 1))
        return ids, groups, gather(scattered, buckets)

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

    def _rejections(self) -> Iterator[Rejection]:
        if REJECTED not in self.files:
            return
        with open_stream(self.files[REJECTED]) as lines:
            for line in lines:
                try:
                    yield Rejection(**parse_json(line))
                except (ValueError, TypeError):  # an early manifest has no checksum of this file
                    raise damaged(self.files[REJECTED], "a line is no rejection") from None


def _scatter_samples(
    spill: Spill, files: dict[str, Location], buckets: int, row_groups: list[tuple[int, int]]
) -> tuple[Scattered, Scattered]:
    """Scatter some row groups of the index, which follow each other. Each is given as its number and its first row."""
    with open_parquet(files[INDEX]) as parquet:
        table = parquet.read_row_groups(
            [number for number, _ in row_groups], ["id", "group", "split"], use_threads=False
        )
    ids = zip(table["id"].to_pylist(), _digests(files, row_groups[0][1], len(table)).tolist(), strict=True)
    groups = set(zip(table["group"].to_pylist(), map(SPLITS.index, table["split"].to_pylist()), strict=True))
    return (
        spill.scatter_rows((bucket_of(plain_id(row[0]), buckets), row) for row in ids),
        spill.scatter_rows((group_bucket(row[0], buckets), row) for row in groups),
    )


def _digests(files: dict[str, Location], start: int, count: int) -> np.ndarray:
    if DIGESTS not in files:
        return np.full(count, NO_DIGEST, DIGEST)
    return np.frombuffer(files[DIGESTS].read_range(start * DIGEST.itemsize, count * DIGEST.itemsize), DIGEST)
