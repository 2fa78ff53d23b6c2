"""What is given to a tower: a data set's pictures, decoded files or texts. Each kind knows its keys and its batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from pipeline.dataset.reader import DataSet
from trainer.data.loader import load, load_in_threads
from trainer.data.pictures import Pictures, decode, picture_name
from trainer.encoding.keys import keys_of, picture_keys
from trainer.model.encoder import Encoder, Side
from trainer.model.preprocess import stack

BATCHES_WORTH_PROCESSES = 16  # fewer are done before loader processes have paid for their start


@dataclass(frozen=True)
class Inputs(ABC):
    """Pictures or texts. Cut between two batches, the parts give the very features of the whole."""

    side: ClassVar[Side]

    items: Any  # an array, with a row for each

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, places: np.ndarray | slice) -> Self:
        return replace(self, items=self.items[places])

    @abstractmethod
    def keys(self) -> np.ndarray:
        """A key for each, which depends on its content alone."""

    @abstractmethod
    def encode(self, encoder: Encoder, loaders: int) -> Iterator[Tensor]:
        """Their features in order, a batch at a time. Up to `loaders` processes may prepare the batches."""

    def _batches(self, encoder: Encoder) -> Iterator[list[Any]]:
        size = encoder.at_once[self.side]
        return (list(self.items[start : start + size]) for start in range(0, len(self), size))


class Texts(Inputs):
    """`items` are strings."""

    side = "text"

    def keys(self) -> np.ndarray:
        return keys_of(text.encode(errors="surrogatepass") for text in self.items)

    def encode(self, encoder: Encoder, loaders: int) -> Iterator[Tensor]:
        return map(encoder.texts, self._batches(encoder))


class Squares(Inputs):
    """`items` are Pillow images at the model's size."""

    side = "image"

    def keys(self) -> np.ndarray:
        return keys_of(square.tobytes() for square in self.items)

    def encode(self, encoder: Encoder, loaders: int) -> Iterator[Tensor]:
        return (encoder.pixels(stack(squares)) for squares in self._batches(encoder))


@dataclass(frozen=True)
class StoredImages(Inputs):
    """Images of a data set, unaugmented. `items` has a line (row, which of its images) for each."""

    side = "image"

    dataset: DataSet

    @classmethod
    def of(cls, dataset: DataSet, rows: np.ndarray, every: bool) -> Self:
        """Each sample's first image, or `every` image of each."""
        counts = dataset.take("images", rows).to_numpy() if every else np.ones(len(rows), int)
        images = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        return cls(np.stack([np.repeat(rows, counts), images], axis=1), dataset)

    def keys(self) -> np.ndarray:
        return picture_keys(self.dataset, self.items)

    def encode(self, encoder: Encoder, loaders: int) -> Iterator[Tensor]:
        batches, device = ImageBatches(self.dataset, self.items, encoder), encoder.model.device
        indices = range(len(batches))
        if loaders and len(batches) >= BATCHES_WORTH_PROCESSES:
            loaded = load(batches, indices, loaders, device, batch_bytes=3 * batches.size * batches.preprocess.size**2)
        else:
            loaded = load_in_threads(batches, indices, loaders or 1, device)
        names = ([picture_name(self.dataset, *pick) for pick in picks] for picks in self._batches(encoder))
        with closing(loaded):
            yield from map(encoder.pixels, loaded, names)


class ImageBatches:
    """The batches of `StoredImages`, by number. It holds no weights, so it is cheap to give to a loader process."""

    def __init__(self, dataset: DataSet, picks: np.ndarray, encoder: Encoder) -> None:
        self.dataset, self.picks = dataset, picks
        self.is_remote, self.size = dataset.location.is_remote, encoder.at_once["image"]
        self.preprocess, self.device = encoder.model.architecture.preprocess, encoder.model.device

    def __len__(self) -> int:
        return -(-len(self.picks) // self.size)

    def __getitem__(self, index: int) -> Pictures:
        start, end = index * self.size, (index + 1) * self.size
        self.dataset.prefetch(self.picks[start : end + self.size, 0])
        jpegs = [self.dataset.read(row).images[image] for row, image in self.picks[start:end].tolist()]
        return decode(jpegs, self.preprocess, self.device)
