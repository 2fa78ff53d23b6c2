"""What the probe and fine-tuning share: learn from a fraction of the labels, choose on val, and score."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from infra import console
from infra.errors import UserError
from trainer.data.features import FeatureCache
from trainer.evaluation.classifiers import linear
from trainer.evaluation.labels import Labelled, Labels
from trainer.evaluation.scores import Scores, prefixed
from trainer.evaluation.task import Split, Task, Unsupported

Learned = tuple[np.ndarray, dict[str, Any]]  # the logits of the scored samples, and what validation chose


class Transfer(Task):
    """A classifier on the image backbone, learned once for each fraction of the train split's groups."""

    def __init__(
        self,
        split: Split,
        fractions: Sequence[float] = (1, 10, 100),
        classes: Sequence[str] | None = None,
        uncertain: str = "ignore",
        seed: int = 0,
    ) -> None:
        self.labels = Labels(split.dataset, classes, uncertain)
        self.fractions, self.seed = _checked(fractions), seed
        if seed < 0:
            raise UserError(f"--seed must be at least 0, not {seed}.")
        if split.name in ("train", "all"):
            raise Unsupported(f"This task learns from the train split, so it cannot score {split.name}. Score test.")
        self.train = Split.of(split.dataset, "train", "This task learns from it: shard the data with one.")
        self.val = Split.of(split.dataset, "val", "This task chooses its classifier on it: shard the data with --val.")
        self.train_labels, self.val_labels = self.labels.of(self.train), self.labels.of(self.val)
        places, self.targets = self.labels.of(split)
        super().__init__(split, places)
        if split.name == "val":
            console.warn("The classifier is chosen on the val split, so its scores there are too high. Report test.")

        self.train_groups = self.train.groups(self.train_labels.places)
        self.drawn = {share: draw(self.train_groups, share, seed) for share in self.fractions}

    def drop_texts(self) -> None:
        """It reads none."""

    @abstractmethod
    def learn(self, features: FeatureCache, labelled: Labelled) -> Learned:
        """Learn from these samples of the train split."""

    def protocol(self) -> dict[str, Any]:
        fractions = {
            _name(share): {"samples": len(drawn), "groups": len({self.train_groups[at] for at in drawn})}
            for share, drawn in self.drawn.items()
        }
        rule = {"features": "the image backbone's output, before the head", "fractions": fractions, "seed": self.seed}
        return rule | self.labels.protocol(self.targets)

    def run(self, features: FeatureCache) -> Scores:
        measures, chosen = {}, {}
        for share, drawn in self.drawn.items():
            labelled = Labelled(self.train_labels.places[drawn], self.train_labels.targets[drawn])
            logits, choice = self.learn(features, labelled)
            measures[_name(share)] = self.labels.measure(logits, self.targets)
            chosen[_name(share)] = choice | {"not_learned": self.labels.undefined(labelled.targets)}
        return Scores(self.split.groups(self.places), prefixed(measures), {"selection": chosen})

    def judge(self, classifier: nn.Linear, val_features: Tensor) -> float:
        measure = self.labels.measure(linear.predict(classifier, val_features), self.val_labels.targets)
        return float(measure(np.ones(len(val_features)))[self.labels.metric])

    def fit_linear(self, features: FeatureCache, train_features: Tensor, targets: np.ndarray) -> Learned:
        val, device = features_of(features, self.val, self.val_labels.places), features.model.device
        classifier, choice = linear.best_fit(
            train_features.to(device),
            torch.from_numpy(targets).to(device),
            len(self.labels.classes),
            lambda candidate: self.judge(candidate, val),
        )
        return linear.predict(classifier, features_of(features, self.split, self.places)), choice


def features_of(features: FeatureCache, split: Split, places: np.ndarray) -> Tensor:
    """Kept features are asked for by the whole split, as other tasks do. Others are computed only where needed."""
    if features.keep:
        return features.images(split.dataset, split.rows)[places]
    return features.images(split.dataset, split.rows[places])


def draw(groups: Sequence[str], share: float, seed: int) -> np.ndarray:
    """The places of the samples of `share` percent of the groups, rounded up. A larger share holds each smaller one."""
    order = sorted(set(groups), key=lambda group: hashlib.sha256(f"{seed} {group}".encode()).digest())
    chosen = set(order[: max(math.ceil(round(len(order) * share / 100, 6)), 1)])
    return np.flatnonzero([group in chosen for group in groups])


def _name(share: float) -> str:
    return f"labels_{share:g}"


def _checked(fractions: Sequence[float]) -> list[float]:
    if not fractions or not all(0 < share <= 100 for share in fractions):
        raise UserError(f"--fractions takes percentages above 0 and up to 100, such as 1 10 100, not {fractions}.")
    if max(fractions) <= 1:
        console.warn(f"--fractions takes percentages, so this uses at most {max(fractions):g}% of the labels.")
    return sorted(set(fractions))
