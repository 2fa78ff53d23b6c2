"""`train`, which gives a run to `auto` unless the user has set its model or its length."""

import os
from collections.abc import Mapping
from typing import Any

from infra import env
from infra.errors import UserError
from infra.home import output
from trainer.auto.driver import run_auto
from trainer.config import Config, Layers
from trainer.config.flags import config_from
from trainer.launch.driver import run_manual
from trainer.runs.folder import AUTO, RunFolder


@env.applied()
def train(config: Config | Mapping[str, Any] | str | os.PathLike[str] | None = None, **keys: Any) -> dict[str, Any]:
    """Train as `unireco train` does, or carry on the run in `out`.

    With no recipe, and none of `steps`, `epochs` and the keys under `model`, this is the recipe auto: it finds the best
    model that it can within `minutes`, and judges it.

    Args:
        config: A Config or a mapping of its keys, the name of a recipe, or a YAML file.
        keys: Keys to set on top of it, as in `train(data="sets/shop", minutes=5)`.

    Returns:
        The content of results.json, with the run folder as "out". With auto or `watch`, "verdict" is that of
        verdict.json.

    Raises:
        ValueError: A key, the data or the run folder is wrong.
    """
    if isinstance(config, str | os.PathLike):
        config = config_from(os.fspath(config), keys)
    else:
        config = Config.of(config or {})
        config = config.changed(keys) if keys else config
    config.resources().executor().check()
    return run_auto(config) if is_auto(config.layers) else run_manual(config)


def is_auto(layers: Layers) -> bool:
    """Whether these keys leave the run to auto. Raises UserError if they ask for both auto and a manual run."""
    chosen = {key: value for key, value in layers.chosen().items() if value or key.startswith("model.")}
    if manual := next((key for key in chosen if key in ("steps", "epochs") or key.startswith("model.")), None):
        if planning := next((key for key in ("minutes", "starts") if key in chosen), None):
            cause = f"the recipe {layers.recipe_name}" if manual in layers.recipe else manual
            raise UserError(
                f"{planning} is for the recipe auto, which chooses the model and the length, but {cause} sets those. "
                "Drop one. To have auto try a model or a recipe, give it in starts. To limit a run, set max_minutes."
            )
        return False
    begun = chosen.get("out") and RunFolder(output(chosen["out"])).check()
    return not begun or begun.get("recipe") == AUTO
