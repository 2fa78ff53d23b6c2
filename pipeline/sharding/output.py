"""The folder that a data set is written to, and all its files but the shards."""

import hashlib
import json
import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from infra.checksums import read_sealed, write_sealed
from infra.errors import Damaged, UserError
from infra.output_dir import Marker, OutputDir, read_record, remove_own
from infra.storage import Location
from pipeline.dataset.integrity import sha256_of
from pipeline.dataset.manifest import (
    FORMAT,
    INDEX,
    MANIFEST,
    QUERIES,
    REJECTED,
    SHARDS,
    SIZES,
    SPLITS,
    UNFINISHED,
    count_samples,
    fingerprint_of,
)
from pipeline.dataset.reader import INDEX_SCHEMA
from pipeline.formats.images import BadImage, read_file, to_jpeg
from pipeline.formats.record import QueryRecord, Rejection
from pipeline.sharding.settings import Settings

CLAIM = f"{UNFINISHED}/settings.json"
QUERY_IMAGES = "queries"
SHARD_NAME = rf"({'|'.join(SPLITS)})-\d{{6,}}\.tar"
RECEIPT_NAME = rf"{SHARD_NAME}\.json"


class DataSetDir(OutputDir):
    """The folder of a data set. Its marker is the settings: in the manifest or, until there is one, in CLAIM."""

    def __init__(self, location: Location) -> None:
        super().__init__(location, "a data set", CLAIM, flag="OUT", reserved=[UNFINISHED])

    def read_marker(self) -> Marker | None:
        """Empty if any settings may carry on: after a failure, or when the manifest is lost."""
        if (self.location / MANIFEST).is_file():
            return read_record(self.location / MANIFEST, FORMAT, {"settings": dict, "shards": list}, self.cure)[
                "settings"
            ]
        begun = self.location / CLAIM
        if not begun.is_file():
            return {} if _has_our_index(self.location) else None
        if begun.read_bytes().strip() == b"null":
            return {}
        try:
            stored = read_sealed(begun)
        except Damaged as damage:
            if not any(re.fullmatch(RECEIPT_NAME, name) for name in begun.parent.files()):
                raise Damaged(begun, damage.cause, self.cure) from None
            return {}  # the receipts show that the folder is ours, and each holds only for its own settings
        return stored if {"source", "input"} <= stored.keys() else None


def claim(out: Location, settings: dict | None) -> None:
    """Mark the folder as an unfinished data set: of these settings or, after a failure, of any."""
    if settings is None:
        (out / CLAIM).write_json(None)
    else:
        write_sealed(out / CLAIM, settings)


def write_rejections(out: Location, rejections: Iterable[Rejection]) -> None:
    """Write a line of JSON for each sample or image that was left out."""
    with (out / REJECTED).writing() as partial, partial.open("w") as file:
        for rejection in rejections:
            line = {key: value for key, value in rejection._asdict().items() if value is not None}
            file.write(json.dumps(line) + "\n")


def query_files(queries: Iterable[QueryRecord], settings: Settings) -> dict[str, bytes]:
    """The files that hold a benchmark's queries, by name. A bad query image is an error, never a rejection."""
    files, lines = {}, []
    for number, query in enumerate(queries):
        if query.image is None:
            lines.append({"class": query.class_id, "text": query.text})
            continue
        name = f"{QUERY_IMAGES}/{number:06d}.jpg"
        try:
            files[name] = to_jpeg(read_file(Location(query.image.uri)), size=settings.size, dicom=settings.dicom)
        except BadImage as fault:
            raise UserError(f"The benchmark needs its query image {query.image.uri} ({fault}). Restore it.") from None
        lines.append({"class": query.class_id, "image": name, "group": query.group})
    if lines:
        files[QUERIES] = "".join(json.dumps(line) + "\n" for line in lines).encode()
    return files


def finish(out: Location, shards: list[dict], index: pa.Table, queries: dict[str, bytes], facts: dict) -> None:
    """Complete a data set whose shards are written: the manifest comes last, and then the receipts are deleted.

    Args:
        out: The data set's folder.
        shards: The manifest's entry for each shard.
        index: A row for each sample.
        queries: What `query_files` gave.
        facts: The manifest's `rejected`, `reasons`, `classes` and `settings`.
    """
    sink = pa.BufferOutputStream()
    pq.write_table(index, sink, compression="zstd")
    files = queries | {INDEX: sink.getvalue().to_pybytes()}
    for name, data in files.items():
        (out / name).write_bytes(data)

    sizes = {shard["name"]: shard["samples"] for shard in shards}
    remove_own(out / SHARDS, SHARD_NAME, keep=sizes)
    (out / SIZES).write_json(sizes)

    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    checksums |= {name: sha256 for name in (REJECTED, SIZES) if (sha256 := sha256_of(out / name))}
    content = {
        "read": len(index) + facts["rejected"],
        "kept": len(index),
        "samples": count_samples(shards),
        **facts,
        "files": checksums,
        "shards": shards,
    }
    write_sealed(out / MANIFEST, {"format": FORMAT, "fingerprint": fingerprint_of(content), **content})
    remove_own(out / UNFINISHED, rf"settings\.json|{RECEIPT_NAME}")


def _has_our_index(out: Location) -> bool:
    """Whether this is a data set that has lost its manifest."""
    try:
        return pq.read_schema(pa.BufferReader((out / INDEX).read_bytes())).metadata == INDEX_SCHEMA.metadata
    except (FileNotFoundError, pa.ArrowInvalid):
        return False
