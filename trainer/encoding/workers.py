"""A model at work for a command: in this process, or as a copy on each of an executor's workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infra import cluster, console
from infra.cluster.connection import is_joined
from infra.cluster.executor import Plan, Result
from infra.devices import choose_device
from infra.errors import UserError
from infra.storage import Location
from trainer.config import ModelConfig
from trainer.config.encoding import AnyModel, EncodingOptions, name_of
from trainer.data.loader import default_loaders
from trainer.encoding.features import Batches, FeatureCache
from trainer.encoding.inputs import Inputs
from trainer.model.dual_encoder import DualEncoder
from trainer.model.encoder import Encoder, Side, batch_sizes
from trainer.model.fingerprint import fingerprint
from trainer.model.loading import open_any

MAX_PART_BATCHES = 32
FEW_TEXTS = 1024  # such as prompts, which are done here before a worker has loaded the model


class ModelHandle:
    """A model by its name. It is loaded when first used, and each worker gets the handle without the weights.

    Args:
        name: MODEL, as the user gave it, or a model that `load_model` gave.
        options: Where and how it runs.
        backbone: The BackboneOptions that were given, if MODEL may be a bare backbone.

    Attributes:
        image_weights: If there are any, they replace those of its image tower.
    """

    def __init__(self, name: AnyModel, options: EncodingOptions, backbone: dict[str, Any] | None = None) -> None:
        if isinstance(name, DualEncoder):
            self.model = name
        self.name = str(ModelConfig(init=name_of(name)).init)  # an absolute path, since workers start elsewhere
        self.options, self.executor, self.backbone = options, options.executor(), backbone
        self.image_weights: dict[str, Tensor] = {}
        self.allocation: cluster.Allocation | None = None  # inside `running`
        self._is_copy = False
        self._precisions: dict[Side, str] = {}  # that a worker has reported

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"fingerprint": self.fingerprint, "_is_copy": True}
        return {key: value for key, value in state.items() if key not in ("model", "features")}

    @cached_property
    def model(self) -> DualEncoder:
        """The model as it is stored, until `features` moves it and gives it the `image_weights`."""
        model = open_any(self.name, self.options.trust_code, self.backbone)
        if self._is_copy and fingerprint(model) != self.fingerprint:
            raise UserError(f"{self.name} changed while it was being used. Copy it, and give the copy.")
        return model

    @cached_property
    def fingerprint(self) -> str:
        """That of the stored model. Each worker must find the same."""
        return fingerprint(self.model)

    @cached_property
    def features(self) -> FeatureCache:
        """The features that this process computes, on its own device."""
        options, model = self.options, self.model
        if self._is_copy and self.allocation:
            cpus, device = self.allocation.cpus, choose_device(self.allocation.gpus)
        else:
            cpus, device = options.cpus_per_worker, choose_device(0 if options.gpus_per_worker == 0 else None)
        if self.image_weights:
            model.image.load_state_dict(self.image_weights)
        how: dict[str, Any] = {"precision": options.precision, "batch_size": options.batch_size}
        return FeatureCache(model.to(device), keep=True, loaders=default_loaders(device, cpus), **how)

    def precision_of(self, side: Side) -> str:
        """The precision that a tower computes in on the workers."""
        if self.options.precision != "auto":
            return self.options.precision
        if self.executor.in_this_process or not is_joined():  # the workers have this machine's hardware
            return self.features.precision_of(side)
        if side not in self._precisions:
            with self.executor.start() as self.allocation:
                (self._precisions[side],) = self.map(partial(_own_precision, self), [side])
        return self._precisions[side]

    def fix_precision(self, precision: str) -> None:
        """Make every worker compute in this precision, whatever its own hardware would choose."""
        self.options = replace(self.options, precision=precision)  # type: ignore[arg-type]

    @contextmanager
    def running(self, task: str | None, *shared: Location) -> Iterator[FeatureCache]:
        """Reserve the workers for the block, and yield the features that they compute.

        Args:
            task: What they will do, for a line such as "Embedding 100 samples in this process, on CPU."
            shared: The places that they read or write, besides the model.
        """
        places = [Location(self.name), *shared] if self.name.startswith("/") else shared
        with self.executor.start(*places) as self.allocation:
            if task:
                console.say(f"{task} {self.executor.describe(self.allocation)}.")
            yield self.features if self.executor.in_this_process else WorkerFeatures(self)

    def map(self, work: Callable[[Plan], Result], plans: Sequence[Plan]) -> Iterator[Result]:
        """Inside `running`, yield `work(plan)` for each plan, in any order."""
        return self.executor.map(work, plans, self.allocation)


class WorkerFeatures(FeatureCache):
    """A FeatureCache whose missing features the handle's workers compute, in the batches that one process would."""

    def __init__(self, handle: ModelHandle) -> None:
        super().__init__(handle.features.model, keep=True, precision=handle.options.precision)
        self.handle = handle

    def texts(self, texts: Sequence[str]) -> Tensor:
        return self.handle.features.texts(texts) if len(texts) <= FEW_TEXTS else super().texts(texts)

    def precision_of(self, side: Side) -> str:
        return self.handle.precision_of(side)

    def _encode(self, inputs: Inputs) -> Batches:
        allocation = self.handle.allocation
        assert allocation
        device = "cuda" if allocation.gpus else "cpu"
        batch = batch_sizes(self.model.architecture, device, self.handle.options.batch_size)[inputs.side]
        size = batch * int(np.clip(len(inputs) // (batch * allocation.workers), 1, MAX_PART_BATCHES))
        work = _PartEncoder(self.handle, inputs, size, self.precision_of(inputs.side))
        return self.handle.map(work, range(0, len(inputs), size))


@dataclass
class _PartEncoder:
    """Sent to each worker. It encodes `size` of the inputs, from one place on."""

    handle: ModelHandle
    inputs: Inputs
    size: int
    precision: str

    def __call__(self, start: int) -> tuple[int, np.ndarray]:
        own = self.handle.features
        encoder = Encoder(own.model, self.precision, self.handle.options.batch_size)
        return start, torch.cat(list(self.inputs[start : start + self.size].encode(encoder, own.loaders))).numpy()


def _own_precision(handle: ModelHandle, side: Side) -> str:
    return handle.features.precision_of(side)
