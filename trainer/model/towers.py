"""The encoders, as the dual encoder sees them.

An image tower maps normalised pixels [N, 3, H, W] to [N, width]. A text tower maps (ids, mask), both [N, L], to
[N, L, width], or to [N, width] if it pools by itself. Either may have `lower_layers(count)`, which names the
parameters to freeze, and `set_grad_checkpointing()`.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from infra import plugins
from infra.errors import UserError
from trainer.model.architecture import TowerSpec
from trainer.model.tokens import Tokens, attention_bias

# These take a mask for each pair of tokens, and explicit positions, so several texts can share a row.
CAUSAL_TYPES = ("clip_text_model", "gpt2")
PACKING_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta", *CAUSAL_TYPES)
NOT_ARCHITECTURE = (
    "_name_or_path",
    "architectures",
    "dtype",
    "id2label",
    "label2id",
    "model_type",
    "transformers_version",
)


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
        stem, *layers = group_parameters(self.encoder, matcher).values()
        _check_count("model.frozen_image_layers", count, len(layers))
        for group in (stem, *layers[:count]):
            yield from map(self.encoder.get_parameter, group)

    def set_grad_checkpointing(self) -> None:
        self.encoder.set_grad_checkpointing()


class TransformersTower(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        if "add_pooling_layer" in inspect.signature(type(model)).parameters:
            model.pooler = None  # we pool for ourselves
        model.config.use_cache = False
        self.packs = (
            model.config.model_type in PACKING_TYPES
            and not getattr(model.config, "is_decoder", False)
            and model.config._attn_implementation in ("sdpa", "eager")  # it has no public name. Flash takes no mask.
        )
        self.encoder = model.get_encoder() if model.config.is_encoder_decoder else model
        # RoBERTa and its kin count positions from the one after their padding token's number.
        positions = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
        padding = getattr(positions, "padding_idx", None)
        self.first_position = 0 if padding is None else padding + 1
        self.context = max(getattr(model.config, "max_position_embeddings", 0) - self.first_position, 0) or None

    @classmethod
    def from_config(cls, model_type: str, options: dict[str, Any]) -> "TransformersTower":
        from transformers import AutoConfig, AutoModel

        return cls(AutoModel.from_config(AutoConfig.for_model(model_type, **options), dtype=torch.float32))

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "attention_mask": mask.long()}
        if self.packs:  # or RoBERTa would skip the position of a "<pad>" in the text, here but not when packed
            inputs["position_ids"] = torch.arange(ids.shape[1], device=ids.device)[None] + self.first_position
        return self.encoder(**inputs).last_hidden_state

    def forward_packed(self, tokens: Tokens) -> Tensor:
        """What `forward` gives, computed on the packed rows, where each token attends only to its own text."""
        width = tokens.ids.shape[1]
        place = tokens.source.clamp(min=0)
        states = self.encoder(
            input_ids=tokens.ids.flatten()[place],
            attention_mask=attention_bias(tokens, causal=self.encoder.config.model_type in CAUSAL_TYPES),
            position_ids=place % width + self.first_position,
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
        try:
            self.encoder.activation_checkpointing_enable({"use_reentrant": False})
        except ValueError as error:
            raise UserError(f"{error} Set activation_checkpointing to false, and use micro_batch.") from None
        self.encoder.disable_input_require_grads()  # or a graph would be built through the frozen layers


def describe(config: Any) -> TowerSpec:
    """The tower that a transformers configuration stands for."""
    options = {key: value for key, value in config.to_dict().items() if key not in NOT_ARCHITECTURE}
    return TowerSpec("transformers", config.model_type, options)


def _check_count(key: str, count: int, depth: int) -> None:
    if count > depth:
        raise UserError(f"{key} is {count}, but the encoder has {depth} layers. Lower it.")


def _plugin(name: str, options: dict[str, Any]) -> nn.Module:
    return plugins.find(name, options)(**options)


Builders = dict[str, Callable[[str, dict[str, Any]], nn.Module]]
IMAGE_TOWERS: Builders = {"timm": TimmTower, "python": _plugin}
TEXT_TOWERS: Builders = {"transformers": TransformersTower.from_config, "python": _plugin}


def rebuild(tower: TowerSpec, builders: Builders) -> nn.Module:
    """The tower's architecture, with no download, ready for its stored weights."""
    if tower.library not in builders:
        raise UserError(f"The model has a tower from {tower.library!r}, which this release lacks. Upgrade unireco.")
    return builders[tower.library](tower.name, tower.options)
