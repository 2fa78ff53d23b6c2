"""A worker's slice of a training batch: as a loader makes it, and as a step takes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from infra.devices import to_device
from trainer.data.augment import AUGMENTATIONS
from trainer.data.pictures import Pictures, decode, picture_name
from trainer.data.triplets import Triplets
from trainer.model.dual_encoder import DualEncoder
from trainer.model.tokens import Tokens

ALIGNMENT = 16  # bytes; compiled kernels assume it


class MicroBatch(NamedTuple):
    """As many triplets as a worker encodes at once."""

    pixels: Tensor  # uint8 [n, 1 or 3, size, size]
    draws: Tensor  # [n, parameters of the augmentation]
    tokens: Tokens
    picture_names: Sequence[str] = ()
    texts: Sequence[str] = ()
    text_features: Tensor | None = None  # if they are at hand, the text tower does not run


class FeatureMicroBatch(NamedTuple):
    """Triplets that frozen towers have already encoded."""

    image: Tensor
    text: Tensor


class Batch(NamedTuple):
    """One worker's slice of a global batch, on the device."""

    micro_batches: Sequence[MicroBatch | FeatureMicroBatch]
    labels: Tensor


@dataclass(frozen=True)
class Packed:
    """Many small tensors in one buffer. Each that leaves a loader on its own takes a file descriptor, and a copy."""

    buffer: Tensor
    places: list[tuple[int, int, torch.dtype, torch.Size]]

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "Packed":
        pieces, places, start = [], [], 0
        for tensor in tensors:
            pieces += [tensor.numpy().tobytes(), bytes(-tensor.nbytes % ALIGNMENT)]
            places.append((start, start + tensor.nbytes, tensor.dtype, tensor.shape))
            start += tensor.nbytes + len(pieces[-1])
        return cls(torch.frombuffer(bytearray().join(pieces), dtype=torch.uint8), places)

    def pin_memory(self) -> "Packed":
        return replace(self, buffer=self.buffer.pin_memory())

    def to(self, device: torch.device) -> list[Tensor]:
        buffer = to_device(self.buffer, device)
        return [buffer[start:end].view(dtype).view(shape) for start, end, dtype, shape in self.places]


class HostBatch(NamedTuple):
    """A batch before it moves to the device: one buffer of pixels, and one of all else."""

    pictures: Pictures
    rest: Packed  # the labels, the draws, and then each micro-batch's tokens
    picture_names: list[str]
    texts: list[str]
    micro_batch: int

    def to(self, device: torch.device) -> Batch:
        pixels = to_device(self.pictures, device) if isinstance(self.pictures, Tensor) else self.pictures.to(device)
        labels, draws, *flat = self.rest.to(device)
        each = len(Tokens._fields)
        tokens = [Tokens(*flat[start : start + each]) for start in range(0, len(flat), each)]
        parts = (slice(start, start + self.micro_batch) for start in range(0, len(labels), self.micro_batch))
        micro_batches = [
            MicroBatch(pixels[part], draws[part], own, self.picture_names[part], self.texts[part])
            for part, own in zip(parts, tokens, strict=True)
        ]
        return Batch(micro_batches, labels)


class RawBatches:
    """Batches of decoded pictures and tokens. It holds no weights, so it is cheap to give to a loader process.

    Args:
        triplets: This worker's.
        model: Says how pictures are prepared and texts are tokenized.
        micro_batch: The number of samples in each part of a batch.
        compiled: Whether the model is compiled, and so should meet few shapes of tokens.
    """

    def __init__(self, triplets: Triplets, model: DualEncoder, micro_batch: int, compiled: bool = False) -> None:
        self.triplets, self.preprocess, self.tokenize = triplets, model.architecture.preprocess, model.tokenize
        self.device, self.is_remote = model.device, triplets.mix.is_remote
        self.micro_batch, self.few_shapes = micro_batch, compiled or model.device.type == "cuda"

    def __getitem__(self, index: int) -> HostBatch:
        mix = self.triplets.mix
        self.triplets.prefetch(index)
        triplets = self.triplets.draw(index, parts=self.tokenize.parts)
        augmentation = AUGMENTATIONS[mix.inputs.augment]
        draws = augmentation.draw(np.random.default_rng([mix.seed, 2, index]), mix.batch_size)[self.triplets.mine]
        croppers = [partial(augmentation.box, own) for own in draws]
        pictures = decode([triplet.jpeg for triplet in triplets], self.preprocess, self.device, croppers)

        texts, size = [triplet.text for triplet in triplets], self.micro_batch
        rest = [torch.tensor([triplet.label for triplet in triplets]), torch.from_numpy(draws)]
        for start in range(0, len(texts), size):
            rest += self.tokenize(texts[start : start + size], self.few_shapes)
        names = [picture_name(mix.members[each.member].dataset, each.row, each.image) for each in triplets]
        return HostBatch(pictures, Packed.of(rest), names, texts, size)
