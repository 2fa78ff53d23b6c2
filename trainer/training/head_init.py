"""Linear heads solved in closed form from the towers' features, by ridge canonical correlation analysis (CCA).

CCA (Hotelling 1936) finds the directions in which two sets of paired vectors are most correlated. Weighting each
direction by its correlation makes it a shared space for frozen encoders (CSA, Li et al. 2024).
"""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from infra.errors import UserError
from trainer.config import Config
from trainer.data.cached import MAX_FEATURES, CachedBatches, count_features
from trainer.data.features import FeatureCache
from trainer.data.mix import Mix
from trainer.data.triplets import Triplets
from trainer.model.dual_encoder import DualEncoder
from trainer.training.distributed import World

EPOCHS, MAX_PAIRS = 10, 200_000  # of the run's own batches, which the heads are fitted to
RIDGE = 0.3  # added to each covariance, in units of its mean eigenvalue
RANDOM_SHARE = 0.01  # of the random weights is kept, since a direction that is zero in both heads gets no gradient


def check_cca(model: DualEncoder, mix: Mix) -> None:
    """Raise UserError if CCA cannot solve this model's heads from this data."""
    if not all(isinstance(head, nn.Linear) and head.bias is not None for head in (model.image_head, model.text_head)):
        raise UserError("model.head_init cca needs linear heads. Set model.head linear, or model.head_init random.")
    if (count := count_features(mix)) > MAX_FEATURES:
        raise UserError(
            f"model.head_init cca holds the features of all {count:,} training images and texts in memory, and takes "
            f"at most {MAX_FEATURES:,}. Set model.head_init random."
        )


def init_heads_by_cca(features: FeatureCache, mix: Mix, config: Config, world: World) -> None:
    """Set the heads of `features.model` from the train splits. Every rank calls this, and gets rank 0's weights."""
    model = features.model
    heads: list[nn.Linear] = [model.image_head, model.text_head]  # type: ignore[list-item]
    with world.sync_failures():
        if world.rank == 0:
            for head, (weight, mean) in zip(heads, cca(_pairs(features, mix, config), RIDGE), strict=True):
                _set_head(head, weight, mean)
    # Solving on each rank would not do: rounding differs between machines, and can flip a singular vector's sign.
    tensors = [parameter.data for head in heads for parameter in head.parameters()]
    for tensor in tensors if world.rank else ():
        tensor.zero_()
    world.all_reduce(tensors)


def cca(pairs: Iterable[tuple[Tensor, Tensor]], ridge: float) -> list[tuple[Tensor, Tensor]]:
    """Ridge CCA between two sides, in float64 and one pass.

    Args:
        pairs: Batches of paired rows, [n, A] and [n, B].
        ridge: What is added to the diagonal of each side's covariance, in units of its mean eigenvalue.

    Returns:
        For each side, weights [min(A, B), width] and a mean [width]. `(x - mean) @ weights.T` gives the canonical
        variates, the most correlated first, each multiplied by its correlation.
    """
    count, sums, products, width = 0, torch.zeros(()), torch.zeros(()), 0
    for left, right in pairs:
        both, width = torch.cat([left, right], dim=1).double(), left.shape[1]
        count, sums, products = count + len(both), sums + both.sum(0), products + both.T @ both
    mean = sums / count
    covariance = products / count - mean.outer(mean)

    a, b = slice(None, width), slice(width, None)
    whiten_a, whiten_b = (_inverse_root(covariance[side, side], ridge) for side in (a, b))
    u, correlations, vt = torch.linalg.svd(whiten_a @ covariance[a, b] @ whiten_b, full_matrices=False)
    return [(correlations[:, None] * u.T @ whiten_a, mean[a]), (correlations[:, None] * vt @ whiten_b, mean[b])]


def _inverse_root(covariance: Tensor, ridge: float) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * (values + ridge * values.mean()).clamp(min=1e-12).rsqrt() @ vectors.T


def _pairs(features: FeatureCache, mix: Mix, config: Config) -> Iterator[tuple[Tensor, Tensor]]:
    """The features of the run's first batches. So shares, prompts and a study's several images count as in training."""
    batches = CachedBatches(Triplets(mix, config, slice(None)), features)
    steps = EPOCHS * max(member.sampler.steps_per_epoch for member in mix.members)
    for index in range(min(steps, math.ceil(MAX_PAIRS / config.batch_size))):
        batch = batches[index]
        yield batch.image, batch.text


@torch.no_grad()
def _set_head(head: nn.Linear, weight: Tensor, mean: Tensor) -> None:
    solved = torch.zeros_like(head.weight)
    solved[: len(weight)] = weight[: len(solved)]
    # Cosines ignore a head's scale, but Adam's steps do not. At the scale of new weights, head_lr means the same.
    scale = head.weight.norm() / solved.norm().clamp(min=1e-12)
    head.weight.mul_(RANDOM_SHARE).add_(solved * scale)
    head.bias.copy_(-head.weight @ mean.to(head.weight))
