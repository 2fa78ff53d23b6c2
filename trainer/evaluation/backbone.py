"""The model to score: a dual encoder, or a bare image backbone as a baseline."""

from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor, nn

from infra.errors import UserError
from infra.storage import Location
from trainer.config import InputsConfig, ModelConfig
from trainer.model.architecture import Architecture, TowerSpec
from trainer.model.build import image_tower, open_model
from trainer.model.devices import choose_device
from trainer.model.dual_encoder import DualEncoder

OPTIONS = ("image_size", "resize", "pretrained")


class Backbone(DualEncoder):
    """A timm model with no head and no text encoder: its embeddings are its features."""

    def __init__(self, name: str, pretrained: bool = True, **inputs: Any) -> None:
        shown = InputsConfig(**inputs)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # random weights are a baseline too, and must be the same each time
            tower, module, preprocess = image_tower(ModelConfig(image=name, pretrained=pretrained), shown)
            architecture = Architecture(tower, TowerSpec("none", ""), "linear", 1, "mean", shown.max_tokens, preprocess)
            super().__init__(architecture, module, nn.Identity(), Tokenizer(WordLevel()))
        self.image_head = nn.Identity()

    def features_of_texts(self, texts: Sequence[str]) -> Tensor:
        return torch.zeros(len(texts), 1)


def is_backbone(name: str) -> bool:
    if "://" in name or Location(name).exists():
        return False
    import timm

    return timm.is_model(name.removeprefix("timm/"))


def open_any(name: str, trust_code: bool, options: dict[str, Any]) -> DualEncoder:
    if is_backbone(name):
        model: DualEncoder = Backbone(name, **options)
    elif options:
        raise UserError(f"--{next(iter(options))} is for a bare backbone, and {name} is not a timm name. Drop it.")
    else:
        model = open_model(name, trust_code=trust_code)
    return model.to(choose_device()).eval()
