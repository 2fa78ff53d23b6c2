"""The base class of the evaluation tasks, and the samples that they score."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np

from infra.errors import UserError
from pipeline.dataset.reader import SPLITS, DataSet
from trainer.evaluation.reports.predictions import Predictions
from trainer.evaluation.scores import Measure, Scores

if TYPE_CHECKING:
    from torch import Tensor

    from trainer.encoding.features import FeatureCache
    from trainer.evaluation.saved_work import SavedWork
    from trainer.model.dual_encoder import DualEncoder

Views = Literal["first", "all"]
TextUnit = Literal["auto", "each", "whole"]
Space = Literal["backbone", "embedding"]
SPACES = {"backbone": "the image backbone's output, before the head", "embedding": "the shared space, after the head"}
ROWS_AT_ONCE = 1024  # evaluate and predict both pass these to the head at once, so that they round alike


class Unsupported(UserError):
    """The data cannot support this task."""


@dataclass
class Split:
    """Some samples of a data set. A "place" is a sample's position among them, and a "row" its number in the set.

    Attributes:
        dataset: The data set.
        name: "train", "val", "test" or "all".
        rows: The samples' numbers.
        views: Whether a sample is seen by its first image, or by the mean of all its images.
    """

    dataset: DataSet
    name: str
    rows: np.ndarray
    views: Views = "first"

    @classmethod
    def of(cls, dataset: DataSet, name: str, cure: str = "Choose one with --split.", views: Views = "first") -> Self:
        """A whole split. Raises Unsupported, ending in `cure`, if it is empty."""
        rows = dataset.rows(name)
        if not len(rows):
            present = " and ".join(split for split in SPLITS if dataset.manifest["samples"][split])
            raise Unsupported(f"{dataset.location} has no {name} split, only {present}. {cure}")
        return cls(dataset, name, rows, views)

    def __str__(self) -> str:
        return f"{self.dataset.location} ({self.name})"

    def part(self, places: np.ndarray | slice) -> Self:
        return replace(self, rows=self.rows[places])

    def column(self, name: str) -> list[Any]:
        """A column of the data set's index, for these samples."""
        return self.dataset.take(name, self.rows).to_pylist()

    def groups(self, places: np.ndarray) -> list[str]:
        return self.part(places).column("group")

    def image_counts(self) -> np.ndarray:
        return np.array(self.dataset.take("images", self.rows))

    @cached_property
    def texts(self) -> list[list[str]]:
        return [texts for texts, _ in self._texts_and_kinds]

    def text_queries(self, unit: TextUnit) -> list[list[str]]:
        """Each sample's texts, one by one or joined into one. "auto" joins a report's sentences, and no captions.

        Joined texts that differ only in letter case or spacing all get one of their spellings.
        """
        reports = unit == "auto" and any(is_report for _, is_report in self._texts_and_kinds)
        joined = {
            place: " ".join(texts)
            for place, (texts, is_report) in enumerate(self._texts_and_kinds)
            if texts and (unit == "whole" or (reports and (is_report or len(texts) == 1)))
        }
        spellings = {_folded(text): text for text in sorted(joined.values())}
        return [[spellings[_folded(joined[at])]] if at in joined else own for at, own in enumerate(self.texts)]

    @cached_property
    def _texts_and_kinds(self) -> list[tuple[list[str], bool]]:
        self.dataset.prefetch(self.rows)
        return [(sample.texts, sample.is_report) for sample in map(self.dataset.read, self.rows)]

    def encode(self, cache: FeatureCache) -> Tensor:
        """The image tower's output, with a row for each image that `views` takes."""
        return cache.images(self.dataset, self.rows, every=self.views == "all")

    def embed(self, cache: FeatureCache, space: Space = "embedding") -> Tensor:
        """`encode` and `vectors` in one step."""
        return self.vectors(cache.model, self.encode(cache), space)

    def vectors(self, model: DualEncoder, images: Tensor, space: Space = "embedding") -> Tensor:
        """A row for each sample, from what `encode` gave. In the space "embedding" each has a norm of one."""
        import torch

        from trainer.losses import normalize

        vectors = in_space(model, images, space)
        if self.views == "first":
            return vectors
        counts = self.image_counts()
        sums = torch.from_numpy(np.add.reduceat(vectors.numpy(), np.cumsum(counts) - counts))
        return normalize(sums) if space == "embedding" else sums / torch.tensor(counts)[:, None]


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def in_space(model: DualEncoder, images: Tensor, space: Space) -> Tensor:
    """The image tower's outputs as they are, or as unit embeddings."""
    import torch

    if space == "backbone":
        return images
    return torch.cat([model.project(model.image_head, part) for part in images.split(ROWS_AT_ONCE)])


@dataclass
class Task(ABC):
    """One way to score a model. Its fields after `split` are its flags, and its docstring's Args are their help.

    `__post_init__` checks that the data supports the task, and sets `places`: the samples of the split that are
    scored. It needs no model, so a mistake is refused before one is loaded.
    """

    NAME: ClassVar[str]  # the word after `unireco evaluate`
    takes_backbone: ClassVar[bool] = False  # MODEL may be a bare image backbone

    split: Split

    @abstractmethod
    def __post_init__(self) -> None:
        self.places: np.ndarray

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The protocol: how the score is computed, for the reader of the results."""

    def file_contents(self) -> dict[str, Any]:
        """For each flag that names a file, the file's content or a digest of it. Stored results are known by these."""
        return {}

    @abstractmethod
    def run(self, cache: FeatureCache, saved: SavedWork) -> Scores:
        """Score the model of `cache`. A task that trains keeps its progress in `saved`."""

    @abstractmethod
    def predictions(self, cache: FeatureCache, scores: Scores) -> Predictions:
        """Each sample's scores and the worst errors, from what `run` returned."""

    def use_prompts(self, own: list[str] | None) -> None:  # noqa: B027 (not every task has prompts)
        """Take the model's own prompts, unless the user has chosen others."""

    def drop_texts(self) -> None:  # noqa: B027 (not every task has texts to drop)
        """Leave out what needs a text encoder, since MODEL is a bare backbone."""

    def groups(self) -> set[str]:
        """The groups (patients) that the score depends on."""
        return set(self.split.groups(self.places))

    def main_metrics(self) -> list[str]:
        """The few metrics that stand for the whole task, if any do."""
        return []

    def chance(self) -> dict[str, float]:
        """What random scores would give, by metric."""
        return {}

    def blind_guess(self) -> Measure:
        """The metrics of the best guess that ignores the pictures. A model can learn that much from shuffled labels."""
        levels = self.chance()
        return lambda weights: levels

    def positives(self) -> dict[str, float | list[int]]:
        """How many right answers each metric rests on. For a mean over classes, the fewest and the most."""
        return {}

    def sample_sizes(self) -> dict[str, list[float]]:
        """For each metric that rests on only some of the scored groups, their effective number.

        A mean has a number for each of its terms. They keep an interval wide where the data is thin.
        """
        return {}

    def left_out(self) -> set[str]:
        """The metrics that no mean includes. A long table omits them."""
        return set()

    def notes(self, results: dict[str, Any]) -> list[str]:
        """What a reader of the table needs to know, given the content of results.json."""
        return []

    def warnings(self) -> list[str]:
        """Why the scores may mislead."""
        return []


@dataclass
class FrozenTask(Task):
    """A task that trains nothing, and so can validate a run."""

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """Its main metrics, which validation logs."""

    @abstractmethod
    def score(self, cache: FeatureCache, images: Tensor) -> Scores:
        """Score the model of `cache`. `images` is `split.encode(cache)`, which several tasks can share."""

    def main_metrics(self) -> list[str]:
        return self.names[-1:]

    def by_sample(self, cache: FeatureCache, images: Tensor) -> Scores:
        """`score`, for a task whose items are the split's samples. Any other makes them so here."""
        return self.score(cache, images)

    def run(self, cache: FeatureCache, saved: SavedWork) -> Scores:
        return self.score(cache, self.split.encode(cache))
