"""Zero-shot classification: an image's score for a class is its cosine with the class's prompts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from infra import console
from infra.wording import some_of
from trainer.data.prompts import prompts_for
from trainer.evaluation.labels import Labels
from trainer.evaluation.scores import Scores, prefixed
from trainer.evaluation.task import FrozenTask
from trainer.evaluation.tasks.classification import Classification, Fitted
from trainer.model.classifier import Classifier
from trainer.model.prompts import NAME, Prompts, prompt

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from torch import Tensor

    from pipeline.dataset.reader import DataSet
    from trainer.encoding.features import FeatureCache

CLASSES_AT_ONCE = 1000  # whose prompts' embeddings are in memory


@dataclass
class ZeroShot(Classification, FrozenTask):
    """Classify by prompts made from the class names.

    Args:
        prompts: photo, chest, chest-pairs, chest-reports, or a file with a template a line and {} for the name.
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
        classifier = classifier_for(cache, self.split.dataset, self.labels, self.templates)
        own = classifier.scores(self.split.vectors(cache.model, images)[self.places])
        measure = prefixed({"zero_shot": self.labels.measure(own, self.targets)})
        return Scores(self.split.groups(self.places), measure, items=(Fitted(classifier, cache), own))

    def of_all_classes(self, scores: Scores) -> tuple[Labels, Classifier]:
        """The labels and the classifier of all the data set's classes, also where `scores` are of only some."""
        fitted, dataset = scores.items[0], self.split.dataset
        if not self.classes:
            return self.labels, fitted.classifier
        labels = Labels(dataset, multi_label_share=self.multi_label_share)
        return labels, classifier_for(fitted.cache, dataset, labels, self.templates)


def classifier_for(cache: FeatureCache, dataset: DataSet, labels: Labels, prompts: Prompts) -> Classifier:
    """The classifier of a data set's classes, by the first name of each."""
    names = [dataset.classes[class_id][0] for class_id in labels.classes]
    return zero_shot_classifier(cache, labels.classes, names, prompts)


def zero_shot_classifier(cache: FeatureCache, classes: list[str], names: Sequence[str], prompts: Prompts) -> Classifier:
    """The classifier of `classes`, whose `names` go into the prompts."""
    import torch

    if alike := _read_alike(cache.model.tokenize.tokenizer, classes, names, prompts):
        _warn_once(alike)
    parts = (names[start : start + CLASSES_AT_ONCE] for start in range(0, len(names), CLASSES_AT_ONCE))
    weight = torch.cat([prompts.class_weights(part, cache.text_embeddings) for part in parts])
    return Classifier(classes, "embedding", weight, torch.zeros(len(classes)))


def _read_alike(tokenizer: Tokenizer, classes: list[str], names: Sequence[str], prompts: Prompts) -> tuple[str, ...]:
    """Each group of classes whose prompts have the same tokens, in words."""
    template = min(prompts.templates, key=lambda each: each.index(NAME))  # which cuts off the least of a name
    encodings = tokenizer.encode_batch_fast([prompt(template, [name]) for name in names])
    groups: dict[tuple[int, ...], list[str]] = {}
    for class_id, encoding in zip(classes, encodings, strict=True):
        groups.setdefault(tuple(encoding.ids), []).append(repr(class_id))
    # A model that trains on stored features has an empty tokenizer, which gives no tokens.
    return tuple(some_of(group, 5) for tokens, group in groups.items() if tokens and len(group) > 1)


@lru_cache  # a run asks again at each validation
def _warn_once(alike: tuple[str, ...]) -> None:
    console.warn(
        "The text encoder reads the prompts of these classes as the same tokens, so it cannot tell them apart: "
        f"{some_of(alike, 5)}. Rename them with shard --class_map. If their names are long, raise inputs.max_tokens."
    )
