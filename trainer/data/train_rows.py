"""The samples of a data set that a run trains on. They are counted by shard, and listed only when a shard is in use."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.dataset.index import Tally, lengths
from pipeline.dataset.reader import DataSet


class TrainRows:
    """The train split's samples that have a text or a class.

    Args:
        dataset: The data set.
        limit: Take only this many: whole shards in a fixed random order, and the start of one more. Sharding has
            shuffled the samples, so these are a fair sample, and a higher limit only adds to them.
        excluded: Rows to leave out, ascending. They may be of any split.

    Attributes:
        tally: Their counts in each shard that has any. Here, a shard's number is its place among those.
        sizes: How many each of these shards has.
        left_out: How many of the `excluded` would have been among them, before any `limit`.
    """

    def __init__(self, dataset: DataSet, limit: int | None = None, excluded: Sequence[int] = ()) -> None:
        tally = dataset.tally("train")
        whole = tally.text_only + tally.class_only + tally.both
        self._dataset, self._excluded, sizes = dataset, np.array(excluded, np.int64), whole.copy()
        for shard in dataset.take("shard", excluded).unique().to_pylist() if len(excluded) else []:
            sizes[shard] = len(self._usable(shard))
        self.left_out = int((whole - sizes).sum())
        sizes = sizes if limit is None else _limited(sizes, limit)
        self._shards = np.flatnonzero(sizes)
        self.tally, self.sizes = Tally(*(counts[self._shards] for counts in tally)), sizes[self._shards]
        for number in np.flatnonzero(self.sizes < whole[self._shards]).tolist():
            self._count_again(number)

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.of_shard, range(len(self.sizes)))

    def of_shard(self, number: int) -> np.ndarray:
        """The rows in one shard, ascending."""
        rows = self._dataset.rows_in(self._shards[number], "train")
        size = self.sizes[number]
        return rows if len(rows) == size else self._usable(self._shards[number])[:size]

    def kinds(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each of these samples has a text, and whether it has a class."""
        return self._dataset.take("texts", rows).to_numpy() > 0, lengths(self._dataset.take("classes", rows)) > 0

    def _usable(self, shard: int) -> np.ndarray:
        """The rows that can be trained on in a shard of the data set."""
        rows, span = self._dataset.rows_in(shard, "train"), self._dataset.shard_rows(shard)
        start, stop = np.searchsorted(self._excluded, [span.start, span.stop])
        rows = np.setdiff1d(rows, self._excluded[start:stop], assume_unique=True)
        return rows[np.logical_or(*self.kinds(rows))]

    def _count_again(self, number: int) -> None:
        """Make `tally` right for a shard of which only a part is taken."""
        rows, part = self.of_shard(number), Tally.zeros(self._shards[number] + 1)
        part.add(self._dataset.index_rows(rows[0], rows[-1] + 1).take(rows - rows[0]))
        for counts, own in zip(self.tally, part, strict=True):
            counts[number] = own[-1]


def _limited(sizes: np.ndarray, limit: int) -> np.ndarray:
    """How many samples to take from each shard, so that there are at most `limit` in all."""
    order, taken = np.random.default_rng(0).permutation(len(sizes)), np.zeros_like(sizes)
    taken[order] = np.diff(np.cumsum(sizes[order]).clip(max=limit), prepend=0)
    return taken
