"""How much there is to encode in a run's data, and so how long a start would take over it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from infra.errors import UserError
from trainer.auto.encoders import Pace
from trainer.config import Config
from trainer.data.mix import Mix
from trainer.data.overview import describe_exclusion
from trainer.data.pinned import PinnedDataSets
from trainer.data.preview import is_grey
from trainer.evaluation.task import Split
from trainer.evaluation.validation import divide_val

BATCH_SIZES = (64, 32, 16, 8, 4, 2)
TEMPLATES = 12  # that each built-in set of prompts has for a class
SAMPLES_READ = 64  # of each data set, whose texts are counted and timed


@dataclass(frozen=True)
class Amount:
    """The samples of one split in each data set, and the pictures and texts of the mean sample."""

    sizes: Sequence[int]
    pictures: float
    texts: float

    def count(self, limit: int | None) -> int:
        """The samples in all, with at most `limit` from each data set."""
        return sum(size if limit is None else min(size, limit) for size in self.sizes)

    def limit_for(self, samples: float) -> int:
        """The highest limit that gives no more than these samples in all."""
        return bisect_right(range(1, max(self.sizes, default=0) + 1), samples, key=self.count)

    def seconds_each(self, pace: Pace) -> float:
        return self.pictures * pace.picture + self.texts * pace.text

    def seconds(self, pace: Pace, limit: int | None = None) -> float:
        return self.count(limit) * self.seconds_each(pace)


class Workload:
    """The data of a run, as the planner sees it. Making one refuses data that nothing can be trained on.

    Attributes:
        train, val, test: Their amounts. `test` has the watched data sets too.
        watched_prompts: How many prompts score the classes of those.
        batch_size: The user's, or the largest usual one that the data can fill.
        fewest: The lowest `max_samples` that fills a batch.
        some: Training samples to time an encoder on, and `texts` to go with them.
        exclusion_lines: What `exclude` leaves out, in words.
    """

    def __init__(self, config: Config, pinned: PinnedDataSets) -> None:
        self.pinned, mix = pinned, _first_mix_that_fills(config, pinned)
        self.datasets = [member.dataset for member in mix.members]
        self.samples = {member.name: len(member.train) for member in mix.members}
        self.batch_size = self.fewest = mix.batch_size
        self.exclusion_lines = describe_exclusion(mix)
        self.is_grey = all(map(is_grey, self.datasets))

        firsts = [Split(member.dataset, "train", member.train.of_shard(0)) for member in mix.members]
        self.some, read = firsts[0], [split.part(slice(SAMPLES_READ)) for split in firsts]
        weights = list(self.samples.values())

        def mean(counts: Sequence[float]) -> float:
            return float(np.average(counts, weights=weights))

        self.texts = list(dict.fromkeys(text for split in read for own in split.texts for text in own))
        self.texts += [f"a photo of the {names[0]}." for each in self.datasets for names in each.classes.values()]
        pictures = mean([split.image_counts().mean() for split in read])
        self.train = Amount(weights, pictures, mean([_distinct_each(split.texts) for split in read]))

        queries = mean([_distinct_each(split.text_queries(config.val.texts)) for split in read])
        scored = [pinned.open(entry.path, config.fold) for entry in config.scored_data()]
        vals = [divide_val(dataset, config.val.hold_out) for dataset in scored]
        tests = [len(dataset.rows("test")) or len(val[1].rows) for dataset, val in zip(scored, vals, strict=True)]
        watched = [pinned.open(entry.path) for entry in config.watch]
        tests += [len(dataset.rows("test")) or len(dataset.rows("val")) for dataset in watched]
        self.watched_prompts = TEMPLATES * sum(len(dataset.classes) for dataset in watched)
        self._other_prompts = TEMPLATES * sum(len(each.classes) for each in scored if each not in self.datasets)
        self.val, self.test = Amount([len(val[0].rows) for val in vals], 1, queries), Amount(tests, 1, queries)

    def prompts(self, config: Config) -> int:
        """How many prompts score the classes, under these settled keys."""
        entries = zip(config.data, self.datasets, strict=True)
        return self._other_prompts + sum(
            len(each.classes) * "".join(entry.prompts or []).count("{}") for entry, each in entries
        )


def _first_mix_that_fills(config: Config, pinned: PinnedDataSets) -> Mix:
    *larger, smallest = [config.batch_size] if "batch_size" in config.layers.chosen() else BATCH_SIZES
    for size in larger:
        try:
            return Mix(config.changed({"batch_size": size}), pinned)
        except UserError:
            continue
    return Mix(config.changed({"batch_size": smallest}), pinned)


def _distinct_each(texts: Sequence[Sequence[str]]) -> float:
    return len({text for own in texts for text in own}) / len(texts)
