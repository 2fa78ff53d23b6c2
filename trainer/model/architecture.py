"""What a model folder's config.json holds: all that is needed to rebuild a model without its source."""

import math
from dataclasses import dataclass, field
from typing import Any

from trainer.model.preprocess import Preprocess


@dataclass(frozen=True)
class TowerSpec:
    """One encoder: the library that builds it, its name there, and the arguments that give it its shape."""

    library: str  # a key of IMAGE_TOWERS or TEXT_TOWERS
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    grid: int | None = None  # model.image_grid
    dense: dict[str, Any] | None = None  # the arguments of `pooling.Dense`, for a text encoder that ends in one
    margin: float = 0.0  # model.grid_margin


@dataclass(frozen=True)
class Architecture:
    """The shape of a dual encoder, and how it takes its inputs. The fields mean what the keys of those names do."""

    image: TowerSpec
    text: TowerSpec
    head: str
    dim: int
    text_pooling: str
    max_tokens: int
    preprocess: Preprocess
    # If set, that side's head is open_clip's instead: two layers with a GELU of this width between them.
    image_hidden: int | None = None
    text_hidden: int | None = None
    text_landmarks: int | None = None  # model.cca_landmarks

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Architecture":
        parts: dict[str, Any] = {
            "image": TowerSpec(**stored["image"]),
            "text": TowerSpec(**stored["text"]),
            "preprocess": Preprocess(**stored["preprocess"]),
        }
        return cls(**stored | parts)


@dataclass(frozen=True)
class Defaults:
    """What a model brings to those who use it or start a run from it. None of it is part of its fingerprint.

    Args:
        tau: The temperature that it was trained to, if that is known.
        bias: Its bias, if it was trained with the sigmoid loss.
        prompts: The templates that its classes are scored with.
        classes: The name in the prompts of each class of its data, by the class's id.
        revisions: The commit of each repository on the model hub that it was made from.
        attributes: The ids of each attribute's classes, by its name, if its data has attributes.
    """

    tau: float | None = None
    bias: float | None = None
    prompts: list[str] | None = None
    classes: dict[str, str] = field(default_factory=dict)
    revisions: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of_logits(cls, log_scale: float, bias: float | None) -> "Defaults":
        """From a checkpoint's `logit_scale`, which is the logarithm of 1 / τ, and its `logit_bias`."""
        return cls(float(f"{math.exp(-log_scale):.5g}"), None if bias is None else round(bias, 4))
