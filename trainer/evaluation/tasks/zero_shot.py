"""Zero-shot classification: an image's score for a class is its cosine with the class's prompts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainer.data.prompts import prompts_for
from trainer.evaluation.labels import Labels
from trainer.evaluation.scores import Scores, prefixed
from trainer.evaluation.task import FrozenTask
from trainer.evaluation.tasks.classification import Classification, Fitted
from trainer.model.classifier import Classifier
from trainer.model.prompts import Prompts

if TYPE_CHECKING:
    from torch import Tensor

    from trainer.encoding.features import FeatureCache

CLASSES_AT_ONCE = 1000  # whose prompts' embeddings are in memory


@dataclass
class ZeroShot(Classification, FrozenTask):
    """Classify by prompts made from the class names.

    Args:
        prompts: photo, chest, chest-pairs, or a file with a template a line and {} for the name.
            Default: the model's own, or else those that suit the data set.
    """

    NAME = "zero-shot"

    prompts: str | tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.templates = prompts_for(self.split.dataset, self.prompts)

    def use_prompts(self, own: list[str] | None) -> None:
        if self.prompts is None:  # a task may score several models in turn
            self.templates = prompts_for(self.split.dataset, None, own)

    @property
    def prefixes(self) -> list[str]:
        return ["zero_shot"]

    def describe(self) -> dict[str, Any]:
        score = "the cosine with the mean embedding of a class's prompts: its first name in each template"
        if self.templates.are_pairs:
            score += "; less the cosine with that of their negations"
        return {"score": score, "prompts": sorted(self.templates.lines)} | self.labels.describe(self.targets)

    def file_contents(self) -> dict[str, Any]:
        return {"prompts": sorted(self.templates.lines)}

    def score(self, cache: FeatureCache, images: Tensor) -> Scores:
        self.use_prompts(cache.model.defaults.prompts)
        names = [self.split.dataset.classes[class_id][0] for class_id in self.labels.classes]
        classifier = zero_shot_classifier(cache, self.labels.classes, names, self.templates)
        own = classifier.scores(self.split.vectors(cache.model, images)[self.places])
        measure = prefixed({"zero_shot": self.labels.measure(own, self.targets)})
        return Scores(self.split.groups(self.places), measure, items=(Fitted(classifier, cache), own))

    def of_all_classes(self, scores: Scores) -> tuple[Labels, Classifier]:
        """The labels and the classifier of all the data set's classes, also where `scores` are of only some."""
        fitted, dataset = scores.items[0], self.split.dataset
        if not self.classes:
            return self.labels, fitted.classifier
        labels = Labels(dataset, multi_label_share=self.multi_label_share)
        names = [dataset.classes[class_id][0] for class_id in labels.classes]
        return labels, zero_shot_classifier(fitted.cache, labels.classes, names, self.templates)


def zero_shot_classifier(cache: FeatureCache, classes: list[str], names: Sequence[str], prompts: Prompts) -> Classifier:
    """The classifier of `classes`, whose `names` go into the prompts."""
    import torch

    parts = (names[start : start + CLASSES_AT_ONCE] for start in range(0, len(names), CLASSES_AT_ONCE))
    weight = torch.cat([prompts.class_weights(part, cache.text_embeddings) for part in parts])
    return Classifier(classes, "embedding", weight, torch.zeros(len(classes)))
