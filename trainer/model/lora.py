"""LoRA (Hu et al. 2021): each matrix of the towers is frozen, and a product of two thin ones trains beside it."""

import re
from collections.abc import Mapping

from torch import Tensor, nn

from infra.errors import UserError

NAME = "unireco"  # so that a user's own tower may have adapters too, which are left alone
DOWN, UP, MATRIX = f".lora_A.{NAME}.weight", f".lora_B.{NAME}.weight", ".base_layer.weight"  # as peft names them


def add_adapters(tower: nn.Module, rank: int) -> None:
    """Freeze the tower, and give an adapter to each linear or convolutional layer that was not frozen already.

    The tower's output is unchanged at first. The adapters draw from torch's global random generator.
    """
    try:
        from peft import LoraConfig, inject_adapter_in_model
    except ImportError:
        raise UserError("model.lora needs peft. Install it: pip install peft") from None
    from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer

    targets = [
        name
        for name, layer in tower.named_modules()
        # Not subclasses, whose forward does more than peft's adapter would follow.
        if type(layer) in (nn.Linear, nn.Conv2d, Conv1D)
        and getattr(layer, "groups", 1) == 1
        and layer.get_parameter("weight").requires_grad
    ]
    tower.requires_grad_(False)
    if targets:
        transposed = any(isinstance(layer, Conv1D) for layer in tower.modules())
        # With alpha equal to the rank the product is added unscaled, so `merged` needs only the tensors.
        settings = LoraConfig(r=rank, lora_alpha=rank, target_modules=_any_of(targets), fan_in_fan_out=transposed)
        inject_adapter_in_model(settings, tower, NAME)


def merged(weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """A state dict with each adapter added to its matrix, under the names that a model with no adapters has.

    Args:
        weights: A state dict, with or without adapters.
        model: Its model, with or without them, which tells the layers whose matrix is stored transposed.
    """
    plain = without_adapters(weights)
    for layer in _adapted(weights):
        down, up, matrix = (weights[layer + part] for part in (DOWN, UP, MATRIX))
        change = up.flatten(1) @ down.flatten(1)
        module = model.get_submodule(layer)
        transposed = type(getattr(module, "base_layer", module)).__name__ == "Conv1D"
        plain[f"{layer}.weight"] = matrix + (change.T if transposed else change.view_as(matrix))
    return plain


def without_adapters(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The frozen weights alone, under the names that a model with no adapters has."""
    plain = dict(weights)
    for layer in _adapted(weights):
        for part in (DOWN, UP):
            plain.pop(layer + part, None)
        for part in ("weight", "bias"):
            if f"{layer}.base_layer.{part}" in plain:
                plain[f"{layer}.{part}"] = plain.pop(f"{layer}.base_layer.{part}")
    return plain


def _adapted(weights: Mapping[str, Tensor]) -> list[str]:
    return [name.removesuffix(DOWN) for name in weights if name.endswith(DOWN)]


def _any_of(names: list[str]) -> str:
    """A pattern, since peft would match a list by its names' endings."""
    return "|".join(map(re.escape, names))
