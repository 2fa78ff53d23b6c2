"""`Config`: all the keys of a training run."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

from infra.errors import UserError
from infra.storage import Location
from trainer.config.checks import ConfigGroup
from trainer.config.groups import DataConfig, InputsConfig, LossConfig, ModelConfig, OptimConfig, ValConfig
from trainer.config.layers import Layers, as_layer, nest
from trainer.config.resources import Resources

# These say where and how fast a run goes, and what it reports, so they may change when it carries on.
MACHINE_KEYS = (
    "out",
    "local",
    "workers",
    "loaders",
    "cpus_per_worker",
    "gpus_per_worker",
    "micro_batch",
    "sync_batch_norm",
    "shard_weights",
    "activation_checkpointing",
    "compile",
    "wait",
    "max_minutes",
    "log_every",
    "checkpoint_every",
    "log_model",
    "watch",
)
MAX_FOLDS = 20


@dataclass(frozen=True)
class Config(ConfigGroup):
    """The settings of a training run, for `train`. Each is also a flag and a YAML key.

    Groups can be plain dictionaries: `Config(data=["photos"], loss={"name": "unicl"})`. A Config is frozen, and
    `changed` gives a copy. A key that is left out may take its value from the model, or from the run that is resumed.

    Args:
        data: Data sets: each a path, or {path, name, share, prompts, prompt_share, queries}.
        minutes: The time that the recipe auto plans for, downloads aside. Default: 20.
        starts: More for auto to start from: each a model, a YAML file of keys or a recipe.
        max_samples: Train on at most this many samples of each data set.
        exclude: A CSV file, such as `unireco check` writes. The samples in its column id are not trained on.
        steps: The length of the run.
        epochs: The length as passes over all the training samples, instead of steps. Default: 10 between two frozen
            encoders, and otherwise 5.
        batch_size: Triplets in a step, over all workers.
        seed: Decides the initial weights and every batch.
        fold: Such as 2/5: pool the stored splits, and hold out the second fifth of the groups, for cross-validation.
        precision: auto is bf16 where the hardware has it, fp16 on older GPUs, and otherwise fp32.
        fp32_features: On a CPU, encode cached features and validate in fp32, whatever the precision.
        model: The encoders and their heads: a ModelConfig, or a mapping of its keys.
        inputs: How pictures and texts are prepared: an InputsConfig, or a mapping.
        loss: The loss and its options: a LossConfig, or a mapping.
        optim: The optimizer and its schedule: an OptimConfig, or a mapping.
        val: Validation during training: a ValConfig, or a mapping.
        watch: Data sets that are scored before and after but never trained on, to show what was forgotten.
        keep: Which step model/ holds: the one that validated best, which may be the start, or the last.
            With last, a finished run also keeps best/ and its checkpoints.
        out: The run folder. Default: a new one in UNIRECO_HOME.
        local: Train in this process, without Ray.
        workers: Training processes.
        loaders: Processes that decode pictures, for each worker. Default: none on a CPU, up to 8 on a GPU.
        cpus_per_worker: Default: an even share of a node, at most 12.
        gpus_per_worker: Default: 1 if there are GPUs.
        micro_batch: The most samples that a worker encodes at once, or auto for the most that fit the GPU. The gradient
            stays the full batch's.
        sync_batch_norm: On several GPUs, batch norm takes its statistics from all. With false, each takes its own.
        shard_weights: Divide the encoders' weights, gradients and optimizer state among the workers, with FSDP2.
        activation_checkpointing: Save memory by computing each layer again in the backward pass.
        compile: Use torch.compile, with CUDA graphs on a GPU.
        wait: Seconds to wait for a cluster to grow. Default: 0, unless it autoscales.
        max_minutes: Save and exit with 75 after this long.
        log_every: Steps between lines of metrics.jsonl.
        checkpoint_every: Steps between checkpoints. Default: every five minutes.
        log_model: Log the model to MLflow, ready to serve. Default: to a store on this machine, and not to a server.

    Raises:
        ValueError: A key is unknown, a value is impossible, or two keys contradict each other.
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
    micro_batch: int | Literal["auto"] | None = None
    activation_checkpointing: bool = False
    compile: bool = False
    wait: float | None = None
    max_minutes: float | None = None
    log_every: int = 10
    checkpoint_every: int | None = None
    sync_batch_norm: bool = True
    fold: str | None = None
    shard_weights: bool = False
    fp32_features: bool = False
    keep: Literal["best", "last"] = "best"
    log_model: bool | None = None
    watch: list[DataConfig] = field(default_factory=list)
    minutes: float | None = None
    starts: list[str] = field(default_factory=list)
    max_samples: int | None = None
    exclude: str | None = None

    def __post_init__(self) -> None:
        self._set(
            data=DataConfig.list_of(self.data),
            watch=DataConfig.list_of(self.watch),
            starts=list(map(str, self.starts if isinstance(self.starts, list | tuple) else [self.starts])),
            model=ModelConfig.of(self.model),
            inputs=InputsConfig.of(self.inputs),
            loss=LossConfig.of(self.loss),
            optim=OptimConfig.of(self.optim),
            val=ValConfig.of(self.val),
            out=None if self.out is None else str(self.out),
            exclude=str(Location(self.exclude)) if self.exclude else None,
        )

        self._check_choices()
        self._check_range(2, math.inf, "batch_size", "max_samples")
        self._check_range(1, math.inf, "steps", "log_every", "checkpoint_every")
        if self.micro_batch != "auto":
            self._check_range(1, math.inf, "micro_batch")
        self._check_range(0, math.inf, "loaders")
        self._check_range(0, 2**64 - 1, "seed")  # what torch takes
        self._check_range(0, math.inf, "epochs", "minutes", "max_minutes", above=True)
        self.resources()
        if self.fold is not None:
            self._set(fold="{}/{}".format(*parse_fold(self.fold)))
        if both := {entry.path for entry in self.watch} & {entry.path for entry in self.data}:
            raise UserError(f"{min(both)} is in both data and watch, which is never trained on. Drop it from watch.")
        if self.steps and self.epochs:
            raise UserError("Both steps and epochs are set. Give one of them.")
        if self.batch_size % self.workers:
            raise UserError(
                f"{self.workers} workers cannot share a batch of {self.batch_size} evenly. "
                "Make batch_size a multiple of workers."
            )

    @classmethod
    def of_layers(cls, layers: Layers) -> Self:
        """Merge the layers. Raises UserError if a key is unknown or a value impossible."""
        config = cls.of(nest(layers.merged()))
        config._set(layers=layers)
        return config

    @cached_property
    def layers(self) -> Layers:
        """Where its values come from. A Config that was made directly has one layer, its arguments."""
        return Layers(asked=(as_layer(self.named()),))

    def samples_at_once(self) -> int:
        """How many samples a worker encodes at once. With `micro_batch auto` it is the most that may be chosen."""
        share = self.batch_size // self.workers
        return min(self.micro_batch, share) if isinstance(self.micro_batch, int) else share

    def shards_among(self, workers: int) -> bool:
        """Whether `shard_weights` has anything to divide. Towers that are both frozen stay whole."""
        return self.shard_weights and workers > 1 and self.model.freeze != "both"

    def scored_data(self) -> list[DataConfig]:
        """The data sets that the run validates on."""
        return self.data if self.val.data is None else self.val.data

    def resources(self) -> Resources:
        return Resources(self.local, self.workers, self.cpus_per_worker, self.gpus_per_worker, self.wait)

    def to_dict(self) -> dict[str, Any]:
        """Every setting, as plain values that `Config.of` and --config take."""
        return asdict(self) | {"loss": self.loss.resolved()}

    def changed(self, changes: Mapping[str, Any]) -> "Config":
        """Return a copy with some keys changed, as flags would change them.

        Args:
            changes: Values by their dotted keys, such as `{"loss.lam": 0.3}`.

        Raises:
            ValueError: A key is unknown, or a value is impossible.
        """
        return Config.of_layers(self.layers.changed(changes))


def parse_fold(fold: str) -> tuple[int, int]:
    """(2, 5) from "2/5". Raises UserError for anything that names no fold."""
    found = re.fullmatch(r" *([0-9]{1,2}) */ *([0-9]{1,2}) *", str(fold))
    number, count = map(int, found.groups()) if found else (0, 0)
    if not (1 <= number <= count and 2 <= count <= MAX_FOLDS):
        raise UserError(f"fold must be like 2/5, the second of five folds, with 2 to {MAX_FOLDS} folds, not {fold!r}.")
    return number, count
