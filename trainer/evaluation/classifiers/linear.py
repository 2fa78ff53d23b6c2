"""A linear classifier on fixed features, and the loss that every classifier here is trained with."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.evaluation.scores import IGNORED
from trainer.model.classifier import require_finite

PENALTIES = (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
ITERATIONS = 200


def classification_loss(logits: Tensor, targets: Tensor, attributes: Collection[Sequence[int]] = ()) -> Tensor:
    """Cross-entropy for class numbers; for rows of labels, the mean binary cross-entropy of those not ignored.

    Given the columns of some `attributes`, it is the mean of their cross-entropies, each over the rows that have it.
    """
    if targets.ndim == 1:
        return F.cross_entropy(logits.float(), targets)
    if attributes:
        parts = [(logits[:, own].float(), (targets[:, own] == 1).float()) for own in attributes]
        losses = [F.cross_entropy(own, chosen, reduction="sum") / chosen.sum().clamp(min=1) for own, chosen in parts]
        return torch.stack(losses).mean()
    known = targets != IGNORED
    total = F.binary_cross_entropy_with_logits(logits.float(), (targets == 1).float(), known.float(), reduction="sum")
    return total / known.sum().clamp(min=1)


def new_classifier(width: int, classes: int) -> nn.Linear:
    """A linear layer of zeros, so that even a short training at a low rate is not lost in random weights."""
    layer = nn.Linear(width, classes)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def centre_and_scale(features: Tensor) -> tuple[Tensor, Tensor]:
    """Their mean, and their typical distance from it. In those units, one grid of penalties suits any backbone."""
    centre = features.mean(0)
    return centre, (features - centre).square().mean().sqrt().clamp(min=1e-6)


def fit(
    layer: nn.Linear,
    inputs: Tensor,
    targets: Tensor,
    penalty: float,
    attributes: Collection[Sequence[int]] = (),
    offsets: Tensor | float = 0.0,
) -> None:
    """Logistic regression: each classifier minimises its mean loss plus `penalty` / 2 times its squared weights.

    `offsets` are added to the logits, so that the layer learns only what they lack.
    """
    classifiers = 1 if targets.ndim == 1 else len(attributes) or targets.shape[1]
    optimizer = torch.optim.LBFGS(
        layer.parameters(), max_iter=ITERATIONS, history_size=10, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = classifiers * classification_loss(layer(inputs) + offsets, targets, attributes)
        loss = loss + penalty / 2 * layer.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(objective)


def best_fit(
    features: Tensor, targets: Tensor, classes: int, judge: Callable[[nn.Linear], float]
) -> tuple[nn.Linear, dict[str, Any]]:
    """Fit at each of PENALTIES, and keep the layer that `judge` scores highest. A tie goes to the strongest penalty.

    Returns:
        The layer, which takes `features` unscaled, and a record of its `penalty` and its `val` score.
    """
    require_finite(features)
    centre, scale = centre_and_scale(features)
    inputs = (features - centre) / scale

    layer = new_classifier(features.shape[1], classes).to(features.device)
    candidates = []
    for penalty in PENALTIES:
        fit(layer, inputs, targets, penalty)  # from where the last one ended
        unscaled = new_classifier(features.shape[1], classes).to(features.device)
        weight = layer.weight.detach() / scale
        unscaled.load_state_dict({"weight": weight, "bias": layer.bias.detach() - weight @ centre})
        candidates.append((unscaled, {"penalty": penalty, "val": judge(unscaled)}))
    return max(candidates, key=lambda candidate: candidate[1]["val"])
