"""What zero-shot, probe and finetune share: their labels, their chance levels, and the classifier that they store."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import numpy as np

from infra import console
from infra.wording import plural, some_of
from trainer.evaluation.labels import ENOUGH, MULTI_LABEL_SHARE, Labels
from trainer.evaluation.reports.classes import class_predictions
from trainer.evaluation.reports.predictions import Predictions
from trainer.evaluation.scores import Measure, Scores, prefixed
from trainer.evaluation.task import Split, Task, Unsupported
from trainer.model.classifier import Classifier

if TYPE_CHECKING:
    from trainer.encoding.features import FeatureCache

MOST_SCORES = 250_000_000  # samples times classes: 2 GB in float64, of which a report holds a few copies


class Fitted(NamedTuple):
    """A classifier, and the cache of the model that it reads. Fine-tuning makes its own."""

    classifier: Classifier
    cache: FeatureCache

    def scores(self, split: Split, places: np.ndarray) -> np.ndarray:
        """The scores of some samples. The whole split is encoded, so that all tasks share one entry of the cache."""
        vectors = split.vectors(self.cache.model, split.encode(self.cache), self.classifier.space)
        return self.classifier.scores(vectors[places])


@dataclass(kw_only=True)
class Classification(Task):
    """A task that tells a data set's classes apart.

    Args:
        classes: Only these classes, by id or name.
        uncertain: What an uncertain label counts as.
        min_positives: Leave classes with fewer positives in the split out of the mean AUC. Default: 10, or fewer if no
            class has that many.
        multi_label_share: Score AUC, and not accuracy, if more than this share of the labelled samples have other than
            exactly one class.
    """

    classes: Annotated[list[str] | None, "NAME"] = None
    uncertain: Literal["ignore", "zeros", "ones"] = "ignore"
    min_positives: Annotated[int | None, "N"] = None
    multi_label_share: Annotated[float, "SHARE"] = MULTI_LABEL_SHARE

    def __post_init__(self) -> None:
        self.labels = Labels(
            self.split.dataset, self.classes, self.uncertain, self.min_positives, self.multi_label_share
        )
        if len(self.split.rows) * len(self.labels.classes) > MOST_SCORES:
            raise Unsupported(
                f"{self.split} has {len(self.split.rows):,} samples and {len(self.labels.classes):,} classes, and the "
                f"limit for their product is {MOST_SCORES:,}. Choose some with --classes."
            )
        self.places, self.targets = self.labels.of(self.split)
        self.counts = self.labels.positives(self.targets)
        self.counted = self.labels.counted(self.targets)
        self.scored_attributes = self.labels.scored_attributes(self.targets)
        if not self.counted:
            raise Unsupported(
                f"No class has {self.min_positives:,} positives, and also negatives, in {self.split}. "
                "Lower min_positives."
            )

    @property
    @abstractmethod
    def prefixes(self) -> list[str]:
        """What the names of its metrics begin with: one for each classifier that is scored."""

    @property
    def means(self) -> list[str]:
        """The metric of each classifier, over all classes."""
        return [f"{prefix}/{self.labels.metric}" for prefix in self.prefixes]

    @property
    def names(self) -> list[str]:
        """Its main metrics."""
        return [*self.means, *(f"{mean}/{name}" for mean in self.means for name in self.scored_attributes)]

    @cached_property
    def val(self) -> Split:
        cure = "This task chooses its classifier on it: shard the data with --val."
        return Split.of(self.split.dataset, "val", cure, self.split.views)

    def predictions(self, cache: FeatureCache, scores: Scores) -> Predictions:
        from trainer.evaluation.classifiers.calibration import fit_calibration

        fitted, own = scores.items
        samples, shown = self.split.part(self.places), (self.counted, self.scored_attributes)
        try:
            places, targets = self.labels.of(self.val)
        except Unsupported:
            console.say("No val split tells these classes apart, so no classifier is calibrated or stored.")
            return class_predictions(samples, fitted.classifier, own, self.targets, None, *shown)
        calibration = fit_calibration(fitted.scores(self.val, places), targets, self.labels.attributes)
        classifier = replace(fitted.classifier, calibration=calibration)
        return class_predictions(samples, classifier, own, self.targets, targets, *shown)

    def main_metrics(self) -> list[str]:
        return self.means

    def chance(self) -> dict[str, float]:
        if not self.scored_attributes:
            return dict.fromkeys(self.positives(), 100 / len(self.labels.classes) if self.labels.exclusive else 50.0)
        levels = {"": fmean(100 / len(columns) for columns in self.scored_attributes.values())}
        for name, columns in self.scored_attributes.items():
            levels |= {f"/{part}": 100 / len(columns) for part in (name, *(self.labels.classes[at] for at in columns))}
        return {mean + suffix: level for mean in self.means for suffix, level in levels.items()}

    def blind_guess(self) -> Measure:
        places = np.argsort(list(self.counts.values())).argsort()  # the commonest class scores highest, with no tie
        scores = np.broadcast_to(places, (len(self.targets), len(places)))
        return prefixed(dict.fromkeys(self.prefixes, self.labels.measure(scores, self.targets)))

    def positives(self, among: np.ndarray | slice = slice(None)) -> dict[str, float | list[int]]:
        """`among` chooses some of the scored samples."""
        counts, undefined = self.labels.positives(self.targets[among]), set(self.labels.undefined(self.targets))
        counted = [counts[name] for name in self.counted]
        own: dict[str, float | list[int]] = {
            "": sum(counted) if self.labels.exclusive else [min(counted), max(counted)]
        }
        own |= {f"/{name}": count for name, count in counts.items() if name not in undefined}
        for name, columns in self.scored_attributes.items():
            own[f"/{name}"] = sum(counts[self.labels.classes[at]] for at in columns)
            own[""] = len(self.targets[among])
        return {name + suffix: count for name in self.means for suffix, count in own.items()}

    def sample_sizes(self) -> dict[str, list[float]]:
        by_class = self.labels.sample_sizes(self.targets, self.split.groups(self.places))
        sizes = {f"{name}/{class_id}": [size] for name in self.means for class_id, size in by_class.items()}
        if not self.labels.exclusive:
            sizes |= {name: [by_class[part] for part in self.scored_attributes or self.counted] for name in self.means}
        return sizes

    def left_out(self) -> set[str]:
        return {f"{name}/{class_id}" for name in self.means for class_id in self.counts.keys() - set(self.counted)}

    def notes(self, results: dict[str, Any]) -> list[str]:
        notes = []
        if self.labels.exclusive:
            commonest = 100 * max(self.counts.values()) / len(self.targets)
            notes.append(f"Always naming the commonest class scores {commonest:.1f}.")
            if self.min_positives is not None:
                notes.append("--min_positives applies to the mean AUC, so it does not change accuracy.")
        for name, columns in self.scored_attributes.items():
            counts = (self.targets[:, columns] == 1).sum(0)
            notes.append(f"Always naming the commonest {name} scores {100 * counts.max() / counts.sum():.1f}.")
        notes += self.omissions()
        if undefined := self.labels.undefined(self.targets):
            notes.append(f"Undefined on this split, and left out: {some_of(undefined)}.")
        if results.get("calibrated"):
            notes.append(
                "The thresholds here, which predict --classifier uses, maximise sensitivity plus specificity, as for "
                "screening. A run's own model has a threshold for tagging, and names far fewer rare classes."
            )
        return notes

    def omissions(self) -> list[str]:
        """Sentences on the samples or the classes that the main metric leaves out, although they could be scored."""
        notes = []
        if odd := self.labels.odd_places(self.split):
            ids = [repr(name) for name in self.split.part(np.array(odd)).column("id")]
            notes.append(
                f"Nearly all samples have one class, so the metric is accuracy. It leaves out {len(odd):,} with "
                f"several classes, none, or an uncertain one: {some_of(ids)}."
            )
        if constant := [name for name in self.labels.attributes if name not in self.scored_attributes]:
            notes.append(
                f"The mean leaves out the attributes that have fewer than two classes here: {some_of(constant)}."
            )
        if self.labels.metric == "accuracy":
            return notes
        if self.min_positives is None and min(self.counts[name] for name in self.counted) < ENOUGH:
            notes.append(f"No class has {ENOUGH} positives and {ENOUGH} negatives, so the mean AUC is noisy.")
        if rare := sorted(self.counts.keys() - {*self.counted, *self.labels.undefined(self.targets)}):
            listed = some_of([f"{name} ({self.counts[name]:,})" for name in rare])
            notes.append(
                f"The mean AUC is over {plural(len(self.counted), 'class')}, and leaves out those with too few "
                f"positives or negatives: {listed}."
            )
        return notes
