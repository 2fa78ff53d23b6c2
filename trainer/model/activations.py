"""What the frozen lower layers of a vision transformer give for each picture, kept so that they run only once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from trainer.model.towers import TimmTower, TransformersImageTower

# Their layers pass on nothing but the tokens, and nothing in them is random once it is frozen. DINOv3 is not among
# them, since it jitters its positions in training.
PLAIN_TYPES = ("clip_vision_model", "dinov2", "dinov2_with_registers", "siglip_vision_model", "vit")


class ActivationCache:
    """The output of a tower's lower layers, for as many pictures as there is room for.

    Activations are held unrounded, on the tower's device. None is evicted: an epoch reads every picture once, so one
    is as useful as another.

    Args:
        tower: An image tower, with all frozen that is to be.

    Attributes:
        lower: The layers that it saves. There are none if the tower is no plain vision transformer.
        room: The bytes that it may still take.
    """

    def __init__(self, tower: nn.Module) -> None:
        self.lower, self.room = _frozen_layers(tower), 0
        self._held: dict[tuple[str, torch.dtype], Tensor] = {}

    @contextmanager
    def standing_in(self, names: Sequence[str]) -> Iterator[None]:
        """Around the tower's pass over the pictures with these names. A name must always mean the same pixels."""
        # Only `forward` is replaced, and no module, since another thread may be saving the model.
        for layer in self.lower:
            layer.forward = partial(self._activations, names) if layer is self.lower[0] else _pass_on
        try:
            yield
        finally:
            for layer in self.lower:
                del layer.forward

    def _activations(self, names: Sequence[str], tokens: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        device = tokens.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        keys = [(name, dtype) for name in names]
        missing = {key: own for key, own in zip(keys, tokens, strict=True) if key not in self._held}
        if missing:
            states = torch.stack(list(missing.values()))
            for layer in self.lower:
                states = type(layer).forward(layer, states, *args, **kwargs)
            missing = dict(zip(missing, states, strict=True))
            kept = states[: self.room // states[0].nbytes].clone()  # a view would keep the rest alive too
            self._held.update(zip(missing, kept, strict=False))
            self.room -= kept.nbytes
        return torch.stack([missing[key] if key in missing else self._held[key] for key in keys])


def _pass_on(tokens: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tokens


def _frozen_layers(tower: nn.Module) -> list[nn.Module]:
    """The layers of a plain vision transformer that come before its first weight that trains."""
    if not (layers := _stack(tower)):
        return []
    frozen = set(takewhile(lambda weight: not weight.requires_grad, tower.parameters()))
    return list(takewhile(lambda layer: frozen.issuperset(layer.parameters()), layers))


def _stack(tower: nn.Module) -> nn.ModuleList | nn.Sequential | None:
    if isinstance(tower, TransformersImageTower) and tower.encoder.config.model_type in PLAIN_TYPES:
        return tower.layers()
    if isinstance(tower, TimmTower):
        from timm.models import VisionTransformer

        encoder: Any = tower.encoder
        if type(encoder) is VisionTransformer and not encoder.pos_drop.p and type(encoder.patch_drop) is nn.Identity:
            return encoder.blocks
    return None
