"""The towers' outputs for a data set, computed once and kept in the cache.

The key is what the towers are and what they were shown. So every task on one model shares the work, and so does every
run that trains only heads on the same frozen encoders.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from infra import console
from infra.errors import Damaged
from infra.home import cache
from infra.settings import as_stored
from infra.storage import Location
from pipeline.dataset.reader import DataSet
from trainer.data.encode import BatchEncoder
from trainer.model.dual_encoder import DualEncoder
from trainer.model.fingerprint import weights_digest
from trainer.model.tensors import read_tensors, write_tensors


class FeatureCache:
    """Features as float32 tensors on the CPU.

    Args:
        model: On the device where it is to run.
        keep: Store the features, and use stored ones. Only for a model whose towers no longer change.
        precision: See `BatchEncoder`.
        loaders: See `BatchEncoder`.
    """

    def __init__(self, model: DualEncoder, *, keep: bool, precision: str = "auto", loaders: int | None = None) -> None:
        self.model, self.keep, self.precision = model, keep, precision
        self.encoder = BatchEncoder(model, precision, loaders)

    def images(self, dataset: DataSet, rows: np.ndarray, *, every: bool = False) -> Tensor:
        """A row for the first image of each sample, or for `every` image of each, in order."""

        def compute() -> Tensor:
            count = int(dataset.column("images")[rows].sum()) if every else len(rows)
            return _gather("images", self.encoder.images(dataset, rows, every=every), count, self.model.image_width)

        return self._remember(lambda: [self._image_tower, dataset.fingerprint, every, rows.tolist()], compute)

    def texts(self, texts: Sequence[str]) -> Tensor:
        # Like lengths side by side waste least. Sorting also makes the result the same in any order.
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        features = self._remember(
            lambda: [self._text_tower, distinct],
            lambda: _gather("texts", self.encoder.texts(distinct), len(distinct), self.model.text_width),
        )
        numbers = {text: number for number, text in enumerate(distinct)}
        return features[[numbers[text] for text in texts]]

    def image_embeddings(self, dataset: DataSet, rows: np.ndarray) -> Tensor:
        return self.model.project(self.model.image_head, self.images(dataset, rows))

    def text_embeddings(self, texts: Sequence[str]) -> Tensor:
        return self.model.project(self.model.text_head, self.texts(texts))

    @cached_property
    def _image_tower(self) -> list[object]:
        architecture = self.model.architecture
        return [as_stored(architecture.image), as_stored(architecture.preprocess), weights_digest(self.model.image)]

    @cached_property
    def _text_tower(self) -> list[object]:
        architecture, tokenizer = self.model.architecture, self.model.tokenize.tokenizer
        return [
            as_stored(architecture.text),
            architecture.text_pooling,
            tokenizer.to_str(),
            weights_digest(self.model.text),
        ]

    def _remember(self, key: Callable[[], list[object]], compute: Callable[[], Tensor]) -> Tensor:
        if not self.keep:
            return compute()
        from filelock import FileLock

        parts = key() if self.encoder.dtype == torch.float32 else [*key(), self.encoder.dtype]
        name = hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]
        file = Location(cache() / "features" / f"{name}.safetensors")
        with FileLock(file.path.with_suffix(".lock")):  # trials that start together wait for the first
            if file.exists():
                try:
                    return read_tensors(file)["features"]
                except Damaged as damage:
                    console.warn(f"{file} is damaged ({damage.cause}), so its features are computed again.")
            features = compute()
            write_tensors(file, {"features": features})
        return features


def _gather(what: str, batches: Iterator[Tensor], count: int, width: int) -> Tensor:
    features, done = torch.empty(count, width), 0
    with console.progress(f"Encoding {what}", count) as report:
        for batch in batches:
            features[done : done + len(batch)] = batch
            done += len(batch)
            report(done)
    return features
