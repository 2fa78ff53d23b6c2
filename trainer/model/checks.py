"""What is checked of a stored architecture before any memory is taken for it. A model folder may be untrusted."""

import math
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from infra.errors import Failure, UserError, unknown
from pipeline.formats.images import DICOM_RECIPES
from trainer.config import InputsConfig, ModelConfig
from trainer.model import options, towers
from trainer.model.architecture import Architecture, Defaults, TowerSpec
from trainer.model.prompts import Prompts

MAX_DEPTH = 1000  # layers of a tower
MAX_TOKENS = 2**20
MIN_CROP_PCT = 0.25
SPARE_BYTES = 2**28  # for the buffers that a tower computes and does not store


def check_architecture(architecture: Architecture, trust_code: bool) -> None:
    """Raise a UserError if a value is one that no run could have stored."""
    preprocess = architecture.preprocess
    hidden = architecture.image_hidden, architecture.text_hidden, architecture.text_landmarks
    widths = [width for width in hidden if width is not None]
    if not all(type(number) is int for number in (preprocess.size, architecture.dim, architecture.max_tokens, *widths)):
        raise UserError("Its image size, dim, max_tokens and hidden widths must be whole numbers.")
    # Making the config's groups checks each value against the limits and choices of its key.
    inputs: dict[str, Any] = {
        "image_size": preprocess.size,
        "resize": preprocess.resize,
        "max_tokens": architecture.max_tokens,
    }
    InputsConfig.of(inputs)
    keys = {"head": architecture.head, "dim": architecture.dim, "text_pooling": architecture.text_pooling}
    ModelConfig.of(keys | {"grid_margin": architecture.image.margin})
    if architecture.max_tokens > MAX_TOKENS:
        raise UserError(f"max_tokens must be at most {MAX_TOKENS:,}.")
    for key, known in {
        "interpolation": [method.name.lower() for method in Image.Resampling],
        "dicom": DICOM_RECIPES,
        "crop_rounding": ("even", "down"),
    }.items():
        if getattr(preprocess, key) not in known:
            raise unknown(key, getattr(preprocess, key), known)
    if not (_is_colour(preprocess.mean) and _is_colour(preprocess.std) and min(preprocess.std) > 0):
        raise UserError("mean and std must each be three numbers, and std above 0.")
    if not (isinstance(preprocess.crop_pct, int | float) and MIN_CROP_PCT <= preprocess.crop_pct <= 1 / MIN_CROP_PCT):
        raise UserError(f"crop_pct must be a number from {MIN_CROP_PCT} to {1 / MIN_CROP_PCT}.")
    for tower in (architecture.image, architecture.text):
        if not (isinstance(tower.library, str) and isinstance(tower.name, str) and isinstance(tower.options, dict)):
            raise UserError("A tower must have a library, a name and a mapping of options.")
        options.check(tower, trust_code)


def check_defaults(defaults: Defaults) -> None:
    """Raise a UserError if a value is not of its kind."""
    if not all(isinstance(value, int | float | None) for value in (defaults.tau, defaults.bias)):
        raise UserError("Its tau and bias must be numbers.")
    for names in (defaults.classes, defaults.revisions):
        if not (isinstance(names, dict) and all(isinstance(name, str) for name in names.values())):
            raise UserError("Its classes and revisions must be mappings of strings.")
    if not isinstance(defaults.attributes, dict) or not all(
        isinstance(own, list) and all(isinstance(each, str) and each in defaults.classes for each in own)
        for own in defaults.attributes.values()
    ):
        raise UserError("Each of its attributes must be a list of its classes.")
    if defaults.prompts is not None:
        if not isinstance(defaults.prompts, list):  # a string would name a file to read
            raise UserError("Its prompts must be a list of templates.")
        Prompts.of(defaults.prompts)


def check_sizes(architecture: Architecture, weights: Mapping[str, Tensor]) -> None:
    """Raise a UserError unless the architecture is as large as its weights, which are at hand."""
    for kind, builders in (("image", towers.IMAGE_TOWERS), ("text", towers.TEXT_TOWERS)):
        hidden, spec = getattr(architecture, f"{kind}_hidden"), getattr(architecture, kind)
        lengths = [len(t) for name, t in sorted(weights.items()) if re.fullmatch(rf"{kind}_head\..*weight", name)]
        if lengths and (lengths[-1] != architecture.dim or (hidden and lengths[0] != hidden)):
            raise UserError(f"Its {kind} head of dim {architecture.dim} is not the one in the weights.")
        if spec.library != "python":  # a user's own class has been trusted, and may not work without memory
            stored = {name: tensor for name, tensor in weights.items() if name.startswith(f"{kind}.")}
            if (meta_tower := _on_meta_device(spec, builders, len(stored))) is None:
                continue
            if found := mismatches(meta_tower.state_dict(prefix=f"{kind}."), stored):
                raise UserError(f"It does not fit the weights: {found}.")
            if sum(t.nbytes for t in meta_tower.buffers()) > SPARE_BYTES + sum(t.nbytes for t in stored.values()):
                raise UserError(f"Its {kind} tower would take far more memory than its weights.")


@contextmanager
def no_larger_than(weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Around the making of the heads: refuse a tensor that is larger than any stored one, before it is filled."""
    most, thread = max((tensor.numel() for tensor in weights.values()), default=0), threading.get_ident()

    def check(module: nn.Module, name: str, parameter: Tensor) -> None:
        if threading.get_ident() == thread and parameter.numel() > most:
            raise UserError(f"Its heads would hold a tensor of {list(parameter.shape)}, and the weights have none.")

    with register_module_parameter_registration_hook(check):
        yield


def mismatches(wanted: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> str:
    """The first names and shapes in which `weights` differ from what is `wanted`, in words. Empty if none do."""
    faults = [f"{name} is missing" for name in wanted if name not in weights]
    for name, tensor in weights.items():
        if name not in wanted:
            faults.append(f"{name} is not part of the model")
        elif tensor.shape != wanted[name].shape:
            faults.append(f"{name} is {list(tensor.shape)} and not {list(wanted[name].shape)}")
    if len(faults) > 3:
        faults[3:] = [f"and {len(faults) - 3} more"]
    return "; ".join(faults)


@contextmanager
def building() -> Iterator[None]:
    """Turn a library's error into a UserError. Given bad options, timm and transformers raise every kind."""
    try:
        yield
    except (Failure, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise UserError(f"No model can be built from it ({type(error).__name__}: {cause}).") from error


def _on_meta_device(spec: TowerSpec, builders: towers.Builders, tensors: int) -> nn.Module | None:
    """The tower on the meta device, where tensors have a shape and no memory. None if it cannot be made there."""
    for key, value in spec.options.items():  # libraries make lists of this length before they make any layer
        counts = value if isinstance(value, list) else [value]
        if re.search(r"(depth|layer|block|stage)s?$", key) and any(type(n) is int and n > MAX_DEPTH for n in counts):
            raise UserError(f"{key} must be at most {MAX_DEPTH}.")
    # Even empty layers take time. The margin is for parts that are made and then dropped, such as T5's decoder.
    left, thread = 4 * tensors + 1000, threading.get_ident()

    def count(*_: object) -> None:
        nonlocal left
        if threading.get_ident() == thread and (left := left - 1) < 0:
            raise UserError(f"{spec.name} would have far more tensors than the {tensors} in the weights.")

    with register_module_parameter_registration_hook(count), torch.device("meta"), building():
        try:
            return towers.rebuild(spec, builders)
        except RuntimeError as error:
            if re.search(r"meta tensor|'Meta' backend", str(error)):  # a few read a tensor's values as they are made
                return None
            raise


def _is_colour(values: object) -> bool:
    if not (isinstance(values, list) and len(values) in (1, 3)):
        return False
    return all(isinstance(value, int | float) and math.isfinite(value) for value in values)
