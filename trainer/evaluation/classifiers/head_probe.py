"""`model.probe`: logistic regression on the image features, folded into the image head.

Zero-shot scores are T·h(x), for the classes' text embeddings T and the image head h. The probe learns a correction Wx
to them, and the head h(x) + T⁺Wx gives the corrected scores. So the model classifies as the probe does. It is still an
ordinary dual encoder, which has changed only along the classes' directions.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from infra.errors import UserError
from trainer.config import Config
from trainer.data.prompts import prompts_for
from trainer.encoding.features import FeatureCache
from trainer.evaluation.classifiers import linear
from trainer.evaluation.labels import Labels
from trainer.evaluation.task import Split, Unsupported
from trainer.evaluation.tasks.zero_shot import classifier_for
from trainer.training.cached import CachedBatches
from trainer.training.head_init import row_space

CUTOFF = 1e-3  # of T's largest singular value. Classes that the text encoder hardly tells apart stay so.
MOST_WORK = 10**10  # samples × classes × features. Beyond it the samples are thinned, or a fit would take minutes.
BIAS_SHARE = 0.5  # of a typical input's length
FEWEST_POSITIVES = 8  # of a finding, for it to be corrected. Each takes a direction from what retrieval needs.


class Examples(NamedTuple):
    """The labelled training samples of one data set, and the weights [classes, dim] of its zero-shot classifier."""

    features: Tensor
    targets: Tensor
    attributes: list[list[int]]
    class_weights: Tensor


def examples_of(features: FeatureCache, batches: CachedBatches, config: Config) -> Iterator[Examples]:
    """Those of each data set that has classes to tell apart."""
    for number, (member, entry) in enumerate(zip(batches.triplets.mix.members, config.data, strict=True)):
        dataset, rows = member.dataset, member.rows
        try:
            labels = Labels(dataset, multi_label_share=config.val.multi_label_share)
            places, targets = labels.of(Split(dataset, "train", rows))
        except Unsupported:
            continue
        weights = classifier_for(features, dataset, labels, prompts_for(dataset, entry.prompts)).weight
        if labels.metric == "auc":
            positives = (targets == 1).sum(0)
            common = positives >= min(FEWEST_POSITIVES, positives.max())
            targets, weights = targets[:, common], weights[common]
        step = -(-len(places) * len(weights) * batches.images.shape[1] // MOST_WORK)
        places, targets = places[::step], targets[::step]
        images = batches.images[[batches.first_image[number, row] for row in rows[places].tolist()]]
        yield Examples(images, torch.from_numpy(targets), list(labels.attributes.values()), weights.float())


def add_probe(features: FeatureCache, batches: CachedBatches, config: Config) -> None:
    """Correct the image head of `features.model`. Raises UserError if it is not linear, or there are no labels."""
    head, examples = features.model.image_head, list(examples_of(features, batches, config))
    if not (isinstance(head, nn.Linear) and head.bias is not None):
        raise UserError("model.probe needs a linear image head. Set model.head linear, or drop model.probe.")
    if not examples:
        raise UserError("model.probe needs training samples of two classes or more. Drop it.")
    own = torch.cat([head.weight, head.bias[:, None]], dim=1).detach().cpu()
    tau = features.model.defaults.tau if config.model.head_init != "cca" else None
    corrections = [_correction(each, own, tau, config.model.probe or 0) for each in examples]
    inverse = torch.linalg.pinv(torch.cat([each.class_weights for each in examples]), rtol=CUTOFF)
    new = own + inverse @ torch.cat(corrections)
    new *= own[:, :-1].norm() / new[:, :-1].norm()  # cosines ignore the scale, and optim.head_lr then means the same
    head.load_state_dict({"weight": new[:, :-1], "bias": new[:, -1]})


def _correction(examples: Examples, head: Tensor, tau: float | None, penalty: float) -> Tensor:
    """What to add to T·head. Both hold a bias as their last column.

    The probe starts from the zero-shot logits: the model's own if it has a τ, or else scores with a spread of one.
    """
    features, targets, attributes, class_weights = examples
    embeddings = features @ head[:, :-1].T + head[:, -1]
    scores = embeddings @ class_weights.T
    unit = tau * embeddings.norm(dim=1).mean() if tau else (scores - scores.mean(0)).std().clamp(min=1e-6)
    is_multi_label = targets.ndim == 2 and not attributes
    offsets = (scores - scores.mean(0) if is_multi_label else scores) / unit

    centre, scale = linear.centre_and_scale(features)
    basis = row_space(features - centre)
    # The bias is a weight on a constant, and so is penalised. Or a class with no sample would get an endless one.
    constant = BIAS_SHARE * features.shape[1] ** 0.5
    inputs = F.pad((features - centre) @ basis / scale, (0, 1), value=constant)
    layer = linear.new_classifier(inputs.shape[1], len(class_weights))
    layer.bias.requires_grad_(is_multi_label)  # it takes up a finding's rarity, which changes no ranking
    linear.fit(layer, inputs, targets, penalty, attributes, offsets)
    weight = layer.weight.detach()[:, :-1] @ basis.T / scale
    bias = constant * layer.weight.detach()[:, -1] - weight @ centre
    return unit * torch.cat([weight, bias[:, None]], dim=1)
