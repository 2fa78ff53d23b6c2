"""A start that is in the race: its towers, its pace, and the training samples that it has encoded."""

import time
from dataclasses import replace
from functools import cached_property
from typing import Any

from infra import console, plugins
from infra.wording import plural
from trainer.auto.bench import Bench
from trainer.auto.encoders import Encoders, Pace
from trainer.auto.moves import NO_TRAINING, PROBE, Move, first_moves, moves_for
from trainer.auto.record import RaceRecord
from trainer.auto.starts import Start, over
from trainer.auto.workload import Workload
from trainer.config import Config, loss_keys
from trainer.config.layers import Keys
from trainer.data.mix import Mix
from trainer.data.suited_keys import dicom_of
from trainer.data.triplets import Triplets
from trainer.evaluation.validation import Validator
from trainer.launch.job import settle
from trainer.training.cached import CachedBatches

FEWEST_STEPS = 60  # of a start's first trial, however few the samples
LARGE_BATCH, SAMPLES_FOR_LARGE_BATCHES = 256, 2048  # it takes half the time for an epoch, and has more negatives
SAMPLES_A_SECOND = 6_000  # that heads train on, roughly, on one core
FEATURE_BYTES = 2**31  # of a start's training samples, which every trial holds in memory


class Contender:
    """Making one loads the start, and may download it.

    Args:
        start: The model and its first keys.
        asked: The user's keys, which every trial holds.
        workload: The run's data.
        encoders: Runs the towers.

    Attributes:
        config: The start's keys, settled as a run would.
        limit: The `max_samples` that it has encoded.

    Raises:
        UserError: The model cannot be had, or does not take the user's keys.
    """

    def __init__(self, start: Start, asked: Config, workload: Workload, encoders: Encoders) -> None:
        self.name, self.is_optional, self.workload = start.name, start.optional, workload
        self.keys = over(start.keys, _loss_with_held_options(start, asked), {"batch_size": workload.batch_size})
        layers = replace(asked.layers, defaults={}, recipe=self.keys, recipe_name="auto")
        layers = layers.changed({"data": asked.data, "workers": 1, "minutes": None, "starts": []})
        self.config, _, _ = settle(Config.of_layers(layers), workload.datasets)
        self.features = encoders.open(self.config, dicom_of(workload.datasets))
        self.keys["precision"] = self.features.precision
        self.pace = Pace(0, 0)
        self.limit = 0
        self.trial_seconds = 0.0
        self._seconds_each = 0.0  # of the last training samples that it encoded
        self._batches: CachedBatches | None = None

    @property
    def is_joint(self) -> bool:
        """Whether it can be scored untrained."""
        return self.config.model.init is not None

    @property
    def must_augment(self) -> bool:
        """Whether the user holds `inputs.augment`, so that the winner cannot train on cached features."""
        return self.config.inputs.augment != "none"

    @property
    def samples(self) -> int:
        return self.workload.train.count(self.limit)

    @property
    def most(self) -> int:
        """The `max_samples` that takes all there is, as far as memory allows."""
        model, train = self.features.model, self.workload.train
        fit = train.limit_for(
            FEATURE_BYTES / (4 * (train.pictures * model.image_width + train.texts * model.text_width))
        )
        return min(fit, self.config.max_samples or fit)

    def config_with(self, keys: Keys) -> Config:
        """The settled config with these keys below the user's."""
        config = Config.of_layers(replace(self.config.layers, recipe=keys))
        return config.changed({"max_samples": keys["max_samples"]}) if keys.get("max_samples") else config

    def first_keys(self, kind: str) -> dict[str, Any]:
        """Those of its first trial of a kind, with a length that suits its samples and the time for a trial."""
        limit = None if self.samples == self.workload.train.count(None) else self.limit
        keys = self.keys | {"max_samples": limit}
        if kind != "heads":
            return over(keys, NO_TRAINING, PROBE if kind == "probe" else {})
        if min(self.limit, *self.workload.train.sizes) >= SAMPLES_FOR_LARGE_BATCHES:
            keys["batch_size"] = LARGE_BATCH
        usual, steps_an_epoch = keys.get("epochs") or 1, max(self.samples // self.config_with(keys).batch_size, 1)
        epochs = min(max(usual, FEWEST_STEPS / steps_an_epoch), 3 * usual)
        affordable = SAMPLES_A_SECOND * self.trial_seconds / self.samples
        return over(keys, {"epochs": float(f"{min(epochs, affordable):.2g}")})

    def with_steps_for(self, config: Config, seconds: float) -> Config:
        """The config, cut to the steps that fit in this time when the towers run at each."""
        seconds -= self.workload.train.seconds(self.pace, self.limit) if config.model.solves_heads() else 0
        fit = int(seconds / (config.batch_size * (self.pace.picture + self.pace.text)))
        return config.changed({"steps": max(min(Mix(config, self.workload.pinned).steps, fit), 1)})

    def first_moves(self) -> list[Move]:
        return first_moves(self.bench.has_labels)

    def moves(self) -> list[Move]:
        has_both = any(dataset.tally("train").both.any() for dataset in self.workload.datasets)
        first, width = self.config_with(self.first_keys("heads")), self.features.model.image_width
        return moves_for(first, has_labels=self.bench.has_labels, has_both=has_both, width=width, samples=self.samples)

    @cached_property
    def validator(self) -> Validator:
        return Validator(self.config_with(self.keys), self.workload.pinned)

    @cached_property
    def bench(self) -> Bench:
        assert self._batches
        return Bench(self.features, self._batches, self.validator, self.config, self.workload.pinned)

    def encode_within(self, seconds: float, record: RaceRecord, stage: str) -> None:
        """Encode more training samples for about this long, or else as many as an earlier command did at this stage."""
        before = self.samples
        with console.progress(f"Encoding with {self.name}"):
            self.encode(record.decide(f"{stage} samples of {self.name}", lambda: self._encode_for(seconds, record)))
        if self.samples > before:
            console.say(f"{self.name} has encoded {plural(self.samples, 'training sample')}.")

    def _encode_for(self, seconds: float, record: RaceRecord) -> int:
        """Returns the `max_samples` that it reached. What the store has already takes no time."""
        deadline, load = time.monotonic() + seconds, self.workload
        while self.limit < self.most:
            record.check_max_minutes()
            before, began = self.samples, time.monotonic()
            each = max(load.train.seconds_each(self.pace), self._seconds_each)
            affordable = (deadline - began) / each
            if self.limit and affordable < max(before / 20, load.batch_size / 4):
                break
            # The pace is an estimate, and prompts for sets of classes come on top. So no piece is a large bet.
            piece = min(affordable if affordable < before / 2 else affordable / 2, before, record.until_stop / each)
            self.encode(min(max(load.train.limit_for(before + piece), self.limit + 1, load.fewest), self.most))
            self._seconds_each = (time.monotonic() - began) / (self.samples - before) if piece >= before / 20 else 0
            record.save()
        return self.limit

    def encode(self, limit: int) -> None:
        """Encode the training samples of this `max_samples`, with every text and prompt that a trial may draw."""
        if limit != self.limit:
            keys = self.keys | {"max_samples": limit, "inputs.prompt_share": 0.5}
            mix = Mix(self.config_with(keys), self.workload.pinned)
            earlier = self._batches.all_texts if self._batches else None
            self._batches, self.limit = CachedBatches(Triplets(mix, slice(None)), self.features, earlier), limit
            vars(self).pop("bench", None)


def _loss_with_held_options(start: Start, asked: Config) -> Keys:
    """Another loss than the start's, if that lacks an option which the user has set, such as loss.lam."""
    held = {key for key in asked.layers.chosen() if key.startswith("loss.")}
    own = start.keys["loss.name"]
    if "loss.name" in held or plugins.is_plugin(own):
        return {}
    return {"loss.name": own if held <= set(loss_keys(own)) else asked.loss.name}
