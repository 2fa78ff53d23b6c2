"""Tells whether a picture is unlike those that a model was trained on, from its image tower's features.

The measure is the Mahalanobis distance (Lee et al. 2018) of features scaled to unit length (Müller and Hein 2025). The
covariance is that of probabilistic PCA (Tipping and Bishop 1999): a few leading directions, and one variance for all
others. So it can be estimated from far fewer pictures than there are features, and holds no picture's own vector.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

FALSE_ALARMS = 0.01  # the share of ordinary pictures that are flagged
FOLDS = 5
REFERENCE_PICTURES = 2000  # the most that are summarised
MOST_DIRECTIONS, PICTURES_A_DIRECTION = 64, 4
TAIL_SHARE, TAIL_PICTURES = 0.02, 10


@dataclass(frozen=True)
class OutlierDetector:
    """Summary statistics of the training pictures' features.

    Attributes:
        mean: [width].
        directions: The leading principal directions, [count, width].
        weights: For each direction, the variance of the other directions over its own, [count].
        threshold: The distance above which a picture is flagged.
    """

    mean: Tensor
    directions: Tensor
    weights: Tensor
    threshold: float

    @classmethod
    def fit(cls, reference: Tensor, held_out: Tensor) -> Self:
        """Summarise the `reference` features, and set the threshold on `held_out` ones of other, ordinary pictures."""
        fitted = cls._of(reference)
        return replace(fitted, threshold=tail_threshold(fitted.distances(held_out).numpy()))

    @classmethod
    def cross_fit(cls, features: Tensor, groups: np.ndarray) -> Self:
        """`fit` to one set of pictures. For the threshold, each is measured against a summary that lacks its group.

        `groups` numbers them from 0, and has at least FOLDS.
        """
        folds = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % FOLDS
        distances = [cls._of(features[folds != fold]).distances(features[folds == fold]) for fold in range(FOLDS)]
        return replace(cls._of(features), threshold=tail_threshold(torch.cat(distances).numpy()))

    @classmethod
    def _of(cls, reference: Tensor) -> Self:
        unit = F.normalize(reference[:: math.ceil(len(reference) / REFERENCE_PICTURES)])
        mean, (pictures, width) = unit.mean(0), unit.shape
        count = min(MOST_DIRECTIONS, pictures // PICTURES_A_DIRECTION, width // 2)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            _, singular_values, directions = torch.svd_lowrank(unit - mean, q=count)
        variances = singular_values.square()
        others = (((unit - mean).square().sum() - variances.sum()) / (width - count)).clamp(min=1e-12)
        return cls(mean, directions.T.contiguous(), others / variances.clamp(min=others), math.inf)

    def distances(self, features: Tensor) -> Tensor:
        """Squared Mahalanobis distances [N], in units of the variance of the other directions."""
        centred = F.normalize(features) - self.mean
        return centred.square().sum(1) - ((centred @ self.directions.T).square() * (1 - self.weights)).sum(1)

    def flags(self, features: Tensor) -> Tensor:
        """Whether each picture is unlike the training pictures."""
        return self.distances(features) > self.threshold


def tail_threshold(distances: np.ndarray) -> float:
    """The distance that FALSE_ALARMS of new pictures will exceed.

    Thirty pictures have no 99th percentile. So the largest distances are taken for an exponential tail (peaks over
    threshold, Pickands 1975), and this is its prediction bound. With thousands, it is near the percentile itself.
    """
    count = max(min(TAIL_PICTURES, len(distances) // 2), round(TAIL_SHARE * len(distances)))
    start, *tail = np.sort(distances)[-count - 1 :]
    beyond_start = (count + 1) / (len(distances) + 1)
    return float(start + (np.array(tail) - start).sum() * ((beyond_start / FALSE_ALARMS) ** (1 / count) - 1))
