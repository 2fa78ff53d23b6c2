"""Retrieval: recall at 1, 5 and 10, from texts to images and back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trainer.evaluation.reports.predictions import ANSWERS_SHOWN, MISTAKES_SHOWN, Answer, Mistake, Predictions, Worst
from trainer.evaluation.scores import Measure, Scores, percent
from trainer.evaluation.task import FrozenTask, TextUnit, Unsupported

if TYPE_CHECKING:
    from torch import Tensor

    from trainer.encoding.features import FeatureCache

DEPTHS = (1, 5, 10)
RECALLS = [f"{way}/recall_{depth}" for way in ("text_to_image", "image_to_text") for depth in DEPTHS]
TIE_BREAK = 2.0**-40  # too little to reorder texts that differ
UNITS = {
    "auto": "a whole report, or one caption",
    "each": "one caption, or one sentence of a report",
    "whole": "all of a sample's texts, joined",
}
SHARED = 1.5  # right images for the mean query, from which shared texts raise recall enough to say so


class Ranked(NamedTuple):
    """What `ranks` gave, and what it was given."""

    image_ranks: np.ndarray
    text_ranks: np.ndarray
    images: Tensor
    texts: Tensor
    biases: tuple[Tensor, Tensor] | None


@dataclass
class Retrieval(FrozenTask):
    """Recall at 1, 5 and 10, from texts to images and back.

    Args:
        texts: A query is each text of a sample, or all of them joined. auto takes whole reports and single captions.
        hubness: Lower the scores of images and texts that lie near to many queries of the train split.
        as_published: Count only a text's own image as a hit, as the published benchmarks do.
    """

    NAME = "retrieval"

    texts: TextUnit = "auto"
    hubness: bool = False
    as_published: bool = False

    def __post_init__(self) -> None:
        from trainer.evaluation.hubness import Hubness

        split = self.split
        self.places = np.flatnonzero(split.column("texts"))
        if len(self.places) < 2:
            cure = "Score its classes with the task zero-shot." if split.dataset.classes else "Shard it with texts."
            raise Unsupported(f"Retrieval needs two samples with texts, and {split} has {len(self.places)}. {cure}")
        self.hubs = Hubness(split.dataset, split.views, self.texts) if self.hubness else None

    @property
    def names(self) -> list[str]:
        return [*RECALLS, "mean_recall"]

    @cached_property
    def pairing(self) -> tuple[list[str], np.ndarray]:
        """What `pair_up` gives for the scored samples. As published, equal texts are not merged."""
        queries = self.split.text_queries(self.texts)
        texts = [queries[place] for place in self.places]
        if not self.as_published:
            return pair_up(texts)
        owners = np.repeat(np.arange(len(texts)), list(map(len, texts)))
        return [text for own in texts for text in own], np.stack([owners, np.arange(len(owners))], axis=1)

    def describe(self) -> dict[str, Any]:
        texts, pairs = self.pairing
        protocol = {
            "queries": f"each sample's first image, and its texts; a text query is {UNITS[self.texts]}",
            "gallery": {"images": len(self.places), "texts": len(texts)},
            "hit": "any right answer is in the top k; a text is right for every sample that has the very same text",
            "shared_texts": int((np.bincount(pairs[:, 1]) > 1).sum()),
            "ties": "wrong answers come first",
        }
        if self.as_published:
            protocol |= {
                "hit": "a right answer is in the top k; a text is right for its own sample alone",
                "ties": "of equal texts the earlier comes first; otherwise wrong answers come first",
            }
        return protocol | ({"hubness": self.hubs.protocol()} if self.hubs else {})

    def score(self, cache: FeatureCache, images: Tensor) -> Scores:
        from trainer.evaluation.ranking import ranks

        texts, pairs = self.pairing
        numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        left = self.split.vectors(cache.model, images)[self.places]
        right = cache.text_embeddings(list(numbers))[[numbers[text] for text in texts]]
        biases = (self.hubs.of_images(cache)(left), self.hubs.of_texts(cache)(right)) if self.hubs else None
        if self.as_published:  # the benchmarks' sort puts any one of equal texts first, and the samples are shuffled
            of_images, of_texts = biases or (left.new_zeros(len(left)), right.new_zeros(len(right)))
            biases = of_images, of_texts.double() + TIE_BREAK * of_texts.double().new_tensor(_earlier_equals(texts))
        ranked = ranks(left, right, pairs, biases)
        return Scores(
            self.split.groups(self.places), recall(*ranked, pairs), items=Ranked(*ranked, left, right, biases)
        )

    def predictions(self, cache: FeatureCache, scores: Scores) -> Predictions:
        from trainer.evaluation.ranking import nearest_wrong

        (texts, pairs), ranked = self.pairing, scores.items
        image_bias, text_bias = ranked.biases or (None, None)
        wrong_images = nearest_wrong(ranked.texts, ranked.images, pairs[:, ::-1], image_bias, ANSWERS_SHOWN)
        wrong_texts = nearest_wrong(ranked.images, ranked.texts, pairs, text_bias, 1)[:, 0]
        ids = self.split.part(self.places).column("id")

        def row(image: int, text: int) -> list[object]:
            text_rank, image_rank = int(ranked.text_ranks[text]), int(ranked.image_ranks[image])
            instead = [ids[wrong_images[text, 0]] if text_rank else "", texts[wrong_texts[image]] if image_rank else ""]
            return [ids[image], texts[text], text_rank + 1, image_rank + 1, *instead]

        tokenize = cache.model.tokenize
        cut = sum(int(tokenize(texts[start : start + 256]).cut) for start in range(0, len(texts), 256))
        return Predictions(
            ["id", "text", "text_to_image_rank", "image_to_text_rank", "id_instead", "text_instead"],
            (row(image, text) for image, text in pairs),
            {
                "The worst misses from a text": self._missed_images(ranked.text_ranks, wrong_images),
                "The worst misses from a picture": self._missed_texts(ranked.image_ranks, wrong_texts),
            },
            details={"cut_texts": {"texts": cut, "max_tokens": tokenize.max_tokens}},
        )

    def _missed_images(self, ranks: np.ndarray, wrong: np.ndarray) -> Worst:
        """The texts whose own picture ranks lowest, each with the pictures that came first."""
        (texts, pairs), rows = self.pairing, self.split.rows[self.places].tolist()
        owners, mistakes = dict(pairs[:, ::-1].tolist()), []
        for text in _worst(ranks):
            ahead = wrong[text, : ranks[text]]
            answers = [Answer(rows[image], f"rank {rank}", False) for rank, image in enumerate(ahead, 1)]
            answers.append(Answer(rows[owners[text]], f"rank {ranks[text] + 1:,}", True))
            first = texts[pairs[pairs[:, 0] == ahead[0], 1][0]]
            mistakes.append(Mistake(None, [texts[text], f"✗ The first has the text: {first}"], answers))
        return Worst(mistakes, int((ranks > 0).sum()), "texts whose own picture did not come first")

    def _missed_texts(self, ranks: np.ndarray, wrong: np.ndarray) -> Worst:
        """The pictures whose own texts rank lowest, each with the text that came first."""
        (texts, pairs), rows = self.pairing, self.split.rows[self.places].tolist()
        mistakes = []
        for image in _worst(ranks):
            own = texts[pairs[pairs[:, 0] == image, 1][0]]
            lines = [
                f"Rank {ranks[image] + 1:,} of {len(texts):,}",
                f"✗ Came first: {texts[wrong[image]]}",
                f"✓ A right one: {own}",
            ]
            mistakes.append(Mistake(rows[image], lines, with_texts=False))
        return Worst(mistakes, int((ranks > 0).sum()), "pictures whose own text did not come first")

    def chance(self) -> dict[str, float]:
        texts, _ = self.pairing
        galleries = zip(self._right_answers(), (len(self.places), len(texts)), strict=True)
        levels = [100 * chance_of_a_hit(right, size, depth) for right, size in galleries for depth in DEPTHS]
        return dict(zip(self.names, [*levels, sum(levels) / len(levels)], strict=True))

    def blind_guess(self) -> Measure:
        samples, texts = self.pairing[1].T
        commonest, levels = np.argsort(-np.bincount(texts), kind="stable"), self.chance()
        for depth in DEPTHS:
            name, hits = f"image_to_text/recall_{depth}", np.unique(samples[np.isin(texts, commonest[:depth])])
            levels[name] = max(levels[name], percent(len(hits), len(self.places)))
        levels["mean_recall"] = sum(levels[name] for name in RECALLS) / len(RECALLS)
        return lambda weights: levels

    def positives(self) -> dict[str, float | list[int]]:
        return dict(zip(RECALLS, (float(right.mean()) for right in self._right_answers() for _ in DEPTHS), strict=True))

    def notes(self, results: dict[str, Any]) -> list[str]:
        texts, pairs = self.pairing
        notes = [
            f"A text query is {UNITS[self.texts]}.",
            f"There are {len(pairs):,} text queries, of which {len(set(texts)):,} are distinct.",
            "Positives are the right answers of the mean query.",
        ]
        images, _ = self._right_answers()
        if images.mean() >= SHARED:
            notes.append(f"Samples share texts, and one is right for {images.max():,} images, which raises chance too.")
        if self.hubs:
            notes.append(
                "Cosines are corrected for hubness, so compare these only with figures that are corrected too."
            )
        if (cut := results.get("cut_texts")) and cut["texts"]:
            notes.append("{texts:,} distinct texts were cut at the model's {max_tokens} tokens.".format(**cut))
        return notes

    def _right_answers(self) -> tuple[np.ndarray, np.ndarray]:
        """How many each text query has, and how many each image query."""
        samples, texts = self.pairing[1].T
        return np.bincount(texts)[texts], np.bincount(samples)


def pair_up(texts_of_samples: Sequence[Sequence[str]]) -> tuple[list[str], np.ndarray]:
    """The distinct texts, and [P, 2] with a row (sample, text) for each text that a sample has."""
    texts = sorted({text for own in texts_of_samples for text in own})
    numbers = {text: number for number, text in enumerate(texts)}
    pairs = [(sample, numbers[text]) for sample, own in enumerate(texts_of_samples) for text in dict.fromkeys(own)]
    return texts, np.array(pairs)


def _worst(ranks: np.ndarray) -> list[int]:
    """The queries with the most wrong answers before a right one."""
    return [query for query in np.argsort(-ranks, kind="stable")[:MISTAKES_SHOWN].tolist() if ranks[query]]


def _earlier_equals(texts: Sequence[str]) -> list[int]:
    """For each text, how many equal ones come before it."""
    counters: dict[str, Iterator[int]] = defaultdict(count)
    return [next(counters[text]) for text in texts]


def recall(image_ranks: np.ndarray, text_ranks: np.ndarray, pairs: np.ndarray) -> Measure:
    """The recalls of what `ranks` gave, as a measure over the images. A text counts once for each image that has it."""
    owners, own_texts = pairs.T
    hits: list[np.ndarray] = [np.bincount(owners, text_ranks[own_texts] < depth) for depth in DEPTHS]
    hits += [image_ranks < depth for depth in DEPTHS]
    queries = [np.bincount(owners)] * len(DEPTHS) + [np.ones(len(image_ranks))] * len(DEPTHS)
    counts = np.array([hits, queries], dtype=float)

    def measure(weights: np.ndarray) -> dict[str, float]:
        recalls = list(map(percent, *(counts @ weights)))
        return dict(zip(RECALLS, recalls, strict=True)) | {"mean_recall": sum(recalls) / len(recalls)}

    return measure


def chance_of_a_hit(right: np.ndarray, gallery: int, depth: int) -> float:
    """The mean probability that a random order has one of a query's `right` answers among its first `depth`."""
    left = gallery - np.arange(min(depth, gallery))
    return float(1 - ((left - right[:, None]).clip(0) / left).prod(1).mean())
