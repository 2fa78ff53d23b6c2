"""Where a key's value comes from: layers of dotted keys, of which the later ones win."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from infra import plugins
from infra.errors import UserError
from infra.storage import Location
from trainer.config.checks import ConfigGroup
from trainer.config.groups import DataConfig, absolute_if_there, image_encoder_name, loss_keys

Keys = Mapping[str, Any]
TOWERS = ("model.image", "model.text")


@dataclass(frozen=True)
class Layers:
    """All that has a say in a run's keys. Below them all lie the defaults of `Config`.

    Attributes:
        defaults: The demo's data, for a command that names none.
        model: What the model was made for, such as its image size, and the best values known for it.
        data: What suits the data, such as whole films or room for long texts.
        recipe: The recipe that the user named.
        stored: The keys of the run that is resumed.
        asked: What the user set, in order: a file, then flags or the arguments of `Config`, then each `changed`.
        fixed: What nothing can change, such as the architecture of `model.init`.
        recipe_name: The name of `recipe`.
    """

    defaults: Keys = field(default_factory=dict)
    model: Keys = field(default_factory=dict)
    data: Keys = field(default_factory=dict)
    recipe: Keys = field(default_factory=dict)
    stored: Keys = field(default_factory=dict)
    asked: tuple[Keys, ...] = ()
    fixed: Keys = field(default_factory=dict)
    recipe_name: str | None = None

    def merged(self) -> dict[str, Any]:
        """The value of each key that some layer sets.

        A layer drops what it makes meaningless below it: `steps` drops `epochs` and the reverse, another loss drops the
        options that it lacks, and another encoder drops the old one's options.
        """
        layers = [self.defaults, self.model, self.data, self.recipe, self.stored, *self.asked, self.fixed]
        loss = next((layer["loss.name"] for layer in reversed(layers) if layer.get("loss.name")), "")
        keys: dict[str, Any] = {}
        for layer in layers:
            if layer.get("steps") or layer.get("epochs"):
                keys |= {"steps": None, "epochs": None}
            if layer.get("loss.name") not in (None, keys.get("loss.name")):
                keys = _without(keys, "loss.", but=() if plugins.is_plugin(loss) else loss_keys(loss))
            for tower in TOWERS:
                if layer.get(tower, keys.get(tower)) != keys.get(tower) or layer.get(f"{tower}_options") == {}:
                    keys = _without(keys, f"{tower}_options.")
            keys |= flatten(layer)
        return keys

    def chosen(self) -> dict[str, Any]:
        """The keys that the user chose, also by naming a recipe."""
        return Layers(recipe=self.recipe, asked=self.asked).merged()

    def changed(self, changes: Keys) -> Self:
        """With the user's `changes` on top."""
        return replace(self, asked=(*self.asked, as_layer(changes)))

    def resuming(self, stored: Keys) -> Self:
        """With the keys of an earlier run. A module:Class among them is left out unless the user names one too."""
        chosen = self.chosen()
        if plugins.is_plugin(loss := stored.get("loss.name", "")) and chosen.get("loss.name") != loss:
            stored = _without(stored, "loss.")
        if not any(plugins.is_plugin(chosen.get(tower) or "") for tower in TOWERS):
            stored = {key: value for key, value in stored.items() if not (key in TOWERS and plugins.is_plugin(value))}
        return replace(self, stored=stored)


def as_layer(settings: Keys, prefix: str = "") -> dict[str, Any]:
    """Settings by their dotted keys. Paths are made absolute, since a worker may merge them in another folder."""
    keys: dict[str, Any] = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if value is None:
            keys[key] = None
        elif key in ("data", "val.data", "watch"):
            keys[key] = DataConfig.list_of(value)
        elif isinstance(value, ConfigGroup):
            keys |= as_layer(value.named(), f"{key}.")
        elif isinstance(value, Mapping) and not key.endswith("options"):
            keys |= as_layer(value, f"{key}.")
        elif key == "exclude" and value:
            keys[key] = str(Location(value))
        elif key == "model.image":
            keys[key] = image_encoder_name(value)
        elif key in ("model.text", "model.init") and value:
            keys[key] = absolute_if_there(value)
        else:
            keys[key] = value
    return keys


def flatten(settings: Keys, prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def nest(keys: Keys) -> dict[str, Any]:
    """Dotted keys as nested settings."""
    nested: dict[str, Any] = {}
    for key, value in keys.items():
        *groups, last = key.split(".")
        place = nested
        for group in groups:
            place = place.setdefault(group, {})
            if not isinstance(place, dict):
                raise UserError(f"Unknown key {key!r}: {group} has no keys of its own.")
        place[last] = value
    return nested


def _without(keys: Keys, prefix: str, but: Collection[str] = ()) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if not key.startswith(prefix) or key in but}
