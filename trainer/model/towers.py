"""The encoders, as the dual encoder sees them.

An image tower maps normalised pixels [N, 3, H, W] to [N, width]. A text tower maps (ids, mask), both [N, L], to
[N, L, width]. Either may have `lower_layers(count)`, which names the parameters to freeze, and
`set_grad_checkpointing()`.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from infra.errors import UserError
from trainer import plugins
from trainer.model.blueprint import Tower
from trainer.model.tokens import Tokens

# These take a mask for each pair of tokens, and explicit positions that start at the given number.
FIRST_POSITION = {"bert": 0, "distilbert": 0, "roberta": 2, "xlm-roberta": 2}


class TimmTower(nn.Module):
    def __init__(self, name: str, options: dict[str, Any], pretrained: bool = False) -> None:
        import timm

        super().__init__()
        self.encoder = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.encoder(pixels)

    def lower_layers(self, count: int) -> Iterator[nn.Parameter]:
        from timm.models import group_parameters

        matcher = self.encoder.group_matcher(coarse=True)
        stem, *layers = group_parameters(self.encoder, matcher, output_values=True).values()
        _check_count("model.frozen_image_layers", count, len(layers))
        for group in (stem, *layers[:count]):
            yield from group

    def set_grad_checkpointing(self) -> None:
        self.encoder.set_grad_checkpointing()


class TransformersTower(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        if "add_pooling_layer" in inspect.signature(type(model)).parameters:
            model.pooler = None  # we pool for ourselves
        model.config.use_cache = False
        self.packs = model.config.model_type in FIRST_POSITION and not getattr(model.config, "is_decoder", False)
        self.encoder = model.get_encoder() if model.config.is_encoder_decoder else model

    @classmethod
    def from_config(cls, model_type: str, options: dict[str, Any]) -> "TransformersTower":
        from transformers import AutoConfig, AutoModel

        return cls(AutoModel.from_config(AutoConfig.for_model(model_type, **options), dtype=torch.float32))

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.encoder(input_ids=ids, attention_mask=mask.long()).last_hidden_state

    def forward_packed(self, tokens: Tokens) -> Tensor:
        """What `forward` gives, computed on the packed rows, where each token attends only to its own text."""
        width = tokens.ids.shape[1]
        text, place = tokens.source // width, tokens.source.clamp(min=0)
        states = self.encoder(
            input_ids=tokens.ids.flatten()[place],
            attention_mask=text[:, None, :, None] == text[:, None, None, :],
            position_ids=place % width + FIRST_POSITION[self.encoder.config.model_type],
        ).last_hidden_state
        return states.flatten(0, 1).index_select(0, tokens.target.flatten()).unflatten(0, tokens.target.shape)

    def lower_layers(self, count: int) -> Iterator[nn.Parameter]:
        depth = self.encoder.config.num_hidden_layers
        _check_count("model.frozen_text_layers", count, depth)
        stacks = (module for module in self.modules() if isinstance(module, nn.ModuleList) and len(module) == depth)
        if (layers := next(stacks, None)) is None:
            raise UserError("This text encoder has no plain stack of layers. Set model.frozen_text_layers to 0.")
        # All that is registered before the first layer is the embeddings.
        first = next(layers.parameters())
        for parameter in self.parameters():
            if parameter is first:
                break
            yield parameter
        yield from layers[:count].parameters()

    def set_grad_checkpointing(self) -> None:
        self.encoder.gradient_checkpointing_enable({"use_reentrant": False})
        self.encoder.disable_input_require_grads()  # or a graph would be built through the frozen layers


def _check_count(key: str, count: int, depth: int) -> None:
    if count > depth:
        raise UserError(f"{key} is {count}, but the encoder has {depth} layers. Lower it.")


def _plugin(name: str, options: dict[str, Any]) -> nn.Module:
    return plugins.find(name, options)(**options)


Builders = dict[str, Callable[[str, dict[str, Any]], nn.Module]]
IMAGE_TOWERS: Builders = {"timm": TimmTower, "python": _plugin}
TEXT_TOWERS: Builders = {"transformers": TransformersTower.from_config, "python": _plugin}


def rebuild(tower: Tower, builders: Builders) -> nn.Module:
    """The tower's architecture, with no download, ready for its stored weights."""
    if tower.library not in builders:
        raise UserError(f"The model has a tower from {tower.library!r}, which this release lacks. Upgrade unireco.")
    return builders[tower.library](tower.name, tower.options)
