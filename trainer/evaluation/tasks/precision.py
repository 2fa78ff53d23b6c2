"""Precision at 5, 10 and 50: the share of a query's nearest images that have its class."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infra.errors import UserError, unknown
from infra.storage import Location
from pipeline.dataset.reader import DataSet
from pipeline.formats.images import BadImage, read_file, to_jpeg
from pipeline.formats.tables import open_table
from trainer.data.features import FeatureCache
from trainer.evaluation.labels import find_classes, require_classes
from trainer.evaluation.ranking import exact, tiles, top_hits
from trainer.evaluation.scores import Scores, percent
from trainer.evaluation.task import FrozenTask, Split, Unsupported

DEPTHS = (5, 10, 50)
SPACES = {"backbone": "the image backbone's output, before the head", "embedding": "the shared space, after the head"}
CLASS_COLUMNS = ("class", "label", "variable", "category", "finding")
TEXT_COLUMNS = ("text", "query", "caption")
IMAGE_COLUMNS = ("image", "path", "file", "filename", "id")


@dataclass(frozen=True, order=True)
class PrecisionQuery:
    """A text or a JPEG. `row` is its sample, if it is one of the data set's."""

    class_id: str
    text: str = ""
    image: bytes = b""
    row: int = -1

    def __repr__(self) -> str:
        """Stored evaluations hold a digest of this text, so it must not follow the names in the code."""
        return f"Query(class_id={self.class_id!r}, text={self.text!r}, image={self.image!r}, row={self.row!r})"


class Precision(FrozenTask):
    """Find the images of a class, given a sentence about it or an image of it."""

    def __init__(self, split: Split, queries: str | None = None, features: str = "backbone") -> None:
        require_classes(split.dataset)
        if features not in SPACES:
            raise unknown("--features", features, SPACES)
        self.space, self.is_benchmark = features, not queries
        labels = split.column("classes")
        super().__init__(split, np.flatnonzero([classes is not None for classes in labels]))
        self.labels = [labels[place] for place in self.places]
        if len({frozenset(classes) for classes in self.labels}) < 2:
            raise Unsupported(f"{split} has only one class or none, and precision needs two. Choose another --split.")

        given = sorted(read_queries(Location(queries), split.dataset) if queries else _own_queries(split.dataset))
        if split.name in ("train", "val") and np.isin([query.row for query in given], split.dataset.rows("test")).any():
            raise UserError(f"{queries} names samples of the test split. To score {split.name}, give other queries.")
        self.undefined = sorted({query.class_id for query in given}.difference(*self.labels))
        self.queries = [query for query in given if query.class_id not in self.undefined]
        if not self.queries:
            raise Unsupported(f"No sample of {split} has the class of any query. Choose another --split.")
        if len(super().groups()) < 2:
            raise Unsupported(f"{split} has only one group (patient), and precision needs two. Choose another --split.")
        self.names = [f"{way}/precision_{depth}" for way in self._ways() for depth in DEPTHS] + ["mean_precision"]

    def drop_texts(self) -> None:
        self.queries = [query for query in self.queries if query.image]
        if not self.queries:
            raise Unsupported("A bare backbone reads no text, and every query is a text. Add queries that are images.")

    def groups(self) -> set[str]:
        if self.is_benchmark:  # all of it is scored, and its query images have patients too
            return self.split.dataset.groups()
        return super().groups() | {self._group(query) for query in self.queries if query.row >= 0}

    def protocol(self) -> dict[str, Any]:
        return {
            "queries": {way: len(queries) for way, queries in self._ways().items()},
            "queries_sha256": hashlib.sha256(repr(self.queries).encode()).hexdigest(),
            "gallery": "each labelled sample's first image, less the query's own group if the query is a sample",
            "hit": "the image has the query's class for certain; k is at most the size of the gallery",
            "features": f"image to image uses {SPACES[self.space]}",
            "ties": "wrong answers come first",
            "resampled": "the queries, by group",
            "undefined": self.undefined,
        }

    def score(self, features: FeatureCache, images: Tensor) -> Scores:
        model, images = features.model, images[self.places]
        counts, chance = {}, {}
        groups: list[str] = []
        for way, queries in self._ways().items():
            if way == "text_to_image":
                asked = features.text_embeddings([query.text for query in queries])
                gallery = model.project(model.image_head, images)
            else:
                asked, gallery = model.features_of_images([query.image for query in queries]), images
                if self.space == "embedding":
                    asked, gallery = (model.project(model.image_head, side) for side in (asked, gallery))
            own = [self._group(query) for query in queries]
            shares, prevalence = self._count(queries, own, asked, gallery)
            counts[way], chance[way] = (slice(len(groups), len(groups) + len(own)), shares), 100 * prevalence.mean()
            groups += own

        def measure(weights: np.ndarray) -> dict[str, float]:
            precisions = {
                f"{way}/precision_{depth}": percent(weights[span] @ shares[:, at], weights[span].sum())
                for way, (span, shares) in counts.items()
                for at, depth in enumerate(DEPTHS)
            }
            return precisions | {"mean_precision": sum(precisions.values()) / len(precisions)}

        return Scores(groups, measure, {"chance": chance})

    def _ways(self) -> dict[str, list[PrecisionQuery]]:
        ways = {
            "text_to_image": [query for query in self.queries if query.text],
            "image_to_image": [query for query in self.queries if query.image],
        }
        return {way: queries for way, queries in ways.items() if queries}

    def _group(self, query: PrecisionQuery) -> str:
        if query.row >= 0:
            return self.split.dataset.index["group"][query.row].as_py()
        return hashlib.sha256(repr(query).encode()).hexdigest()

    def _count(
        self, queries: list[PrecisionQuery], groups: list[str], asked: Tensor, gallery: Tensor
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each query's precision at each depth, and over its whole gallery."""
        wanted = {query.class_id for query in queries}
        members = {name: torch.tensor([name in classes for classes in self.labels]) for name in wanted}
        everyone = np.array(groups + self.split.groups(self.places), dtype=object)
        numbers = torch.from_numpy(np.unique(everyone, return_inverse=True)[1])
        query_groups, gallery_groups = numbers[: len(groups)], numbers[len(groups) :]

        shares, prevalence = [], []
        for rows, cosines in tiles(exact(asked), exact(gallery)):
            own = query_groups[rows, None] == gallery_groups
            relevant = torch.stack([members[query.class_id] for query in queries[rows]])
            shares.append(shares_of_hits(cosines, relevant, own))
            prevalence.append((relevant & ~own).sum(1).double() / (~own).sum(1))
        return torch.cat(shares).numpy(), torch.cat(prevalence).numpy()


def shares_of_hits(cosines: Tensor, relevant: Tensor, left_out: Tensor) -> Tensor:
    """For each row of `exact` cosines, its precision at each of DEPTHS."""
    hits = top_hits(cosines.masked_fill(left_out, -torch.inf), relevant & ~left_out, max(DEPTHS)).double()
    sizes = (~left_out).sum(1)
    return torch.stack([hits[:, :depth].sum(1) / sizes.clamp(max=depth) for depth in DEPTHS], dim=1)


def read_queries(file: Location, dataset: DataSet) -> list[PrecisionQuery]:
    """A table with a class and, in each row, a text or an image: a sample's id, or a file's path from the table."""
    table = open_table(file, [*CLASS_COLUMNS, *TEXT_COLUMNS, *IMAGE_COLUMNS])
    cure = "A table of queries has the columns class, and text or image."
    class_column = table.require(*CLASS_COLUMNS, cure=cure)
    text_column, image_column = table.find(*TEXT_COLUMNS), table.find(*IMAGE_COLUMNS[:-1])
    if not text_column:  # beside texts, a column called id only numbers them
        image_column = table.require("image", "text", *IMAGE_COLUMNS[1:], cure=cure)
    rows = list(table.sound_rows([class_column, text_column, image_column]))
    if not rows:
        raise UserError(f"{file} holds no queries. {cure}")
    for row in rows:
        if not row.text(class_column) or not (row.text(text_column) or row.text(image_column)):
            raise UserError(
                f"{file}, line {row.number}: a query needs a class, and a text or an image. Mend that line."
            )

    samples = {name: number for number, name in enumerate(dataset.index["id"].to_pylist())} if image_column else {}
    queries = []
    for row, class_id in zip(rows, find_classes(dataset, [row.text(class_column) for row in rows]), strict=True):
        if text := row.text(text_column):
            queries.append(PrecisionQuery(class_id, text=text))
        if (name := row.text(image_column)) in samples:
            queries.append(PrecisionQuery(class_id, image=dataset.read(samples[name]).images[0], row=samples[name]))
        elif name:
            queries.append(PrecisionQuery(class_id, image=_query_image(file, row.number, name, dataset)))
    return queries


def _query_image(table: Location, line: int, name: str, dataset: DataSet) -> bytes:
    """The file as the data set would hold it, so that queries and gallery differ in nothing but their content."""
    file = Location(name) if name.startswith("/") or "://" in name else table.parent / name
    try:
        return to_jpeg(read_file(file), size=dataset.manifest["settings"]["size"], dicom=dataset.dicom)
    except BadImage as fault:
        raise UserError(
            f"{table}, line {line}: {name!r} is not the id of a sample, and {file} cannot be used ({fault}). "
            "Give an id from index.parquet, or a path from the table's folder."
        ) from None


def _own_queries(dataset: DataSet) -> list[PrecisionQuery]:
    if not (own := dataset.queries()):
        raise Unsupported(
            f"{dataset.location} has no queries of its own. "
            "Give --queries TABLE, with the columns class, and text or image."
        )
    ids = find_classes(dataset, [query.class_id for query in own])
    return [PrecisionQuery(name, query.text or "", query.image or b"") for name, query in zip(ids, own, strict=True)]
