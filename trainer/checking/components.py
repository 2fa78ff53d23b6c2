"""Features as their principal components, so that wide ones cost no more to search than narrow ones."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from trainer.model.build import seeded
from trainer.model.classifier import require_finite

MOST_COMPONENTS = 512
MOST_TO_FIT = 20_000
AT_ONCE = 2**16


def principal_components(count: int, features_of: Callable[[slice], Tensor]) -> Tensor:
    """[count, components], the largest first. The features are asked for a part at a time, and scaled to length 1."""

    def unit(part: slice) -> Tensor:
        require_finite(features := features_of(part))
        return F.normalize(features)

    some = unit(slice(None, None, -(-count // MOST_TO_FIT)))
    mean = some.mean(0)
    with seeded(0):
        basis = torch.svd_lowrank(some - mean, min(MOST_COMPONENTS, *some.shape))[2]
    components = torch.empty(count, basis.shape[1])
    for start in range(0, count, AT_ONCE):
        components[start : start + AT_ONCE] = (unit(slice(start, start + AT_ONCE)) - mean) @ basis
    return components


def whitened(components: Tensor, ridge: float) -> Tensor:
    """Unit vectors in which each direction counts about alike. `ridge` is in units of the mean variance."""
    variances = components.var(0, correction=0)
    return F.normalize(components / (variances + ridge * variances.mean()).sqrt().clamp(min=1e-9))
