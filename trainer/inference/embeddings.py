"""A data set's embeddings as Parquet. Each part is whole or absent, so a stopped job loses at most a part a worker."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from infra import console, upgrade
from infra.commands import spelled
from infra.errors import Damaged, UserError
from infra.storage import Location
from infra.stored_folder import StoredFolder, remove_own
from trainer.data.preview import warn_if_enlarged
from trainer.encoding.workers import ModelHandle
from trainer.evaluation.task import Split
from trainer.inference.columns import sample_columns
from trainer.model.classifier import require_finite

MAX_PART_ROWS = 1024
PARTS = r"part-\d+\.parquet"
OWN_COLUMNS = ("id", "group", "split", "embedding", "model")
CHECKSUMS = b"sample_crc32"  # in a part's metadata. With a sample's id, it shows whether its pictures have changed.


class EmbeddingFolder(StoredFolder):
    """Embeddings. New parts wait in `unfinished` until all are there, so that no reader takes some for the whole.

    Parquet readers skip the names that begin with an underscore.
    """

    WHAT, FLAG, FIRST, LAST = "embeddings", "OUT", "_settings.json", "_SUCCESS"
    FIRST_KEYS: ClassVar = {"model": str, "dataset": str, "split": str}

    @property
    def unfinished(self) -> Location:
        return self.location / "_unfinished"

    def upgraded(self, record: upgrade.Record) -> upgrade.Record:
        return upgrade.embeddings(record)


class PlannedPart(NamedTuple):
    name: str
    rows: np.ndarray


def write_embeddings(handle: ModelHandle, samples: Split, place: Location) -> None:
    """Bring the folder up to date. It may hold the embeddings of the data set before an append or an update."""
    dataset, folder = samples.dataset, EmbeddingFolder(place)
    settings = {"split": samples.name, "views": samples.views}
    folder.check(settings)  # before the model is loaded
    settings["model"] = handle.fingerprint
    with folder.claim(settings) as stored:
        asked = handle.options.precision
        precision = stored["precision"] if stored and asked == "auto" else handle.precision_of("image")
        settings |= {"dataset": dataset.fingerprint, "precision": precision}
        if stored:
            has_changed = stored["dataset"] in dataset.fingerprints
            folder.check(settings | {"dataset": stored["dataset"]} if has_changed else settings)
        handle.fix_precision(precision)

        parts = _plan(samples)
        sound = {part.name: _is_sound(place / part.name) for part in parts}
        if stored and stored["dataset"] == dataset.fingerprint and folder.is_finished() and all(sound.values()):
            console.say(f"{place} is complete.")
            return
        waiting = [part for part in parts if not (sound[part.name] and _is_current(place, part, samples))]
        warn_if_enlarged(dataset, handle.model.architecture.preprocess.size)
        missing = [part for part in waiting if not _is_ready(folder.unfinished, part, samples)]
        left = sum(len(part.rows) for part in missing)
        with handle.running(f"Embedding {left:,} samples", dataset.location, place):
            folder.reopen()
            folder.begin(settings)
            if done := len(samples.rows) - left:
                console.say(f"{done:,} were done before.")
            with console.progress("Embedding", len(samples.rows), done) as report:
                for count in handle.map(_Embedder(handle, samples, folder), missing):
                    done += count
                    report(done)
        for part in waiting:
            (folder.unfinished / part.name).move_to(place / part.name)
        remove_own(folder.unfinished, PARTS)
        remove_own(place, PARTS, keep=sound)
        folder.finish()

    dim = handle.model.architecture.dim
    console.say(f"Wrote {done:,} embeddings of size {dim}, computed in {settings['precision']}, to {place}")
    console.say(f"Read them:  pyarrow.parquet.read_table({str(place)!r})")
    flags = ["--embeddings", place, "--split", samples.name, *(["--views", "all"] if samples.views == "all" else [])]
    console.say(f"Search:     {spelled('search', handle.name, dataset.location, *flags)} --text WORDS")


def stored_embeddings(folder: Location, model: str, samples: Split) -> Iterator[Tensor]:
    """The samples' embeddings in order, a part [n, dim] at a time, from a folder that `embed` wrote.

    `model` is the fingerprint of the model that must have made them.
    """
    embeddings = EmbeddingFolder(folder)
    if not embeddings.is_finished() or not (stored := embeddings.read()):
        raise UserError(f"{folder} holds no finished embeddings. Run `{spelled('embed')}` to its end there.")
    if stored["dataset"] in samples.dataset.fingerprints[:-1]:
        raise UserError(f"The data set has changed since {folder} was made. Run `{spelled('embed')}` there again.")
    fits = {
        "model": stored["model"] == model,
        "dataset": stored["dataset"] == samples.dataset.fingerprint,
        "split": stored["split"] in ("all", samples.name),
        "--views": stored["views"] == samples.views,
    }
    if other := [key for key, same in fits.items() if not same]:
        raise UserError(f"{folder} was made with another {' and '.join(other)}. Give the same, or drop --embeddings.")
    for part in _plan(Split.of(samples.dataset, stored["split"])):
        if samples.name in ("all", samples.dataset.take("split", part.rows[:1])[0].as_py()):
            yield _vectors(_read_table(folder / part.name, ["embedding"]))


def _vectors(part: pa.Table) -> Tensor:
    column = part["embedding"].combine_chunks()
    return torch.tensor(column.flatten().to_numpy()).view(len(column), -1)


def _read_table(file: Location, columns: list[str] | None = None) -> pa.Table:
    try:
        return pq.read_table(pa.BufferReader(file.read_bytes()), columns=columns, page_checksum_verification=True)
    except (OSError, ValueError):  # what Arrow raises for a missing file, a bad checksum and a bad footer
        cure = f"Run `{spelled('embed')}` there again."
        raise Damaged(file, "it is missing or not as it was written", cure) from None


def _is_sound(file: Location) -> bool:
    """Whether the file is there and whole. One that is damaged is made again."""
    if not file.is_file():
        return False
    try:
        _read_table(file)
    except Damaged as damage:
        console.warn(f"{file} is damaged ({damage.cause}), so it is made again.")
        return False
    return True


def _is_current(folder: Location, part: PlannedPart, samples: Split) -> bool:
    """Whether the part's file is of its samples as they are now."""
    stored = _read_table(folder / part.name).drop_columns(["embedding", "model"])
    return stored.equals(wanted := _described(replace(samples, rows=part.rows))) and _keys(stored) == _keys(wanted)


def _is_ready(folder: Location, part: PlannedPart, samples: Split) -> bool:
    return _is_sound(folder / part.name) and _is_current(folder, part, samples)


def _described(samples: Split) -> pa.Table:
    """A part without its columns `embedding` and `model`."""
    columns = {name: samples.column(name) for name in ("id", "group", "split")}
    columns |= sample_columns(samples.dataset, samples.rows, OWN_COLUMNS)
    schema = pa.schema(dict.fromkeys(columns, pa.string()), {CHECKSUMS: json.dumps(samples.column("crc32"))})
    return pa.table(columns, schema)


def _keys(part: pa.Table) -> list[tuple[str, int]]:
    """The id and the checksum of each sample. A part of format 1 has no checksums, and so gives none."""
    checksums = json.loads((part.schema.metadata or {}).get(CHECKSUMS, "[]"))
    return list(zip(part["id"].to_pylist(), checksums, strict=False))


def _plan(samples: Split) -> list[PlannedPart]:
    """Parts that depend on nothing but the samples, and that each read one shard."""
    shards = samples.dataset.take("shard", samples.rows).to_numpy()
    by_shard = np.split(samples.rows, np.flatnonzero(np.diff(shards)) + 1)
    pieces = [rows[start : start + MAX_PART_ROWS] for rows in by_shard for start in range(0, len(rows), MAX_PART_ROWS)]
    return [PlannedPart(f"part-{number:06d}.parquet", rows) for number, rows in enumerate(pieces)]


@dataclass
class _Embedder:
    """Sent to each worker. It writes one part, with the embeddings that its earlier file has of unchanged samples."""

    handle: ModelHandle
    samples: Split
    folder: EmbeddingFolder

    def __call__(self, part: PlannedPart) -> int:
        samples = replace(self.samples, rows=part.rows)
        table, known = _described(samples), {}
        with suppress(Damaged):
            earlier = _read_table(self.folder.location / part.name)
            known = dict(zip(_keys(earlier), _vectors(earlier), strict=False))
        keys = _keys(table)
        if new := [place for place, key in enumerate(keys) if key not in known]:
            computed = samples.part(np.array(new)).embed(self.handle.features)
            known |= {keys[place]: vector for place, vector in zip(new, computed, strict=True)}
        embeddings = torch.stack([known[key] for key in keys])
        require_finite(embeddings)
        vectors = pa.FixedSizeListArray.from_arrays(embeddings.flatten().numpy(), embeddings.shape[1])
        table = table.add_column(OWN_COLUMNS.index("embedding"), "embedding", vectors)
        table = table.add_column(OWN_COLUMNS.index("model"), "model", pa.repeat(self.handle.fingerprint, len(table)))
        with (self.folder.unfinished / part.name).writing() as partial:
            pq.write_table(table, partial, use_dictionary=["split", "model"], write_page_checksum=True)
        return len(part.rows)
