"""The second step: decode each picture, once, and put the samples aside until their splits are known.

The records go in batches, in the source's order, which is the quickest to read. Each batch leaves a file of tar
members, and a receipt by which a later attempt knows that it is done.
"""

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from infra import console
from infra.checksums import sha256_of
from infra.cluster.spill import Spill, Spilled, Workspace
from infra.storage import Location
from infra.upgrade import FORMAT
from pipeline.dataset.manifest import SPLITS
from pipeline.dataset.reader import EXTRA
from pipeline.dataset.signatures import content_of, group_key, hashed_patient
from pipeline.formats import roboflow, tars
from pipeline.formats.fetch import any_remote, fetch, read_ahead, version_of
from pipeline.formats.record import Cell, Rejection
from pipeline.formats.signatures import source_crc32
from pipeline.sharding import gate
from pipeline.sharding.namesakes import Namesake, new_id
from pipeline.sharding.plan import RecordsToDecode
from pipeline.sharding.samples import SAMPLES, Block
from pipeline.sharding.screen import STORED_OTHERWISE, Entry, Rejections, excluded, key_of
from pipeline.sharding.settings import Settings

SEAL_BYTES = 32


class DecodedBatch(NamedTuple):
    """What became of a batch.

    Attributes:
        samples: A table of SAMPLES, which has `size` rows.
        rejections: With their positions, if there are any.
        known: The number of records that the data set already holds.
        has_groups: Whether any sample names its patient.
        reused: An earlier attempt decoded it.
    """

    samples: Spilled
    size: int
    rejections: Spilled | None
    known: int
    has_groups: bool
    reused: bool


@dataclass
class Decoded:
    """The `count` samples that may be added, and what else became of the records, as in DecodedBatch."""

    blocks: list[Block]
    count: int
    rejections: Rejections
    known: int
    has_groups: bool


@dataclass(frozen=True)
class Decoder:
    """Decodes one batch at each call, on any worker. A second call leaves the same bytes.

    Attributes:
        folder: Where the batches' files go.
        classes: The data set's.
        respelled: Its spelling of each class id that some record spells otherwise.
        excluded: The keys of the groups to leave out.
        infer_groups: Whether a record with no group takes its DICOM header's patient, or its Roboflow original.
        updates: Whether a record that differs from the stored sample of its id is to replace it.
    """

    folder: Location
    spill: Spill
    settings: Settings
    classes: dict[str, list[str]]
    respelled: Mapping[str, str]
    excluded: frozenset[int]
    infer_groups: bool
    updates: bool

    def __call__(self, batch: RecordsToDecode) -> DecodedBatch:
        entries = batch.entries()
        made_from = self._digest_inputs(entries)  # before they are read, so a change meanwhile is noticed next time
        table = earlier = self._read_receipt(batch.name, made_from)
        if table is None:
            table = self._decode(batch.name, entries)
            self._write_receipt(batch.name, made_from, table)

        facts = json.loads(table.schema.metadata[b"batch"])
        rejections = [(position, Rejection(*fields)) for position, fields in facts["rejections"]]
        parts = self.spill.scatter({0: table.replace_schema_metadata()} | ({1: rejections} if rejections else {}))
        # Roboflow's copies are no patients, so pictures with no group may be appended to them.
        are_alone = pc.or_(pc.equal(table["group"], table["id"]), pc.ends_with(table["group"], roboflow.SUFFIX))
        has_groups = not pc.all(are_alone, min_count=0).as_py()
        return DecodedBatch(parts[0], len(table), parts.get(1), facts["known"], has_groups, earlier is not None)

    def _decode(self, name: str, entries: list[Entry]) -> pa.Table:
        """Write the batch's tar members. Returns its SAMPLES, with all else that a receipt holds as metadata."""
        others = _without_stored(entries)
        rows, rejections, known = [], [], len(entries) - len(others)
        numbers, checksum = {class_id: number for number, class_id in enumerate(self.classes)}, hashlib.sha256()
        with (self.folder / f"{name}.members").writing() as partial, partial.open("wb") as file:
            for entry, outcome in self._through_gate(others):
                row = outcome if isinstance(outcome, Rejection) else self._row(entry, outcome)
                if row is None:
                    known += 1
                elif isinstance(row, Rejection):
                    rejections.append((entry.position, row))
                else:
                    data = self._members(row, outcome, numbers)  # type: ignore[arg-type]
                    row.update(batch=name, offset=file.tell(), size=len(data), crc32=zlib.crc32(data))
                    rows.append(row)
                    file.write(data)
                    checksum.update(data)
        facts = {"rejections": rejections, "known": known, "sha256": checksum.hexdigest()}
        return pa.Table.from_pylist(rows, SAMPLES.with_metadata({"batch": json.dumps(facts)}))

    def _through_gate(self, entries: list[Entry]) -> Iterator[tuple[Entry, gate.Admitted | Rejection]]:
        by_id = {entry.record.id: entry for entry in entries}
        for outcome in gate.admit([entry.record for entry in entries], self.settings):
            yield by_id[outcome.id if isinstance(outcome, Rejection) else outcome.record.id], outcome

    def _row(self, entry: Entry, sample: gate.Admitted) -> dict | Rejection | None:
        """A sample's row of SAMPLES, but for where its members lie. None if the data set already holds it."""
        record, pictures = sample.record, list(sample.images.values())
        patient = next((picture.facts.patient for picture in pictures if picture.facts.patient), None)
        if self.infer_groups and not record.group:
            copies = roboflow.group_of_copies(record.images[0].name, record.classes or ())
            record.group = hashed_patient(patient) if patient else copies
            if rejection := excluded(record, self.excluded):
                return rejection
        signatures = [picture.signature for picture in pictures]
        extra = {
            name: value for name, value in {"view": next(iter(sample.images)).view, **record.traits}.items() if value
        }
        row = planned_row(entry, self.respelled) | {
            "texts": len(sample.reading.texts),
            "images": len(pictures),
            EXTRA: json.dumps({name: value or None for name, value in (extra | record.extra).items()}),
            "content": content_of(signatures, sample.reading.texts),
            "signatures": b"".join(signatures),
            "burned_in": any(picture.facts.burned_in for picture in pictures),
            "lost_frames": any(picture.facts.lost_frames for picture in pictures),
        }
        if self.updates and entry.namesakes:
            return _correction(row, entry.namesakes[0], is_whole=len(pictures) == len(set(record.images)))
        return _beside_namesakes(row, entry.namesakes) if entry.namesakes else row

    def _members(self, row: dict, sample: gate.Admitted, numbers: Mapping[str, int]) -> bytes:
        record = sample.record
        facts: dict = {
            "id": row["id"],
            "group": row["group"],
            "texts": sample.reading.texts,
            "classes": row["classes"],
            "images": [{"name": image.name, "view": image.view} for image in sample.images],
        }
        if record.uncertain is not None:
            facts["uncertain"] = row["uncertain"]
        if record.extra:
            facts[EXTRA] = {name: value or None for name, value in record.extra.items()}
        jpegs = [picture.jpeg for picture in sample.images.values()]
        return pack_sample(row["key"], jpegs, sample.reading.whole, facts, self.classes, numbers)

    def _digest_inputs(self, entries: Sequence[Entry]) -> bytes:
        """A digest of the settings, the records and the version of every file that they refer to."""
        uris: set[str] = set()
        for record in (entry.record for entry in entries):
            uris.update(image.uri for image in record.images)
            uris.update(image.part.otherwise or image.uri for image in record.images if isinstance(image.part, Cell))
            if record.document and record.document.uri:
                uris.add(record.document.uri)
        versions = list(read_ahead(version_of, sorted(uris), remote=any_remote(uris)))
        settings = [FORMAT, asdict(self.settings), self.classes, hash(self.excluded), self.infer_groups]
        settings.append(self.updates)
        records = b"".join(entry.packed for entry in entries)
        return hashlib.sha256(json.dumps([settings, versions]).encode() + records).digest()

    def _write_receipt(self, name: str, made_from: bytes, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        data = sink.getvalue().to_pybytes()
        (self.folder / f"{name}.receipt").write_bytes(hashlib.sha256(made_from + data).digest() + data)

    def _read_receipt(self, name: str, made_from: bytes) -> pa.Table | None:
        """None if the receipt or the members are missing, damaged or made from other inputs."""
        file = self.folder / f"{name}.receipt"
        data = file.read_bytes() if file.is_file() else b""
        if hashlib.sha256(made_from + data[SEAL_BYTES:]).digest() != data[:SEAL_BYTES]:
            return None
        table = pa.ipc.open_stream(data[SEAL_BYTES:]).read_all()
        is_whole = sha256_of(self.folder / f"{name}.members") == json.loads(table.schema.metadata[b"batch"])["sha256"]
        return table if is_whole else None


def decode_all(batches: Sequence[RecordsToDecode], decoder: Decoder, workspace: Workspace) -> Decoded:
    decoded = workspace.run("Decoding", decoder, batches, [batch.size for batch in batches])
    if reused := sum(each.reused for each in decoded):
        console.say(f"Carried on: {reused:,} of {len(decoded):,} batches were already decoded.")
    filled = [each for each in decoded if each.size]
    return Decoded(
        workspace.batches([each.samples for each in filled], [each.size for each in filled]),
        sum(each.size for each in decoded),
        Rejections([[each.rejections] for each in decoded if each.rejections]),
        sum(each.known for each in decoded),
        any(each.has_groups for each in decoded),
    )


def planned_row(entry: Entry, respelled: Mapping[str, str]) -> dict:
    """The columns of SAMPLES that are known before any file is opened."""
    record = entry.record
    group = record.group or record.id
    return {
        "position": entry.position,
        "key": key_of(record.id),
        "id": record.id,
        "group": group,
        "patient": group_key(group),
        "split": SPLITS.index(record.split or "train"),
        "classes": record.classes and [respelled.get(name, name) for name in record.classes],
        "uncertain": [respelled.get(name, name) for name in record.uncertain or ()],
        "digest": entry.digest,
        "changed": False,
    }


def pack_sample(
    key: str, jpegs: list[bytes], text: str, facts: dict, classes: Mapping[str, list[str]], numbers: Mapping[str, int]
) -> bytes:
    """A sample's tar members. One with no text has its classes' names instead, for readers that need a text."""
    own = facts["classes"] or []
    text = text or ", ".join(classes[name][0] for name in own)
    return tars.pack(key, jpegs, text, numbers[own[0]] if len(own) == 1 else None, facts)


def _without_stored(entries: list[Entry]) -> list[Entry]:
    """Leave out the records that are as the source gave them before. Their files are read, but not decoded."""
    alike = {
        entry.position: namesakes
        for entry in entries
        if (namesakes := [each for each in entry.namesakes if each.digest == entry.digest and each.knows_its_files])
    }
    images = dict.fromkeys(chain.from_iterable(entry.record.images for entry in entries if entry.position in alike))
    crc32s = {image: source_crc32(data) for image, data in fetch(images) if isinstance(data, bytes)}

    def is_stored(entry: Entry) -> bool:
        own = {crc32s[image] for image in entry.record.images if image in crc32s}
        return any(namesake.was_made_from(own) for namesake in alike[entry.position])

    return [entry for entry in entries if entry.position not in alike or not is_stored(entry)]


def _correction(row: dict, stored: Namesake, is_whole: bool) -> dict | None:
    """The row in the place of the stored sample of its id. None if it is the same, or has lost a picture to a fault."""
    if not stored.is_corrected_by(row) or (not is_whole and row["images"] < len(stored.pictures)):
        return None
    group = stored.id if row["group"] == row["id"] else row["group"]
    return row | {"id": stored.id, "key": key_of(stored.id), "group": group, "split": stored.split}


def _beside_namesakes(row: dict, namesakes: Sequence[Namesake]) -> dict | Rejection | None:
    """None if the row is one of these stored samples. A new sample that has one's id gets another."""
    sharing = [each for each in namesakes if each.shares_a_picture(row["signatures"])]
    if any(each.is_same(row) for each in sharing):
        return None
    if any(each.has_id(row["id"]) for each in sharing):
        return Rejection(
            row["id"], STORED_OTHERWISE, "the data set holds its picture under this id, which stays as it is"
        )
    if not any(each.has_id(row["id"]) for each in namesakes):
        return row
    sample_id = new_id(row["id"], row["content"])
    if row["group"] == row["id"]:
        row |= {"group": sample_id, "patient": group_key(sample_id)}
    return row | {"id": sample_id, "key": key_of(sample_id)}
