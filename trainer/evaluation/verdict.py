"""The verdict of a run: whether the trained model beats its untrained start, on samples that chose nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from infra.errors import UserError
from trainer.config import Config, DataConfig
from trainer.data.pinned import PinnedDataSets
from trainer.data.prompts import prompts_for
from trainer.encoding.features import FeatureCache
from trainer.evaluation.intervals import Gap, effective_groups, sway
from trainer.evaluation.reports.changes import Change
from trainer.evaluation.scores import Scores
from trainer.evaluation.task import FrozenTask, Split
from trainer.evaluation.tasks.zero_shot import ZeroShot
from trainer.evaluation.validation import IN_SCORE, SCORE, at_most, divide_val, in_score, supported_tasks, unseen_by_run

MEAN = "score"  # the name of the mean of several parts
FIGURES = ("metric", "split", "samples", "start", "trained", "gain", "chance", "lead")


class ScorePart(NamedTuple):
    """One term of the score: a metric of a task, on the data set that the run names `data`."""

    data: str
    task: FrozenTask
    metric: str

    def __str__(self) -> str:
        return f"{self.data}/{self.metric}"


@dataclass
class Verdict:
    """What a `Judge` found.

    Attributes:
        record: The content of verdict.json. It holds nothing of any one sample.
        changes: Each part's scores before and after, by class and by query, for the report.
    """

    record: dict[str, Any]
    changes: list[Change]


class Judge:
    """Chooses the samples of a run's verdict, which needs no model, and then compares two models on them.

    A data set is scored on its test split or, if that cannot be scored, on the part of val that `val.hold_out` keeps
    from validation. A watched one is scored on test or else on val. What the run trains on is left out.

    Args:
        config: The run, as `Job` settles it.
        pinned: Gives its data sets.
        max_samples: The most samples scored in each data set. Default: val.max_samples.

    Raises:
        UserError: A watched data set cannot be scored, or is trained on.
    """

    def __init__(self, config: Config, pinned: PinnedDataSets, max_samples: int | None = None) -> None:
        self.config = replace(config, val=replace(config.val, keep_leaked=False))
        self.pinned, self.max_samples = pinned, max_samples or config.val.max_samples
        self.parts = [part for entry in config.scored_data() for part in self._held_out_parts(entry)]
        self.watched = [self._watched_parts(entry) for entry in config.watch]

    @property
    def can_judge(self) -> bool:
        """Whether any samples that chose nothing give the run's metric. If none do, `val.hold_out` sets some aside."""
        return bool(self.parts)

    def verdict(self, trained: FeatureCache, start: tuple[str, FeatureCache] | None) -> Verdict:
        """Compare the trained model with the named start, or with chance if there is none.

        Unless it `can_judge`, the verdict's own figures are None, and only the watched data sets have any.
        """
        parts = [_with_prompts(part, trained.model.defaults.prompts) for part in self.parts]
        verdict = _compare(parts, trained, start) if parts else Verdict(dict.fromkeys(FIGURES) | {"parts": []}, [])
        watched = []
        if len(parts) == 1 and (parts[0].metric in IN_SCORE or self.config.val.metric != SCORE):
            verdict.record["metric"] = parts[0].metric
        for own in self.watched:
            # The prompts that the model has learned are for its own data, and a watched set is asked in its own way.
            found = _compare([_with_prompts(part, None) for part in own], trained, start)
            watched.append({"data": own[0].data} | found.record | {"metric": own[0].metric if len(own) == 1 else MEAN})
            verdict.changes += found.changes
        verdict.record["watch"] = watched
        return verdict

    def _held_out_parts(self, entry: DataConfig) -> list[ScorePart]:
        val, prefix = self.config.val, f"{entry.name}/val/"
        if val.metric != SCORE and not val.metric.startswith(prefix):
            return []
        _, held_out = divide_val(self.pinned.open(entry.path, self.config.fold), val.hold_out)
        return self._parts(entry, held_out, None if val.metric == SCORE else val.metric.removeprefix(prefix))

    def _watched_parts(self, entry: DataConfig) -> list[ScorePart]:
        dataset = self.pinned.open(entry.path)
        for other in self.config.data:
            if set(dataset.fingerprints) & set(self.pinned.open(other.path, self.config.fold).fingerprints):
                raise UserError(f"{entry.path} is the data set {other.name}, which is trained on. Drop it from watch.")
        if not (parts := self._parts(entry, Split(dataset, "val", dataset.rows("val")), None, is_watched=True)):
            raise UserError(
                f"{entry.path} is in watch, but has no test or val split with texts or two classes that the run does "
                "not train on. Shard it again with a test split, or drop it from watch."
            )
        return parts

    def _parts(self, entry: DataConfig, val: Split, metric: str | None, is_watched: bool = False) -> list[ScorePart]:
        """The parts on the test split or else on `val`, for one `metric` or for all of those in val/score."""
        rules = replace(self.config.val, classes=None, min_positives=None) if is_watched else self.config.val
        for whole in (Split(val.dataset, "test", val.dataset.rows("test")), val):
            (split,) = unseen_by_run([at_most(whole, self.max_samples)], self.config, self.pinned)
            tasks = {name: task for task in supported_tasks(split, entry, rules) for name in task.names}
            wanted = [metric] if metric else in_score(tasks)
            if parts := [ScorePart(str(entry.name), tasks[name], name) for name in wanted if name in tasks]:
                return parts
        return []


def _with_prompts(part: ScorePart, prompts: list[str] | None) -> ScorePart:
    """The part with its prompts fixed, so that both models get the same: its own, these, or its data set's."""
    task = part.task
    if not isinstance(task, ZeroShot) or task.prompts:
        return part
    return part._replace(task=replace(task, prompts=tuple(prompts_for(task.split.dataset, None, prompts).lines)))


def _compare(parts: Sequence[ScorePart], trained: FeatureCache, start: tuple[str, FeatureCache] | None) -> Verdict:
    after = _score(parts, trained)
    sizes = _sample_sizes(parts, after)
    blind = [Scores(own.groups, part.task.blind_guess()) for part, own in zip(parts, after, strict=True)]
    before = _score(parts, start[1]) if start else blind
    ours, theirs, chance = (_joined(parts, each) for each in (after, before, blind))
    gaps = ours.gaps(theirs.measure, sizes)

    # A start may do worse than a blind guess, and naming the commonest class then beats it with nothing learned. So a
    # gain counts only with a lead over the better of the two, in each part.
    scores, starts, levels = ours.metrics(), theirs.metrics(), chance.metrics()
    lead, is_below = gaps[MEAN], [starts[str(part)] < levels[str(part)] for part in parts]
    if any(is_below):
        better = [guess if below else own for guess, own, below in zip(blind, before, is_below, strict=True)]
        lead = ours.gaps(_joined(parts, better).measure, sizes)[MEAN]
    gain = gaps[MEAN]._replace(low=lead.low) if lead.low <= 0 < gaps[MEAN].low else gaps[MEAN]

    def figures(name: str, gap: Gap) -> dict[str, Any]:
        return {
            "start": {"name": start[0], "score": starts[name]} if start else None,
            "trained": {"score": scores[name]},
            "gain": gap._asdict() if start else None,
            "chance": {"score": levels[name]},
        }

    record = {"metric": MEAN, **_scope(parts), **figures(MEAN, gain), "lead": lead._asdict()}
    record["parts"] = [
        {"data": part.data, "metric": part.metric, **_scope([part]), **figures(str(part), gaps[str(part)])}
        for part in parts
    ]
    changes = [
        Change(part.data, part.task, was, now, _under(f"{part.data}/", gaps))
        for part, was, now in zip(parts, before, after, strict=True)
    ]
    return Verdict(record, changes if start else [])


def _score(parts: Sequence[ScorePart], cache: FeatureCache) -> list[Scores]:
    splits = {part.data: part.task.split for part in parts}
    images = {data: split.encode(cache) for data, split in splits.items()}
    return [part.task.score(cache, images[part.data]) for part in parts]


def _joined(parts: Sequence[ScorePart], scores: Sequence[Scores]) -> Scores:
    """The parts' scores as one, with their mean as val/score takes it: within each data set, and then over them.

    A group that several tasks score is one group here, and so is resampled for all of them at once.
    """
    groups = [f"{part.data}/{group}" for part, own in zip(parts, scores, strict=True) for group in own.groups]
    ends = list(accumulate(len(own.groups) for own in scores))

    def measure(weights: np.ndarray) -> dict[str, float]:
        metrics: dict[str, float] = {}
        terms: dict[str, list[float]] = {}
        for part, own, share in zip(parts, scores, np.split(weights, ends[:-1]), strict=True):
            metrics |= {f"{part.data}/{name}": value for name, value in own.measure(share).items()}
            terms.setdefault(part.data, []).append(metrics[str(part)])
        return metrics | {MEAN: fmean(map(fmean, terms.values()))}

    return Scores(groups, measure)


def _sample_sizes(parts: Sequence[ScorePart], scores: Sequence[Scores]) -> dict[str, list[float]]:
    """What `Task.sample_sizes` gives, for the metrics of `_joined`."""
    sizes: dict[str, list[float]] = {}
    for part, own in zip(parts, scores, strict=True):
        sizes[str(part)] = [effective_groups(own.groups)]
        sizes |= {f"{part.data}/{name}": each for name, each in part.task.sample_sizes().items()}
    if len(parts) == 1:
        return sizes | {MEAN: sizes[str(parts[0])]}
    return sizes | {MEAN: [1 / sway(sizes[str(part)]) for part in parts]}


def _scope(parts: Sequence[ScorePart]) -> dict[str, Any]:
    splits = sorted({part.task.split.name for part in parts})
    samples = {(part.data, place) for part in parts for place in part.task.places.tolist()}
    return {"split": " and ".join(splits), "samples": len(samples)}


def _under(prefix: str, gaps: Mapping[str, Gap]) -> dict[str, Gap]:
    return {name.removeprefix(prefix): gap for name, gap in gaps.items() if name.startswith(prefix)}
