"""Turns the flags of sweep and compare into arms: one training config, with the keys to vary, for each loss."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from infra import plugins
from infra.errors import UserError, unknown
from infra.storage import Location
from trainer.config import MACHINE_KEYS, Config, Layers, LossConfig, flags, flatten
from trainer.config.layers import Keys
from trainer.losses import LOSSES
from trainer.model.run_keys import refuse_ignored, with_model_keys
from trainer.runs.folder import AUTO
from tune.study.options import keys_for, own_key
from tune.study.plan import Arm
from tune.study.start import START, start_for

Flags = Mapping[str, Any]  # as `Parser.given` returns them


def read_axes(args: Flags, named: Mapping[str, list[Any] | None]) -> dict[str, list[Any]]:
    """The values to try for each training key: those of --vary, and those in `named`, such as of --lam.

    Raises:
        UserError: A key has no values, is given twice, or cannot vary.
    """
    given = [(key, values) for key, values in named.items() if values]
    given += [(key.removeprefix("--"), values) for key, *values in args.get("vary") or []]
    axes: dict[str, list[Any]] = {}
    for key, values in given:
        if not values:
            raise UserError(f"--vary {key} has no values. Give a key and then its values: --vary batch_size 32 64.")
        if key in axes or key in held_keys(args):
            raise UserError(f"{key} is given twice. Give all of its values in one place.")
        if key == "loss.name":
            raise UserError("Give the losses as --losses, not with --vary.")
        if key in MACHINE_KEYS or key.startswith("val."):
            raise UserError(f"{key} does not change what a trial learns, so it cannot vary. Give it as --{key}.")
        typed = [flags.typed({key: value})[key] for value in values]
        axes[key] = [value for place, value in enumerate(typed) if value not in typed[:place]]
    return axes


def held_keys(args: Flags) -> dict[str, Any]:
    """The training keys that flags give one value."""
    return flatten(flags.given_keys(args))


def read_arms(args: Flags, axes: Mapping[str, list[Any]], *, files: bool, choose_start: bool = False) -> list[Arm]:
    """An arm for each entry of --losses. Each gets those of `axes` and of the loss's options that its loss has.

    Args:
        args: The flags that were given.
        axes: What `read_axes` returned.
        files: Whether an entry may be a YAML file, besides a loss's name.
        choose_start: If the flags name data but no recipe and no model, take the best start of auto.

    Raises:
        UserError: An entry is unknown, or no loss has an option that was given.
    """
    given, entries = held_keys(args), args.get("losses")
    if named := given.pop("loss.name", None):
        if entries:
            raise UserError("Both --losses and --loss.name are given. Drop --loss.name.")
        entries = [named]
    options = {key: given.pop(key) for key in list(given) if key.startswith("loss.")}
    # A user's loss may need an option that only its axis gives.
    options |= {key: values[0] for key, values in axes.items() if key.startswith("loss.")}
    recipe, start = args.get("config"), None
    if choose_start and recipe in (None, AUTO) and given.get("data") and not any(map(_is_model_key, [*given, *axes])):
        if entries:  # refuse a wrong one before any model is loaded
            _Settings(recipe, given, options).configs(entries, files)
        start = start_for(given)
        given = {key: value for key, value in given.items() if key not in ("minutes", "starts")}
    configs = _Settings(recipe, given, options, start).configs(entries, files)
    for config in configs.values():
        refuse_ignored(config, axes)
    return [Arm(name, with_model_keys(own)[0], keys_for(own.loss.name, axes)) for name, own in configs.items()]


class _Settings:
    """Makes the Config of each entry of --losses. A file's keys win over the recipe's, and flags win over both."""

    def __init__(
        self, recipe: str | None, given: dict[str, Any], options: dict[str, Any], start: Keys | None = None
    ) -> None:
        self.recipe, self.given, self.options, self.start = recipe, given, options, start

    @cached_property
    def base(self) -> Config:
        if self.start:
            return Config.of_layers(Layers(recipe=self.start, recipe_name=START).changed(self.given))
        return flags.config_from(self.recipe, self.given)

    def configs(self, entries: list[str] | None, files: bool) -> dict[str, Config]:
        """Each entry's Config, by the name of its arm."""
        entries = entries or [self.default_loss()]
        configs = [self.of(entry, files) for entry in entries]
        for key in self.options:
            if not any(own_key(config.loss.name, key) for config in configs):
                names = " or ".join(dict.fromkeys(config.loss.name for config in configs))
                raise UserError(f"The loss {names} has no {key}. Drop it, or name a loss that has it in --losses.")
        return dict(zip(_names(entries), configs, strict=True))

    def default_loss(self) -> str:
        """That of the model that it starts from or of its recipe, unless an option such as --lam is for another."""
        own = (with_model_keys(self.base)[0] if self.base.model.init else self.base).loss.name
        if all(own_key(own, key) for key in self.options):
            return own
        return LossConfig.name if self.start else self.base.loss.name

    def of(self, entry: str, files: bool) -> Config:
        if _is_loss(entry):
            return self.base.changed({"loss.name": entry} | keys_for(entry, self.options))
        if Location(entry).is_dir() and files:
            raise UserError(f"{entry} is a folder. Give a YAML file in --losses, or finished runs in --runs.")
        if not (files and Location(entry).is_file()):
            raise unknown("loss or file" if files else "loss", entry, LOSSES)
        keys = flags.read_settings(entry) | {"out": None}
        below = Layers() if keys.get("data") and self.recipe is None else self.base.layers
        config = Config.of_layers(below.changed(keys).changed(self.given))
        return config.changed(keys_for(config.loss.name, self.options))


def _is_model_key(key: str) -> bool:
    return key.startswith("model.")


def _is_loss(entry: str) -> bool:
    return entry in LOSSES or plugins.is_plugin(entry)


def _names(entries: list[str]) -> list[str]:
    """Each arm's name: its loss, or its file's stem. Files that share a stem keep their paths."""
    if twice := next((entry for entry in entries if entries.count(entry) > 1), None):
        raise UserError(f"{twice} is in --losses twice. Give it once.")
    short = [entry if _is_loss(entry) else Location(entry).name.rsplit(".", 1)[0] for entry in entries]
    return [name if short.count(name) == 1 else entry for name, entry in zip(short, entries, strict=True)]
