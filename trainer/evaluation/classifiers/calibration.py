"""Probabilities and thresholds for a classifier's scores, fitted on the val split.

Every slope is positive. So a class's probability ranks samples as its score does, and no metric changes.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from trainer.evaluation.scores import IGNORED
from trainer.model.classifier import NO_ATTRIBUTE, Calibration

# The scales of the priors on log slopes, for scores of unit variance.
SHARED_SLOPE_PRIOR, CLASS_SLOPE_PRIOR = 2.0, 0.5
FALLBACK_THRESHOLD = 0.5


def fit_calibration(
    scores: np.ndarray, targets: np.ndarray, attributes: dict[str, list[int]] | None = None
) -> Calibration:
    """Fit a calibration to scores [N, classes].

    Args:
        scores: A classifier's.
        targets: Class numbers [N], or rows of 1, 0 and IGNORED.
        attributes: For rows of targets, the positions of the classes that exclude each other, by the attribute's name.
    """
    count, attributes = scores.shape[1], attributes or {}
    if targets.ndim == 1:
        return Calibration([_inverse_temperature(scores, targets)] * count, [0.0] * count)
    slopes, offsets = np.ones(count), np.zeros(count)
    for group in attributes.values():
        own = targets[:, group] == 1
        if (known := own.any(1)).any():
            slopes[group] = _inverse_temperature(scores[known][:, group], own[known].argmax(1))
    if not (others := sorted(set(range(count)).difference(*attributes.values()))):
        return Calibration(slopes.tolist(), offsets.tolist(), None, attributes)
    slopes[others], offsets[others] = _platt(scores[:, others], targets[:, others])
    fitted = Calibration(slopes.tolist(), offsets.tolist(), [FALLBACK_THRESHOLD] * count, attributes)
    return replace(fitted, thresholds=list(map(_threshold, fitted.probabilities(scores).T, targets.T)))


def with_tag_threshold(calibration: Calibration, scores: np.ndarray) -> Calibration:
    """With one threshold for all classes, which suits tagging. Youden's give each picture dozens of rare classes.

    It is half of the best micro-averaged F1 score (Lipton et al. 2014). That score is the one that the probabilities
    expect on val's `scores`, so a class needs no positive there.
    """
    if calibration.thresholds is None:
        return calibration
    probabilities = calibration.probabilities(scores)[:, calibration.groups[NO_ATTRIBUTE]]
    hits = np.sort(probabilities, axis=None)[::-1].cumsum()
    half_f1 = hits / (np.arange(1, len(hits) + 1) + hits[-1])
    return replace(calibration, thresholds=[float(half_f1.max())] * scores.shape[1])


def _inverse_temperature(scores: np.ndarray, targets: np.ndarray) -> float:
    """Temperature scaling (Guo et al. 2017). Smoothing keeps it finite when val has no error."""
    centred = torch.from_numpy(scores - scores.mean(1, keepdims=True))
    spread = float(centred.std()) or 1.0
    log_slope = torch.zeros((), dtype=torch.float64, requires_grad=True)

    def loss() -> Tensor:
        logits, smoothing = log_slope.exp() * centred / spread, 1 / (len(targets) + 2)
        fit = F.cross_entropy(logits, torch.from_numpy(targets), reduction="sum", label_smoothing=smoothing)
        return fit + (log_slope / SHARED_SLOPE_PRIOR).square() / 2

    _minimise(loss, log_slope)
    return float(log_slope.detach().exp()) / spread


def _platt(scores: np.ndarray, targets: np.ndarray) -> tuple[list[float], list[float]]:
    """Platt scaling (1999), with his smoothed targets. A rare class's slope stays near that of the other classes."""
    centre, spread = scores.mean(0), scores.std(0)
    spread[spread < 1e-9] = 1  # equal scores say nothing
    inputs, known = torch.from_numpy((scores - centre) / spread), torch.from_numpy(targets != IGNORED).double()
    positives, negatives = (targets == 1).sum(0), (targets == 0).sum(0)
    smoothed = torch.from_numpy(np.where(targets == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2)))
    shared = torch.zeros((), dtype=torch.float64, requires_grad=True)
    own = torch.zeros(scores.shape[1], dtype=torch.float64, requires_grad=True)
    bias = torch.from_numpy(np.log((positives + 1) / (negatives + 1))).requires_grad_()

    def loss() -> Tensor:
        fit = F.binary_cross_entropy_with_logits((shared + own).exp() * inputs + bias, smoothed, known, reduction="sum")
        # A class's prior is Cauchy, whose long tail lets a class that the scores get wrong fall to its prevalence.
        return fit + (shared / SHARED_SLOPE_PRIOR).square() / 2 + (own / CLASS_SLOPE_PRIOR).square().log1p().sum()

    _minimise(loss, shared, own, bias)
    slopes = (shared + own).detach().exp().numpy() / spread
    return slopes.tolist(), (bias.detach().numpy() - slopes * centre).tolist()


def _threshold(probabilities: np.ndarray, targets: np.ndarray) -> float:
    """The cut with the greatest sum of sensitivity and specificity (Youden 1950), midway between two samples."""
    levels, places = np.unique(probabilities[targets != IGNORED], return_inverse=True)
    positives, negatives = (np.bincount(places, targets[targets != IGNORED] == value) for value in (1, 0))
    if len(levels) < 2 or not (positives.any() and negatives.any()):
        return FALLBACK_THRESHOLD
    best = (negatives.cumsum() / negatives.sum() - positives.cumsum() / positives.sum())[:-1].argmax()
    return float(levels[best : best + 2].mean())


def _minimise(loss: Callable[[], Tensor], *parameters: Tensor) -> None:
    optimizer = torch.optim.LBFGS(parameters, max_iter=200, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    optimizer.step(closure)
