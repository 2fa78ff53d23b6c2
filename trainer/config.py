"""Every training key. A Config that exists is valid: unknown keys and impossible values are refused as it is made."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Self, get_args, get_origin

from infra.errors import UserError, unknown
from infra.storage import Location
from trainer import losses, plugins

Default = Literal["default"]  # "the loss's own", apart from None, which means something to reference_batch

# These say where and how fast a run goes, so they may change when it carries on.
MACHINE_KEYS = (
    "out",
    "local",
    "workers",
    "loaders",
    "cpus_per_worker",
    "gpus_per_worker",
    "micro_batch",
    "activation_checkpointing",
    "compile",
    "wait",
    "max_minutes",
    "log_every",
    "checkpoint_every",
)


class _Group:
    """What the groups of keys share."""

    prefix = ""

    @classmethod
    def of(cls, given: Any) -> Self:
        """The group itself, or one made from a mapping of its keys."""
        if isinstance(given, cls):
            return given
        if not isinstance(given, Mapping):
            raise UserError(f"{cls.prefix.rstrip('.')} must be a mapping of keys to values, not {given!r}.")
        known = [cls.prefix + key.name for key in fields(cls)]  # type: ignore[arg-type]
        for key in given:
            if f"{cls.prefix}{key}" not in known:
                raise unknown("key", f"{cls.prefix}{key}", known)
        return cls(**given)

    def _check_choices(self) -> None:
        for key in fields(self):  # type: ignore[arg-type]
            if get_origin(key.type) is Literal and getattr(self, key.name) not in get_args(key.type):
                raise unknown(self.prefix + key.name, getattr(self, key.name), get_args(key.type))

    def _check_range(self, low: float, high: float, *names: str, above: bool = False) -> None:
        for name in names:
            value = getattr(self, name)
            if value is None:
                continue
            if not (isinstance(value, int | float) and low <= value <= high and value < math.inf) or (
                above and value == low
            ):
                bounds = f"{'above' if above else 'at least'} {low}" + (f" and at most {high}" * (high < math.inf))
                raise UserError(f"{self.prefix}{name} must be {bounds}, not {value!r}.")


@dataclass
class DataConfig(_Group):
    """One data set of a run.

    Args:
        path: The folder that pipeline.shard wrote.
        name: Its name in the scores. Default: the folder's.
        share: Its share of each batch.
        prompts: Templates for its class names: photo, chest, or a file with one a line. Default: by its source.
    """

    prefix = "data."

    path: str
    name: str | None = None
    share: float | None = None
    prompts: str | list[str] | None = None

    def __post_init__(self) -> None:
        place = Location(self.path)
        self.path, self.name = str(place), self.name or place.name
        self._check_range(0, 1, "share", above=True)

    @classmethod
    def list_of(cls, given: Any) -> list[Self]:
        entries = []
        for entry in given if isinstance(given, list | tuple) else filter(None, [given]):
            if isinstance(entry, Mapping) and "path" not in entry:
                raise UserError(f"The data entry {dict(entry)} needs a path.")
            entries.append(cls.of(entry) if isinstance(entry, cls | Mapping) else cls(str(entry)))
        names = [entry.name for entry in entries]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"Two data sets are named {twice!r}. Name one: '{{path: FOLDER, name: other}}'.")
        return entries


@dataclass
class ModelConfig(_Group):
    """The dual encoder.

    Args:
        image: A timm name, or module:Class.
        text: A transformers name or folder, or module:Class.
        pretrained: Start from the encoders' published weights.
        init: A model folder or CLIP checkpoint to start from. It decides the towers, heads and tokenizer.
        head: What projects each encoder's output into the shared space.
        dim: The size of the shared space.
        text_pooling: How a text's tokens become one vector.
        frozen_image_layers: Freeze the image encoder's stem and this many stages or blocks.
        frozen_text_layers: Freeze the text encoder's embeddings and this many layers.
        freeze: Freeze whole encoders. The heads always train.
        image_options: Arguments for the image encoder, such as drop_path_rate.
        text_options: Changes to the text encoder's configuration, or arguments for its class.
    """

    prefix = "model."

    image: str = "resnet18.a1_in1k"
    text: str = "sentence-transformers/all-MiniLM-L6-v2"
    pretrained: bool = True
    init: str | None = None
    head: Literal["mlp", "linear"] = "linear"
    dim: int = 512
    text_pooling: Literal["mean", "max", "cls", "last"] = "mean"
    frozen_image_layers: int = 0
    frozen_text_layers: int = 0
    freeze: Literal["none", "image", "text", "both"] = "none"
    image_options: dict[str, Any] = field(default_factory=dict)
    text_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._check_choices()
        self._check_range(1, math.inf, "dim")
        self._check_range(0, math.inf, "frozen_image_layers", "frozen_text_layers")
        self.text = _absolute_if_there(self.text)
        self.init = self.init and _absolute_if_there(self.init)


@dataclass
class InputsConfig(_Group):
    """How samples become triplets.

    Args:
        image_size: The side of the square that the image encoder sees.
        resize: How a picture is made square.
        augment: Random changes to training pictures.
        max_tokens: Longer texts are cut, keeping their end token.
        prompt_share: How often a sample with both texts and classes gets a prompt.
        positives: Whether a sample's classes are its label only when a prompt was drawn, or always.
    """

    prefix = "inputs."

    image_size: int = 224
    resize: Literal["crop", "pad", "squash"] = "crop"
    augment: Literal["none", "crop", "convirt"] = "crop"
    max_tokens: int = 64
    prompt_share: float = 0.0
    positives: Literal["drawn", "classes"] = "drawn"

    def __post_init__(self) -> None:
        self._check_choices()
        self._check_range(16, 4096, "image_size")
        self._check_range(3, math.inf, "max_tokens")
        self._check_range(0, 1, "prompt_share")


@dataclass
class LossConfig(_Group):
    """The loss. Setting an option that it lacks is an error.

    Args:
        name: infonce, unicl, reco, oc, unireco, or module:Class.
        lam: λ of reco, oc and unireco (0.6).
        reference_batch: The batch size that λ is meant for (64); null applies λ as it is at any size.
        tau: τ of infonce and unicl, or where a learned one starts (0.07).
        learn_tau: Learn τ (true).
        image_weight: The weight of the image-to-text direction (0.5).
        options: Arguments for a module:Class.
    """

    prefix = "loss."

    name: str = "reco"
    lam: float | Default = "default"
    reference_batch: int | Default | None = "default"
    tau: float | Default = "default"
    learn_tau: bool | Default = "default"
    image_weight: float | Default = "default"
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.options and not plugins.is_plugin(self.name):
            raise UserError(f"loss.options is for a module:Class. Set {self.name}'s options as loss.OPTION.")
        losses.make_loss(self.name, **self.arguments())

    def arguments(self) -> dict[str, Any]:
        """The options that were set, for `make_loss`."""
        given = {key: value for key, value in asdict(self).items() if value != "default"}
        return {key: value for key, value in given.items() if key not in ("name", "options")} | self.options

    def resolved(self) -> dict[str, Any]:
        """The keys that this loss has, with no default left unsaid."""
        if plugins.is_plugin(self.name):
            return {"name": self.name, "options": self.arguments()}
        return {"name": self.name} | losses.default_options(self.name) | self.arguments()


@dataclass
class OptimConfig(_Group):
    """The optimiser. The learning rate rises linearly, then falls along a cosine.

    Args:
        name: adam adds the weight decay to the gradient; adamw keeps it apart.
        lr: The encoders' learning rate.
        head_lr: That of the heads and τ. Default: lr.
        weight_decay: Not applied to norms, biases or τ.
        warmup: The share of the steps over which the rate rises.
        clip: The largest gradient norm; null for no clipping.
    """

    prefix = "optim."

    name: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: float = 1e-4
    head_lr: float | None = None
    weight_decay: float = 0.01
    warmup: float = 0.05
    clip: float | None = 1.0

    def __post_init__(self) -> None:
        self._check_choices()
        self._check_range(0, math.inf, "lr", "head_lr", "weight_decay")
        self._check_range(0, math.inf, "clip", above=True)
        self._check_range(0, 1, "warmup")


@dataclass
class ValConfig(_Group):
    """Validation during training. It never reads a test split.

    Args:
        data: The data sets whose val splits are scored. Default: those trained on.
        metric: The score that picks the best model.
        every: Steps between validations; 0 for the end only. Default: a quarter of the run.
        max_samples: The most samples scored in each data set.
        at_start: Also score the model before its first step.
    """

    prefix = "val."

    data: list[DataConfig] | None = None
    metric: str = "val/score"
    every: int | None = None
    max_samples: int = 5000
    at_start: bool = False

    def __post_init__(self) -> None:
        self.data = None if self.data is None else DataConfig.list_of(self.data)
        self._check_range(0, math.inf, "every")
        self._check_range(2, math.inf, "max_samples")


@dataclass
class Config(_Group):
    """A training run. Groups can be plain dictionaries: `Config(data=["photos"], loss={"name": "unicl"})`.

    Args:
        data: Data sets: each a path, or {path, name, share, prompts}.
        steps: The length of the run.
        epochs: The length as passes over all the training samples, instead of steps. Default: 5.
        batch_size: Triplets in a step, over all workers.
        seed: Decides the initial weights and every batch.
        precision: auto is bf16 where the hardware has it, fp16 on older GPUs, and otherwise fp32.
        out: The run folder. Default: a new one in UNIRECO_HOME.
        local: Train in this process, without Ray.
        workers: Training processes.
        loaders: Processes that decode pictures, for each worker. Default: none on a CPU, up to 8 on a GPU.
        cpus_per_worker: Default: an even share of a node, at most 12.
        gpus_per_worker: Default: 1 if there are GPUs.
        micro_batch: The most samples that a worker encodes at once. The gradient stays the full batch's.
        activation_checkpointing: Save memory by computing each layer again in the backward pass.
        compile: Use torch.compile, with CUDA graphs on a GPU.
        wait: Seconds to wait for a cluster to grow. Default: 0, unless it autoscales.
        max_minutes: Save and exit with 75 after this long.
        log_every: Steps between lines of metrics.jsonl.
        checkpoint_every: Steps between checkpoints. Default: every five minutes.
    """

    data: list[DataConfig] = field(default_factory=list)
    steps: int | None = None
    epochs: float | None = None
    batch_size: int = 64
    seed: int = 0
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"

    model: ModelConfig = field(default_factory=ModelConfig)
    inputs: InputsConfig = field(default_factory=InputsConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    val: ValConfig = field(default_factory=ValConfig)

    out: str | None = None
    local: bool = False
    workers: int = 1
    loaders: int | None = None
    cpus_per_worker: float | None = None
    gpus_per_worker: float | None = None
    micro_batch: int | None = None
    activation_checkpointing: bool = False
    compile: bool = False
    wait: float | None = None
    max_minutes: float | None = None
    log_every: int = 10
    checkpoint_every: int | None = None

    def __post_init__(self) -> None:
        self.data = DataConfig.list_of(self.data)
        self.model = ModelConfig.of(self.model)
        self.inputs = InputsConfig.of(self.inputs)
        self.loss = LossConfig.of(self.loss)
        self.optim = OptimConfig.of(self.optim)
        self.val = ValConfig.of(self.val)
        self.out = None if self.out is None else str(self.out)

        self._check_choices()
        self._check_range(2, math.inf, "batch_size")
        self._check_range(1, math.inf, "steps", "workers", "micro_batch", "log_every", "checkpoint_every")
        self._check_range(0, math.inf, "seed", "loaders", "wait")
        self._check_range(0, math.inf, "epochs", "cpus_per_worker", "max_minutes", above=True)
        self._check_range(0, 1, "gpus_per_worker")
        if self.steps and self.epochs:
            raise UserError("Both steps and epochs are set. Give one of them.")
        if self.local and self.workers > 1:
            raise UserError(f"--local trains in one process, not {self.workers}. Drop --local or --workers.")
        if self.batch_size % self.workers:
            raise UserError(
                f"{self.workers} workers cannot share a batch of {self.batch_size} evenly. "
                "Make batch_size a multiple of workers."
            )

    def to_dict(self) -> dict[str, Any]:
        """Every setting, as plain values that `Config.of` and --config take."""
        return asdict(self) | {"loss": self.loss.resolved()}

    def changed(self, changes: Mapping[str, Any]) -> "Config":
        """A copy with some keys changed, as flags would change them: `config.changed({"loss.lam": 0.3})`."""
        return Config.of(override(self.to_dict(), changes))


def override(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Nested `settings` with dotted `changes` applied, less what those make meaningless."""
    flat = flatten(settings)
    if changes.get("steps") or changes.get("epochs"):
        flat |= {"steps": None, "epochs": None}
    if (name := changes.get("loss.name")) and name != flat.get("loss.name"):
        kept = [] if plugins.is_plugin(name) else [f"loss.{option}" for option in losses.default_options(name)]
        flat = {key: value for key, value in flat.items() if not key.startswith("loss.") or key in kept}
    for tower in ("model.image", "model.text"):
        if changes.get(tower, flat.get(tower)) != flat.get(tower):
            flat = {key: value for key, value in flat.items() if not key.startswith(f"{tower}_options.")}

    nested: dict[str, Any] = {}
    for key, value in (flat | flatten(changes)).items():
        *groups, last = key.split(".")
        place = nested
        for group in groups:
            place = place.setdefault(group, {})
            if not isinstance(place, dict):
                raise UserError(f"Unknown key {key!r}: {group} has no keys of its own.")
        place[last] = value
    return nested


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _absolute_if_there(name: str) -> str:
    """A name on the model hub stays as it is. A path is made absolute, since workers start in other folders."""
    place = Location(name)
    return str(place) if place.is_remote or place.exists() else str(name)
