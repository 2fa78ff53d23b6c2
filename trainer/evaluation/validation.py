"""The scores of a model in training. Only val splits are read."""

import time
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from statistics import fmean
from typing import Any

import numpy as np

from infra import console
from infra.errors import UserError, unknown
from infra.wording import plural
from pipeline.dataset.reader import DataSet
from trainer.config import Config, DataConfig, ValConfig
from trainer.data.pinned import PinnedDataSets
from trainer.encoding.features import FeatureCache
from trainer.evaluation.classifiers.predictor import ValOutputs, ValScores
from trainer.evaluation.labels import has_class
from trainer.evaluation.leaks import TrainingSets, find_leaks, training_sets
from trainer.evaluation.task import FrozenTask, Split, Unsupported
from trainer.evaluation.tasks.precision import Precision
from trainer.evaluation.tasks.retrieval import Retrieval
from trainer.evaluation.tasks.zero_shot import ZeroShot
from trainer.runs import lineage
from trainer.runs.folder import RunFolder
from trainer.training.loop import Callback, TrainState
from trainer.training.step import Trainer

SCORE = "val/score"
SAMPLES_LOOKED_AT = 100  # to tell whether a data set holds reports
IN_SCORE = ("mean_recall", "zero_shot/accuracy", "zero_shot/auc")


class Validator:
    """Scores a model on the val splits of a run, by every task that each supports.

    Args:
        config: The run.
        pinned: Gives its data sets. Default: as they are now.

    Attributes:
        tasks: The tasks, by the data set's name.
        names: The metrics that `score` gives. There may be none.
        leaked: How many samples are left out of each data set, since the model trains or has trained on them.

    Raises:
        UserError: A key under `val` asks for what the data cannot give.
    """

    def __init__(self, config: Config, pinned: PinnedDataSets | None = None) -> None:
        entries = config.scored_data()
        pinned = pinned or PinnedDataSets()
        read = (divide_val(pinned.open(entry.path, config.fold), config.val.hold_out)[0] for entry in entries)
        whole = {entry.name: at_most(split, config.val.max_samples) for entry, split in zip(entries, read, strict=True)}
        splits = unseen_by_run(whole.values(), config, pinned)
        lost = (len(before.rows) - len(after.rows) for before, after in zip(whole.values(), splits, strict=True))
        self.leaked = {name: count for name, count in zip(whole, lost, strict=True) if count}
        _require_known(config.val.classes or [], [split.dataset for split in splits])
        self.tasks = {
            entry.name: tasks
            for entry, split in zip(entries, splits, strict=True)
            if (tasks := supported_tasks(split, entry, config.val, strict=True))
        }

        names = [f"{name}/val/{metric}" for name, tasks in self.tasks.items() for t in tasks for metric in t.names]
        self.names = [SCORE, *names] if names else []
        trained_on = {entry.path for entry in config.data}
        for entry in entries:
            if entry.name not in self.tasks and entry.name in self.leaked and entry.path not in trained_on:
                raise UserError(
                    f"The model trains on nearly all of the val split of {entry.path}. Drop it from val.data."
                )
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

    def notes(self) -> list[str]:
        """The classes and the samples that zero-shot's scores leave out."""
        tasks = [(name, task) for name, own in self.tasks.items() for task in own if isinstance(task, ZeroShot)]
        return [f"Validation on {name}: {note}" for name, task in tasks if (note := " ".join(task.omissions()))]

    def score(self, features: FeatureCache) -> ValScores:
        """The value of each of `names`, for the model of `features`."""
        scores: dict[str, float] = {}
        means, outputs = [], {}
        for name, tasks in self.tasks.items():
            split, images, zero_shot = tasks[0].split, tasks[0].split.encode(features), None
            own: dict[str, float] = {}
            for task in tasks:
                found = task.score(features, images)
                metrics = found.metrics()
                own |= {metric: metrics[metric] for metric in task.names}
                if isinstance(task, ZeroShot):
                    zero_shot = task.of_all_classes(found)
            scores |= {f"{name}/val/{metric}": value for metric, value in own.items()}
            means.append(fmean(own[metric] for metric in in_score(own)))
            outputs[str(name)] = ValOutputs(split, images, split.vectors(features.model, images), zero_shot)
        validated = ValScores({SCORE: fmean(means)} | scores if means else {})
        validated.outputs = outputs
        return validated


class Validation(Callback):
    """Sets `state.scores` every `val.every` steps and at the last.

    Also before the first, with `val.at_start` or if the heads are not random: that is the score to beat.
    Every rank has this callback, and `features` divides the encoding among them.
    """

    def __init__(self, validator: Validator, trainer: Trainer, features: FeatureCache) -> None:
        self.validator, self.trainer, self.features = validator, trainer, features

    def on_train_start(self, state: TrainState) -> None:
        config = self.trainer.config
        at_start = config.val.at_start or config.model.init or config.model.solves_heads()
        if state.is_last or (state.step == 0 and at_start):
            self._validate(state)

    def on_step_end(self, state: TrainState) -> None:
        if state.is_last or state.is_due(self.trainer.config.val.every):
            self._validate(state)

    def _validate(self, state: TrainState) -> None:
        if self.validator.names:
            if self.trainer.world.rank == 0:
                self.trainer.check()  # which also waits for the device, so that only validation is timed
            self.trainer.world.all_gather_values(None)  # if the run has diverged, all ranks end here
            began = time.monotonic()
            state.scores = self.validator.score(self.features)
            state.seconds_validating += time.monotonic() - began


def in_score(metrics: Collection[str]) -> list[str]:
    """Those of a data set's metrics whose mean is its part of val/score."""
    return [metric for metric in IN_SCORE if metric in metrics] or ["mean_precision"]


def divide_val(dataset: DataSet, hold_out: float) -> tuple[Split, Split]:
    """The part of the val split that validation reads, and the share `hold_out` of its groups, which it never reads."""
    split = Split(dataset, "val", dataset.rows("val"))
    held = np.zeros(len(split.rows), bool)
    if hold_out:
        groups, numbers = np.unique(np.array(split.column("group"), dtype=object), return_inverse=True)
        held = np.random.default_rng(0).permutation(len(groups))[numbers] < int(hold_out * len(groups))
    return split.part(~held), split.part(held)


def at_most(split: Split, max_samples: int) -> Split:
    """The split, or a sample of it. That is the same for every seed, so that runs compare."""
    if len(split.rows) <= max_samples:
        return split
    return split.part(np.sort(np.random.default_rng(0).choice(len(split.rows), max_samples, replace=False)))


def unseen_by_run(splits: Collection[Split], config: Config, pinned: PinnedDataSets) -> list[Split]:
    """These splits, without what the run trains on and what the model that it starts from has trained on."""
    if config.val.keep_leaked:
        return list(splits)
    sets: TrainingSets = {str(entry.name): pinned.open(entry.path, config.fold) for entry in config.data}
    if config.model.init:
        parent = lineage.before_run(RunFolder(config.out) if config.out else None, config.model)
        at_hand = [*filter(None, sets.values()), *(split.dataset for split in splits)]
        with console.quiet():  # a published model's training sets are seldom at hand
            sets |= {f"{name}, of model.init": each for name, each in training_sets(parent, at_hand).items()}
    unseen = []
    for split in splits:
        leaks = find_leaks(split, sets)
        if len(leaks.rows):
            console.say(
                f"The scores leave out {plural(len(leaks.rows), 'sample')} of {split} whose picture or patient is in "
                f"the train split of {leaks.sources}."
            )
        unseen.append(leaks.left_out_of(split))
    return unseen


def rules_in_force(val: ValConfig, entries: Sequence[DataConfig], pinned: PinnedDataSets) -> dict[str, Any]:
    """The scoring rules, less those that make no difference on these data sets."""
    datasets, rules = [pinned.open(entry.path) for entry in entries], val.scoring_rules()
    del rules["val.keep_leaked"]  # what has leaked depends on each run's own training data in any case
    if not any(dataset.tally("all").other_labels.any() for dataset in datasets):
        del rules["val.min_positives"], rules["val.multi_label_share"]
    if not any(entry.queries or dataset.queries() for entry, dataset in zip(entries, datasets, strict=True)):
        del rules["val.features"]
    splits = (at_most(Split(dataset, "val", dataset.rows("val")), SAMPLES_LOOKED_AT) for dataset in datasets)
    samples = (split.dataset.read(row) for split in splits for row in split.rows)
    if val.texts != "whole" and not any(sample.is_report for sample in samples):
        del rules["val.texts"]
    return rules


def zero_shot_for(split: Split, entry: DataConfig, val: ValConfig) -> ZeroShot:
    """Zero-shot on those of `val.classes` that the data set has. Raises Unsupported if it can score none of them."""
    classes = [name for name in val.classes or [] if has_class(split.dataset, name)]
    if val.classes and not classes:
        raise Unsupported(f"{split.dataset.name} has none of val.classes.")
    prompts = tuple(entry.prompts) if isinstance(entry.prompts, list) else entry.prompts
    return ZeroShot(
        split, prompts, classes=classes, min_positives=val.min_positives, multi_label_share=val.multi_label_share
    )


def supported_tasks(split: Split, entry: DataConfig, val: ValConfig, *, strict: bool = False) -> list[FrozenTask]:
    """The tasks that a split supports: retrieval, zero-shot, and precision.

    With `strict`, as in validation, precision takes only the user's queries, and a task that the user's keys ask for
    raises a UserError if the split cannot score it.
    """
    tasks: list[FrozenTask] = []
    with suppress(Unsupported):
        tasks.append(Retrieval(split, val.texts))
    try:
        tasks.append(zero_shot_for(split, entry, val))
    except Unsupported as error:
        is_asked_for = (
            any(has_class(split.dataset, name) for name in val.classes) if val.classes else (val.min_positives or 0) > 1
        )
        if strict and is_asked_for and split.dataset.classes and len(split.rows):
            raise UserError(f"{str(error).rpartition('. ')[0]}. Change val.classes or val.min_positives.") from None
    if entry.queries or not strict:
        with nullcontext() if strict else suppress(Unsupported):
            tasks.append(Precision(split, entry.queries, val.features))
    return tasks


def _require_known(classes: list[str], datasets: list[DataSet]) -> None:
    for name in classes:
        if not any(has_class(dataset, name) for dataset in datasets):
            raise unknown("class in val.classes", name, [known for dataset in datasets for known in dataset.classes])
