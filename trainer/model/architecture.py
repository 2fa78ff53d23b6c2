"""All that is needed to rebuild a model without its source: the content of a model folder's config.json."""

from dataclasses import dataclass, field
from typing import Any

from trainer.model.preprocess import Preprocess


@dataclass(frozen=True)
class TowerSpec:
    library: str  # a key of IMAGE_TOWERS or TEXT_TOWERS
    name: str
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Architecture:
    image: TowerSpec
    text: TowerSpec
    head: str
    dim: int
    text_pooling: str
    max_tokens: int
    preprocess: Preprocess

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Architecture":
        parts: dict[str, Any] = {
            "image": TowerSpec(**stored["image"]),
            "text": TowerSpec(**stored["text"]),
            "preprocess": Preprocess(**stored["preprocess"]),
        }
        return cls(**stored | parts)
