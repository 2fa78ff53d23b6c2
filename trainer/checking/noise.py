"""The chance that a label or a caption is wrong, if an unknown share of them all belong to other samples.

That share is fitted together with the weight of each piece of evidence, by maximum likelihood. So a clean data set gets
few doubts, and so does one whose pictures say little about their labels.
"""

from collections.abc import Callable

import torch
from torch import Tensor

LEAST_CHANCE = 0.2  # a look costs a second, and a wrong label does more harm than a missing one
MOST_RATIO = 1 / 3  # so that no pairing is doubted only because many others are wrong
# The shares that are believed. Real mistakes are often near misses, which the fit takes for the classifier's own.
LEAST_WRONG, MOST_WRONG = 0.02, 0.3
FIRST_GUESS = -2.0  # a share of about 4%
PENALTY = 1e-5  # keeps the weights finite where the evidence is perfect


def fit_noise(loss: Callable[[Tensor, Tensor], Tensor], weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the share of wrong ones that minimise `loss(weights, share)`, starting from these weights."""
    weights, logit = weights.clone().requires_grad_(), torch.tensor(FIRST_GUESS, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights, logit], max_iter=50, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        value = loss(weights, MOST_WRONG * logit.sigmoid()) + PENALTY * (weights.square().mean() + logit.square())
        value.backward()
        return value

    optimizer.step(objective)
    return weights.detach(), MOST_WRONG * logit.detach().sigmoid()


def mixed(log_ratios: Tensor, share: Tensor) -> Tensor:
    """From the log of how much likelier a pairing is if it is right than by chance, the same for a given pairing."""
    return torch.logaddexp(log_ratios + (1 - share).log(), share.log())


def doubts(log_ratios: Tensor, share: Tensor) -> Tensor:
    """The chance that each pairing is wrong, or 0 if that is not worth a look."""
    chances = (share.clamp(min=LEAST_WRONG).logit() - log_ratios).double().sigmoid()
    return chances * ((chances >= LEAST_CHANCE) & (log_ratios.exp() <= MOST_RATIO))
