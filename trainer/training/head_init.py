"""Linear heads solved in closed form from the towers' features, by ridge canonical correlation analysis (CCA).

CCA (Hotelling 1936) finds the directions in which two sets of paired vectors are most correlated. Weighting each
direction by its correlation makes it a shared space for frozen encoders (CSA, Li et al. 2024).

There, an embedding's length says how much it tells, and a cosine throws that away. With a gap, each side is moved
along an axis of its own, by that many times its typical length. All lengths are then nearly equal, and cosines rank as
the products of the variates do.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.linalg import solve_triangular

from infra.errors import UserError
from trainer.config import Config
from trainer.data.mix import Mix
from trainer.model.dual_encoder import DualEncoder
from trainer.model.heads import without_landmarks
from trainer.model.tensors import snapshot
from trainer.training.cached import MAX_FEATURES, CachedBatches, count_features
from trainer.training.loop import Callback, TrainState

EPOCHS, MAX_PAIRS = 10, 200_000  # of the run's own batches, which the heads are fitted to
ROWS_AT_ONCE = 4096
MAX_WIDTH = 16_384  # a covariance then takes 2 GB
RANDOM_SHARE = 0.01  # of the random weights is kept, since a direction that is zero in both heads gets no gradient


class Variates(NamedTuple):
    """`(x - mean) @ weight.T` gives a side's variates, the most correlated first, each times its correlation."""

    weight: Tensor
    mean: Tensor
    variances: Tensor  # of the variates


def check_cca(model: DualEncoder, mix: Mix) -> None:
    """Raise UserError if CCA cannot solve this model's heads from this data."""
    heads = model.image_head, without_landmarks(model.text_head)[1]
    if not all(isinstance(head, nn.Linear) and head.bias is not None for head in heads):
        raise UserError("model.head_init cca needs linear heads. Set model.head linear, or model.head_init random.")
    if (width := max(model.image_width, model.text_width)) > MAX_WIDTH:
        raise UserError(
            f"model.head_init cca takes up to {MAX_WIDTH:,} features a side, not {width:,}. Lower model.image_grid, or "
            "set model.head_init random."
        )
    if (count := count_features(mix)) > MAX_FEATURES:
        raise UserError(
            f"model.head_init cca holds the features of all {count:,} training images and texts in memory, and takes "
            f"at most {MAX_FEATURES:,}. Set model.head_init random."
        )


def solve_by_cca(model: DualEncoder, batches: CachedBatches, config: Config) -> None:
    """Set the model's heads from the training samples."""
    keys, basis = config.model, row_space(batches.images)
    # The ridge is in units of the mean eigenvalue, which the directions that were left out would have lowered.
    ridges = keys.cca_image_ridge * basis.shape[1] / len(basis), keys.cca_text_ridge
    texts, (landmarks, text_head) = batches.texts, without_landmarks(model.text_head)
    if landmarks:
        landmarks.place(texts)
        with model.inference():
            texts = torch.cat([landmarks(part.to(model.device)).cpu() for part in texts.split(ROWS_AT_ONCE)])
    image, text = cca(batches.images @ basis, texts, _pairs(batches, config), ridges)
    image = image._replace(weight=image.weight @ basis.double().T, mean=basis.double() @ image.mean)
    _set_head(model.image_head, image, keys.cca_gap, -2)  # type: ignore[arg-type]
    _set_head(text_head, text, keys.cca_gap, -1)  # type: ignore[arg-type]


def row_space(features: Tensor) -> Tensor:
    """Orthonormal columns that span the rows. With fewer samples than features, a fit in those is much quicker."""
    rows, width = features.shape
    return torch.linalg.qr(features.T).Q if 2 * rows <= width else torch.eye(width).to_sparse()


def heads_of(model: DualEncoder) -> dict[str, Tensor]:
    """A copy of both heads' weights, on the CPU."""
    heads = ("image_head.", "text_head.")
    return snapshot({name: weight for name, weight in model.named_parameters() if name.startswith(heads)})


def set_heads(model: DualEncoder, heads: Mapping[str, Tensor]) -> None:
    """Load what `heads_of` gave."""
    for name, weight in heads.items():
        model.get_parameter(name).data.copy_(weight)


class ReplaceHeads(Callback):
    """Sets the heads once the callbacks before it have scored and kept the model of step 0."""

    def __init__(self, model: DualEncoder, heads: Mapping[str, Tensor]) -> None:
        self.model, self.heads = model, heads

    def on_train_start(self, state: TrainState) -> None:
        set_heads(self.model, self.heads)


def cca(left: Tensor, right: Tensor, pairs: Tensor, ridges: tuple[float, float]) -> list[Variates]:
    """Ridge CCA between two sides, in float64.

    Args:
        left, right: Features [n, A] and [m, B].
        pairs: [2, pairs], the row of each side that make a pair. A row may be in many.
        ridges: What is added to the diagonal of each side's covariance, in units of its mean eigenvalue.
    """
    (left_mean, left_covariance), (right_mean, right_covariance) = map(_moments, (left, right), pairs)
    cross = torch.zeros(len(left_mean), len(right_mean), dtype=torch.float64)
    for left_rows, right_rows in pairs.split(ROWS_AT_ONCE, dim=1):
        cross.addmm_((left[left_rows] - left_mean).T, right[right_rows] - right_mean, alpha=1 / pairs.shape[1])

    a, b = map(_cholesky, (left_covariance, right_covariance), ridges)
    whitened = solve_triangular(b.T, solve_triangular(a, cross, upper=False), upper=True, left=False)
    u, correlations, vt = torch.linalg.svd(whitened, full_matrices=False)
    variates = []
    for root, directions, mean, covariance in (
        (a, u, left_mean, left_covariance),
        (b, vt.T, right_mean, right_covariance),
    ):
        weight = correlations[:, None] * solve_triangular(root.T, directions, upper=True).T
        variates.append(Variates(weight, mean, ((weight @ covariance) * weight).sum(1)))
    return variates


def _moments(features: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and covariance of `features[rows]`, for the cost of its distinct rows."""
    distinct, counts = rows.unique(return_counts=True)
    parts = list(zip(distinct.split(ROWS_AT_ONCE), (counts.double() / len(rows)).split(ROWS_AT_ONCE), strict=True))
    mean = torch.stack([shares @ features[some].double() for some, shares in parts]).sum(0)
    covariance = torch.zeros(len(mean), len(mean), dtype=torch.float64)
    for some, shares in parts:
        centred = features[some] - mean
        covariance.addmm_(centred.T * shares, centred)
    return mean, covariance


def _cholesky(covariance: Tensor, ridge: float) -> Tensor:
    """The Cholesky factor of a covariance with its ridge."""
    ridged = covariance.clone()
    ridged.diagonal().add_(max(ridge * float(covariance.diagonal().mean()), 1e-12))
    return torch.linalg.cholesky(ridged)


def _pairs(batches: CachedBatches, config: Config) -> Tensor:
    """The pairs of the run's first batches. So shares, prompts and a study's several images count as in training."""
    steps = EPOCHS * max(member.sampler.steps_per_epoch for member in batches.triplets.mix.members)
    indices = range(min(steps, math.ceil(MAX_PAIRS / config.batch_size)))
    return torch.cat([torch.stack(batches.numbers(index)[:2]) for index in indices], dim=1)


@torch.no_grad()
def _set_head(head: nn.Linear, side: Variates, gap: float, axis: int) -> None:
    """With a `gap`, the last two dimensions hold no variate, and `axis` is the one along which this side is moved."""
    weight = side.weight[: head.out_features - 2 if gap else head.out_features]
    # Cosines ignore a head's scale, but Adam's steps do not. At the scale of new weights, head_lr means the same.
    scale = float(head.weight.norm()) / float(weight.norm().clamp(min=1e-12))
    head.weight.mul_(RANDOM_SHARE)[: len(weight)] += (scale * weight).to(head.weight)
    head.bias.copy_(-head.weight @ side.mean.to(head.weight))
    head.bias[axis] += gap * scale * float(side.variances[: len(weight)].sum().clamp(min=0).sqrt())
