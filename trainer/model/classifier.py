"""A linear classifier on a model's image vectors, and the calibration that turns its scores into probabilities."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from infra.errors import UserError
from pipeline.formats.attributes import value_of

if TYPE_CHECKING:
    from torch import Tensor

# A matrix product rounds differently at different rows. Scores on this grid are equal for equal images.
GRID = 2.0**30
NO_ATTRIBUTE = ""  # the name of the group of classes that belong to no attribute


@dataclass(frozen=True)
class Calibration:
    """A class's logit is `slope * score + offset`.

    The classes of an attribute exclude each other: their probabilities are a softmax, and the likeliest is predicted.

    Attributes:
        slopes: One for each class.
        offsets: One for each class.
        thresholds: For each class, the probability from which it is predicted if it belongs to no attribute. With None,
            such classes exclude each other too.
        attributes: The positions of each attribute's classes, by its name.
    """

    slopes: list[float]
    offsets: list[float]
    thresholds: list[float] | None = None
    attributes: dict[str, list[int]] = field(default_factory=dict)

    @cached_property
    def groups(self) -> dict[str, list[int]]:
        """The attributes, and then any other classes as the group NO_ATTRIBUTE."""
        others = sorted(set(range(len(self.slopes))).difference(*self.attributes.values()))
        return self.attributes | {NO_ATTRIBUTE: others} if others else self.attributes

    @property
    def exclusive_groups(self) -> list[list[int]]:
        return list((self.groups if self.thresholds is None else self.attributes).values())

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        logits = scores * self.slopes + self.offsets
        probabilities = np.exp(-np.logaddexp(0, -logits))
        for group in self.exclusive_groups:
            own = logits.take(group, axis=1)
            powers = np.exp(own - own.max(1, keepdims=True))
            probabilities[:, group] = powers / powers.sum(1, keepdims=True)
        return probabilities

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Whether each class is predicted, [N, classes]. Classes that tie for first place are all named."""
        decided = probabilities >= (self.thresholds or 0)
        for group in self.exclusive_groups:
            decided[:, group] = probabilities[:, group] == probabilities[:, group].max(1, keepdims=True)
        return decided


@dataclass(frozen=True)
class Classifier:
    """Gives each image a score for each class.

    Attributes:
        classes: The classes' ids.
        space: Whether it reads the image backbone's output, or the unit embedding after the head.
        weight: [classes, width], on the CPU.
        bias: [classes], on the CPU.
        calibration: What turns its scores into probabilities and decisions, if that was fitted.
        tower: The weights of a fine-tuned image backbone, which replace the model's. Otherwise empty.
    """

    classes: list[str]
    space: Literal["backbone", "embedding"]
    weight: Tensor
    bias: Tensor
    calibration: Calibration | None = None
    tower: dict[str, Tensor] = field(default_factory=dict)

    def scores(self, vectors: Tensor) -> np.ndarray:
        """float64 [N, classes] for vectors [N, width]. Raises UserError if any is NaN or infinite."""
        scores = vectors.double() @ self.weight.double().T + self.bias.double()
        require_finite(scores)
        return np.round(scores.numpy() * GRID) / GRID

    @cached_property
    def tags(self) -> dict[str, dict[int, str]]:
        """The columns that name what is predicted. Each has the word for each of its classes, by their position."""
        tags = {}
        for name, group in self.calibration.groups.items() if self.calibration else ():
            if name == NO_ATTRIBUTE:
                tags["predicted"] = {at: self.classes[at] for at in group}
            else:
                tags[f"predicted_{name}"] = {at: value_of(self.classes[at]) for at in group}
        return tags

    def columns(self, *others: str) -> list[str]:
        """The header of a CSV of `rows`, with `others` at its end. A class never takes another column's name."""
        last = [*self.tags, *others]
        return ["id", *(f"{name} (class)" if name in ("id", *last) else name for name in self.classes), *last]

    def rows(self, ids: list[str], scores: np.ndarray) -> list[list[object]]:
        """For each id: itself and its scores or, with a calibration, its probabilities and the classes predicted."""
        if self.calibration is None:
            return [[name, *own] for name, own in zip(ids, scores.tolist(), strict=True)]
        probabilities = self.calibration.probabilities(scores)
        decided = map(self.tags_of, self.calibration.decide(probabilities))
        return [[name, *own, *tags] for name, own, tags in zip(ids, probabilities.tolist(), decided, strict=True)]

    def tags_of(self, chosen: np.ndarray) -> list[str]:
        """The classes where `chosen` is true, as a cell for each of `tags`."""
        places = np.flatnonzero(chosen).tolist()
        return ["|".join(words[at] for at in places if at in words) for words in self.tags.values()]

    def names_of(self, chosen: np.ndarray) -> str:
        """The classes where `chosen` is true, as one cell."""
        return "|".join(self.classes[number] for number in np.flatnonzero(chosen))


def require_finite(outputs: Tensor) -> None:
    """Raise UserError if any row of a model's outputs holds NaN or infinity."""
    if broken := int((~outputs.isfinite().all(1)).sum()):
        raise UserError(
            f"The model gives NaN or infinity for {broken:,} of {len(outputs):,} inputs, so it cannot be scored. "
            "Its training diverged or its weights are damaged: train again with a lower learning rate."
        )
