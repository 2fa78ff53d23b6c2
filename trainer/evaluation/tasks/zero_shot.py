"""Classify images by their cosine with the mean embedding of each class's prompts."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trainer.data.features import FeatureCache
from trainer.data.prompts import prompts_for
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
        self.prompts = prompts_for(split.dataset, prompts)
        self.names = [f"zero_shot/{self.labels.metric}"]

    def protocol(self) -> dict[str, Any]:
        score = "the cosine with the mean embedding of a class's prompts: its first name in each template"
        score += "; less the cosine with that of their negations" * self.prompts.are_pairs
        return {"score": score, "prompts": sorted(self.prompts.lines)} | self.labels.protocol(self.targets)

    def score(self, features: FeatureCache, images: Tensor) -> Scores:
        embedded = features.model.project(features.model.image_head, images[self.places])
        names = [self.split.dataset.classes[class_id][0] for class_id in self.labels.classes]
        weights = self.prompts.class_weights(names, features.text_embeddings)
        cosines = (exact(embedded) @ weights.T * 2**30).round() / 2**30
        measure = self.labels.measure(cosines.numpy(), self.targets)
        return Scores(self.split.groups(self.places), prefixed({"zero_shot": measure}))
