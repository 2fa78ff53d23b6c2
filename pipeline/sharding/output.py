"""The folder that a data set is written to, and all its files but the shards."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from infra import upgrade
from infra.checksums import read_sealed, sha256_of
from infra.cluster.spill import SPILL_NAME
from infra.errors import Damaged, UserError
from infra.storage import Location
from infra.stored_folder import StoredFolder, remove_own
from pipeline.dataset import earlier
from pipeline.dataset.manifest import (
    DIGESTS,
    INDEX,
    MANIFEST,
    QUERIES,
    REJECTED,
    SHARDS,
    SIGNATURES,
    SIZES,
    SPLITS,
    UNFINISHED,
    checksums_of,
    copy_of,
    count_samples,
    fingerprint_of,
    signatures_name,
)
from pipeline.dataset.reader import EXTRA, INDEX_SCHEMA
from pipeline.formats.images import BadImage, read_file, to_jpeg
from pipeline.formats.record import QueryRecord, Rejection
from pipeline.sharding.settings import Settings
from pipeline.sharding.stored import Stored
from pipeline.sharding.updating import Removal
from pipeline.sharding.writing import Written

QUERY_IMAGES = "queries"
SHARD_NAME = rf"({'|'.join(SPLITS)})-\d{{6,}}\.tar"
SIGNATURES_NAME = rf"({'|'.join(SPLITS)})-\d{{6,}}\.bin"
# What `decoding` leaves, and the receipts of the releases that wrote shards at once.
RECEIPT_NAME = rf"batch-\d+-\d+\.(members|receipt)|{SHARD_NAME}\.json"
REPLACED = (INDEX, DIGESTS, REJECTED, SIZES)  # by an append or an update
ROWS_A_ROW_GROUP = 2**14  # the driver holds a few copies of one while it writes the index


class DataSetFolder(StoredFolder):
    """The folder of a data set. Its record is the settings: in the manifest or, until there is one, in FIRST."""

    WHAT, FLAG, FIRST, LAST, KEEPS_FIRST = "a data set", "OUT", f"{UNFINISHED}/settings.json", MANIFEST, False
    LAST_KEYS: ClassVar = {"settings": dict, "shards": list}
    RESERVED = (UNFINISHED,)

    def read(self) -> upgrade.Record | None:
        """Empty if any settings may carry on: after a failure, or when the manifest is lost."""
        if self.is_finished():
            return upgrade.data_set_settings(self.read_last(self.cure)["settings"])
        begun = self.location / self.FIRST
        if not begun.is_file():
            return {} if _has_our_index(self.location) else None
        if begun.read_bytes().strip() == b"null":
            return {}
        try:
            stored = read_sealed(begun, upgrade.FORMAT)
        except Damaged as damage:
            if not any(re.fullmatch(RECEIPT_NAME, name) for name in begun.parent.files()):
                raise Damaged(begun, damage.cause, self.cure) from None
            return {}  # the receipts show that the folder is ours, and each holds only for its own settings
        if not {"source", "input"} <= stored.keys():
            return None
        return upgrade.data_set_settings({key: value for key, value in stored.items() if key != "format"})

    def allow_any_settings(self) -> None:
        """Keep the folder ours after a failure, so that the corrected command may use it."""
        (self.location / self.FIRST).write_json(None)


def write_rejections(target: Location, rejections: Iterable[Rejection]) -> None:
    """Write a line of JSON for each sample or image that was left out."""
    with target.writing() as partial, partial.open("w") as file:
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


def finish(
    out: Location,
    stored: Stored,
    removal: Removal,
    remaining: Sequence[dict],
    written: Written,
    rejections: Iterable[Rejection],
    queries: dict[str, bytes],
    facts: dict,
) -> None:
    """Complete a data set whose shards are written: the manifest comes last, and then the receipts are deleted.

    An append first copies each file that it replaces to where `locate` finds it. So the old manifest describes a whole
    data set until the one step that replaces it, and after that too for a reader that has already opened it.

    Args:
        out: The data set's folder.
        stored: What it held before.
        removal: The samples that an update has cut out of that.
        remaining: What the manifest is to say of the stored shards.
        written: The new shards.
        rejections: All that the data set has.
        queries: What `query_files` gave.
        facts: The manifest's `rejected`, `reasons`, `classes`, `settings`, and what it records of the inputs.
            Its `retired` are the classes to hide if no sample has them. They keep their numbers, which tars hold.
    """
    if stored.manifest:
        stored = _keep_copies(out, stored)
    for name, data in queries.items():
        (out / name).write_bytes(data)
    if len(removal):
        (out / MANIFEST).copy_to(copy_of(out, MANIFEST, stored.manifest["fingerprint"]))
    in_use = _write_index(out, stored, removal, written)
    write_rejections(out / REJECTED, rejections)
    shards = [*remaining, *(shard.entry for shard in written.shards)]
    (out / SIZES).write_json({shard["name"]: shard["samples"] for shard in shards})
    keep_only(out, shards)

    kept = len(stored) - len(removal) + len(written)
    checksums = {name: sha256_of(out / name) for name in (*queries, INDEX, REJECTED, SIZES)}
    content = {
        "read": kept + facts["rejected"],
        "kept": kept,
        "samples": count_samples(shards),
        **facts,
        "files": stored.manifest.get("files", {}) | checksums,
        "digests": sha256_of(out / DIGESTS),
        "shards": shards,
    }
    if retired := [name for name in content.pop("retired") if name not in in_use]:
        content["retired"] = retired
    if states := earlier.states_after(stored.manifest, added=bool(written.shards), removed=bool(removal)):
        content["earlier"] = states
    DataSetFolder(out).finish({"fingerprint": fingerprint_of(content), **content})
    clear_unfinished(out)


def keep_only(out: Location, shards: Sequence[dict]) -> None:
    """Delete the shards, and their signatures, that a manifest with these does not list."""
    signatures = {signatures_name(shard["name"]).rpartition("/")[2] for shard in shards}
    remove_own(out / SIGNATURES, SIGNATURES_NAME, keep=signatures)
    remove_own(out / SHARDS, SHARD_NAME, keep={shard["name"] for shard in shards})


def clear_decoded(out: Location) -> None:
    remove_own(out / UNFINISHED, RECEIPT_NAME)


def clear_spill(out: Location) -> None:
    remove_own(out / UNFINISHED, SPILL_NAME)


def clear_unfinished(out: Location) -> None:
    remove_own(out / UNFINISHED, rf"settings\.json|{re.escape(REJECTED)}|{RECEIPT_NAME}|{SPILL_NAME}")


def _keep_copies(out: Location, stored: Stored) -> Stored:
    """Returns the same data set, to be read from the copies."""
    for name, sha256 in checksums_of(stored.manifest).items():
        if name in REPLACED and not (copy := copy_of(out, name, sha256)).is_file():
            with (out / name).local_file() as original, copy.writing() as partial:
                shutil.copyfile(original, partial)
    return Stored(stored.dataset)


def _write_index(out: Location, stored: Stored, removal: Removal, written: Written) -> set[str]:
    """Write the index a row group at a time, and beside it a digest of each sample as its source gave it.

    Returns:
        The classes that its samples have, or are uncertain of.
    """
    pieces = chain(removal.cut_index(stored.index()), written.index(len(stored.shards)))
    classes: set[str] = set()
    kept = list(dict.fromkeys(chain(stored.kept_columns(), *(shard.kept_columns for shard in written.shards))))
    schema = INDEX_SCHEMA.append(pa.field(EXTRA, pa.struct(dict.fromkeys(kept, pa.string())))) if kept else INDEX_SCHEMA
    with (
        (out / INDEX).writing() as index_file,
        (out / DIGESTS).writing() as digests_file,
        pq.ParquetWriter(index_file, schema, compression="zstd") as index,
        digests_file.open("wb") as digests,
    ):
        for rows, own in _row_groups(pieces, schema):
            index.write_table(rows, ROWS_A_ROW_GROUP)
            digests.write(own.tobytes())
            classes.update(*(pc.list_flatten(rows[name]).unique().to_pylist() for name in ("classes", "uncertain")))
    return classes


def _row_groups(
    pieces: Iterable[tuple[pa.Table, np.ndarray]], schema: pa.Schema
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Join pieces of the index until they fill a row group. A kept column that a piece lacks is null there."""
    tables: list[pa.Table] = []
    digests: list[np.ndarray] = []
    count = 0
    for table, own in pieces:
        if tables and count + len(table) > ROWS_A_ROW_GROUP:
            yield pa.concat_tables(tables).combine_chunks(), np.concatenate(digests)
            tables, digests, count = [], [], 0
        columns = table.select(INDEX_SCHEMA.names).columns
        if EXTRA in schema.names:
            kind = schema.field(EXTRA).type
            found = table[EXTRA].combine_chunks() if EXTRA in table.column_names else pa.array([], pa.struct([]))
            cells = dict(zip(found.type.names, found.flatten(), strict=True))
            blank = pa.nulls(len(table), pa.string())
            columns.append(pa.StructArray.from_arrays([cells.get(name, blank) for name in kind.names], kind.names))
        tables.append(pa.table(columns, schema=schema))
        digests.append(own)
        count += len(table)
    yield pa.concat_tables(tables).combine_chunks(), np.concatenate(digests)


def _has_our_index(out: Location) -> bool:
    """Whether this is a data set that has lost its manifest."""
    try:
        return pq.read_schema(pa.BufferReader((out / INDEX).read_bytes())).metadata == INDEX_SCHEMA.metadata
    except (FileNotFoundError, pa.ArrowInvalid):
        return False
