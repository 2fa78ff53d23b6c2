"""The samples of a data set that a run trains on. They are counted by shard, and listed only when a shard is in use."""

from collections.abc import Iterator

import numpy as np

from pipeline.dataset.index import Tally, lengths
from pipeline.dataset.reader import DataSet


class TrainRows:
    """The train split's samples that have a text or a class.

    Attributes:
        tally: Their counts in each shard that has any. Here, a shard's number is its place among those.
        sizes: How many each of these shards has.
    """

    def __init__(self, dataset: DataSet) -> None:
        tally = dataset.tally("train")
        sizes = tally.text_only + tally.class_only + tally.both
        self._dataset, self._shards = dataset, np.flatnonzero(sizes)
        self.tally, self.sizes = Tally(*(counts[self._shards] for counts in tally)), sizes[self._shards]

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.of_shard, range(len(self.sizes)))

    def of_shard(self, number: int) -> np.ndarray:
        """The rows in one shard, ascending."""
        rows = self._dataset.rows_in(self._shards[number], "train")
        return rows if len(rows) == self.sizes[number] else rows[np.logical_or(*self.kinds(rows))]

    def kinds(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each of these samples has a text, and whether it has a class."""
        return self._dataset.take("texts", rows).to_numpy() > 0, lengths(self._dataset.take("classes", rows)) > 0
