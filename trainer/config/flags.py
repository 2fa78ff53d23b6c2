"""From flags, a recipe or a YAML file to a Config. A flag and a YAML key are spelled alike, and flags win."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

from infra import console
from infra.cli import Parser, flags_of
from infra.errors import UserError, unknown
from infra.nesting import MAX_DEPTH, TooDeep
from infra.storage import Location
from trainer.config import Config, demo_dataset, flatten, override
from trainer.config.yaml_text import MAX_CONFIG_BYTES, check_limits, parse_yaml

LIST_KEYS = ("data", "val.data", "val.classes")  # their groups read them, as one value or as several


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


def add_training_flags(parser: Parser) -> None:
    """Add --config, and a flag for each key of Config."""
    parser.add_flags(RecipeFlag)
    parser.add_flags(Config, nullable=True)


def given_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    """The training keys among the flags that `Parser.given` returned."""
    return {key: given[key] for key in _keys() if key in given}


def config_from(recipe: str | None, changes: Mapping[str, Any]) -> Config:
    """The Config of a recipe or YAML file, with dotted `changes` applied.

    With no `recipe`, it is `small` if the changes name data, and otherwise the demo.

    Raises:
        UserError: The file is missing or invalid, or a key or a value is.
    """
    is_named = recipe is not None
    if recipe is None and changes.get("data"):
        recipe = "small"
        console.say("No --config was given, so this uses the recipe small. For a better model, give --config align.")
    settings = override(override({}, read_settings(recipe or "demo")), changes)
    if not settings.get("data") and recipe in (None, "demo"):
        settings["data"] = [demo_dataset()]
    # A model may bring its own keys, and only a recipe that the user has named wins over those.
    return Config.of(settings).given_only(flatten(settings if is_named else changes))


def read_settings(name: str) -> dict[str, Any]:
    """The keys that a recipe or a file sets, dotted and typed."""
    if name in recipes():
        text = recipes()[name]
    elif not (file := Location(name)).is_file():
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
    """Dotted keys with their values read and checked as flags' are: {"optim.lr": "1e-4"} gives a float."""
    known = _keys()
    checked = {}
    for key, value in values.items():
        if key.count(".") >= MAX_DEPTH:
            raise UserError(f"The key {key[:60]}… cannot be read: {TooDeep()}.")
        if value is None and any(other.startswith(f"{key}.") for other in known):
            continue  # a group with nothing under it
        if key in LIST_KEYS:
            checked[key] = value
        elif any(key.startswith(f"{other}.") for other in known if other.endswith("options")):
            checked[key] = parse_yaml(value, key) if isinstance(value, str) else value
        elif key in known:
            if isinstance(value, str):
                check_limits(value, key)  # jsonargparse tries a string as YAML
            checked[key] = _parser().parse_object({key: value}, defaults=False).get(key)
        else:
            raise unknown("key", key, known)
    return checked


@cache
def _parser() -> Parser:
    parser = Parser("trainer.run")
    add_training_flags(parser)
    return parser


@cache
def _keys() -> list[str]:
    return [flag.name for flag in flags_of(Config)]
