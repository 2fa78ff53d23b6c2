"""Histograms of text-image and image-image cosines, positives and negatives apart."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from infra import page
from pipeline.dataset.reader import DataSet
from trainer.data.prompts import prompts_for
from trainer.evaluation.labels import find_classes
from trainer.evaluation.reports import charts
from trainer.evaluation.reports.predictions import MISTAKES_SHOWN, Mistake, Predictions, Worst
from trainer.evaluation.scores import Measure, Scores, percent, prefixed
from trainer.evaluation.task import Split, Task, Unsupported
from trainer.model.prompts import prompt

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from scipy import sparse
    from torch import Tensor

    from trainer.encoding.features import FeatureCache
    from trainer.evaluation.saved_work import SavedWork

BINS = 100
MEANS = ("positive_mean", "negative_mean", "negative_below_zero")
TITLES = {"text_to_image": "Text and image", "image_to_image": "Image and image"}
COLOURS = {"positive": "#0072b2", "negative": "#d55e00"}

Tags = Sequence[Sequence[str]]  # two items are a positive pair if they share a tag
Histograms = dict[str, dict[str, list[int]]]  # by a key of TITLES, then of COLOURS: counts in BINS bins from -1 to 1


@dataclass
class Similarity(Task):
    """Histograms of text-image and image-image cosines, positives and negatives apart.

    Args:
        prompts: For a data set without texts: photo, chest, or a file with a template a line. Default: as for
            zero-shot.
    """

    NAME = "similarity"
    takes_backbone = True

    prompts: str | None = None

    def __post_init__(self) -> None:
        split, prompts = self.split, self.prompts
        dataset, labels = split.dataset, split.column("classes")
        has_texts, has_classes = np.array(split.column("texts")) > 0, np.array([bool(own) for own in labels])
        self.places = np.flatnonzero(has_texts if has_texts.any() else has_classes)
        if len(self.places) < 2:
            raise Unsupported(f"{split} needs two samples with texts or with classes. Choose another --split.")
        classes = [labels[place] or [] for place in self.places]
        self.rules: dict[str, Any] = {}

        self.image_tags: Tags = classes if any(classes) else [[group] for group in split.groups(self.places)]
        self.rules["image_to_image"] = f"positive if they share a {'class' if any(classes) else 'group'}"

        # Each text with its tag, and each image's tags.
        queries = [query for query in dataset.queries() if query.text]
        self.own_tags: Tags = classes
        if has_texts.any():
            self.own_tags = [split.texts[place] for place in self.places]
            self.texts = [(text, text) for text in sorted(set().union(*self.own_tags))]
            self.rules["text_to_image"] = "the samples' distinct texts; positive if the sample has that text"
        elif queries and prompts is None:
            ids = find_classes(dataset, [query.class_id for query in queries])
            self.texts = [(str(query.text), class_id) for query, class_id in zip(queries, ids, strict=True)]
            self.rules["text_to_image"] = "the data set's queries; positive if the sample has the query's class"
        else:
            self._make_prompts(None)
            self.rules["text_to_image"] = "every class's prompts; positive if the sample has that class"
        if has_texts.any() and prompts is not None:
            raise Unsupported(f"{split} has texts of its own, so no prompts are used. Drop --prompts.")

    def use_prompts(self, own: list[str] | None) -> None:
        if "prompts" in self.rules:
            self._make_prompts(own)

    def _make_prompts(self, own: list[str] | None) -> None:
        dataset = self.split.dataset
        used = self.rules["prompts"] = sorted(prompts_for(dataset, self.prompts, own).templates)
        self.texts = [(prompt(line, names[:1]), name) for name, names in dataset.classes.items() for line in used]

    def drop_texts(self) -> None:
        self.texts, self.rules = [], {"image_to_image": self.rules["image_to_image"]}

    def describe(self) -> dict[str, Any]:
        return {"pairs": self.rules, "bins": f"{BINS} of equal width from -1 to 1", "means": "100 times the cosine"}

    def file_contents(self) -> dict[str, Any]:
        return {"prompts": self.rules.get("prompts")}

    def run(self, cache: FeatureCache, saved: SavedWork) -> Scores:
        from trainer.evaluation.ranking import exact

        images = exact(self.split.vectors(cache.model, self.split.encode(cache))[self.places])
        counts, sums = {}, {}
        if self.texts:
            texts = exact(cache.text_embeddings([text for text, _ in self.texts]))
            compared = compare(images, self.own_tags, texts, [[tag] for _, tag in self.texts])
            counts["text_to_image"], sums["text_to_image"] = compared
        counts["image_to_image"], sums["image_to_image"] = compare(images, self.image_tags, images, self.image_tags)
        measure = prefixed({way: means(own) for way, own in sums.items()})
        cosines = [f"{way}/{name}" for way in sums for name in ("positive_mean", "negative_mean")]
        return Scores(self.split.groups(self.places), measure, {"histograms": counts}, sums, cosines)

    def predictions(self, cache: FeatureCache, scores: Scores) -> Predictions:
        from trainer.evaluation.folder import HISTOGRAMS

        samples = self.split.part(self.places)
        with np.errstate(invalid="ignore"):  # a sample may have no pair of a kind
            columns = {
                f"{way}/{name}": own
                for way, (totals, pairs) in scores.items.items()
                for name, own in zip(MEANS, 100 * totals / pairs, strict=True)
            }
        table = np.stack(list(columns.values()), 1)
        rows = [
            [name, *("" if math.isnan(value) else value for value in own)]
            for name, own in zip(samples.column("id"), table.tolist(), strict=True)
        ]
        worst = [
            Mistake(int(samples.rows[at]), [f"Mean cosine {table[at, 0] / 100:.3f}"])
            for at in np.argsort(table[:, 0], kind="stable")[:MISTAKES_SHOWN]
            if not math.isnan(table[at, 0])
        ]
        named = {f"{samples.dataset.name} ({samples.name})": scores.details["histograms"]}
        sections = [page.tag("h2", "Histograms"), plots(named)]
        mistakes = {"The samples farthest from their positives": Worst(worst, len(rows), "samples")}
        return Predictions(["id", *columns], rows, mistakes, sections, files={HISTOGRAMS: charts.png(figure(named))})


def histograms(cache: FeatureCache, dataset: DataSet, rows: np.ndarray) -> Histograms:
    """The histograms of some samples, as plain lists."""
    from trainer.evaluation.saved_work import SavedWork

    return Similarity(Split(dataset, "the chosen samples", rows)).run(cache, SavedWork()).details["histograms"]


def plots(named: Mapping[str, Histograms]) -> page.Html:
    """The panels of `figure`, for a page."""
    panels = (figure({name: {way: own[way]}}) for way in TITLES for name, own in named.items() if way in own)
    return charts.plots(panels, "Histograms of the cosines of positive and negative pairs")


def figure(named: Mapping[str, Histograms]) -> Figure:
    """A row of panels for each of the named results. Positives and negatives each have an area of one."""
    from matplotlib.figure import Figure

    ways = [way for way in TITLES if any(way in own for own in named.values())]
    drawing = Figure(figsize=(4.2 * len(ways), 2.9 * len(named)), dpi=170, layout="constrained")
    edges = np.linspace(-1, 1, BINS + 1)
    for (name, own), panels in zip(named.items(), drawing.subplots(len(named), len(ways), squeeze=False), strict=True):
        for way, panel in zip(ways, panels, strict=True):
            for kind, counts in own.get(way, {}).items():
                if total := sum(counts):
                    density = np.array(counts) / total / np.diff(edges)
                    label = f"{total:,} {kind} pairs"
                    panel.stairs(density, edges, fill=True, alpha=0.6, color=COLOURS[kind], label=label)
            panel.axvline(0, color="grey", linewidth=0.6)
            panel.set(xlim=(-1, 1), xticks=np.linspace(-1, 1, 5), xlabel="cosine", ylabel="density")
            panel.set_title(f"{TITLES[way]}: {name}", fontsize=10, parse_math=False)
            panel.spines[["top", "right"]].set_visible(False)
            if way in own:
                panel.legend(frameon=False, fontsize=8, loc="upper left")
    return drawing


def compare(images: Tensor, tags: Tags, others: Tensor, other_tags: Tags) -> tuple[dict[str, list[int]], np.ndarray]:
    """Count the cosines of `exact` vectors. If `others` is `images`, each pair of two of them counts once.

    Returns:
        The histograms of the positive and the negative pairs, and [2, MEANS, images]: each image's sums, and the
        number of pairs in each.
    """
    import torch

    from trainer.evaluation.ranking import tiles

    left, right = _incidence(tags, other_tags)
    counts = torch.zeros(3 * BINS, dtype=torch.long)  # negatives, positives, and each image with itself
    sums = torch.zeros(2, 3, len(images), dtype=torch.float64)
    for rows, cosines in tiles(images, others):
        kinds = torch.from_numpy((left[rows] @ right.T).toarray()).to(torch.int16)
        if others is images:
            kinds.diagonal(rows.start).fill_(2)
        bins = ((cosines + 1) * (BINS / 2)).to(torch.int16).clamp_(0, BINS - 1)
        counts += (bins + BINS * kinds).flatten().bincount(minlength=3 * BINS)
        negative, positive = kinds == 0, kinds == 1
        parts = [cosines.where(positive, 0), cosines.where(negative, 0), negative & (cosines < 0)]
        sums[0, :, rows] = torch.stack([part.sum(1).double() for part in parts])
        sums[1, :, rows] = torch.stack([part.sum(1).double() for part in (positive, negative, negative)])

    negatives, positives, _ = (counts // (2 if others is images else 1)).view(3, BINS).tolist()
    return {"positive": positives, "negative": negatives}, sums.numpy()


def means(sums: np.ndarray) -> Measure:
    """The means of the sums that `compare` gave, as a measure over the images."""
    return lambda weights: dict(zip(MEANS, map(percent, *(sums @ weights)), strict=True))


def _incidence(*sides: Tags) -> list[sparse.csr_array]:
    """For each side, a matrix with a row for each item and a column for each tag."""
    from scipy import sparse

    numbers = {tag: number for number, tag in enumerate({tag for side in sides for own in side for tag in own})}
    matrices = []
    for side in sides:
        columns = [numbers[tag] for own in side for tag in own]
        starts = np.cumsum([0, *map(len, side)])
        matrices.append(sparse.csr_array((np.ones(len(columns), bool), columns, starts), (len(side), len(numbers))))
    return matrices
