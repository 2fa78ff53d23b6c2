"""The folder that a data set is written to: whose it is, and the files that complete it."""

import hashlib
import json
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from infra.errors import UserError
from infra.output_dir import Marker, OutputDir, read_record, remove_own
from infra.storage import Location
from pipeline.dataset.reader import FORMAT, INDEX, INDEX_SCHEMA, MANIFEST, QUERIES, REJECTED, SHARDS, SPLITS, UNFINISHED
from pipeline.formats.images import BadImage, read_file, to_jpeg
from pipeline.formats.record import QueryRecord, Rejection
from pipeline.sharding.settings import Settings

CLAIM = f"{UNFINISHED}/settings.json"
QUERY_IMAGES = "queries"
SHARD_NAME = rf"({'|'.join(SPLITS)})-\d{{6,}}\.tar"


class DataSetDir(OutputDir):
    """The folder of a data set. Its marker is the settings: in the manifest or, until there is one, in CLAIM."""

    def __init__(self, location: Location) -> None:
        super().__init__(location, "a data set", CLAIM, flag="OUT", reserved=[UNFINISHED])

    def read_marker(self) -> Marker | None:
        """Empty if any settings may carry on: after a failure, or when the manifest is lost."""
        manifest, begun = self.location / MANIFEST, self.location / CLAIM
        if manifest.is_file():
            return read_record(manifest, FORMAT, {"settings": dict, "shards": list}, self.cure)["settings"]
        if not begun.is_file():
            return {} if _has_our_index(self.location) else None
        if (stored := begun.read_json()) is None:
            return {}
        return stored if isinstance(stored, dict) and {"source", "input"} <= stored.keys() else None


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
    remove_own(out / SHARDS, SHARD_NAME, keep=sizes)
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
    remove_own(out / UNFINISHED, rf"(settings|{SHARD_NAME})\.json")


def _has_our_index(out: Location) -> bool:
    """Whether this is a data set that has lost its manifest."""
    try:
        return pq.read_schema(pa.BufferReader((out / INDEX).read_bytes())).metadata == INDEX_SCHEMA.metadata
    except (FileNotFoundError, pa.ArrowInvalid):
        return False
