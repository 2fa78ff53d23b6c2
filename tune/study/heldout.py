"""Scores a finished model on the test splits, by the tasks and rules of validation. Only a comparison does so."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from trainer.config import DataConfig, ValConfig
from trainer.data.features import FeatureCache
from trainer.data.opener import Opener
from trainer.evaluation.task import Split, Unsupported
from trainer.evaluation.tasks.precision import Precision
from trainer.evaluation.tasks.retrieval import Retrieval
from trainer.evaluation.validation import Validator, zero_shot_for

_NAME = re.compile(r"(?P<data>.+?/)??(?P<split>val|test)/(?P<metric>score|(?!val/|test/).+)")


class _Tester(Validator):
    """A Validator whose tasks read whole test splits."""

    def __init__(self, entries: Sequence[DataConfig], val: ValConfig, opener: Opener) -> None:
        self.tasks = {}
        for entry in entries:
            dataset = opener(entry.path)
            split = Split(dataset, "test", dataset.rows("test"))
            for make in (
                Retrieval,
                partial(zero_shot_for, entry=entry, val=val),
                partial(Precision, queries=entry.queries),
            ):
                with suppress(Unsupported):
                    task = make(split)
                    self.tasks.setdefault(entry.name, []).append(task)


def score(features: FeatureCache, entries: Sequence[DataConfig], val: ValConfig, opener: Opener) -> dict[str, float]:
    """`test/score` and `<data set>/test/<metric>`. A set without a test split adds nothing."""
    return {on_split(name, "test"): value for name, value in _Tester(entries, val, opener).score(features).items()}


def fingerprints(entries: Sequence[DataConfig], opener: Opener) -> list[str]:
    """A short fingerprint of each data set. Raises Unsupported if one has no test split."""
    splits = [Split.of(opener(entry.path), "test", "Drop it from --test_data.") for entry in entries]
    return [split.dataset.fingerprint[:12] for split in splits]


def split_of(name: str) -> str:
    """ "val" or "test", from a metric's full name."""
    return _parts(name)["split"]


def on_split(name: str, split: str) -> str:
    """The name of the same metric on `split`: "a/val/mean_recall" becomes "a/test/mean_recall". "" drops the split."""
    parts = _parts(name)
    return f"{parts['data'] or ''}{split}{'/' * bool(split)}{parts['metric']}"


def _parts(name: str) -> re.Match[str]:
    parts = _NAME.fullmatch(name)
    assert parts, name
    return parts
