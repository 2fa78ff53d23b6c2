"""A finished model's scores on test: those of validation, by the same rules. Only a comparison asks for them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from pipeline.dataset.reader import DataSet
from trainer.config import DataConfig, ValConfig
from trainer.data.features import FeatureCache
from trainer.evaluation.task import Split, Unsupported
from trainer.evaluation.tasks.precision import Precision
from trainer.evaluation.tasks.retrieval import Retrieval
from trainer.evaluation.validation import Validator, zero_shot_for

_NAME = re.compile(r"(?P<data>.+?/)??(?P<split>val|test)/(?P<metric>score|(?!val/|test/).+)")


class _Tester(Validator):
    def __init__(self, entries: Sequence[DataConfig], val: ValConfig) -> None:
        self.tasks = {}
        for entry in entries:
            dataset = DataSet(entry.path)
            split = Split(dataset, "test", dataset.rows("test"))
            for make in (
                Retrieval,
                partial(zero_shot_for, entry=entry, val=val),
                partial(Precision, queries=entry.queries),
            ):
                with suppress(Unsupported):
                    task = make(split)
                    self.tasks.setdefault(entry.name, []).append(task)


def score(features: FeatureCache, entries: Sequence[DataConfig], val: ValConfig) -> dict[str, float]:
    """`test/score` and `<data set>/test/<metric>`. A set without a test split adds nothing."""
    return {on_split(name, "test"): value for name, value in _Tester(entries, val).score(features).items()}


def fingerprints(entries: Sequence[DataConfig]) -> list[str]:
    """Refuses a set that was named for its test split and has none."""
    splits = [Split.of(DataSet(entry.path), "test", "Drop it from --test_data.") for entry in entries]
    return [split.dataset.fingerprint[:12] for split in splits]


def split_of(name: str) -> str:
    return _parts(name)["split"]


def on_split(name: str, split: str) -> str:
    """The name of the same metric on another split or, given "", on none."""
    parts = _parts(name)
    return f"{parts['data'] or ''}{split}{'/' * bool(split)}{parts['metric']}"


def _parts(name: str) -> re.Match[str]:
    parts = _NAME.fullmatch(name)
    assert parts, name
    return parts
