"""The models that `auto` may start from: the user's own, and then those of starts.yaml."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from infra.storage import Location
from trainer.config import Layers, flags
from trainer.config.layers import Keys, as_layer
from trainer.config.yaml_text import parse_yaml

LIST = resources.files("trainer.auto") / "starts.yaml"
FROZEN = {"model.freeze": "both", "inputs.augment": "none", "model.lora": 0}  # so that trials share the features
# For a model that has one space already. Its heads should move little.
ADAPTING = {"epochs": 10, "loss.name": "unicl", "loss.tau": 0.03, "optim.head_lr": 3e-4}


@dataclass(frozen=True)
class Start:
    """A model to start from, with the keys of its first trial. starts.yaml explains `needs` and `optional`."""

    name: str
    keys: Keys
    needs: str | None = None
    optional: bool = False

    @classmethod
    def of(cls, name: str, keys: Keys | None = None, recipe: str | None = None, **conditions: Any) -> "Start":
        own = as_layer((flags.read_settings(recipe) if recipe else {}) | flags.typed(keys or {}))
        own = {key: value for key, value in own.items() if key not in ("data", "out")}
        below = ADAPTING if own.get("model.init") else as_layer(flags.read_settings("align"))
        if own.get("model.head") == "mlp":  # which CCA cannot solve
            below = over(below, {"model.head_init": "random"})
        return cls(name, over(below, own, FROZEN), **conditions)


def starts_for(own: Sequence[str], *, grey: bool, gpu: bool) -> list[Start]:
    """The starts that suit the pictures and the hardware. Each of `own` is a model, a YAML file of keys or a recipe."""
    listed = parse_yaml(LIST.read_text("utf-8"), LIST)
    starts = [*map(_users, dict.fromkeys(own)), *(Start.of(**entry) for entry in listed)]
    return [start for start in starts if {None: True, "grey": grey, "gpu": gpu}[start.needs]]


def over(*layers: Keys) -> dict[str, Any]:
    """The keys of these layers, of which the later win, as they do in a run."""
    return Layers(asked=layers).merged()


def _users(name: str) -> Start:
    if name in flags.recipes() or Location(name).is_file():
        return Start.of(name, recipe=name)
    return Start.of(name, {"model.init": name})
