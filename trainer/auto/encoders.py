"""The starts' towers at work: in this process, or on workers that keep each model loaded for the whole plan."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from infra.allocator import reuse_freed_memory
from infra.cluster import Allocation, Executor
from infra.cluster.connection import is_joined
from infra.cluster.executor import Map
from trainer.config import Config
from trainer.config.encoding import EncodingOptions
from trainer.encoding.features import FeatureCache
from trainer.encoding.workers import ModelHandle, WorkerFeatures
from trainer.evaluation.task import Split
from trainer.model.build import build_model, seeded
from trainer.model.dual_encoder import DualEncoder

SECONDS_TIMED = 0.4  # the batch doubles until it takes this long
FEWEST_TIMED, MOST_TIMED = 8, 1024


class Encoders:
    """Gives the features of any model. `with_workers` makes one."""

    def __init__(self, options: EncodingOptions, executor: Executor, allocation: Allocation, pool: Map) -> None:
        self.options, self.executor, self.allocation, self.pool = options, executor, allocation, pool

    def open(self, config: Config, dicom: str) -> FeatureCache:
        """The features of the model that a run with these settled keys starts from. This may download it."""
        handle = _StartHandle(self, config, dicom)
        if self.executor.in_this_process:
            return handle.features
        # Every worker loads it now. One that did so later would be timed as slow.
        list(self.pool(partial(_load, handle), range(self.allocation.workers)))
        if is_joined():  # its workers may have other hardware than this process, which will read what they encode
            precisions = {handle.precision_of("image"), handle.precision_of("text")}
            handle.fix_precision(precisions.pop() if len(precisions) == 1 else "fp32")
        return _PoolFeatures(handle)

    def take_over(self, features: FeatureCache) -> FeatureCache:
        """Features that `open` gave on earlier workers, now computed by these."""
        if isinstance(features, _PoolFeatures):
            vars(features.handle).update(allocation=self.allocation, pool=self.pool)
        return features


def encoding_options(config: Config) -> EncodingOptions:
    """Unless the user has set `workers`, encoding takes all that fit."""
    workers = config.workers if "workers" in config.layers.chosen() else None
    resources: dict[str, Any] = vars(config.resources()) | {"workers": workers}
    return EncodingOptions(config.precision, **{key: value for key, value in resources.items() if key[0] != "_"})


@contextmanager
def with_workers(options: EncodingOptions, executor: Executor) -> Iterator[Encoders]:
    with executor.start() as allocation, executor.pool(allocation) as pool:
        yield Encoders(options, executor, allocation, pool)


@dataclass(frozen=True)
class Pace:
    """The seconds that a start takes to encode a picture, and a text."""

    picture: float
    text: float

    @classmethod
    def of(cls, features: FeatureCache, split: Split, texts: Sequence[str]) -> "Pace":
        """Time some of these samples and texts, whether or not the store has them."""
        for side in ("image", "text"):
            features.precision_of(side)  # its probe is stored, unlike what is timed
        reuse_freed_memory()  # as a cache that keeps its features does
        keep, features.keep = features.keep, False
        try:
            picture = _seconds_each(lambda count: split.part(slice(count)).encode(features), len(split.rows))
            return cls(picture, _seconds_each(lambda count: features.texts(texts[:count]), len(texts)))
        finally:
            features.keep = keep


def _seconds_each(encode: Callable[[int], object], most: int) -> float:
    encode(min(FEWEST_TIMED, most))  # the first call is slow
    count = FEWEST_TIMED
    while True:
        count, began = min(count, most), time.monotonic()
        encode(count)
        if (seconds := time.monotonic() - began) >= SECONDS_TIMED or count >= min(most, MOST_TIMED):
            return seconds / count
        count *= 2


class _StartHandle(ModelHandle):
    """A model by its training keys. A worker builds it once, however often it is sent the handle."""

    def __init__(self, encoders: Encoders, config: Config, dicom: str) -> None:
        super().__init__(config.model.init or config.model.image, encoders.options)
        self.executor, self.allocation, self.pool = encoders.executor, encoders.allocation, encoders.pool
        self.config, self.dicom, self.token = config, dicom, uuid.uuid4().hex

    def __reduce__(self) -> tuple[Any, ...]:
        state = {key: value for key, value in vars(self).items() if key not in ("model", "features", "pool")}
        return _workers_copy, (state | {"_is_copy": True},)

    @cached_property
    def model(self) -> DualEncoder:
        with seeded(self.config.seed):
            return build_model(self.config.model, self.config.inputs, self.dicom).eval()

    def map(self, work: Callable[[Any], Any], plans: Sequence[Any]) -> Iterator[Any]:
        return self.pool(work, plans)


_COPIES: dict[str, _StartHandle] = {}  # in a worker


def _load(handle: _StartHandle, worker: int) -> int:
    return handle.features.width("image")


def _workers_copy(state: dict[str, Any]) -> _StartHandle:
    handle = _COPIES.setdefault(state["token"], _StartHandle.__new__(_StartHandle))
    vars(handle).update(state)
    return handle


class _PoolFeatures(WorkerFeatures):
    texts = FeatureCache.texts  # the workers have the model already, so even a few texts go to them
