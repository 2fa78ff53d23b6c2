"""Trains a start's heads on features that are at hand, as a run would, but with no towers and no files."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models
from torch import Tensor, nn

from pipeline.dataset.reader import DataSet
from trainer.config import Config
from trainer.data.mix import Mix
from trainer.data.pinned import PinnedDataSets
from trainer.data.triplets import Triplets
from trainer.encoding.features import FeatureCache
from trainer.evaluation.classifiers.head_probe import examples_of
from trainer.evaluation.validation import Validation, Validator
from trainer.launch.heads import solve_heads, starting_callbacks
from trainer.launch.job import with_schedule
from trainer.model.build import seeded
from trainer.model.dual_encoder import DualEncoder
from trainer.runs.log import Line
from trainer.training.cached import CachedBatches
from trainer.training.distributed import World
from trainer.training.head_init import heads_of, set_heads
from trainer.training.loop import Callback, TrainState, fit
from trainer.training.step import Trainer

CPU = torch.device("cpu")

OnLine = Callable[[Line, int], None]  # takes a validation, as a line of the log, and the steps of the whole trial


class Bench:
    """All that the trials of one start share. It holds no tower, so it is cheap to send to another machine.

    Args:
        features: Of the start.
        batches: The training samples' features.
        validator: Scores each trial.
        config: The start's settings.
        pinned: The run's data sets.
    """

    def __init__(
        self,
        features: FeatureCache,
        batches: CachedBatches,
        validator: Validator,
        config: Config,
        pinned: PinnedDataSets,
    ) -> None:
        model = features.model
        self.architecture, self.defaults = model.architecture, model.defaults
        self.widths, self.heads = (model.image_width, model.text_width), heads_of(model)
        self.batches, self.validator, self.pinned = batches, validator, pinned
        self.answers: dict[Hashable, Tensor] = {}
        # Ask once for all that a trial will ask for.
        remembering = RememberedFeatures(self._model(config), self.answers, features)
        validator.score(remembering)
        self.has_labels = bool(list(examples_of(remembering, batches, config)))

    def train(self, config: Config, on_line: OnLine) -> None:
        """Take the steps of `config`. `on_line` can end the trial by raising."""
        mix = Mix(config, self.pinned)
        config, model, batches = with_schedule(config, mix.steps), self._model(config), copy.copy(self.batches)
        batches.triplets = Triplets(mix, slice(None))
        features = RememberedFeatures(model, self.answers)
        callbacks = starting_callbacks(model, config, lambda: solve_heads(features, batches, config))
        trainer = Trainer(model, config, mix.steps, World())
        callbacks = [Validation(self.validator, trainer, features), _PassOnScores(trainer, on_line), *callbacks]
        steps = (batches[index].to(CPU) for index in range(mix.steps))
        fit(trainer.train_step, steps, TrainState(0, mix.steps), callbacks, World())

    def _model(self, config: Config) -> DualEncoder:
        architecture = replace(self.architecture, head=config.model.head, dim=config.model.dim)
        if not config.model.init:
            architecture = replace(architecture, text_landmarks=config.model.landmarks())
        with seeded(config.seed):
            model = DualEncoder(architecture, nn.Identity(), nn.Identity(), Tokenizer(models.BPE()), self.widths)
        model.defaults = self.defaults
        if config.model.init:
            set_heads(model, self.heads)
        return model


class RememberedFeatures(FeatureCache):
    """Answers each request as `source` once did. Every validation makes the same requests."""

    def __init__(self, model: DualEncoder, answers: dict[Hashable, Tensor], source: Any = None) -> None:
        super().__init__(model, keep=False, precision="fp32")
        self.answers, self.source = answers, source

    def images(self, dataset: DataSet, rows: np.ndarray, *, every: bool = False) -> Tensor:
        if (request := (dataset.fingerprint, rows.tobytes(), every)) not in self.answers:
            self.answers[request] = self.source.images(dataset, rows, every=every)
        return self.answers[request]

    def texts(self, texts: Sequence[str]) -> Tensor:
        if (request := tuple(texts)) not in self.answers:
            self.answers[request] = self.source.texts(texts)
        return self.answers[request]


class _PassOnScores(Callback):
    def __init__(self, trainer: Trainer, on_line: OnLine) -> None:
        self.trainer, self.on_line = trainer, on_line

    def on_train_start(self, state: TrainState) -> None:
        if state.scores:
            self.on_line({"step": 0} | state.scores, state.steps)

    def on_step_end(self, state: TrainState) -> None:
        if state.scores:
            self.on_line({"step": state.step} | self.trainer.measure() | state.scores, state.steps)
