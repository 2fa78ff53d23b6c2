"""The folder that a data set is written to: whose it is, and the files that complete it."""

import hashlib
import json
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from infra.errors import UserError
from infra.settings import differences
from infra.storage import PARTIAL, Location
from pipeline.dataset.reader import FORMAT, INDEX, INDEX_SCHEMA, MANIFEST, QUERIES, REJECTED, SHARDS, SPLITS, UNFINISHED
from pipeline.formats.images import BadImage, read_file, to_jpeg
from pipeline.formats.record import QueryRecord, Rejection
from pipeline.sharding.settings import Settings

CLAIM = f"{UNFINISHED}/settings.json"
QUERY_IMAGES = "queries"


def require_free(out: Location, settings: dict) -> None:
    """Refuse a folder that holds anything but an unfinished data set of these settings."""
    if (out / CLAIM).is_file():
        require_same(out, (out / CLAIM).read_json() or settings, settings)
        return
    found = [child.name for child in out.children() if not child.name.startswith(".")] if out.is_dir() else []
    if out.is_file() or (set(found) - {UNFINISHED} and not _has_our_index(out)):
        holds = "is a file" if out.is_file() else f"holds something else ({', '.join(found[:5])})"
        raise UserError(f"{out} {holds}, and is never overwritten. Give a new or empty folder as OUT.")


def require_same(out: Location, stored: dict, settings: dict) -> None:
    if changes := differences(stored, settings):
        raise UserError(f"{out} was begun with other settings: {changes}. Give another OUT, or delete it.")


def claim(out: Location, settings: dict | None) -> None:
    """Mark the folder as an unfinished data set: of these settings or, after a failure, of any."""
    (out / CLAIM).write_json(settings)


def write_rejections(out: Location, rejections: Iterable[Rejection]) -> None:
    with (out / REJECTED).writing() as partial, partial.open("w") as file:
        for rejection in rejections:
            line = {key: value for key, value in rejection._asdict().items() if value is not None}
            file.write(json.dumps(line) + "\n")


def query_files(queries: Iterable[QueryRecord], settings: Settings) -> dict[str, bytes]:
    """The files that hold a benchmark's queries. Without one of them it would be another benchmark."""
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
    """Write all but the shards, the manifest last, and clear away what killed or failed runs left."""
    sink = pa.BufferOutputStream()
    pq.write_table(index, sink, compression="zstd")
    files = queries | {INDEX: sink.getvalue().to_pybytes()}
    for name, data in files.items():
        (out / name).write_bytes(data)

    sizes = {shard["name"]: shard["samples"] for shard in shards}
    for name in (out / SHARDS).files(recursive=False):
        if name not in sizes and name.endswith((".tar", PARTIAL)):
            (out / SHARDS / name).remove()
    for name in out.files(recursive=False):
        if name.endswith(PARTIAL):
            (out / name).remove()
    (out / SHARDS / "sizes.json").write_json(sizes)

    content = [
        [(shard["name"], shard["sha256"]) for shard in shards],
        {name: hashlib.sha256(data).hexdigest() for name, data in queries.items()},
        facts["classes"],
        facts["settings"]["dicom"],
    ]
    manifest = {
        "format": FORMAT,
        "fingerprint": hashlib.sha256(json.dumps(content).encode()).hexdigest(),
        "read": len(index) + facts["rejected"],
        "kept": len(index),
        "samples": {split: sum(shard["samples"] for shard in shards if shard["split"] == split) for split in SPLITS},
        **facts,
        "files": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
        "shards": shards,
    }
    (out / MANIFEST).write_json(manifest)
    (out / UNFINISHED).remove()


def _has_our_index(out: Location) -> bool:
    """Whether this is a data set that has lost its manifest."""
    try:
        return pq.read_schema(pa.BufferReader((out / INDEX).read_bytes())).metadata == INDEX_SCHEMA.metadata
    except (FileNotFoundError, pa.ArrowInvalid):
        return False
