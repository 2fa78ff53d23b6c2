"""The keys that a run's model decides, so that config.yaml and MLflow show what really runs.

`model.init` decides the architecture's keys. A model whose `Defaults` are binding also brings its `inputs.` keys, its
temperature and no frozen layers, wherever the user has set none.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from infra import plugins
from infra.errors import UserError
from trainer import losses
from trainer.config import Config
from trainer.model import pretrained
from trainer.model.architecture import Architecture, Defaults
from trainer.model.build import is_transformers_image, names_code, outline_of

DECIDED_BY_INIT = tuple(
    f"model.{name}"
    for name in (
        "image",
        "text",
        "pretrained",
        "head",
        "dim",
        "text_pooling",
        "image_options",
        "text_options",
        "image_grid",
    )
)
NOTHING_FROZEN = {"model.frozen_image_layers": 0, "model.frozen_text_layers": 0, "model.frozen_batch_norm": False}
BROUGHT = ("inputs.image_size", "inputs.resize", "inputs.max_tokens", "loss.tau", "loss.bias", *NOTHING_FROZEN)


class Settled(NamedTuple):
    """A config with its model's keys filled in, and what the user should be told of them."""

    config: Config
    warnings: list[str]


def settle(config: Config, dicom: str | None = None, earlier: Config | None = None) -> Settled:
    """Fill in the keys that the model decides. This may download it.

    Args:
        config: The run as it was asked for.
        dicom: How the run's data sets turned DICOM files into pixels.
        earlier: The stored config of the run that is carried on, if there is one.
    """
    warnings = []
    if config.model.lora and config.model.freeze == "both":  # which elsewhere means that the features never change
        config = _with(config, {"model.freeze": "none"})
        warnings.append("model.lora trains adapters in both frozen encoders. To train the heads alone, set it to 0.")
    if earlier and not (_has_the_model_of(earlier, config) and names_code(earlier.model) <= names_code(config.model)):
        earlier = None
    try:
        settled = _of_init(config, dicom) if config.model.init else Settled(_of_image_tower(config), [])
    except UserError:
        if not earlier:
            raise
        # A run carries on from its checkpoint, though what it began with is gone or out of reach.
        kept = [key for key in BROUGHT if key not in config.given and _value(earlier, key) != "default"]
        same_loss = earlier.loss.name == config.loss.name
        settled = Settled(_with(config, _values(earlier, (k for k in kept if same_loss or "loss." not in k))), [])
    config = settled.config
    if earlier and config.model.init:  # format 1's first runs stored the ignored keys as they were given
        config = _with(config, _values(earlier, DECIDED_BY_INIT))
    return Settled(config, warnings + settled.warnings)


def with_brought_keys(config: Config) -> Config:
    """`config` with only the keys that its model brings, and not those that `model.init` ignores."""
    settled = _values(settle(config).config, BROUGHT)
    return _with(config, {key: value for key, value in settled.items() if value != _value(config, key)})


def refuse_ignored(config: Config, keys: Collection[str]) -> None:
    """Raise a UserError if a sweep's trials would differ only in a key that their model ignores."""
    for key in keys if config.model.init or "model.init" in keys else ():
        if ".".join(key.split(".")[:2]) in DECIDED_BY_INIT:
            raise UserError(f"model.init decides {key}, so its trials would all be the same. Vary another key.")


def _of_image_tower(config: Config) -> Config:
    if not is_transformers_image(config.model.image):
        return config
    pretrained.read_config("model.image", config.model.image)  # whose errors say more
    shown = pretrained.read_preprocess("model.image", config.model.image)
    own = {"inputs.image_size": shown.size, "inputs.resize": shown.resize, "model.frozen_image_layers": 0}
    return _with(config, {key: value for key, value in own.items() if key not in config.given})


def _of_init(config: Config, dicom: str | None) -> Settled:
    architecture, defaults = outline_of(config.model)
    image, text, shown = architecture.image.name, architecture.text.name, architecture.preprocess
    values: tuple = (image, text, True, architecture.head, architecture.dim, architecture.text_pooling, {}, {})
    real = dict(zip(DECIDED_BY_INIT, (*values, architecture.image.grid), strict=True))
    own = _inputs(architecture) | _temperature(config, defaults)
    brought = own | NOTHING_FROZEN if defaults.binding else {}
    settled = _with(config, real | {key: value for key, value in brought.items() if key not in config.given})

    warnings = []
    if ignored := [key for key in real if key in config.given and _value(config, key) != real[key]]:
        warnings.append(
            f"model.init decides the architecture ({image} and {text}, {architecture.head} heads of "
            f"dim {architecture.dim}), so these keys are ignored: {', '.join(ignored)}."
        )
    resolved = {f"loss.{name}": value for name, value in settled.loss.resolved().items()}
    for key, value in own.items():
        # A learned temperature is never a round number.
        if (now := resolved.get(key) or _value(settled, key)) != value and not _is_near(key, now, value):
            warnings.append(
                f"{key} is {now}, but model.init was trained with {value}. To keep that, give --{key} {value}."
            )
    if config.model.head_init == "cca":
        warnings.append("CCA replaces the heads of model.init. To carry on from them, give --model.head_init random.")
    elif _is_siglip(architecture, defaults) and "lam" in settled.loss.resolved():
        warnings.append(
            f"{config.loss.name} pulls the cosine of each matching pair to 1, and SigLIP's are about 0.15, so it moves "
            "the model far from what it knows. To keep more of that, give --loss.name unicl."
        )
    if dicom and dicom != shown.dicom:
        warnings.append(f"The data was sharded with --dicom {dicom}, but model.init has {shown.dicom}.")
    return Settled(settled, warnings)


def _is_siglip(architecture: Architecture, defaults: Defaults) -> bool:
    """Whether it began as a SigLIP and still has its low cosines. One that ReCo has trained has no τ."""
    return architecture.text.name == "siglip_text_model" and defaults.tau is not None


def _inputs(architecture: Architecture) -> dict[str, Any]:
    shown = architecture.preprocess
    return {
        "inputs.image_size": shown.size,
        "inputs.resize": shown.resize,
        "inputs.max_tokens": architecture.max_tokens,
    }


def _temperature(config: Config, defaults: Defaults) -> dict[str, Any]:
    """The model's τ and bias, as far as the run's loss can take them."""
    name = config.loss.name
    if defaults.tau is None or plugins.is_plugin(name) or "tau" not in (takes := losses.default_options(name)):
        return {}
    if "bias" not in takes:
        return {"loss.tau": max(defaults.tau, losses.MIN_TAU)}
    # Without the bias that went with it, a τ would make every pair look positive.
    return {} if defaults.bias is None else {"loss.tau": defaults.tau, "loss.bias": defaults.bias}


def _is_near(key: str, now: Any, value: Any) -> bool:
    return key.startswith("loss.") and abs(now - value) <= 0.02 * abs(value)


def _has_the_model_of(earlier: Config, config: Config) -> bool:
    key = "model.init" if config.model.init else "model.image"
    return _value(earlier, key) == _value(config, key)


def _value(config: Config, key: str) -> Any:
    group, name = key.split(".")
    return getattr(getattr(config, group), name)


def _values(config: Config, keys: Iterable[str]) -> dict[str, Any]:
    return {key: _value(config, key) for key in keys}


def _with(config: Config, values: dict[str, Any]) -> Config:
    """A copy with these values in place of the old ones. They do not count as given by the user."""
    settings = config.to_dict()
    for key, value in values.items():
        group, name = key.split(".")
        settings[group][name] = value
    return Config.of(settings).given_only(config.given)
