"""Precision at 5, 10 and 50: the share of a query's nearest images that have its class."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from infra.errors import UserError
from infra.storage import Location
from infra.wording import plural, some_of
from pipeline.formats.images import load_image
from trainer.evaluation.intervals import effective_groups
from trainer.evaluation.labels import require_classes
from trainer.evaluation.queries import PrecisionQuery, own_queries, read_queries
from trainer.evaluation.reports.predictions import ANSWERS_SHOWN, MISTAKES_SHOWN, Answer, Mistake, Predictions, Worst
from trainer.evaluation.scores import Scores, percent
from trainer.evaluation.task import SPACES, FrozenTask, Space, Unsupported, in_space

if TYPE_CHECKING:
    from torch import Tensor

    from trainer.encoding.features import FeatureCache

DEPTHS = (5, 10, 50)


@dataclass
class Precision(FrozenTask):
    """The share of a query's 5, 10 and 50 nearest images that have its class.

    Args:
        queries: A table with the columns class, and text or image. Default: the data set's own queries.
        features: Compare image with image by the model's embedding, or by its backbone's output.
    """

    NAME = "precision"
    takes_backbone = True

    queries: Annotated[str | None, "TABLE"] = None
    features: Space = "embedding"

    def __post_init__(self) -> None:
        split, queries = self.split, self.queries
        require_classes(split.dataset)
        labels = split.column("classes")
        self.places = np.flatnonzero([classes is not None for classes in labels])
        self.labels = [labels[place] for place in self.places]
        if len({frozenset(classes) for classes in self.labels}) < 2:
            raise Unsupported(f"{split} has only one class or none, and precision needs two. Choose another --split.")

        given = sorted(read_queries(Location(queries), split.dataset) if queries else own_queries(split.dataset))
        if split.name in ("train", "val") and np.isin([query.row for query in given], split.dataset.rows("test")).any():
            raise UserError(f"{queries} names samples of the test split. To score {split.name}, give other queries.")
        self.undefined = sorted({query.class_id for query in given}.difference(*self.labels))
        self.asked = [query for query in given if query.class_id not in self.undefined]
        if not self.asked:
            raise Unsupported(f"No sample of {split} has the class of any query. Choose another --split.")
        if len(super().groups()) < 2:
            raise Unsupported(f"{split} has only one group (patient), and precision needs two. Choose another --split.")

    @property
    def names(self) -> list[str]:
        return [f"{way}/precision_{depth}" for way in self._ways() for depth in DEPTHS] + ["mean_precision"]

    def drop_texts(self) -> None:
        self.features = "backbone"  # a bare backbone has no head
        self.asked = [query for query in self.asked if query.image]
        if not self.asked:
            raise Unsupported("A bare backbone reads no text, and every query is a text. Add queries that are images.")

    def groups(self) -> set[str]:
        if not self.queries:  # a benchmark: all of it is scored, and its query images have patients too
            return self.split.dataset.groups()
        return super().groups() | {self._group(query) for query in self.asked if query.row >= 0}

    def file_contents(self) -> dict[str, Any]:
        return {"queries": hashlib.sha256(repr(self.asked).encode()).hexdigest()}

    def describe(self) -> dict[str, Any]:
        return {
            "queries": {way: len(queries) for way, queries in self._ways().items()},
            "queries_sha256": self.file_contents()["queries"],
            "gallery": "each labelled sample's first image, less the query's own group if the query is a sample",
            "hit": "the image has the query's class for certain; k is at most the size of the gallery",
            "features": f"image to image uses {SPACES[self.features]}",
            "ties": "wrong answers come first",
            "resampled": "the queries, by group",
            "undefined": self.undefined,
        }

    def score(self, cache: FeatureCache, images: Tensor) -> Scores:
        import torch

        counts, firsts = {}, []
        groups: list[str] = []
        for way, queries in self._ways().items():
            shares = []
            for tile in self._tiles(cache, images, way):
                shares.append(shares_of_hits(*tile))
                firsts += first_answers(*tile)
            counts[way] = slice(len(groups), len(groups) + len(queries)), torch.cat(shares).numpy()
            groups += map(self._group, queries)

        def measure(weights: np.ndarray) -> dict[str, float]:
            precisions = {
                f"{way}/precision_{depth}": percent(weights[span] @ shares[:, at], weights[span].sum())
                for way, (span, shares) in counts.items()
                for at, depth in enumerate(DEPTHS)
            }
            return precisions | {"mean_precision": sum(precisions.values()) / len(precisions)}

        chance = {way: self.chance()[f"{way}/precision_{DEPTHS[0]}"] for way in counts}
        items = np.concatenate([shares for _, shares in counts.values()]), firsts
        return Scores(groups, measure, {"chance": chance}, items)

    def by_sample(self, cache: FeatureCache, images: Tensor) -> Scores:
        """The same figures, with the gallery's samples as the items, so that a resample draws patients anew."""
        import torch

        ranked = {}
        for way in self._ways():
            cosines, relevant, own = (
                torch.cat(part).numpy() for part in zip(*self._tiles(cache, images, way), strict=True)
            )
            order = np.lexsort((relevant, -cosines))  # in a tie, wrong answers come first
            ranked[way] = order, np.take_along_axis(relevant, order, 1), np.take_along_axis(~own, order, 1)

        def measure(weights: np.ndarray) -> dict[str, float]:
            precisions = {}
            for way, (order, relevant, allowed) in ranked.items():
                copies = weights[order] * allowed
                before = copies.cumsum(1) - copies
                for depth in DEPTHS:
                    taken = (depth - before).clip(0, copies)
                    shares = (taken * relevant).sum(1) / taken.sum(1).clip(min=1)
                    precisions[f"{way}/precision_{depth}"] = 100 * shares.mean()
            return precisions | {"mean_precision": sum(precisions.values()) / len(precisions)}

        return Scores(self.split.groups(self.places), measure)

    def predictions(self, cache: FeatureCache, scores: Scores) -> Predictions:
        queries = [query for own in self._ways().values() for query in own]
        shares, firsts = scores.items
        rows = [
            [self._own("id", query), query.class_id, query.text, *(100 * own).tolist()]
            for query, own in zip(queries, shares, strict=True)
        ]
        mistakes = []
        for at in np.argsort(shares[:, 1], kind="stable")[:MISTAKES_SHOWN]:
            query, heading = queries[at], f"{queries[at].class_id}: {shares[at, 1]:.0%} right in the first {DEPTHS[1]}"
            answers = [self._answer(place, query) for place in firsts[at]]
            picture = query.row if query.row >= 0 else query.image or None
            mistakes.append(Mistake(picture, [heading, query.text], answers))
        header = ["id", "class", "text", *(f"precision_{depth}" for depth in DEPTHS)]
        worst = Worst(mistakes, len(queries), "queries")
        return Predictions(header, rows, {"The queries with the lowest precision, and what came first": worst})

    def _answer(self, place: int, query: PrecisionQuery) -> Answer:
        classes = self.labels[place]
        row = int(self.split.rows[self.places[place]])
        return Answer(row, ", ".join(classes) or "no class", query.class_id in classes)

    def chance(self) -> dict[str, float]:
        levels = {name: 100 * float((right / size).mean()) for name, (right, size) in self._galleries.items()}
        return levels | {"mean_precision": sum(levels.values()) / len(levels)}

    def positives(self) -> dict[str, float | list[int]]:
        return {name: float(right.mean()) for name, (right, _) in self._galleries.items()}

    def sample_sizes(self) -> dict[str, list[float]]:
        by_way = {way: effective_groups(map(self._group, queries)) for way, queries in self._ways().items()}
        sizes = {f"{way}/precision_{depth}": [size] for way, size in by_way.items() for depth in DEPTHS}
        return sizes | {"mean_precision": list(by_way.values())}

    def notes(self, results: dict[str, Any]) -> list[str]:
        counts = " and ".join(plural(len(own), way.partition("_")[0]) for way, own in self._ways().items())
        notes = [f"The queries are {counts}. Positives are the right answers of the mean query."]
        if self.undefined:
            notes.append(f"Undefined on this split, and left out: {some_of(self.undefined)}.")
        return notes

    @cached_property
    def _galleries(self) -> dict[str, np.ndarray]:
        """By metric, [2, queries]: the right answers in each query's gallery, and the size of that gallery."""
        groups = self.split.groups(self.places)
        sizes, totals = Counter(groups), Counter(name for classes in self.labels for name in classes)
        inside = Counter((group, name) for group, classes in zip(groups, self.labels, strict=True) for name in classes)
        galleries: dict[str, np.ndarray] = {}
        for way, queries in self._ways().items():
            asked = [(self._group(query), query.class_id) for query in queries]
            counts = [(totals[name] - inside[group, name], len(groups) - sizes[group]) for group, name in asked]
            galleries |= {f"{way}/precision_{depth}": np.array(counts).T for depth in DEPTHS}
        return galleries

    def _ways(self) -> dict[str, list[PrecisionQuery]]:
        ways = {
            "text_to_image": [query for query in self.asked if query.text],
            "image_to_image": [query for query in self.asked if query.image],
        }
        return {way: queries for way, queries in ways.items() if queries}

    def _group(self, query: PrecisionQuery) -> str:
        return self._own("group", query) if query.row >= 0 else hashlib.sha256(repr(query).encode()).hexdigest()

    def _own(self, column: str, query: PrecisionQuery) -> str:
        """A column of the index for a query that is a sample, and "" for any other."""
        return self.split.dataset.take(column, [query.row])[0].as_py() if query.row >= 0 else ""

    def _tiles(self, cache: FeatureCache, images: Tensor, way: str) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For some queries at a time, [queries, gallery]: the cosines, what is relevant, and the query's own group."""
        import torch

        from trainer.evaluation.ranking import exact, tiles

        model, queries = cache.model, self._ways()[way]
        space: Space = "embedding" if way == "text_to_image" else self.features
        if way == "text_to_image":
            asked = cache.text_embeddings([query.text for query in queries])
        else:
            squares = [model.architecture.preprocess.square(load_image(query.image)) for query in queries]
            asked = in_space(model, cache.squares(squares), space)
        gallery, groups = self.split.vectors(model, images, space)[self.places], list(map(self._group, queries))
        wanted = {query.class_id for query in queries}
        members = {name: torch.tensor([name in classes for classes in self.labels]) for name in wanted}
        everyone = np.array(groups + self.split.groups(self.places), dtype=object)
        numbers = torch.from_numpy(np.unique(everyone, return_inverse=True)[1])
        query_groups, gallery_groups = numbers[: len(groups)], numbers[len(groups) :]

        for rows, cosines in tiles(exact(asked), exact(gallery)):
            own = query_groups[rows, None] == gallery_groups
            relevant = torch.stack([members[query.class_id] for query in queries[rows]])
            yield cosines, relevant, own


def shares_of_hits(cosines: Tensor, relevant: Tensor, left_out: Tensor) -> Tensor:
    """For each row of `exact` cosines, its precision at each of DEPTHS."""
    import torch

    from trainer.evaluation.ranking import top_hits

    hits = top_hits(cosines.masked_fill(left_out, -torch.inf), relevant & ~left_out, max(DEPTHS)).double()
    sizes = (~left_out).sum(1)
    return torch.stack([hits[:, :depth].sum(1) / sizes.clamp(max=depth) for depth in DEPTHS], dim=1)


def first_answers(cosines: Tensor, relevant: Tensor, left_out: Tensor) -> list[list[int]]:
    """For each row of `exact` cosines, the columns of the few answers that a report shows."""
    from trainer.evaluation.ranking import top_items

    nearest = top_items(cosines.masked_fill(left_out, -np.inf), relevant, ANSWERS_SHOWN)
    return [own[~mask[own]].tolist() for own, mask in zip(nearest, left_out, strict=True)]
