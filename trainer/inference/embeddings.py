"""A data set's embeddings as Parquet. Each part is whole or absent, so a stopped job loses at most a part a worker."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from infra import cluster, console, home
from infra.cluster.parallel import map_plans
from infra.commands import spelled
from infra.errors import UserError, check_format
from infra.output_dir import OutputDir
from infra.storage import Location
from pipeline.dataset.reader import DataSet
from trainer.config import ModelConfig, Resources
from trainer.data.encode import BatchEncoder
from trainer.data.loader import default_loaders
from trainer.evaluation.ranking import require_finite
from trainer.evaluation.task import Split
from trainer.launch.resources import reserve
from trainer.model.build import open_model
from trainer.model.dual_encoder import DualEncoder
from trainer.model.fingerprint import fingerprint

FORMAT = 1
SETTINGS, SUCCESS = "_settings.json", "_SUCCESS"  # Parquet readers skip names that start so
MAX_PART_ROWS = 1024
CPUS_FOR_A_WORKER = 4


class Part(NamedTuple):
    file: Location
    rows: np.ndarray


def embed(
    model: str,
    dataset: str,
    out: str,
    *,
    split: str = "all",
    batch_size: int | None = None,
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    local: bool = False,
    workers: int | None = None,
    cpus_per_worker: float | None = None,
    gpus_per_worker: float | None = None,
    wait: float | None = None,
    trust_code: bool = False,
) -> None:
    """Write a data set's embeddings, as `python -m trainer.embed` does.

    Args:
        model: A model folder, or anything that model.init takes.
        dataset: A folder that pipeline.shard wrote.
        out: A new folder for the embeddings. The same command carries on in it.
        split: train, val, test or all.
        batch_size: Images that a worker encodes at once. Default: what suits the device.
        precision: What the towers compute in. auto is fp32 on a CPU.
        local: Run in this process, without Ray.
        workers: Copies of the model. Default: one for each GPU, or else for every 4 CPUs.
        cpus_per_worker: Default: an even share of a node, at most 12.
        gpus_per_worker: Default: 1 if there are GPUs.
        wait: Seconds to wait for a cluster to grow. Default: 0, unless it autoscales.
        trust_code: Import the module:Class towers that the model names.
    """
    machine: dict[str, Any] = {"workers": workers, "wait": wait}
    machine |= {"cpus_per_worker": cpus_per_worker, "gpus_per_worker": gpus_per_worker}
    if batch_size is not None and batch_size < 1:
        raise UserError(f"--batch_size must be at least 1, not {batch_size}.")
    folder, samples = home.output(out), Split.of(DataSet(dataset), split)
    settings = {"format": FORMAT, "dataset": samples.dataset.fingerprint, "split": split}
    output_dir = OutputDir(folder, "embeddings", SETTINGS, format=FORMAT, flag="OUT")
    output_dir.check(settings, unknown=["model"])
    if local or cluster.is_private():
        workers, each = _reserve(local, **machine)  # a mistake is refused before anything loads or starts

    name = str(ModelConfig(init=str(model)).init)  # a path is now absolute, as workers need it
    encoder = open_model(name, trust_code=trust_code)
    settings["model"] = identity = fingerprint(encoder)
    with output_dir.claim(settings):
        present = folder.files(recursive=False)
        parts = [part for part in _plan(samples, folder) if part.file.name not in present]
        if not parts and SUCCESS in present:
            console.say(f"{folder} is complete.")
            return

        done = len(samples.rows) - sum(len(part.rows) for part in parts)
        with nullcontext() if local else cluster.connect():
            if not local:
                workers, each = _reserve(local, **machine)
                paths = [Location(name)] if name.startswith("/") else []
                cluster.require_shared(*paths, samples.dataset.location, folder)
            (folder / SUCCESS).remove()
            (folder / SETTINGS).write_json(settings)
            work = _Embedder(name, trust_code, identity, samples.dataset, batch_size, precision, each)
            if local:
                work.model = encoder.to(work.device)
            where = "this process" if local else f"{workers} Ray worker{'s' * (workers > 1)}"
            console.say(
                f"Embedding {len(samples.rows) - done:,} samples in {where}, on {'GPU' if each['GPU'] else 'CPU'}."
            )
            if done:
                console.say(f"{done:,} were done before.")
            with console.progress("Embedding", len(samples.rows), done) as report:
                for count in map_plans(work, parts, local=local, actors=workers, resources=each):
                    done += count
                    report(done)
        (folder / SUCCESS).write_text("")
    console.say(f"Wrote {done:,} embeddings of size {encoder.architecture.dim} to {folder}")
    console.say(f"Read them:  pyarrow.parquet.read_table({str(folder)!r})")
    search = spelled("trainer.search", name, samples.dataset.location, "--embeddings", folder, "--split", split)
    console.say(f"Search:     {search} --text WORDS")


def stored_embeddings(folder: Location, model: DualEncoder, samples: Split) -> Iterator[Tensor]:
    """The samples' embeddings in order, a part [n, dim] at a time, from a folder that `embed` wrote."""
    if not ((folder / SETTINGS).is_file() and (folder / SUCCESS).is_file()):
        raise UserError(f"{folder} holds no finished embeddings. Run `{spelled('trainer.embed')}` to its end there.")
    stored = (folder / SETTINGS).read_json()
    check_format(stored, FORMAT, folder / SETTINGS)
    fits = {
        "model": stored["model"] == fingerprint(model),
        "dataset": stored["dataset"] == samples.dataset.fingerprint,
        "split": stored["split"] in ("all", samples.name),
    }
    if other := [key for key, same in fits.items() if not same]:
        raise UserError(f"{folder} was made with another {' and '.join(other)}. Give the same, or drop --embeddings.")
    for part in _plan(Split.of(samples.dataset, stored["split"]), folder):
        if samples.rows[0] <= part.rows[0] <= samples.rows[-1]:  # a split's shards lie side by side
            yield _read(part.file)


def _read(file: Location) -> Tensor:
    try:
        column = pq.read_table(pa.BufferReader(file.read_bytes()), columns=["embedding"])["embedding"].combine_chunks()
    except (FileNotFoundError, pa.ArrowInvalid):
        raise UserError(f"{file} is missing or damaged. Delete it, and embed again.") from None
    return torch.tensor(column.flatten().to_numpy()).view(len(column), -1)


def _reserve(local: bool, workers: int | None = None, **sizes: Any) -> tuple[int, dict[str, float]]:
    """The number of workers and the resources of each. Unless `workers` is given, as many as fit."""
    asked = Resources(local, 1 if workers is None else workers, **sizes)
    if workers is None and not local:
        gpus = reserve(asked)["GPU"]
        least = {"CPU": asked.cpus_per_worker or (1 if gpus else CPUS_FOR_A_WORKER), "GPU": gpus}
        asked = replace(asked, workers=1 if 0 < gpus < 1 else max(cluster.room_for(least), 1))
    return asked.workers, reserve(asked)


def _plan(samples: Split, folder: Location) -> list[Part]:
    """Parts that depend on nothing but the samples, and that each read one shard."""
    shards = samples.dataset.column("shard")[samples.rows]
    by_shard = np.split(samples.rows, np.flatnonzero(np.diff(shards)) + 1)
    pieces = [rows[start : start + MAX_PART_ROWS] for rows in by_shard for start in range(0, len(rows), MAX_PART_ROWS)]
    return [Part(folder / f"part-{number:06d}.parquet", rows) for number, rows in enumerate(pieces)]


@dataclass
class _Embedder:
    """Sent to each worker, which loads the model once."""

    name: str
    trust_code: bool
    fingerprint: str
    dataset: DataSet
    batch_size: int | None
    precision: str
    resources: dict[str, float]

    @property
    def device(self) -> str:
        return "cuda" if self.resources["GPU"] else "cpu"

    @cached_property
    def model(self) -> DualEncoder:
        model = open_model(self.name, trust_code=self.trust_code)
        if fingerprint(model) != self.fingerprint:
            raise UserError(f"{self.name} changed while it was being used. Copy it, and embed with the copy.")
        return model.to(self.device)

    def __call__(self, part: Part) -> int:
        embeddings = self._embed(part.rows)
        require_finite(embeddings)
        index = self.dataset.index.select(["id", "group", "split"]).slice(part.rows[0], len(part.rows))
        columns = {name: index[name].cast(pa.string()) for name in index.column_names}
        columns["embedding"] = pa.FixedSizeListArray.from_arrays(embeddings.flatten().numpy(), embeddings.shape[1])
        columns["model"] = pa.repeat(self.fingerprint, len(part.rows))
        with part.file.writing() as partial:
            pq.write_table(pa.table(columns), partial, use_dictionary=["split", "model"])
        return len(part.rows)

    def _embed(self, rows: np.ndarray) -> Tensor:
        loaders = default_loaders(self.model.device, self.resources["CPU"])
        encoder = BatchEncoder(self.model, self.precision, loaders, self.batch_size)
        return self.model.project(self.model.image_head, torch.cat(list(encoder.images(self.dataset, rows))))
