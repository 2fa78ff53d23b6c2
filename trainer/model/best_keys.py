"""The best values that we know for a model. A run with no recipe takes them for the keys that the user leaves open."""

from typing import Any

from infra import plugins
from trainer.config import Config, ModelConfig, loss_keys
from trainer.config.flags import read_settings
from trainer.config.layers import TOWERS

# A model that has one space already should move little. The rates depend on what trains.
ADAPTING_ALL = {"optim.lr": 1e-5, "optim.weight_decay": 0.1, "optim.warmup": 0.1}
ADAPTING_WITH_LORA = {"optim.lr": 1e-3, "optim.head_lr": 1e-4, "optim.warmup": 0.1, "inputs.augment": "none"}
ADAPTING_HEADS = {"optim.head_lr": 1e-4, "optim.warmup": 0.1, "inputs.augment": "none"}  # so that features are cached
RANDOM_HEADS = {"optim.head_lr": 2e-3}
# To set one of these is to ask for encoders that train.
TRAINING_KEYS = ("optim.lr", "model.lora", "model.frozen_image_layers", "model.frozen_text_layers")


def best_keys(config: Config) -> dict[str, Any]:
    """There are none for a named recipe, which is complete, nor for random weights or the user's own towers."""
    model, chosen = config.model, config.layers.chosen()
    is_own = any(plugins.is_plugin(chosen.get(tower) or "") for tower in TOWERS)
    if config.layers.recipe_name or is_own or not model.pretrained:
        return {}
    if model.init:
        keys = ADAPTING_WITH_LORA if model.lora else ADAPTING_HEADS if model.freeze == "both" else ADAPTING_ALL
    else:
        keys = _to_align(config, chosen) if _keeps_encoders_frozen(chosen) else RANDOM_HEADS
    # The rates go together, so a user who sets optim.lr gets none of ours.
    return _without(keys, "optim.") if "optim.lr" in chosen else dict(keys)


def _keeps_encoders_frozen(chosen: dict[str, Any]) -> bool:
    if "model.freeze" in chosen:
        return chosen["model.freeze"] == "both" and not chosen.get("model.lora")
    return not any(chosen.get(key) for key in TRAINING_KEYS)


def _to_align(config: Config, chosen: dict[str, Any]) -> dict[str, Any]:
    """The keys of the recipe align, less those that the user's keys rule out."""
    keys = _without(read_settings("align"), *TOWERS)
    if chosen.get("model.image", ModelConfig.image) != ModelConfig.image:  # it has its own size
        keys = _without(keys, "inputs.image_size", "inputs.resize")
    if config.model.head != "linear" or chosen.get("model.head_init") == "random":
        keys = _without(keys, "model.head_init") | RANDOM_HEADS
    options = {key for key in chosen if key.startswith("loss.")} - {"loss.name"}
    if "loss.name" in chosen or not options <= set(loss_keys(keys["loss.name"])):
        keys = _without(keys, "loss.")
    return keys


def _without(keys: dict[str, Any], *prefixes: str) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if not key.startswith(prefixes)}
