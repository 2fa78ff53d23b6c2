"""Reading a published encoder: its configuration, its weights and how it wants its pictures."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from PIL import Image
from safetensors import SafetensorError
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from infra import console
from infra.errors import UserError, unknown
from infra.wording import some_of
from trainer.model import hub, options
from trainer.model.preprocess import Preprocess

Tower = TypeVar("Tower", bound=nn.Module)
ADAPTER_CONFIG = "adapter_config.json"
TRIAL_COLOUR = (200, 120, 30)


def read_config(key: str, name: str) -> Any:
    """The configuration of the model `name`, which the setting `key` gave. None of the model's own code is run."""
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

    if is_adapter(key, name):
        raise UserError(f"Cannot load {key} {name!r}: it has a PEFT adapter. Merge that in with merge_and_unload().")
    with hub.loading(key, name):
        stored, _ = PreTrainedConfig.get_config_dict(name)
        has_code = "AutoModel" in (stored.get("auto_map") or {}) or "AutoConfig" in (stored.get("auto_map") or {})
        if has_code and stored.get("model_type") not in CONFIG_MAPPING:
            raise UserError(
                f"Cannot load {key} {name!r}: it needs its own code, which unireco does not download or run. Wrap it "
                "in a module:Class (docs/extending.md). Or, if it is a standard encoder such as BERT under another "
                'name, set "model_type" to that in a local copy of its config.json.'
            )
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, return_dict=True)
    if has_code:
        console.warn(f"{name} has its own code, which is not run. It is read as a standard {config.model_type} model.")
    if config._attn_implementation not in options.OWN_ATTENTION:  # it has no public name
        config._attn_implementation = None
    return config


def is_adapter(key: str, name: str) -> bool:
    return hub.optional_file(key, name, ADAPTER_CONFIG) is not None


def change(config: Any, key: str, changes: dict[str, Any]) -> None:
    """Apply the user's `model.image_options` or `model.text_options`."""
    for name, value in changes.items():
        if not hasattr(config, name):
            raise unknown(f"key in {key}_options", name, config.to_dict())
        setattr(config, name, value)


def load(key: str, name: str, config: Any, make_tower: Callable[[Any], Tower]) -> Tower:
    """The tower with the published weights of `name`.

    Raises:
        UserError: The checkpoint lacks a tensor that the tower keeps, which transformers would leave random.
    """
    settings = {"dtype": "float32", "output_loading_info": True, "ignore_mismatched_sizes": True}
    with hub.loading(key, name), reading_weights(name):
        model, report = model_class(config).from_pretrained(name, config=config, **settings)
    tower = make_tower(model)
    # By identity, since a tower drops parts of the model, such as a pooler, and renames the rest.
    kept = set(map(id, tower.state_dict(keep_vars=True).values()))
    used = {weight for weight, tensor in model.state_dict(keep_vars=True).items() if id(tensor) in kept}
    if missing := {weight for weight in used & set(report["missing_keys"]) if not weight.endswith("mask_token")}:
        raise _mismatch_error(name, f"a {config.model_type} model", missing, report["unexpected_keys"])
    if resized := used & {weight for weight, *_ in report["mismatched_keys"]}:
        raise UserError(
            f"The weights of {name} have other shapes than its settings ask for: {some_of(sorted(resized), 3)}."
        )
    return tower


@contextmanager
def reading_weights(name: str) -> Iterator[None]:
    """Around a read of the model's safetensors files, so that damage is a UserError."""
    try:
        yield
    except SafetensorError as error:
        raise UserError(f"The weights of {name} are damaged ({error}). Download them again.") from None


def model_class(config: Any) -> Any:
    """The class of transformers itself for this configuration: unlike AutoModel, it never turns to custom code."""
    from transformers import MODEL_MAPPING, SiglipTextModel

    if config.model_type == "siglip_text_model":  # which the mapping lacks
        return SiglipTextModel
    if type(config) not in MODEL_MAPPING:
        raise UserError(f"transformers has no encoder of the type {config.model_type}.")
    found = MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple) else found


def read_preprocess(key: str, name: str) -> Preprocess:
    """What the model's image processor does."""
    from transformers import AutoImageProcessor

    with hub.loading(key, name):
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    pixels = processor(Image.new("RGB", (48, 40), TRIAL_COLOUR), return_tensors="pt")["pixel_values"]
    normalises = getattr(processor, "do_normalize", False)
    mean, std = (
        [float(each) for each in (value if isinstance(value, list | tuple) else [value] * 3)]
        for value in ((processor.image_mean, processor.image_std) if normalises else (0, 1))
    )
    expected = (torch.tensor(TRIAL_COLOUR) / 255 - torch.tensor(mean)) / torch.tensor(std)
    size = pixels.shape[-1]
    if pixels.shape != (1, 3, size, size) or not torch.allclose(
        pixels[0, :, size // 2, size // 2], expected, atol=1e-3
    ):
        raise UserError(
            f"The image processor of {name} does more than make a square and normalise it. "
            "Wrap the model in a module:Class (docs/extending.md)."
        )
    interpolation = Image.Resampling(processor.resample).name.lower()
    if not (short_side := processor.size.get("shortest_edge")):
        return Preprocess(size, "squash", mean, std, interpolation, crop_rounding="down")
    crop_pct = getattr(processor, "crop_pct", None) or size / short_side  # ConvNeXt's processor names its own
    return Preprocess(size, "crop", mean, std, interpolation, crop_rounding="down", crop_pct=crop_pct)


@contextmanager
def timm_loading_strictly(name: str, is_adapted: bool) -> Iterator[None]:
    """Around timm's load of published weights, which leaves missing ones random once the classifier is dropped.

    Args:
        name: The model, for messages.
        is_adapted: Whether the user's options may have added layers, which then only earn a warning.
    """
    hooks: dict[nn.Module, Any] = {}
    missing: set[str] = set()
    unexpected: set[str] = set()

    def note(module: nn.Module, keys: Any) -> None:  # the whole model's hook is the last to be called
        weights = module.state_dict()
        missing.clear()
        # A norm or a bias that an option has added starts as it should. Batch norm's counter is no weight.
        least = 2 if is_adapted else 1
        missing.update(key for key in keys.missing_keys if key in weights and weights[key].ndim >= least)
        unexpected.update(keys.unexpected_keys)

    def watch(parent: nn.Module, *_: object) -> None:  # timm makes and loads the model in one call
        if parent not in hooks and hasattr(parent, "group_matcher"):
            hooks[parent] = parent.register_load_state_dict_post_hook(note)

    with register_module_module_registration_hook(watch):
        yield
    for hook in hooks.values():
        hook.remove()
    if missing and (unexpected or not is_adapted):
        raise _mismatch_error(name, "its architecture", missing, unexpected)
    if missing:
        console.warn(f"The weights of {name} lack {some_of(sorted(missing), 3)}, which start at random.")


def _mismatch_error(name: str, what: str, missing: Collection[str], unexpected: Collection[str]) -> UserError:
    instead = f", and has {some_of(sorted(unexpected), 3)} instead" if unexpected else ""
    return UserError(
        f"The checkpoint of {name} does not fit {what}: it lacks {some_of(sorted(missing), 3)}{instead}. "
        "Rename its keys, or choose another model."
    )
