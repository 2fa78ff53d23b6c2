"""The keys that a run takes from its model, so that it is used as it was made and config.yaml shows what ran."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from infra import plugins
from infra.errors import UserError
from trainer import losses
from trainer.config import Config, InputsConfig, Layers, ModelConfig, loss_keys
from trainer.model import hub, pretrained, sentence_transformers
from trainer.model.architecture import Architecture, Defaults
from trainer.model.best_keys import best_keys
from trainer.model.build import is_transformers_image, read_init_config

ARCHITECTURE_KEYS = tuple(
    f"model.{name}"
    for name in ("image", "text", "pretrained", "head", "dim", "text_pooling", "image_grid", "grid_margin")
)
OPTIONS_KEYS = ("model.image_options", "model.text_options")
# ReCo pulls each matching cosine to 1. A model that was trained with a temperature has far lower ones (SigLIP's are
# about 0.15), so ReCo would move it far from what it knows.
LOSS_AFTER_A_TEMPERATURE = "unicl"


def with_model_keys(config: Config, dicom: str | None = None) -> tuple[Config, list[str]]:
    """The config with its model's two layers filled in, and warnings for the user. This may download the model.

    Args:
        config: The run.
        dicom: How the run's data sets turned DICOM files into pixels.
    """
    layers = replace(config.layers, model={}, fixed={})
    config, warnings = Config.of_layers(layers), []
    own: dict[str, Any] = {}
    fixed: dict[str, Any] = {}
    if _resumes_its_model(config):  # its checkpoint has the model, and what it began with may be gone
        if config.model.init:
            fixed = {key: {} for key in OPTIONS_KEYS} | {k: v for k, v in layers.stored.items() if _is_architecture(k)}
    elif config.model.init:
        architecture, defaults = read_init_config(config.model)
        own = _input_keys(architecture) | _loss_keys(layers, defaults) | best_keys(config)
        fixed = _architecture_keys(architecture)
        warnings = _warnings(config, architecture, dicom)
    else:
        own = _encoder_keys(config.model) | best_keys(config)
    if config.model.lora and config.model.freeze == "both":  # which elsewhere means that the features never change
        fixed["model.freeze"] = "none"
        warnings.append("model.lora trains adapters in both frozen encoders. To train the heads alone, set it to 0.")
    return Config.of_layers(replace(layers, model=own, fixed=fixed)), warnings


def refuse_ignored(config: Config, varied: Collection[str]) -> None:
    """Raise a UserError if a sweep's trials would differ only in a key that their model ignores."""
    if (config.model.init or "model.init" in varied) and (key := next(filter(_is_architecture, varied), None)):
        raise UserError(f"model.init decides {key}, so its trials would all be the same. Vary another key.")


def _is_architecture(key: str) -> bool:
    return key in ARCHITECTURE_KEYS or key.startswith(OPTIONS_KEYS)


def _resumes_its_model(config: Config) -> bool:
    stored, model = config.layers.stored, config.model
    if not all(key in stored for key in ("model.init", *ARCHITECTURE_KEYS)) or stored["model.init"] != model.init:
        return False
    return bool(model.init) or stored["model.image"] == model.image


def _encoder_keys(model: ModelConfig) -> dict[str, Any]:
    """What the two encoders of a new model were made for."""
    keys: dict[str, Any] = {}
    if is_transformers_image(model.image):
        pretrained.read_config("model.image", model.image)  # first, since it has the clearer error for a wrong name
        own = pretrained.read_preprocess("model.image", model.image)
        keys = {"inputs.image_size": own.size, "inputs.resize": own.resize}
    if plugins.is_plugin(model.text):
        return keys
    context = (hub.read_json("model.text", model.text, "config.json") | model.text_options).get(
        "max_position_embeddings"
    )
    if isinstance(context, int) and 0 < context < InputsConfig.max_tokens:
        keys["inputs.max_tokens"] = context
    if modules := model.as_published and sentence_transformers.read_modules(model.text):
        keys["model.text_pooling"] = modules.pooling
    return keys


def _architecture_keys(architecture: Architecture) -> dict[str, Any]:
    return {
        "model.image": architecture.image.name,
        "model.text": architecture.text.name,
        "model.pretrained": True,
        "model.head": architecture.head,
        "model.dim": architecture.dim,
        "model.text_pooling": architecture.text_pooling,
        "model.image_grid": architecture.image.grid,
        "model.grid_margin": architecture.image.margin,
        "model.image_options": {},
        "model.text_options": {},
    }


def _input_keys(architecture: Architecture) -> dict[str, Any]:
    return {
        "inputs.image_size": architecture.preprocess.size,
        "inputs.resize": architecture.preprocess.resize,
        "inputs.max_tokens": architecture.max_tokens,
    }


def _loss_keys(layers: Layers, defaults: Defaults) -> dict[str, Any]:
    """A loss that suits the model, with its τ and bias as far as the run's loss can take them."""
    chosen = layers.chosen()
    name = chosen.get("loss.name") or LOSS_AFTER_A_TEMPERATURE
    if defaults.tau is None or plugins.is_plugin(name):
        return {}
    known = loss_keys(name)
    if "loss.tau" not in known or any(key.startswith("loss.") and key not in ("loss.name", *known) for key in chosen):
        return {}  # the user has asked for another kind of loss, by its name or by an option such as loss.lam
    if "loss.bias" not in known:
        return {"loss.name": name, "loss.tau": max(defaults.tau, losses.MIN_TAU)}
    # Without the bias that went with it, a τ would make every pair look positive.
    return {} if defaults.bias is None else {"loss.name": name, "loss.tau": defaults.tau, "loss.bias": defaults.bias}


def _warnings(config: Config, architecture: Architecture, dicom: str | None) -> list[str]:
    warnings, real = [], _architecture_keys(architecture)
    chosen = config.layers.chosen()
    if ignored := [key for key, value in chosen.items() if _is_architecture(key) and value != real.get(key)]:
        warnings.append(
            f"model.init decides the architecture ({architecture.image.name} and {architecture.text.name}, "
            f"{architecture.head} heads of dim {architecture.dim}), so these keys are ignored: {', '.join(ignored)}."
        )
    if config.model.head_init == "cca":
        warnings.append("CCA replaces the heads of model.init. To start from them, give --model.head_init random.")
    if dicom and dicom != architecture.preprocess.dicom:
        warnings.append(
            f"The data was sharded with --dicom {dicom}, but model.init has {architecture.preprocess.dicom}."
        )
    return warnings
