"""The flags that all commands with a MODEL share: how it is opened, and where it runs."""

import os
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from infra import cluster
from infra.errors import UserError
from trainer.config.resources import Resources

COMMON_FLAGS = ("precision", "local", "workers")


class LoadedModel(Protocol):
    """What `load_model` gave. A command's signature names it so, since --help must not wait for torch."""

    source: str


AnyModel = str | os.PathLike[str] | LoadedModel


def name_of(model: AnyModel) -> str:
    """MODEL, as a command would have been given it."""
    return str(getattr(model, "source", model))


@dataclass(frozen=True)
class EncodingOptions:
    """Where and how the model runs.

    Args:
        precision: What the encoders compute in. auto is the fastest that keeps a cosine of 0.99 to fp32.
        batch_size: How many images a worker encodes at once. Default: what suits the device.
        trust_code: Import the module:Class encoders that the model names.
        local: Run in this process, without Ray.
        workers: Encode on Ray, with this many copies of the model. Default: embed and predict take one for each GPU,
            or else for every 4 CPUs; the others run in this process.
        cpus_per_worker: Default: an even share of a node, at most 12.
        gpus_per_worker: Default: 1 if there are GPUs.
        wait: Seconds to wait for a cluster to grow. Default: 0, unless it autoscales.
    """

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    batch_size: int | None = None
    trust_code: bool = False
    local: bool = False
    workers: int | None = None
    cpus_per_worker: float | None = None
    gpus_per_worker: float | None = None
    wait: float | None = None

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise UserError(f"--batch_size must be at least 1, not {self.batch_size}.")
        workers = 1 if self.workers is None else self.workers
        Resources(self.local, workers, self.cpus_per_worker, self.gpus_per_worker, self.wait)  # it checks them

    def local_by_default(self) -> "EncodingOptions":
        """The same options, in this process unless --workers was given."""
        return replace(self, local=self.local or self.workers is None)

    def executor(self) -> cluster.Executor:
        """Raises UserError if this machine cannot run the workers."""
        executor = cluster.make_executor(
            self.local, self.workers, self.cpus_per_worker, self.gpus_per_worker, self.wait
        )
        executor.check()
        return executor.or_simpler()


@dataclass
class BackboneOptions:
    """The flags for a MODEL that is a timm name.

    Args:
        image_size: For a bare backbone: the side of the square that it sees.
        resize: For a bare backbone: how a picture is made square. Grey pictures, such as X-rays, are squashed.
        pretrained: For a bare backbone: false gives it random weights.
        own_preprocessing: For a bare backbone: resize pictures with its own interpolation and crop margin.
    """

    image_size: int = 224
    resize: Literal["crop", "pad", "squash"] = "crop"
    pretrained: bool = True
    own_preprocessing: bool = True
