"""The linear probe: how much of the classes a frozen image backbone already shows."""

from dataclasses import asdict, fields
from typing import Any

import numpy as np

from infra.errors import UserError, unknown
from trainer.data.features import FeatureCache
from trainer.evaluation.classifiers import linear
from trainer.evaluation.classifiers.training import Schedule, train_classifier
from trainer.evaluation.labels import Labelled
from trainer.evaluation.task import Split
from trainer.evaluation.tasks.transfer import Learned, Transfer

PROTOCOLS = ("fast", "paper")
PAPER_LR = 0.01


class Probe(Transfer):
    """`fast` fits features that are computed once. `paper` trains on augmented images, as ReCo and ConVIRT do."""

    def __init__(self, split: Split, protocol: str = "fast", **options: Any) -> None:
        if protocol not in PROTOCOLS:
            raise unknown("--protocol", protocol, PROTOCOLS)
        self.schedule = Schedule.take(options, split.dataset, PAPER_LR) if protocol == "paper" else None
        if unused := [key.name for key in fields(Schedule) if key.name in options]:
            raise UserError(f"The fast probe has no --{unused[0]}. Drop it, or add --protocol paper.")
        super().__init__(split, **options)

    def protocol(self) -> dict[str, Any]:
        if self.schedule:
            method = {"method": "a linear layer on augmented images; the best step on val", **asdict(self.schedule)}
        else:
            method = {"method": "logistic regression; the best L2 penalty on val", "penalties": linear.PENALTIES}
        return method | super().protocol()

    def learn(self, features: FeatureCache, labelled: Labelled) -> Learned:
        if self.schedule:
            return train_classifier(self, features, labelled, self.schedule)
        most = self.train_labels.places[self.drawn[max(self.fractions)]]  # which holds every smaller fraction
        computed = features.images(self.train.dataset, self.train.rows[most])
        return self.fit_linear(features, computed[np.searchsorted(most, labelled.places)], labelled.targets)
