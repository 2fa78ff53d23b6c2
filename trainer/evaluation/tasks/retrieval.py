"""Recall at 1, 5 and 10, from texts to images and back."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from trainer.data.features import FeatureCache
from trainer.evaluation.ranking import ranks
from trainer.evaluation.scores import Measure, Scores, percent
from trainer.evaluation.task import FrozenTask, Split, Unsupported

DEPTHS = (1, 5, 10)
RECALLS = [f"{way}/recall_{depth}" for way in ("text_to_image", "image_to_text") for depth in DEPTHS]


class Retrieval(FrozenTask):
    """Find each text's image, and each image's texts."""

    def __init__(self, split: Split) -> None:
        super().__init__(split, np.flatnonzero(split.column("texts")))
        self.names = [*RECALLS, "mean_recall"]
        if len(self.places) < 2:
            cure = "Score its classes with the task zero-shot." if split.dataset.classes else "Shard it with texts."
            raise Unsupported(f"Retrieval needs two samples with texts, and {split} has {len(self.places)}. {cure}")

    @cached_property
    def pairing(self) -> tuple[list[str], np.ndarray]:
        return pair_up([self.split.texts[place] for place in self.places])

    def protocol(self) -> dict[str, Any]:
        texts, pairs = self.pairing
        return {
            "queries": "each sample's first image, and each of its distinct texts",
            "gallery": {"images": len(self.places), "texts": len(texts)},
            "hit": "any right answer is in the top k; a text is right for every sample that has the very same text",
            "shared_texts": int((np.bincount(pairs[:, 1]) > 1).sum()),
            "ties": "wrong answers come first",
        }

    def score(self, features: FeatureCache, images: Tensor) -> Scores:
        texts, pairs = self.pairing
        embedded = features.model.project(features.model.image_head, images[self.places])
        return Scores(self.split.groups(self.places), recall(embedded, features.text_embeddings(texts), pairs))


def pair_up(texts_of_samples: Sequence[Sequence[str]]) -> tuple[list[str], np.ndarray]:
    """The distinct texts, and a row (sample, text) for each one that a sample has."""
    texts = sorted({text for own in texts_of_samples for text in own})
    numbers = {text: number for number, text in enumerate(texts)}
    pairs = [(sample, numbers[text]) for sample, own in enumerate(texts_of_samples) for text in dict.fromkeys(own)]
    return texts, np.array(pairs)


def recall(images: Tensor, texts: Tensor, pairs: np.ndarray) -> Measure:
    """The recalls, as a measure over the images. A text counts once for each image that has it."""
    image_ranks, text_ranks = ranks(images, texts, pairs)
    owners, own_texts = pairs.T
    hits: list[np.ndarray] = [np.bincount(owners, text_ranks[own_texts] < depth) for depth in DEPTHS]
    hits += [image_ranks < depth for depth in DEPTHS]
    queries = [np.bincount(owners)] * len(DEPTHS) + [np.ones(len(images))] * len(DEPTHS)
    counts = np.array([hits, queries], dtype=float)

    def measure(weights: np.ndarray) -> dict[str, float]:
        recalls = list(map(percent, *(counts @ weights)))
        return dict(zip(RECALLS, recalls, strict=True)) | {"mean_recall": sum(recalls) / len(recalls)}

    return measure
