"""From flags, a recipe or a YAML file to a Config's layers. A flag and a YAML key are spelled alike, and flags win."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

from infra.errors import UserError, unknown
from infra.flags import Flag, flags_of, read_value
from infra.nesting import MAX_DEPTH, TooDeep
from infra.parser import Parser
from infra.storage import Location
from trainer.config import Config, DataConfig, Layers, demo_dataset, flatten
from trainer.config.layers import as_layer
from trainer.config.yaml_text import MAX_CONFIG_BYTES, parse_yaml

COMMON = ("data", "out", "steps", "epochs", "batch_size", "local", "workers")  # what --help shows on each command
NULLS = ("", "null", "~")
# Recipes that are gone, and what takes the place of each.
RETIRED = {
    "small": "Drop --config to have auto find a better model, or give --config align for a quick one.",
    "finetune-clip": "Give --model.init openai/clip-vit-base-patch16, or drop --config to have auto choose.",
    "finetune-siglip": (
        "Give --model.init google/siglip2-base-patch16-224 --model.lora 8, or drop --config to have auto choose."
    ),
    "demo": "Drop --config: with no flags, the command runs the demo.",
}


def recipes() -> dict[str, str]:
    """Each recipe's YAML, by its name."""
    files = sorted((resources.files("trainer.config") / "recipes").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".yaml"): file.read_text("utf-8") for file in files if file.name.endswith(".yaml")}


@dataclass
class RecipeFlag:
    __doc__ = f"""Where a run's keys come from.

    Args:
        config: A YAML file, or a recipe: {", ".join(recipes())}.
    """

    config: str | None = None


def add_training_flags(parser: Parser, common: Collection[str] = COMMON) -> None:
    """Add --config, and a flag for each key of Config."""
    parser.add_flags(RecipeFlag)
    parser.add_flags(Config, common=common, as_words=True)


def given_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    """The training keys among the flags that `Parser.given` returned, with their values read."""
    return typed({key: value for key, value in given.items() if key in _keys() or _is_option(key)})


def layers_from(recipe: str | None, changes: Mapping[str, Any]) -> Layers:
    """The layers of a recipe or a YAML file, with dotted `changes` on top.

    With no recipe or file, and no data, it is the demo.

    Raises:
        UserError: The file is missing or invalid.
    """
    if recipe is None or recipe == "auto" or _resumes_retired(recipe, changes.get("out")):
        layers = Layers() if changes.get("data") else Layers(defaults=as_layer({"data": demo_dataset()}))
    elif recipe in recipes():
        layers = Layers(recipe=as_layer(read_settings(recipe)), recipe_name=recipe)
    else:
        layers = Layers(asked=(as_layer(read_settings(recipe)),))
    return layers.changed(changes)


def config_from(recipe: str | None, changes: Mapping[str, Any]) -> Config:
    """The Config of `layers_from`. Raises UserError if a key is unknown or a value impossible."""
    return Config.of_layers(layers_from(recipe, changes))


def read_settings(name: str) -> dict[str, Any]:
    """The keys that a recipe or a file sets, dotted and typed."""
    if name in recipes():
        text = recipes()[name]
    elif not (file := Location(name)).is_file():
        if name in RETIRED:
            raise UserError(f"The recipe {name} is retired. {RETIRED[name]}")
        raise UserError(f"--config {name} is neither a file nor a recipe. The recipes are {', '.join(recipes())}.")
    elif file.size() > MAX_CONFIG_BYTES:
        raise UserError(f"{file} has over {MAX_CONFIG_BYTES:,} bytes, so it is no config. Give a YAML file of keys.")
    else:
        text = file.read_text()
    settings = parse_yaml(text, name)
    if not isinstance(settings, dict):
        raise UserError(f"{name} must be a mapping of keys to values, such as `steps: 1000`.")
    try:
        return typed(flatten(settings))
    except UserError as error:
        raise UserError(f"In {name}: {error}") from None


def typed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys, with each value read as its key's type: {"optim.lr": "1e-4"} gives a float.

    Raises:
        UserError: A key is unknown, or its value has another type.
    """
    known = _keys()
    checked = {}
    for key, value in values.items():
        if key.count(".") >= MAX_DEPTH:
            raise UserError(f"The key {key[:60]}… cannot be read: {TooDeep()}.")
        if key in known:
            checked[key] = _read(known[key], value)
        elif _is_option(key):
            checked[key] = parse_yaml(value, key) if isinstance(value, str) else value
        elif value is not None or not any(other.startswith(f"{key}.") for other in known):  # a group may be empty
            raise unknown("key", key, known)
    return checked


def _resumes_retired(recipe: str, out: str | None) -> bool:
    """Whether the command carries on a run or a study that began with a retired recipe. Its folder has the keys."""
    if recipe not in RETIRED or not out or Location(recipe).is_file():
        return False
    return any((Location(out) / name).is_file() for name in ("run.json", "study.json"))


def _read(key: Flag, value: Any) -> Any:
    if key.item is DataConfig and isinstance(value, list):
        return [_data_entry(entry, key.name) for entry in value]
    if key.item:
        return value  # its group takes one value or several
    if value is None or value in NULLS:
        return None  # its group refuses that, unless the key can be unset
    if key.is_mapping and isinstance(value, str):
        value = parse_yaml(value, key.name)
    try:
        return read_value(key.types, value)
    except ValueError as error:
        raise UserError(f"{key.name} {error}.") from None


def _data_entry(entry: Any, key: str) -> Any:
    """A flag gives a data set as a path, or as a mapping in braces."""
    return parse_yaml(entry, key) if isinstance(entry, str) and entry.lstrip().startswith("{") else entry


def _is_option(key: str) -> bool:
    """Whether the key lies in a mapping of the user's own, as loss.options.bias does."""
    return any(key.startswith(f"{name}.") for name, flag in _keys().items() if flag.is_mapping)


@cache
def _keys() -> dict[str, Flag]:
    return {flag.name: flag for flag in flags_of(Config)}
