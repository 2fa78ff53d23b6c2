"""Scores a finished model on the test splits, by the tasks and rules of validation. Only a comparison does so."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from infra import plugins
from infra.checksums import read_record, write_record
from infra.devices import choose_device
from infra.errors import UserError
from trainer.config import Config, DataConfig, parse_fold
from trainer.data.pinned import PinnedDataSets
from trainer.encoding.features import FeatureCache
from trainer.evaluation.intervals import RESAMPLES
from trainer.evaluation.task import Split
from trainer.evaluation.validation import SCORE, Validator, supported_tasks, unseen_by_run
from trainer.launch.worker import FROZEN
from trainer.model.loading import load_model
from trainer.runs.folder import RunFolder

RESAMPLED = "resampled.json"
_NAME = re.compile(r"(?P<data>.+?/)??(?P<split>val|test)/(?P<metric>score|(?!val/|test/).+)")


class _Tester(Validator):
    """A Validator whose tasks read test splits, of any size."""

    def __init__(self, entries: Sequence[DataConfig], config: Config, pinned: PinnedDataSets) -> None:
        self.tasks = {}
        datasets = [pinned.open(entry.path, config.fold) for entry in entries]
        splits = unseen_by_run([Split(dataset, "test", dataset.rows("test")) for dataset in datasets], config, pinned)
        for entry, split in zip(entries, splits, strict=True):
            if tasks := supported_tasks(split, entry, config.val):
                self.tasks[entry.name] = tasks


@dataclass
class Resampled:
    """A run's scores on the test split of its fold, by metric. It holds nothing of any one sample.

    Attributes:
        draws: The score, and then its value in each bootstrap resample of the groups. Runs of one fold share these.
        chance: What random scores would give.
        positives: How many right answers the metric rests on.
        samples: The size of the splits.
    """

    draws: dict[str, list[float]]
    chance: dict[str, float]
    positives: dict[str, Any]
    samples: int

    @classmethod
    def read(cls, run: RunFolder) -> Self:
        stored = read_record(run.location / RESAMPLED, {})
        return cls(*(stored[field.name] for field in fields(cls)))

    def write(self, run: RunFolder) -> None:
        write_record(run.location / RESAMPLED, vars(self))


def score(run: RunFolder, entries: Sequence[DataConfig], pinned: PinnedDataSets) -> dict[str, float]:
    """`test/score` and `<data set>/test/<metric>`. A set without a test split adds nothing."""
    scores = _Tester(entries, run.config(), pinned).score(features_of(run))
    return {on_split(name, "test"): value for name, value in scores.items()}


def resample(run: RunFolder, pinned: PinnedDataSets) -> Resampled:
    """Score the final model of a run with a `fold`."""
    config, features, found = run.config(), features_of(run), Resampled({}, {}, {}, 0)
    for name, tasks in _Tester(config.scored_data(), config, pinned).tasks.items():
        split, images = tasks[0].split, tasks[0].split.encode(features)
        groups = {group: number for number, group in enumerate(sorted(set(split.column("group"))))}
        rng = np.random.default_rng(parse_fold(str(config.fold)))
        counts = rng.multinomial(len(groups), np.full(len(groups), 1 / len(groups)), RESAMPLES).astype(float)
        found.samples += len(split.rows)
        for task in tasks:
            scores = task.by_sample(features, images)
            draws = [scores.measure(own) for own in counts[:, [groups[group] for group in scores.groups]]]
            chance, positives = task.chance(), task.positives()
            for metric, value in scores.metrics().items():
                if config.val.classes or metric not in task.left_out():  # a class that was named keeps its row
                    # A resample with no positive says nothing of the spread.
                    spread = np.nan_to_num([draw[metric] for draw in draws], nan=value).round(3)
                    found.draws[full := f"{name}/test/{metric}"] = [value, *spread.tolist()]
                    found.chance |= {full: chance[metric]} if metric in chance else {}
                    found.positives |= {full: positives[metric]} if metric in positives else {}
    return found


def require_tests(config: Config, pinned: PinnedDataSets) -> None:
    """Refuse a fold whose test split cannot give a score that its val split gives."""
    tasks = _Tester(config.scored_data(), config, pinned).tasks
    tested = {f"{name}/val/{metric}" for name, own in tasks.items() for task in own for metric in task.names}
    if missing := [name for name in Validator(config, pinned).names if name not in (SCORE, *tested)]:
        raise UserError(f"Fold {config.fold} tests too few samples to score {on_split(missing[0], '')}. Lower --folds.")


def fingerprints(entries: Sequence[DataConfig], pinned: PinnedDataSets) -> list[str]:
    """A short fingerprint of each data set. Raises Unsupported if one has no test split."""
    splits = [Split.of(pinned.open(entry.path), "test", "Drop it from --test_data.") for entry in entries]
    return [split.dataset.fingerprint[:12] for split in splits]


def features_of(run: RunFolder) -> FeatureCache:
    """The feature cache of a run's final model. It stores the features of the towers that were frozen."""
    config = run.config()
    settings, device = config.model, choose_device(0 if config.gpus_per_worker == 0 else None)
    named = plugins.is_plugin(settings.image) or plugins.is_plugin(settings.text)
    model = load_model(run.model, device=device, trust_code=named)
    precision = "fp32" if config.fp32_features and device.type == "cpu" else config.precision  # as in its validation
    return FeatureCache(model, keep=FROZEN[settings.freeze], precision=precision)


def split_of(name: str) -> str:
    """The split that a metric's full name holds: val or test."""
    return _parts(name)["split"]


def on_split(name: str, split: str) -> str:
    """The name of the same metric on `split`: "a/val/mean_recall" becomes "a/test/mean_recall". "" drops the split."""
    parts = _parts(name)
    folder = f"{split}/" if split else ""
    return f"{parts['data'] or ''}{folder}{parts['metric']}"


def _parts(name: str) -> re.Match[str]:
    parts = _NAME.fullmatch(name)
    assert parts, name
    return parts
