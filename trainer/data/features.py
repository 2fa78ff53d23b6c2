"""The towers' outputs for a data set, computed once and kept in the cache.

The key is what the towers are and what they were shown. So every task on one model shares the work, and so does every
run that trains only heads on the same frozen encoders.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infra import console
from infra.home import cache
from infra.settings import as_stored
from infra.storage import Location
from pipeline.dataset.reader import DataSet
from trainer.model.dual_encoder import DualEncoder
from trainer.model.fingerprint import weights_digest
from trainer.model.folder import read_tensors, write_tensors

ITEMS_AT_ONCE = 256


class FeatureCache:
    """Features as float32 tensors on the CPU. `keep` them only while the model's towers do not change."""

    def __init__(self, model: DualEncoder, *, keep: bool) -> None:
        self.model, self.keep = model, keep

    def images(self, dataset: DataSet, rows: np.ndarray, *, every: bool = False) -> Tensor:
        """A row for the first image of each sample, or for `every` image of each, in order."""

        def compute(some: np.ndarray) -> Tensor:
            dataset.prefetch(some)
            samples = [dataset.read(row) for row in some]
            return self.model.features_of_images([jpeg for s in samples for jpeg in s.images[: None if every else 1]])

        shown = [dataset.fingerprint, every, rows.tolist()]
        return self._remember("images", lambda: [self._image_tower, *shown], compute, rows)

    def texts(self, texts: Sequence[str]) -> Tensor:
        # Like lengths side by side waste least. Sorting also makes the result the same in any order.
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        features = self._remember("texts", lambda: [self._text_tower, distinct], self.model.features_of_texts, distinct)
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

    def _remember(self, what: str, key: Callable[[], object], compute: Callable[[Any], Tensor], items: Any) -> Tensor:
        if not self.keep:
            return self._compute(what, compute, items)
        from filelock import FileLock

        name = hashlib.sha256(json.dumps(key(), sort_keys=True, default=str).encode()).hexdigest()[:32]
        file = Location(cache() / "features" / f"{name}.safetensors")
        with FileLock(file.path.with_suffix(".lock")):  # trials that start together wait for the first
            if not file.exists():
                write_tensors(file, {"features": self._compute(what, compute, items)})
        return read_tensors(file)["features"]

    def _compute(self, what: str, compute: Callable[[Any], Tensor], items: Any) -> Tensor:
        parts = []
        with console.progress(f"Encoding {what}", len(items)) as report:
            for start in range(0, len(items) or 1, ITEMS_AT_ONCE):
                parts.append(compute(items[start : start + ITEMS_AT_ONCE]))
                report(min(start + ITEMS_AT_ONCE, len(items)))
        return torch.cat(parts)
