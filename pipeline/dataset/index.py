"""A data set's index, in blocks of rows, so that looking up a few samples costs the same at any size."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from infra import console
from infra.storage import Location
from pipeline.dataset.index_cache import IndexCopy
from pipeline.dataset.manifest import damaged

BLOCK_ROWS = 2**16
MAX_ROWS_IN_MEMORY = 2**18  # about 30 MB. So small an index is read at once, and needs no disk to write to.


class Tally(NamedTuple):
    """What training needs to know of all samples before its first step. Each field has a count for each shard."""

    text_only: np.ndarray  # samples with a text and no class
    class_only: np.ndarray
    both: np.ndarray
    texts: np.ndarray
    texts_of_both: np.ndarray
    images: np.ndarray  # of the samples with a text or a class
    one_class: np.ndarray  # samples with exactly one class, and no uncertain one
    other_labels: np.ndarray  # the other labelled samples

    @classmethod
    def zeros(cls, shards: int) -> Tally:
        return cls(*np.zeros((len(cls._fields), shards), np.int64))

    def add(self, rows: pa.RecordBatch | pa.Table) -> None:
        """Count some rows of the index, which are in its order."""
        if not len(rows):
            return
        shards, texts, images = (np.asarray(rows[name]) for name in ("shard", "texts", "images"))
        classes, doubts = lengths(rows["classes"]), lengths(rows["uncertain"]) > 0
        has_text, has_class, one = texts > 0, classes > 0, (classes == 1) & ~doubts
        each = Tally(
            text_only=has_text & ~has_class,
            class_only=has_class & ~has_text,
            both=has_text & has_class,
            texts=texts,
            texts_of_both=texts * has_class,
            images=images * (has_text | has_class),
            one_class=one,
            other_labels=(np.asarray(rows["classes"].is_valid()) | doubts) & ~one,
        )
        starts = np.flatnonzero(np.diff(shards, prepend=-1))
        for counts, values in zip(self, each, strict=True):
            counts[shards[starts]] += np.add.reduceat(values, starts, dtype=np.int64)


class Index:
    """The rows of an index file. A large one is mapped from the node's copy, which its processes share.

    Args:
        folder: The data set's.
        file: The Parquet file.
        sha256: Its checksum in the manifest.
        rows: How many rows it has.
        shards: How many shards they lie in.

    Raises:
        Damaged: The file is missing, or is not as it was written.
    """

    def __init__(self, folder: Location, file: Location, sha256: str, rows: int, shards: int) -> None:
        read = partial(_blocks_and_tally, file, sha256, shards)
        self._pieces: list[pa.RecordBatch] | IndexCopy
        if rows <= MAX_ROWS_IN_MEMORY:
            self._pieces = list(read())
            sizes = [len(piece) for piece in self._pieces]
        else:
            self._pieces = IndexCopy(folder, sha256, lambda: _with_progress(read(), folder.name, rows))
            sizes = self._pieces.sizes
        # The last piece is the tally.
        self._starts: list[int] = np.cumsum([0, *sizes[:-1]]).tolist()
        self._places: dict[int, list[np.ndarray]] = {}

    @property
    def schema(self) -> pa.Schema:
        return self._pieces[0].schema

    def tally(self) -> Tally:
        return Tally(*map(np.asarray, self._pieces[len(self._starts) - 1].columns))

    def slice(self, start: int, stop: int) -> pa.Table:
        """These rows. Nothing is copied, and only their blocks are read."""
        first, last = (bisect_right(self._starts, row) - 1 for row in (start, max(stop - 1, start)))
        blocks = pa.Table.from_batches([self._pieces[number] for number in range(first, last + 1)])
        return blocks.slice(start - self._starts[first], stop - start)

    def take(self, name: str, rows: np.ndarray) -> pa.ChunkedArray:
        """A column's values in these rows. Arrow's own `take` would first join all the blocks."""
        numbers = np.searchsorted(self._starts, rows, side="right") - 1
        cuts = np.flatnonzero(np.diff(numbers, prepend=-1))
        parts = zip(numbers[cuts].tolist(), np.split(rows, cuts)[1:], strict=True)
        values = [self._pieces[number][name].take(own - self._starts[number]) for number, own in parts]
        return pa.chunked_array(values, self.schema.field(name).type)

    def locate(self, row: int) -> Sequence[int]:
        """A sample's shard, offset, size and CRC-32."""
        number = bisect_right(self._starts, row) - 1
        if number not in self._places:
            block = self._pieces[number]
            self._places[number] = [block[name].to_numpy() for name in ("shard", "offset", "size", "crc32")]
        return [column.item(row - self._starts[number]) for column in self._places[number]]


def lengths(lists: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """The length of each list, and 0 for a null."""
    return np.asarray(pc.list_value_length(lists).fill_null(0))


def read_blocks(file: Location, sha256: str, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """An index file's rows, a block at a time. Raises Damaged if it is missing, or is not as it was written."""
    with ExitStack() as stack:
        try:
            file.size()  # a missing file raises here, and a failure to write a remote one's copy below
            opened = stack.enter_context(stack.enter_context(file.local_file()).open("rb"))
        except FileNotFoundError:
            raise damaged(file, "it is missing") from None
        if hashlib.file_digest(opened, "sha256").hexdigest() != sha256:
            raise damaged(file, "its checksum is not the manifest's")
        yield from pq.ParquetFile(opened, pre_buffer=False).iter_batches(BLOCK_ROWS, None, columns, use_threads=False)


def _blocks_and_tally(file: Location, sha256: str, shards: int) -> Iterator[pa.RecordBatch]:
    tally = Tally.zeros(shards)
    for block in read_blocks(file, sha256):
        tally.add(block)
        yield block
    yield pa.record_batch(tally._asdict())


def _with_progress(pieces: Iterable[pa.RecordBatch], name: str, rows: int) -> Iterator[pa.RecordBatch]:
    done = 0
    with console.progress(f"Unpacking the index of {name}", rows) as report:
        for piece in pieces:
            yield piece
            done += len(piece)
            report(min(done, rows))
