"""The scores of a model in training. Only val splits are read."""

import time
from contextlib import suppress
from statistics import fmean

import numpy as np

from infra.errors import UserError
from pipeline.dataset.reader import DataSet
from trainer.config import Config, DataConfig
from trainer.data.features import FeatureCache
from trainer.evaluation.task import FrozenTask, Split, Unsupported
from trainer.evaluation.tasks.precision import Precision
from trainer.evaluation.tasks.retrieval import Retrieval
from trainer.evaluation.tasks.zero_shot import ZeroShot
from trainer.training.loop import Callback, TrainState
from trainer.training.step import Trainer

SCORE = "val/score"
IN_SCORE = ("mean_recall", "zero_shot/accuracy", "zero_shot/auc")


class Validator:
    """Every task that each val split supports. `names` are the metrics that `score` gives; there may be none."""

    def __init__(self, config: Config) -> None:
        entries = config.data if config.val.data is None else config.val.data
        found = {entry.name: _tasks(entry, config.val.max_samples) for entry in entries}
        self.tasks = {name: tasks for name, tasks in found.items() if tasks}

        names = [f"{name}/val/{metric}" for name, tasks in self.tasks.items() for t in tasks for metric in t.names]
        self.names = [SCORE, *names] if names else []
        trained_on = {entry.path for entry in config.data}
        for entry in entries:
            if entry.name not in self.tasks and entry.path not in trained_on:
                raise UserError(
                    f"{entry.path} is in val.data but has no val split with texts or with two classes, and training "
                    "never reads a test split. Shard it again with a val split, or drop it from val.data."
                )
        if config.val.metric not in (SCORE, *self.names):
            known = f"Choose from: {', '.join(self.names)}." if self.names else "No val split has texts or two classes."
            if "precision" in config.val.metric:
                known += " Precision is scored for a data entry with queries: '{path: FOLDER, queries: TABLE}'."
            raise UserError(f"val.metric {config.val.metric!r} is not a score of this run. {known}")

    def score(self, features: FeatureCache) -> dict[str, float]:
        scores: dict[str, float] = {}
        means = []
        for name, tasks in self.tasks.items():
            split = tasks[0].split
            images = features.images(split.dataset, split.rows)
            own: dict[str, float] = {}
            for task in tasks:
                metrics = task.score(features, images).metrics()
                own |= {metric: metrics[metric] for metric in task.names}
            scores |= {f"{name}/val/{metric}": value for metric, value in own.items()}
            means.append(fmean([own[metric] for metric in IN_SCORE if metric in own] or [own["mean_precision"]]))
        return {SCORE: fmean(means)} | scores if means else {}


class Validation(Callback):
    """Sets `state.scores` every `val.every` steps and at the last.

    Also before the first, with `val.at_start` or if the heads are not random: that is the score to beat.
    """

    def __init__(self, validator: Validator, trainer: Trainer, features: FeatureCache) -> None:
        self.validator, self.trainer, self.features = validator, trainer, features

    def on_train_start(self, state: TrainState) -> None:
        config = self.trainer.config
        at_start = config.val.at_start or config.model.init or config.model.head_init == "cca"
        if state.is_last or (state.step == 0 and at_start):
            self._validate(state)

    def on_step_end(self, state: TrainState) -> None:
        if state.is_last or state.is_due(self.trainer.config.val.every):
            self._validate(state)

    def _validate(self, state: TrainState) -> None:
        if self.validator.names:
            self.trainer.check()  # which also waits for the device, so that only validation is timed
            began = time.monotonic()
            state.scores = self.validator.score(self.features)
            state.seconds_validating += time.monotonic() - began


def _tasks(entry: DataConfig, max_samples: int) -> list[FrozenTask]:
    dataset = DataSet(entry.path)
    rows = dataset.rows("val")
    if len(rows) > max_samples:  # the same ones for every seed, so that runs compare
        rows = np.sort(np.random.default_rng(0).choice(rows, max_samples, replace=False))
    split = Split(dataset, "val", rows)

    tasks: list[FrozenTask] = []
    with suppress(Unsupported):
        tasks.append(Retrieval(split))
    with suppress(Unsupported):
        tasks.append(ZeroShot(split, entry.prompts))
    if entry.queries:
        tasks.append(Precision(split, entry.queries))
    return tasks
