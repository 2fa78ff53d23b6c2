"""Triplets as tensors on the device, made ahead of the step that needs them."""

import io
import os
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from infra.errors import Failure
from trainer.data.augment import AUGMENTATIONS
from trainer.data.triplets import Triplets
from trainer.model.dual_encoder import DualEncoder
from trainer.model.preprocess import stack
from trainer.model.tokens import Tokens


class MicroBatch(NamedTuple):
    """As many triplets as a worker encodes at once."""

    pixels: Tensor
    draws: Tensor
    tokens: Tokens

    def to(self, device: torch.device) -> "MicroBatch":
        pixels, draws = (tensor.to(device, non_blocking=True) for tensor in (self.pixels, self.draws))
        return MicroBatch(pixels, draws, self.tokens.to(device))


class FeatureMicroBatch(NamedTuple):
    """Triplets that frozen towers have already encoded."""

    image: Tensor
    text: Tensor

    def to(self, device: torch.device) -> "FeatureMicroBatch":
        return FeatureMicroBatch(self.image.to(device, non_blocking=True), self.text.to(device, non_blocking=True))


class Batch(NamedTuple):
    """One worker's slice of a global batch."""

    micro_batches: list[MicroBatch | FeatureMicroBatch]
    labels: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch([part.to(device) for part in self.micro_batches], self.labels.to(device, non_blocking=True))


class Batches(Protocol):
    triplets: Triplets

    def __getitem__(self, index: int) -> Batch: ...


class RawBatches:
    """Batches of decoded pictures and tokens. It holds no weights, so it is cheap to give to a loader process."""

    def __init__(self, triplets: Triplets, model: DualEncoder) -> None:
        self.triplets, self.preprocess, self.tokenize = triplets, model.architecture.preprocess, model.tokenize

    def __getitem__(self, index: int) -> Batch:
        config = self.triplets.config
        self.triplets.prefetch(index)
        triplets = self.triplets.draw(index)
        augmentation = AUGMENTATIONS[config.inputs.augment]
        draws = augmentation.draw(np.random.default_rng([config.seed, 2, index]), config.batch_size)[self.triplets.mine]
        squares = [
            augmentation.square(Image.open(io.BytesIO(triplet.jpeg)), own, self.preprocess)
            for triplet, own in zip(triplets, draws, strict=True)
        ]
        texts, size = [triplet.text for triplet in triplets], config.micro_batch or len(triplets)
        pieces = [slice(start, start + size) for start in range(0, len(triplets), size)]
        micro_batches: list[MicroBatch | FeatureMicroBatch] = [
            MicroBatch(stack(squares[some]), torch.tensor(draws[some]), self.tokenize(texts[some], config.compile))
            for some in pieces
        ]
        return Batch(micro_batches, torch.tensor([triplet.label for triplet in triplets]))


def load(batches: Batches, indices: range, loaders: int, device: torch.device) -> Generator[Batch, None, None]:
    """The batches with these numbers, made by `loaders` processes, or by this one if that is 0."""
    remote = any(member.dataset.location.is_remote for member in batches.triplets.mix.members)
    loader: DataLoader = DataLoader(
        _FailuresAsValues(batches),
        sampler=indices,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=loaders,
        pin_memory=device.type == "cuda",
        worker_init_fn=_leave_process_group,
        # An object store's client has threads, which a fork would leave behind.
        multiprocessing_context=("spawn" if remote else None) if loaders else None,
    )
    in_thread = not loaders and device.type == "cpu" and isinstance(batches, RawBatches)
    for batch in _one_ahead(iter(loader)) if in_thread else loader:
        if isinstance(batch, Failure):
            raise batch
        yield batch.to(device)


def _one_ahead(batches: Iterator[Batch | Failure]) -> Iterator[Batch | Failure]:
    """Pillow and torch both release the GIL, so a thread can decode the next batch during this step."""
    with ThreadPoolExecutor(1, "unireco-loader") as thread:
        coming = thread.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = thread.submit(next, batches, None)
            yield batch


class _FailuresAsValues(torch.utils.data.Dataset):
    """A DataLoader would bury a Failure's message in a traceback."""

    def __init__(self, batches: Batches) -> None:
        self.batches = batches

    def __getitem__(self, index: int) -> Batch | Failure:
        try:
            return self.batches[index]
        except Failure as failure:
            return failure


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_process_group(_: int) -> None:
    """Ctrl-C goes to the whole group, and must not kill a loader before the run has saved."""
    os.setpgrp()
