"""The towers: encoders of timm, of transformers or of the user, behind one interface.

An image tower maps normalised pixels [N, 3, H, W] to [N, width]. A text tower maps (ids, mask), both [N, L], to
[N, L, width], or to [N, width] if it pools by itself. Either may have `lower_layers(count)`, which names the
parameters to freeze, and `set_grad_checkpointing()`.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from infra import plugins
from infra.errors import UserError
from trainer.config.groups import MAX_GRID
from trainer.model import pretrained
from trainer.model.architecture import TowerSpec
from trainer.model.options import configuration
from trainer.model.pooling import Dense
from trainer.model.tokens import Tokens, attention_bias

# These take a mask for each pair of tokens, and explicit positions, so several texts can share a row.
CAUSAL_TYPES = ("clip_text_model", "gpt2")
PACKING_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta", *CAUSAL_TYPES)
# Their own linear probes read the class token beside the mean patch (Oquab et al. 2023, appendix B.3).
DINO_TYPES = ("dinov2", "dinov2_with_registers", "dinov3_vit")
RANDOM_FILLS = ("normal_", "uniform_", "kaiming_uniform_", "trunc_normal_")


class TimmTower(nn.Module):
    """A timm model without its classifier."""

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


class TransformersEncoder(nn.Module):
    """What the image and text towers of transformers share."""

    kind: str  # "image" or "text"
    encoder: Any

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """The tower with random weights."""
        # What AutoModel.from_config calls, once it has decided against the model's own code.
        return cls(pretrained.model_class(config)._from_config(config, dtype=torch.float32))

    def layers(self) -> nn.ModuleList | None:
        """The encoder's stack of layers or stages, if it has a plain one."""
        config = self.encoder.config
        depth = len(config.depths) if hasattr(config, "depths") else getattr(config, "num_hidden_layers", 0)
        stacks = (module for module in self.modules() if isinstance(module, nn.ModuleList) and len(module) == depth)
        return next(stacks, None)

    def lower_layers(self, count: int) -> Iterator[nn.Parameter]:
        key = f"model.frozen_{self.kind}_layers"
        if not (layers := self.layers()):
            raise UserError(f"This {self.kind} encoder has no plain stack of layers. Set {key} to 0.")
        _check_count(key, count, len(layers))
        # All that is registered before the first layer is the embeddings.
        first = next(layers.parameters())
        for parameter in self.parameters():
            if parameter is first:
                break
            yield parameter
        yield from layers[:count].parameters()

    def set_grad_checkpointing(self) -> None:
        # transformers renamed it during version 5, and warns of the old name.
        enable = getattr(self.encoder, "activation_checkpointing_enable", self.encoder.gradient_checkpointing_enable)
        try:
            enable({"use_reentrant": False})
        except ValueError as error:
            raise UserError(f"{error} Set activation_checkpointing to false, and use micro_batch.") from None
        if self.kind == "text":
            self.encoder.disable_input_require_grads()  # or a graph would be built through the frozen layers


class TransformersImageTower(TransformersEncoder):
    """A vision model of transformers.

    DINOv2 and its kin give their class token beside their mean patch. Other models give their own pooled output or,
    if they have none, their class token or else their mean patch. With a `grid`, any model gives the mean patch of
    each of its cells, which lie inside the `margin`.
    """

    kind = "image"
    grid: int | None = None
    margin = 0.0

    def __init__(self, model: Any) -> None:
        super().__init__()
        takes = inspect.signature(model.forward).parameters
        if "pixel_values" not in takes:
            raise UserError(f"A {model.config.model_type} model takes no pictures. Choose a vision model.")
        if hasattr(getattr(model, "pooler", None), "dense"):
            model.pooler = None  # ViT's extra layer, which its classifiers skip and most checkpoints lack
        if hasattr(model.config, "mask_ratio"):
            model.config.mask_ratio = 0.0  # a masked autoencoder would hide most patches
        for name, parameter in model.named_parameters():
            if name.endswith("mask_token"):
                parameter.requires_grad_(False)  # only pre-training uses it
        self.encoder = model
        self.has_class_token = any(name.endswith("cls_token") for name, _ in model.named_parameters())
        self.any_size = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}

    def forward(self, pixels: Tensor) -> Tensor:
        config, output = self.encoder.config, self.encoder(pixel_values=pixels, **self.any_size)
        states = output.last_hidden_state
        first_patch = self.has_class_token + getattr(config, "num_register_tokens", 0)
        if self.grid:
            if states.ndim == 3:
                side = math.isqrt(states.shape[1] - first_patch)
                states = states[:, -side * side :].mT.unflatten(2, (side, side))
            edge = round(self.margin * states.shape[2])
            return F.adaptive_avg_pool2d(F.pad(states, [-edge] * 4), self.grid).flatten(1)
        if config.model_type in DINO_TYPES:
            return torch.cat([states[:, 0], states[:, first_patch:].mean(1)], dim=1)
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        if states.ndim == 4:
            return states.mean((2, 3))
        return states[:, 0] if self.has_class_token else states.mean(1)


class SiglipTextTower(TransformersEncoder):
    """SigLIP's text encoder, with its projection.

    It was trained on texts padded to its whole context, with no mask, and it reads the last position. So the padding
    is part of the model, and is added here whatever the length of the batch.
    """

    kind = "text"

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder, self.context = model, model.config.max_position_embeddings

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        padding = self.encoder.config.pad_token_id
        ids = F.pad(ids.masked_fill(~mask, padding), (0, self.context - ids.shape[1]), value=padding)
        return self.encoder(input_ids=ids).pooler_output


class TransformersTower(TransformersEncoder):
    """A text encoder of transformers. If it `packs`, `forward_packed` spends next to nothing on padding."""

    kind = "text"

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
        self.dense: Dense | None = None
        # RoBERTa and its kin count positions from the one after their padding token's number.
        positions = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
        padding = getattr(positions, "padding_idx", None)
        self.first_position = 0 if padding is None else padding + 1
        self.context = max(getattr(model.config, "max_position_embeddings", 0) - self.first_position, 0) or None

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "attention_mask": mask.long()}
        if self.packs:  # or RoBERTa would skip the position of a "<pad>" in the text, here but not when packed
            inputs["position_ids"] = torch.arange(ids.shape[1], device=ids.device)[None] + self.first_position
        states = self.encoder(**inputs).last_hidden_state
        return self.dense(states, mask) if self.dense else states

    def forward_packed(self, tokens: Tokens) -> Tensor:
        """What `forward` gives, computed on the packed rows, where each token attends only to its own text."""
        width = tokens.ids.shape[1]
        place = tokens.source.clamp(min=0)
        states = self.encoder(
            input_ids=tokens.ids.flatten()[place],
            attention_mask=attention_bias(tokens, causal=self.encoder.config.model_type in CAUSAL_TYPES),
            position_ids=place % width + self.first_position,
        ).last_hidden_state
        states = states.flatten(0, 1).index_select(0, tokens.target.flatten()).unflatten(0, tokens.target.shape)
        return self.dense(states, tokens.mask) if self.dense else states


def check_patches(tower: nn.Module, size: int) -> None:
    """Refuse an image size that is not a whole number of the tower's patches, whose edge it would drop unseen."""
    if not isinstance(tower, TransformersImageTower):
        return
    patch = getattr(tower.encoder.config, "patch_size", None)
    patch = patch[0] if isinstance(patch, list | tuple) else patch
    if isinstance(patch, int) and size % patch and size != getattr(tower.encoder.config, "image_size", None):
        fitting = [str(side) for side in (size - size % patch, size - size % patch + patch) if side >= 16]
        raise UserError(
            f"The image encoder cuts pictures into patches of {patch} px, and {size} px is not a whole number of "
            f"them. Set inputs.image_size to {' or '.join(fitting)}."
        )


def _check_count(key: str, count: int, depth: int) -> None:
    if count > depth:
        raise UserError(f"{key} is {count}, but the encoder has {depth} layers. Lower it.")


def _plugin(name: str, options: dict[str, Any]) -> nn.Module:
    return plugins.find(name, options)(**options)


def _transformers_image(model_type: str, options: dict[str, Any]) -> nn.Module:
    return TransformersImageTower.from_config(configuration(model_type, options))


def _transformers_text(model_type: str, options: dict[str, Any]) -> nn.Module:
    return text_tower_class(model_type).from_config(configuration(model_type, options))


def text_tower_class(model_type: str) -> type[TransformersEncoder]:
    return SiglipTextTower if model_type == "siglip_text_model" else TransformersTower


Builders = dict[str, Callable[[str, dict[str, Any]], nn.Module]]
IMAGE_TOWERS: Builders = {"timm": TimmTower, "transformers": _transformers_image, "python": _plugin}
TEXT_TOWERS: Builders = {"transformers": _transformers_text, "python": _plugin}


def rebuild(tower: TowerSpec, builders: Builders) -> nn.Module:
    """The tower with random weights and no download. `builders` is IMAGE_TOWERS or TEXT_TOWERS."""
    if tower.library not in builders:
        raise UserError(f"The model has a tower from {tower.library!r}, which this release lacks. Upgrade unireco.")
    module = builders[tower.library](tower.name, tower.options)
    if tower.dense:
        module.dense = Dense(**tower.dense)
    return with_grid(module, tower)


class ZeroWeights(TorchFunctionMode):
    """Around `rebuild`, when stored weights follow: drawing random ones would take most of the time of loading."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in RANDOM_FILLS:
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return function(*args, **kwargs)


def with_grid(tower: nn.Module, spec: TowerSpec) -> nn.Module:
    """Make an image tower pool its patches in the grid of `spec`, if that has one."""
    if (grid := spec.grid) is not None:
        if not (isinstance(tower, TransformersImageTower) and isinstance(grid, int) and 1 <= grid <= MAX_GRID):
            raise UserError(
                f"model.image_grid takes 1 to {MAX_GRID}, and a vision model of transformers. Set it to null, or "
                "choose one such as facebook/dinov2-small."
            )
        tower.grid, tower.margin = grid, spec.margin
    return tower
