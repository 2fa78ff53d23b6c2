"""Fine-tuning the image backbone on labels. From a bare backbone, `ce` and `supcon` are UniCL's two baselines."""

import copy
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from infra.errors import UserError, unknown
from trainer.config import ModelConfig
from trainer.data.features import FeatureCache
from trainer.evaluation.classifiers.training import Schedule, train, train_classifier
from trainer.evaluation.labels import Labelled
from trainer.evaluation.task import Split
from trainer.evaluation.tasks.transfer import Learned, Transfer, features_of
from trainer.losses import normalize
from trainer.model.build import freeze

LR = 1e-4
SUPCON_TAU, SUPCON_DIM = 0.1, 128
METHODS = {
    "ce": "the backbone and a linear layer, by cross-entropy on augmented images; the best step on val",
    "supcon": f"the backbone, by contrasting two views of each image by label at τ = {SUPCON_TAU}; then the fast probe",
}


class Finetune(Transfer):
    """Each fraction of the labels trains its own copy of the backbone."""

    def __init__(
        self,
        split: Split,
        loss: str = "ce",
        frozen_image_layers: int = 0,
        frozen_batch_norm: bool = False,
        **options: Any,
    ) -> None:
        if loss not in METHODS:
            raise unknown("--loss", loss, METHODS)
        self.loss, self.schedule = loss, Schedule.take(options, split.dataset, LR)
        if loss == "supcon" and self.schedule.augment == "none":
            raise UserError("supcon contrasts two views of each image. Give --augment crop or convirt.")
        self.frozen = ModelConfig(frozen_image_layers=frozen_image_layers, frozen_batch_norm=frozen_batch_norm)
        super().__init__(split, **options)

    def protocol(self) -> dict[str, Any]:
        method = {"loss": self.loss, "method": METHODS[self.loss]} | asdict(self.schedule)
        method["frozen_image_layers"] = self.frozen.frozen_image_layers
        method["frozen_batch_norm"] = self.frozen.frozen_batch_norm
        return method | super().protocol()

    def learn(self, features: FeatureCache, labelled: Labelled) -> Learned:
        torch.manual_seed(self.seed)
        model = copy.deepcopy(features.model)
        freeze(model, self.frozen)
        changing = FeatureCache(model, keep=False)
        if self.loss == "ce":
            return train_classifier(self, changing, labelled, self.schedule)

        width = model.image_width
        head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, SUPCON_DIM)).to(model.device)
        steps = train(self, model, labelled, self.schedule, head, lambda x, y: supcon(head(x), y), views=2)
        count = len(list(steps))
        logits, choice = self.fit_linear(changing, features_of(changing, self.train, labelled.places), labelled.targets)
        return logits, choice | {"steps": count}


def supcon(embeddings: Tensor, targets: Tensor) -> Tensor:
    """The supervised contrastive loss (Khosla et al. 2020). A view's positives are the others with equal targets."""
    embeddings, targets = normalize(embeddings), targets.reshape(len(targets), -1)
    itself = torch.eye(len(targets), dtype=torch.bool, device=targets.device)
    positive = (targets[:, None] == targets).all(2) & ~itself
    logits = (embeddings @ embeddings.T / SUPCON_TAU).masked_fill(itself, -torch.inf)
    return (logits.logsumexp(1) - logits.where(positive, 0).sum(1) / positive.sum(1)).mean()
