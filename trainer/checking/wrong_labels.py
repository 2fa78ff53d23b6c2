"""Labels that a classifier finds unlikely when it has not seen their sample (confident learning, Northcutt 2021).

The classifier joins the votes of the nearest neighbours with linear discriminant analysis, which has a closed form.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.checking.problems import Problem
from trainer.checking.noise import doubts, fit_noise, mixed
from trainer.evaluation.labels import Labels
from trainer.evaluation.scores import IGNORED
from trainer.evaluation.task import Split

FOLDS = 10
RIDGE = 0.3  # in units of the mean variance
FEWEST_EXAMPLES = 3  # of a class in the other folds, for its labels to be judged
FIRST_WEIGHTS = 1.0, 0.3, 1.0
MOST_SCORES = 2**21  # samples × classes, at once


class LabelledPictures:
    """What the classifiers of all choices share.

    Args:
        groups: For each sample, the number of its group.
        components: Those of its picture.
        neighbours: The numbers of its nearest neighbours.
    """

    def __init__(self, groups: Tensor, components: Tensor, neighbours: Tensor) -> None:
        self.folds, self.components, self.neighbours = groups % FOLDS, components, neighbours
        self._grams = torch.stack([_gram(components[self.folds == fold]) for fold in range(FOLDS)])

    def discriminant(self, fold: int, given: Tensor, classes: int) -> "_Discriminant":
        """The classifier that the labelled samples of the other folds give."""
        others, known = self.folds != fold, given != IGNORED
        labels = given.where(others & known, classes)  # the rest go to one more class, which is dropped
        sums = torch.zeros(classes + 1, self.components.shape[1]).index_add_(0, labels, self.components)
        gram = self._grams.sum(0) - self._grams[fold] - _gram(self.components[others & ~known])
        return _Discriminant(torch.bincount(labels, minlength=classes + 1)[:-1], sums[:-1], gram)


class ClassChoice(NamedTuple):
    """Classes that exclude each other: a data set's, an attribute's, or one class and its absence, which is ""."""

    classes: Sequence[str]
    given: np.ndarray  # for each sample a place in `classes`, or IGNORED


def choices_of(samples: Split) -> Iterator[ClassChoice]:
    """Raises Unsupported if the samples have no classes to tell apart."""
    labels = Labels(samples.dataset)
    places, known = labels.of(samples)
    targets = np.full((len(samples.rows), *known.shape[1:]), IGNORED, known.dtype)
    targets[places] = known
    if labels.exclusive:
        yield ClassChoice(labels.classes, targets)
    elif labels.attributes:
        for columns in labels.attributes.values():
            own = targets[:, columns] == 1
            yield ClassChoice([labels.classes[at] for at in columns], np.where(own.any(1), own.argmax(1), IGNORED))
    else:
        yield from (ClassChoice(["", name], own) for name, own in zip(labels.classes, targets.T, strict=True))


def find_wrong_labels(pictures: LabelledPictures, choice: ClassChoice) -> Iterator[Problem]:
    """The labels that are in doubt."""
    given, folds = torch.from_numpy(choice.given).long(), pictures.folds
    known, classes = given != IGNORED, len(choice.classes)
    parts = []
    for fold in folds[known].unique().tolist():
        classifier, own = pictures.discriminant(fold, given, classes), torch.nonzero(known & (folds == fold))[:, 0]
        parts.append((classifier, own[classifier.counts[given[own]] >= FEWEST_EXAMPLES]))
    if not (count := sum(len(own) for _, own in parts)):
        return

    def evidence_of(classifier: _Discriminant, places: Tensor) -> Tensor:
        """[samples, classes, 3]: each class's log prior, its log-likelihood, and its votes among the neighbours."""
        near = pictures.neighbours[places]
        weights = (known[near] & (folds[near] != folds[places, None])) / torch.arange(2, near.shape[1] + 2)
        votes = torch.zeros(len(places), classes).scatter_add_(1, given[near].clamp(min=0), weights)
        likelihoods = classifier(pictures.components[places])
        return torch.stack([classifier.log_prior.expand_as(votes), likelihoods, votes], dim=2)

    size = MOST_SCORES // classes
    some = [own[:: -(-count // size)] for _, own in parts]
    fitted = (
        torch.cat([evidence_of(part[0], own) for part, own in zip(parts, some, strict=True)]),
        given[torch.cat(some)],
    )
    weights, share = fit_noise(
        lambda weights, share: -mixed(_log_ratios(weights, *fitted), share).mean(), torch.tensor(FIRST_WEIGHTS)
    )

    for classifier, own in parts:
        for places in own.split(size):
            evidence, labels = evidence_of(classifier, places), given[places]
            chances, likelier = doubts(_log_ratios(weights, evidence, labels), share), (evidence @ weights).argmax(1)
            for at in torch.nonzero((chances > 0) & (likelier != labels))[:, 0].tolist():
                row, score = int(places[at]), float(chances[at])
                label, other = choice.classes[int(labels[at])], choice.classes[int(likelier[at])]
                yield Problem(row, score, given=label, likelier=other)


def _log_ratios(weights: Tensor, evidence: Tensor, labels: Tensor) -> Tensor:
    """The log of how much likelier each label is, given its picture, than among all the samples."""
    return ((evidence @ weights).log_softmax(1) - evidence[..., 0]).gather(1, labels[:, None])[:, 0]


def _gram(features: Tensor) -> Tensor:
    return features.T @ features


class _Discriminant:
    """Gives each class's log-likelihood, up to a constant, for Gaussians that share a covariance."""

    def __init__(self, counts: Tensor, sums: Tensor, gram: Tensor) -> None:
        total, means = counts.sum().clamp(min=1), sums / counts.clamp(min=1)[:, None]
        self.counts, self.log_prior = counts, (counts / total).clamp(min=1e-30).log()
        covariance = (gram - sums.T @ means) / total
        covariance.diagonal().add_(max(RIDGE * float(covariance.diagonal().mean()), 1e-6))
        self.weight = torch.linalg.solve(covariance, means.T)
        self.bias = -(means * self.weight.T).sum(1) / 2

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight + self.bias
