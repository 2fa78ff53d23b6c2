"""Read a data set: any sample by its number, through the index."""

from __future__ import annotations

import copy
import json
import os
import shlex
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infra.errors import Damaged, StorageError, UserError, unknown
from infra.storage import Location
from pipeline.dataset import earlier
from pipeline.dataset.index import Index, Tally, read_blocks
from pipeline.dataset.manifest import (
    INDEX,
    QUERIES,
    SHARDS,
    SPLITS,
    damaged,
    locate,
    read_checked,
    read_manifest,
    shard_copy,
)
from pipeline.dataset.shard_cache import shard_cache
from pipeline.formats.attributes import by_attribute
from pipeline.formats.tars import Sample, unpack

__all__ = ["SPLITS", "DataSet", "Query", "Sample"]

EXTRA = "extra"  # a last column of the index, if any are kept: a struct of strings
INDEX_SCHEMA = pa.schema(
    {
        "split": pa.string(),
        "shard": pa.int32(),
        "offset": pa.int64(),
        "size": pa.int32(),
        "crc32": pa.uint32(),
        "id": pa.large_string(),
        "group": pa.large_string(),
        "classes": pa.list_(pa.string()),
        "uncertain": pa.list_(pa.string()),
        "texts": pa.int32(),
        "images": pa.int32(),
    },
    metadata={"unireco": "index"},
)


@dataclass(frozen=True)
class Query:
    """A query of a retrieval benchmark: a class, with a text or a JPEG."""

    class_id: str
    text: str | None
    image: bytes | None


class DataSet:
    """A data set that `unireco shard` wrote, from which any sample can be read by its number.

    It can be pickled, and used after a fork. Whatever it reads is checked against a checksum. A large index
    is unpacked into UNIRECO_CACHE when it is first needed, and all of a machine's processes map that one copy.

    Args:
        path: Its folder: a path, or an s3:// or gs:// URI.

    Attributes:
        name: The folder's name.
        fingerprint: A hash of the content, which stays the same when the folder is moved.
        classes: The names that prompts use, by class id.
        attributes: The ids of each attribute's classes, by its name. Most data sets have none.
        dicom: How its DICOM files became pixels: "window" or "equalize".
        manifest: The content of manifest.json.

    Raises:
        UserError: The folder holds no data set, an unfinished one, or one of a later format.
        Damaged: The manifest is not as it was written, or a shard is missing or has another size.
    """

    def __init__(self, path: str | os.PathLike[str] | Location) -> None:
        self.location = Location(path)
        self.name = self.location.name
        self._open(read_manifest(self.location))

    def __repr__(self) -> str:
        return f"DataSet({self.location.uri!r})"

    def __fspath__(self) -> str:
        """So that it can be given wherever its folder can."""
        return self.location.uri

    def __len__(self) -> int:
        return self.manifest["kept"]

    def __getstate__(self) -> dict:
        return self.__dict__ | {"_opened": None, "_columns": {}}  # opened again where they are needed

    @property
    def fingerprints(self) -> list[str]:
        """Its fingerprint before each append or update, oldest first, and then its own."""
        return earlier.fingerprints(self.manifest)

    def as_of(self, fingerprint: str) -> Self:
        """The data set as it was when it had this fingerprint, for a run that resumes and for the leak check.

        Raises:
            UserError: It never had that fingerprint, or what an update kept of that state has been deleted.
        """
        if self.fingerprint == fingerprint:
            return self
        dataset, stored = copy.copy(self), earlier.stored_manifest(self.location, self.manifest, fingerprint)
        if stored is not self.manifest:
            dataset._open(stored)
        dataset._adopt(earlier.before_appends(stored, fingerprint))  # it reads only the start of the index
        return dataset

    @property
    def index(self) -> pa.Table:
        """A row for each sample, in the order of the shards. The row number is the sample's number."""
        return self.index_rows(0, len(self))

    def index_rows(self, start: int, stop: int) -> pa.Table:
        """A slice of `index`, for which the rest is not read."""
        return self._index.slice(start, stop)

    def scan(self, *columns: str) -> Iterator[pa.RecordBatch]:
        """These columns of the index, a block at a time, for one pass over it. This makes no copy in the cache."""
        left = len(self)
        for block in read_blocks(*self._index_file, list(columns)):
            if left > 0:
                yield block.slice(0, left)
            left -= len(block)

    def column(self, name: str) -> np.ndarray:
        """A numeric column of the index, whole and in memory. For some samples of a large data set, use `take`."""
        if name not in self._columns:
            self._columns[name] = self.index[name].to_numpy()
        return self._columns[name]

    def take(self, name: str, rows: Sequence[int] | np.ndarray) -> pa.ChunkedArray:
        """A column of the index, for the samples with these numbers."""
        return self._index.take(name, np.asarray(rows, dtype=np.int64))

    @cached_property
    def kept_columns(self) -> list[str]:
        """The names of the columns that the source kept, such as "view" or those of --keep_columns."""
        schema = self._index.schema
        return schema.field(EXTRA).type.names if EXTRA in schema.names else []

    def extra(self, name: str) -> list[str | None]:
        """A kept column: each sample's value as written, by sample number, and None where it has none.

        Raises:
            UserError: No kept column has that name, in any letter case.
        """
        kept = self.kept_columns
        found = [name] if name in kept else [column for column in kept if column.casefold() == name.casefold()]
        if not found:
            raise UserError(
                f"{self.name} has no kept column {name!r}. It has: {', '.join(kept) or 'none'}. "
                f"Shard it again into a new folder with --keep_columns {shlex.quote(name)}."
            )
        return pc.struct_field(self.index[EXTRA], [kept.index(found[0])]).to_pylist()

    def rows(self, split: str) -> np.ndarray:
        """The numbers of the samples in "train", "val", "test" or "all", ascending."""
        if split == "all":
            return np.arange(len(self))
        if split not in SPLITS:
            raise unknown("split", split, [*SPLITS, "all"])
        shards = np.flatnonzero(self._shard_splits == split)
        return np.concatenate([np.arange(0), *(np.arange(*self._starts[shard : shard + 2]) for shard in shards)])

    def shard_rows(self, shard: int) -> range:
        """The numbers of the samples in the shard with this number."""
        return range(*self._starts[shard : shard + 2].tolist())

    def rows_in(self, shard: int, split: str) -> np.ndarray:
        """Those of `rows(split)` that lie in the shard with this number."""
        return np.arange(*self._starts[shard : shard + 2]) if self._shard_splits[shard] == split else np.arange(0)

    def tally(self, split: str) -> Tally:
        """Counts of the samples of `rows(split)`, for each shard. They were made when the index was unpacked."""
        inside = (self._shard_splits == split) | (split == "all")
        return Tally(*(counts[: len(inside)] * inside for counts in self._index.tally()))

    def read(self, row: int) -> Sample:
        """Read the sample with this number, and check its CRC-32. A damaged copy of a remote shard is fetched again.

        Raises:
            Damaged: The sample's bytes, or the index, are not as they were written.
            StorageError: The disk or the store failed.
        """
        row = range(len(self))[row]  # a negative number counts from the end, and one too large is an IndexError
        number, offset, size, crc32 = self._index.locate(row)
        try:
            data = self._read_range(number, offset, size)
        except Damaged:
            data = b""
        if zlib.crc32(data) != crc32:
            self._find_shards()  # an update may have moved this one since it was opened
            if self.location.is_remote:
                shard_cache().discard(self.manifest["shards"][number]["sha256"])
            data = self._read_range(number, offset, size)
        if zlib.crc32(data) != crc32:
            raise damaged(self.shard_file(number), f"the sample at byte {offset:,} is not as it was written")
        sample = unpack(data)
        return replace(sample, extra=self.index_rows(row, row + 1)[EXTRA][0].as_py()) if self.kept_columns else sample

    def prefetch(self, rows: Sequence[int] | np.ndarray) -> None:
        """If the data set is remote, start to fetch the shards of these samples, in this order."""
        if self.location.is_remote:
            for number in dict.fromkeys((np.searchsorted(self._starts[:-1], rows, side="right") - 1).tolist()):
                shard_cache().prefetch(self.shard_file(number), self.manifest["shards"][number]["sha256"])

    def queries(self) -> list[Query]:
        """The queries, if this is a retrieval benchmark, and otherwise none."""
        return [
            Query(line["class"], line.get("text"), self.read_file(line["image"]) if "image" in line else None)
            for line in self._query_lines()
        ]

    def groups(self) -> set[str]:
        """Every group that a sample or a query image comes from."""
        of_queries = (line["group"] for line in self._query_lines() if line.get("group") is not None)
        of_samples = (group for block in self.scan("group") for group in block["group"].unique().to_pylist())
        return {*of_samples, *of_queries}

    def read_file(self, name: str) -> bytes:
        """The bytes of one of the manifest's `files`. Raises Damaged if they do not match its checksum."""
        return read_checked(locate(self.location, self.manifest, name), self.manifest["files"][name])

    def shard_file(self, number: int) -> Location:
        """Where the shard with this number is as this manifest knows it, even if an update has cut it since."""
        return self._moved.get(number) or self.location / f"{SHARDS}/{self.manifest['shards'][number]['name']}"

    def _open(self, manifest: dict) -> None:
        self._adopt(manifest)
        self._index_size = len(self), len(self._shard_splits)  # its rows and shards, also if `as_of` shows fewer
        self._find_shards()

    def _adopt(self, manifest: dict) -> None:
        self.manifest = manifest
        self.fingerprint: str = manifest["fingerprint"]
        retired = set(manifest.get("retired", ()))
        self.classes: dict[str, list[str]] = {
            key: own for key, own in manifest["classes"].items() if key not in retired
        }
        self.attributes = by_attribute(manifest.get("attributes", []), self.classes)
        self.dicom: str = manifest["settings"]["dicom"]
        self._starts = np.cumsum([0, *(shard["samples"] for shard in manifest["shards"])])
        self._shard_splits = np.array([shard["split"] for shard in manifest["shards"]])
        self._opened: Index | None = None
        vars(self).pop("kept_columns", None)  # it is cached, and may be another state's
        self._columns: dict[str, np.ndarray] = {}

    @property
    def _index_file(self) -> tuple[Location, str]:
        return locate(self.location, self.manifest, INDEX), self.manifest["files"][INDEX]

    @property
    def _index(self) -> Index:
        if self._opened is None:
            self._opened = Index(self.location, *self._index_file, *self._index_size)
        return self._opened

    def _query_lines(self) -> list[dict]:
        return list(map(json.loads, self.read_file(QUERIES).splitlines())) if QUERIES in self.manifest["files"] else []

    def _read_range(self, number: int, offset: int, size: int) -> bytes:
        shard = self.shard_file(number)
        try:
            if shard.is_remote:
                return shard_cache().read(shard, self.manifest["shards"][number]["sha256"], offset, size)
            with shard.path.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except FileNotFoundError:
            raise damaged(shard, "it is missing") from None
        except OSError as error:
            raise StorageError(f"Could not read {shard}: {error}.") from error

    def _find_shards(self) -> None:
        """Check each shard's size. One that an update has cut is smaller, and is then read from its copy."""
        sizes, moved = (self.location / SHARDS).files(recursive=False), {}
        for number, shard in enumerate(self.manifest["shards"]):
            if (size := sizes.get(shard["name"])) != shard["bytes"]:
                moved[number] = shard_copy(self.location, shard)
                if not moved[number].is_file():
                    cause = "it is missing" if size is None else f"it has {size:,} bytes, not {shard['bytes']:,}"
                    raise damaged(self.location / SHARDS / shard["name"], cause)
        self._moved: dict[int, Location] = moved
        if not (index := self._index_file[0]).is_file():
            raise damaged(index, "it is missing")
