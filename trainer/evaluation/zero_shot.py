"""Classify images by their cosine with the mean embedding of each class's prompts."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trainer.data.features import FeatureCache
from trainer.data.prompts import prompt, templates
from trainer.evaluation.labels import Labels
from trainer.evaluation.ranking import exact
from trainer.evaluation.scores import Scores, prefixed
from trainer.evaluation.task import FrozenTask, Split


class ZeroShot(FrozenTask):
    """Classify by prompts made from the class names."""

    def __init__(
        self,
        split: Split,
        prompts: str | list[str] | None = None,
        classes: Sequence[str] | None = None,
        uncertain: str = "ignore",
    ) -> None:
        self.labels = Labels(split.dataset, classes, uncertain)
        places, self.targets = self.labels.of(split)
        super().__init__(split, places)
        self.templates = sorted(templates(split.dataset, prompts))
        self.names = [f"zero_shot/{self.labels.metric}"]

    def protocol(self) -> dict[str, Any]:
        score = "the cosine with the mean embedding of a class's prompts: its first name in each template"
        return {"score": score, "prompts": self.templates} | self.labels.protocol(self.targets)

    def score(self, features: FeatureCache, images: Tensor) -> Scores:
        embedded = features.model.project(features.model.image_head, images[self.places])
        cosines = exact(embedded) @ exact(self.class_embeddings(features)).T
        measure = self.labels.measure(cosines.numpy(), self.targets)
        return Scores(self.split.groups(self.places), prefixed({"zero_shot": measure}))

    def class_embeddings(self, features: FeatureCache) -> Tensor:
        names = [self.split.dataset.classes[class_id][0] for class_id in self.labels.classes]
        prompts = [prompt(template, [name]) for name in names for template in self.templates]
        return features.text_embeddings(prompts).unflatten(0, (len(names), -1)).mean(1)
