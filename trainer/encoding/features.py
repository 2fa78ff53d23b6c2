"""The features of data sets, pictures and texts. What the store already holds is not encoded again.

A feature is found by its tower, its precision and the content that it was made from. So all tasks on one model share
the work, as do all runs that train heads on the same frozen encoders, whatever the data set, split or labels.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from infra import console
from infra.allocator import reuse_freed_memory
from pipeline.dataset.reader import DataSet
from trainer.data.loader import default_loaders
from trainer.encoding.inputs import Inputs, Squares, StoredImages, Texts
from trainer.encoding.keys import first_of_each, keys_of, tower_name
from trainer.encoding.store import Compute, VectorStore
from trainer.model.dual_encoder import DualEncoder
from trainer.model.encoder import Encoder, Side, by_length

Batches = Iterator[tuple[int, np.ndarray]]  # features in any order, each batch with its start among the inputs


class FeatureCache:
    """Gives features as float32 tensors on the CPU.

    Args:
        model: On the device where it is to run.
        keep: Store the features, and use stored ones: True, False, or the one tower whose weights no longer change.
        loaders: Processes that decode pictures. Default: what suits the device.
        precision, batch_size, fastest: See `Encoder`.
    """

    def __init__(
        self,
        model: DualEncoder,
        *,
        keep: bool | Side,
        loaders: int | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        fastest: str | None = None,
    ) -> None:
        self.model, self.keep, self.precision = model, keep, precision
        self.encoder = Encoder(model, precision, batch_size, fastest)
        self.loaders = default_loaders(model.device) if loaders is None else loaders
        self._towers: dict[Side, str] = {}
        self._stores: dict[Side, VectorStore] = {}

    def images(self, dataset: DataSet, rows: np.ndarray, *, every: bool = False) -> Tensor:
        """A row for the first image of each sample, or for `every` image of each, in order."""
        return self._features(StoredImages.of(dataset, rows, every))

    def squares(self, squares: Sequence[Image.Image]) -> Tensor:
        """A row for each picture that `Preprocess.square` gave."""
        return self._features(Squares(np.fromiter(squares, object)))

    def texts(self, texts: Sequence[str]) -> Tensor:
        distinct, places = by_length(texts)
        return self._features(Texts(np.fromiter(distinct, object)))[places]

    def image_embeddings(self, dataset: DataSet, rows: np.ndarray) -> Tensor:
        return self.model.project(self.model.image_head, self.images(dataset, rows))

    def text_embeddings(self, texts: Sequence[str]) -> Tensor:
        return self.model.project(self.model.text_head, self.texts(texts))

    def with_heads_of(self, model: DualEncoder) -> Self:
        """The cache of a model that has the same towers. They are neither moved nor hashed again."""
        cache = copy.copy(self)
        cache.model = model
        return cache

    def width(self, side: Side) -> int:
        return self.model.image_width if side == "image" else self.model.text_width

    def precision_of(self, side: Side) -> str:
        """The precision that a tower computes in. The probe behind auto is stored too, so a tower gets only one."""
        encoder = self.encoder
        if encoder.needs_probe and self.keep in (True, side):
            keys = keys_of([f"{self._tower(side)} {encoder.fastest}".encode()])
            probes = VectorStore("probes", np.dtype(float))
            cosines = probes.fill(keys, lambda _: [(0, np.array([encoder.cosine_to_fp32(side)]))])
            self.model.cosines_to_fp32[side, encoder.fastest] = cosines.item()
        return encoder.precision_of(side)

    def _features(self, inputs: Inputs) -> Tensor:
        vector = np.dtype((np.float32, (self.width(inputs.side),)))
        if self.keep not in (True, inputs.side) or not len(inputs):
            features = np.empty(len(inputs), vector)
            for start, batch in self._with_progress(inputs) if len(inputs) else ():
                features[start : start + len(batch)] = batch
            return torch.from_numpy(features)
        side, keys = inputs.side, inputs.keys()
        if side not in self._stores:
            self._stores[side] = VectorStore(f"{self._tower(side)}-{self.precision_of(side)}", vector)
        first, inverse = first_of_each(keys)
        distinct = inputs[first]
        features = self._fill(self._stores[side], keys[first], lambda places: self._with_progress(distinct[places]))
        return torch.from_numpy(features if len(first) == len(keys) else features[inverse])

    def _tower(self, side: Side) -> str:
        if side not in self._towers:
            self._towers[side] = tower_name(self.model, side)
        return self._towers[side]

    def _with_progress(self, inputs: Inputs) -> Batches:
        done = 0
        with console.progress(f"Encoding {inputs.side}s", len(inputs)) as report:
            for start, batch in self._encode(inputs):
                yield start, batch
                done += len(batch)
                report(done)

    # The ranks of a run and the workers of a command divide the work by replacing these two.

    def _fill(self, store: VectorStore, keys: np.ndarray, compute: Compute) -> np.ndarray:
        return store.fill(keys, compute)

    def _encode(self, inputs: Inputs) -> Batches:
        if self.model.device.type == "cpu" and self.keep:  # a model in training has its own setting
            reuse_freed_memory()
        start = 0
        for batch in inputs.encode(self.encoder, self.loaders):
            yield start, batch.numpy()
            start += len(batch)
