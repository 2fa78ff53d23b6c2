"""Which training samples a fraction of the labels takes. It takes whole groups (patients)."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np


def draw(groups: Sequence[str], share: float, seed: int) -> np.ndarray:
    """The places of the samples of `share` percent of the groups, whatever their classes.

    A larger share holds each smaller one.
    """
    order = sorted(set(groups), key=lambda group: hashlib.sha256(f"{seed} {group}".encode()).digest())
    chosen = set(order[: _count(len(order), share)])
    return np.flatnonzero([group in chosen for group in groups])


def draw_stratified(groups: Sequence[str], positive: np.ndarray, share: float, seed: Sequence[int]) -> np.ndarray:
    """As `draw`, but the groups keep their proportions of classes.

    A group's stratum is the rarest class that it has, or else "none". Where the share has room for it, every stratum
    gets at least one group.

    Args:
        groups: Each sample's group.
        positive: Whether each sample has each class, [samples, classes].
        share: A percentage of the groups.
        seed: Decides the draw.
    """
    names, owners = np.unique(np.array(groups, dtype=object), return_inverse=True)
    has = np.zeros((len(names), positive.shape[1]), bool)
    np.logical_or.at(has, owners, positive)
    by_rarity = has[:, np.argsort(has.sum(0), kind="stable")]
    strata = np.where(by_rarity.any(1), by_rarity.argmax(1), -1)

    # Each stratum is spread evenly from 0 to 1, so the groups that come first are a proportional sample.
    rng, count, position = np.random.default_rng(seed), _count(len(names), share), np.zeros(len(names))
    distinct = np.unique(strata)
    for stratum in distinct:
        members = rng.permutation(np.flatnonzero(strata == stratum))
        position[members] = (np.arange(len(members)) + rng.random()) / len(members)
        if count >= len(distinct):
            position[members[0]] = 0
    return np.flatnonzero(np.isin(owners, np.argsort(position)[:count]))


def _count(groups: int, share: float) -> int:
    return max(math.ceil(round(groups * share / 100, 6)), 1)
