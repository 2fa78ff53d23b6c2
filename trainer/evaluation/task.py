"""What the tasks share: the samples that they score, and the shape of a task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch import Tensor

from infra.errors import UserError
from infra.storage import Location
from pipeline.dataset.reader import SPLITS, DataSet
from trainer.data.features import FeatureCache
from trainer.evaluation.scores import Scores


class Unsupported(UserError):
    """The data cannot support this task."""


@dataclass
class Split:
    """Some samples of a data set. Tasks ask for the features of them all, so that they share one entry of the cache."""

    dataset: DataSet
    name: str
    rows: np.ndarray

    @classmethod
    def of(cls, dataset: DataSet, name: str, cure: str = "Choose one with --split.") -> Self:
        rows = dataset.rows(name)
        if not len(rows):
            present = " and ".join(split for split in SPLITS if dataset.manifest["samples"][split])
            raise Unsupported(f"{dataset.location} has no {name} split, only {present}. {cure}")
        return cls(dataset, name, rows)

    def __str__(self) -> str:
        return f"{self.dataset.location} ({self.name})"

    def column(self, name: str) -> list[Any]:
        return self.dataset.index[name].take(self.rows).to_pylist()

    def groups(self, places: np.ndarray) -> list[str]:
        return self.dataset.index["group"].take(self.rows[places]).to_pylist()

    @cached_property
    def texts(self) -> list[list[str]]:
        self.dataset.prefetch(self.rows)
        return [self.dataset.read(row).texts for row in self.rows]


class Task(ABC):
    """Making a task checks that the data supports it, and needs no model. So a mistake is refused at once."""

    def __init__(self, split: Split, places: np.ndarray) -> None:
        self.split = split
        self.places = places  # of the samples that count, within the split

    def drop_texts(self) -> None:
        """Make do with a model that has no text encoder."""
        raise Unsupported(
            "This task needs a text encoder, and MODEL names a bare image backbone. "
            "Give a model folder, or choose probe, finetune, precision or similarity."
        )

    def groups(self) -> set[str]:
        """The patients whom the score depends on."""
        return set(self.split.groups(self.places))

    @abstractmethod
    def protocol(self) -> dict[str, Any]:
        """All that decides the score, besides the model and the data."""

    @abstractmethod
    def run(self, features: FeatureCache) -> Scores: ...

    def draw(self, results: dict[str, Any], out: Location) -> None:  # noqa: B027 (most tasks draw nothing)
        """Write any figures."""


class FrozenTask(Task):
    """A task that trains nothing, and so can validate a run. `names` are its main metrics."""

    names: list[str]

    def run(self, features: FeatureCache) -> Scores:
        return self.score(features, features.images(self.split.dataset, self.split.rows))

    @abstractmethod
    def score(self, features: FeatureCache, images: Tensor) -> Scores:
        """`images` are the features of the whole split."""
