"""Texts that fit their picture no better than another picture's do.

The fit is a cosine in a space that CCA finds from the other folds, so no text can vouch for itself. Each text is also
paired with a wrong picture on purpose, and those decoys show what a wrong one looks like.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pipeline.checking.problems import Problem
from trainer.checking.components import whitened
from trainer.checking.noise import doubts, fit_noise, mixed
from trainer.training.head_init import MAX_PAIRS, cca

RIDGES = 0.3, 0.3
AGREEMENT_RIDGE = 3.0
FEWEST_SAMPLES = 50  # with texts, to learn from


class Space(NamedTuple):
    """Vectors that can be compared: one for each sample's picture, and one for each text."""

    images: Tensor
    texts: Tensor


class Captions(NamedTuple):
    """The samples that have texts.

    Attributes:
        rows, folds: Each sample's number and fold.
        counts: How many texts each has.
        are_separate: Whether each one's texts are captions, which are also judged one by one, and not a report.
    """

    rows: np.ndarray
    folds: np.ndarray
    counts: np.ndarray
    are_separate: np.ndarray


def find_wrong_captions(captions: Captions, components: Space, embeddings: Space | None) -> Iterator[Problem]:
    """The samples of which one text, or all, are in doubt.

    Args:
        captions: The samples.
        components: The principal components of their features.
        embeddings: The model's own, as further evidence.
    """
    counts, folds = torch.tensor(captions.counts).long(), torch.from_numpy(captions.folds)
    owners, starts = torch.arange(len(counts)).repeat_interleave(counts), counts.cumsum(0) - counts
    strangers = torch.arange(len(counts))  # for each sample, another of its fold
    shuffled = torch.randperm(len(counts), generator=torch.Generator().manual_seed(0))
    for fold in folds.unique():
        members = shuffled[folds[shuffled] == fold]
        strangers[members] = members.roll(1)
    spaces = [_out_of_fold(components, owners, folds), *([embeddings] if embeddings else [])]

    def sums(texts: Tensor) -> Tensor:
        return torch.zeros(len(counts), texts.shape[1]).index_add_(0, owners, texts)

    wholes = [(space.images, sums(space.texts)) for space in spaces]
    chances = _doubts(wholes, strangers)
    worst: dict[int, int] = {}

    # One caption of several is also compared with the others.
    slots = torch.nonzero((torch.from_numpy(captions.are_separate) & (counts > 1))[owners])[:, 0]
    if len(slots) >= FEWEST_SAMPLES:
        words = whitened(components.texts, AGREEMENT_RIDGE)
        pairs = [(space.images[owners[slots]], space.texts) for space in spaces]
        pairs.append(((sums(words)[owners] - words)[slots], words))
        other = strangers[owners[slots]]
        single = _doubts(pairs, starts[other] + slots % counts[other], slots)
        for slot, own in zip(slots[single > 0].tolist(), single[single > 0].tolist(), strict=True):
            if own > chances[sample := int(owners[slot])]:
                chances[sample], worst[sample] = own, slot - int(starts[sample])
    for sample in torch.nonzero(chances)[:, 0].tolist():
        yield Problem(int(captions.rows[sample]), float(chances[sample]), text=worst.get(sample))


def _out_of_fold(components: Space, owners: Tensor, folds: Tensor) -> Space:
    """Unit vectors, each in the space that the pairs of the other folds give."""
    width = min(components.images.shape[1], components.texts.shape[1])
    space = Space(*(torch.empty(len(side), width) for side in components))
    pairs = torch.stack([owners, torch.arange(len(owners))])
    for fold in folds.unique():
        others = pairs[:, folds[owners] != fold]
        sides = cca(*components, others[:, :: -(-others.shape[1] // MAX_PAIRS)], RIDGES)
        for side, features, vectors, own in zip(sides, components, space, (folds, folds[owners]), strict=True):
            vectors[own == fold] = F.normalize((features[own == fold] - side.mean.float()) @ side.weight.float().T)
    return space


def _doubts(pairs: list[tuple[Tensor, Tensor]], decoys: Tensor, given: Tensor | slice = slice(None)) -> Tensor:
    """The `doubts` about each given text.

    Args:
        pairs: For each piece of evidence, what each text is compared with, and the texts to choose from.
        decoys, given: For each, a text that is wrong on purpose, and its own.
    """
    own, wrong = (
        torch.stack([F.cosine_similarity(targets, texts[chosen]) for targets, texts in pairs], dim=1)
        for chosen in (given, decoys)
    )
    both = torch.cat([own, wrong])
    own, wrong = F.pad((both - both.mean(0)) / both.std(0).clamp(min=1e-6), (0, 1), value=1).chunk(2)

    def loss(weights: Tensor, share: Tensor) -> Tensor:
        """That of telling the given texts from the decoys."""
        return (F.softplus(-mixed(own @ weights, share)) + F.softplus(mixed(wrong @ weights, share))).mean()

    weights, share = fit_noise(loss, torch.zeros(own.shape[1]))
    return doubts(own @ weights, share)
