"""Read a data set: any sample by its number, through the index."""

from __future__ import annotations

import hashlib
import json
import os
import shlex
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from infra.errors import StorageError, UserError, unknown
from infra.storage import Location
from pipeline.dataset.manifest import INDEX, QUERIES, SHARDS, SPLITS, damaged, read_manifest
from pipeline.dataset.shard_cache import shard_cache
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
    """A data set that `pipeline.shard` wrote, from which any sample can be read by its number.

    It can be pickled, and used after a fork. Whatever it reads is checked against a checksum.

    Args:
        path: Its folder: a path, or an s3:// or gs:// URI.

    Attributes:
        name: The folder's name.
        fingerprint: A hash of the content, which stays the same when the folder is moved.
        classes: The names that prompts use, by class id.
        dicom: How its DICOM files became pixels: "window" or "equalize".
        manifest: The content of manifest.json.

    Raises:
        UserError: The folder holds no data set, an unfinished one, or one of a later format.
        Damaged: The manifest is not as it was written, or a shard is missing or has another size.
    """

    def __init__(self, path: str | os.PathLike[str] | Location) -> None:
        self.location = Location(path)
        self.name = self.location.name
        self.manifest = read_manifest(self.location)
        self.fingerprint: str = self.manifest["fingerprint"]
        self.classes: dict[str, list[str]] = self.manifest["classes"]
        self.dicom: str = self.manifest["settings"]["dicom"]
        self._index: pa.Table | None = None
        self._columns: dict[str, np.ndarray] = {}
        self._shards = [self.location / SHARDS / shard["name"] for shard in self.manifest["shards"]]
        self._check_sizes()

    def __repr__(self) -> str:
        return f"DataSet({self.location.uri!r})"

    def __len__(self) -> int:
        return self.manifest["kept"]

    def __getstate__(self) -> dict:
        return self.__dict__ | {"_index": None, "_columns": {}}  # read again where they are needed

    @property
    def index(self) -> pa.Table:
        """A row for each sample, in the order of the shards. The row number is the sample's number."""
        if self._index is None:
            self._index = pq.ParquetFile(pa.BufferReader(self.read_file(INDEX))).read(use_threads=False)
        return self._index

    def column(self, name: str) -> np.ndarray:
        """A numeric column of the index."""
        if name not in self._columns:
            self._columns[name] = self.index[name].to_numpy()
        return self._columns[name]

    @cached_property
    def kept_columns(self) -> list[str]:
        """The names of the columns that the source kept, such as "view" or those of --keep_columns."""
        return self.index[EXTRA].type.names if EXTRA in self.index.column_names else []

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
        return np.flatnonzero(pc.equal(self.index["split"], split).to_numpy())

    def read(self, row: int) -> Sample:
        """Read the sample with this number, and check its CRC-32. A damaged copy of a remote shard is fetched again.

        Raises:
            Damaged: The sample's bytes, or the index, are not as they were written.
            StorageError: The disk or the store failed.
        """
        number, offset, size, crc32 = (int(self.column(name)[row]) for name in ("shard", "offset", "size", "crc32"))
        data = self._read_range(number, offset, size)
        if zlib.crc32(data) != crc32 and self.location.is_remote:
            shard_cache().discard(self.manifest["shards"][number]["sha256"])
            data = self._read_range(number, offset, size)
        if zlib.crc32(data) != crc32:
            raise damaged(self._shards[number], f"the sample at byte {offset:,} is not as it was written")
        sample = unpack(data)
        return replace(sample, extra=self.index[EXTRA][int(row)].as_py()) if self.kept_columns else sample

    def prefetch(self, rows: Sequence[int] | np.ndarray) -> None:
        """If the data set is remote, start to fetch the shards of these samples, in this order."""
        if self.location.is_remote:
            for number in dict.fromkeys(self.column("shard")[np.asarray(rows, dtype=np.int64)].tolist()):
                shard_cache().prefetch(self._shards[number], self.manifest["shards"][number]["sha256"])

    def queries(self) -> list[Query]:
        """The queries, if this is a retrieval benchmark, and otherwise none."""
        if QUERIES not in self.manifest["files"]:
            return []
        lines = map(json.loads, self.read_file(QUERIES).splitlines())
        return [
            Query(line["class"], line.get("text"), self.read_file(line["image"]) if "image" in line else None)
            for line in lines
        ]

    def groups(self) -> set[str]:
        """Every group that a sample or a query image comes from."""
        queries = self.read_file(QUERIES).splitlines() if QUERIES in self.manifest["files"] else []
        of_queries = (json.loads(line).get("group") for line in queries)
        return {*self.index["group"].unique().to_pylist(), *of_queries} - {None}

    def read_file(self, name: str) -> bytes:
        """The bytes of one of the manifest's `files`. Raises Damaged if they do not match its checksum."""
        file = self.location / name
        try:
            data = file.read_bytes()
        except FileNotFoundError:
            raise damaged(file, "it is missing") from None
        if hashlib.sha256(data).hexdigest() != self.manifest["files"][name]:
            raise damaged(file, "its checksum is not the manifest's")
        return data

    def _read_range(self, number: int, offset: int, size: int) -> bytes:
        shard = self._shards[number]
        try:
            if shard.is_remote:
                return shard_cache().read(shard, self.manifest["shards"][number]["sha256"], offset, size)
            with shard.path.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except FileNotFoundError:
            raise damaged(shard, "it is missing") from None
        except OSError as error:
            raise StorageError(f"Could not read {shard}: {error}.") from error

    def _check_sizes(self) -> None:
        sizes = (self.location / SHARDS).files(recursive=False)
        for file, shard in zip(self._shards, self.manifest["shards"], strict=True):
            if shard["name"] not in sizes:
                raise damaged(file, "it is missing")
            if sizes[shard["name"]] != shard["bytes"]:
                raise damaged(file, f"it has {sizes[shard['name']]:,} bytes, not {shard['bytes']:,}")
        if not (self.location / INDEX).is_file():
            raise damaged(self.location / INDEX, "it is missing")
