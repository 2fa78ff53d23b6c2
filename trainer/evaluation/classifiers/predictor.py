"""Fits the `Predictor` that a run stores with its model, from what the model's validation has already computed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trainer.data.mix import Mix
from trainer.encoding.features import FeatureCache
from trainer.evaluation.classifiers.calibration import fit_calibration, with_tag_threshold
from trainer.evaluation.labels import Labels
from trainer.evaluation.scores import IGNORED
from trainer.evaluation.task import Split
from trainer.model.classifier import NO_ATTRIBUTE, Classifier
from trainer.model.outliers import REFERENCE_PICTURES, OutlierDetector
from trainer.model.predictor import Predictor

FEWEST_PICTURES = 10  # from which to learn what is ordinary


@dataclass(frozen=True)
class ValOutputs:
    """What a model made of one val split.

    Attributes:
        split: The samples.
        features: Their image tower's features.
        embeddings: Their unit embeddings.
        zero_shot: The labels and the classifier of all the data set's classes, if the split can score them.
    """

    split: Split
    features: Tensor
    embeddings: Tensor
    zero_shot: tuple[Labels, Classifier] | None


class ValScores(dict[str, float]):
    """The scores of one validation, with the outputs that they came from. So the kept step's outputs are at hand."""

    outputs: dict[str, ValOutputs]  # by the data set's name


def training_features(mix: Mix, features: FeatureCache) -> Tensor:
    """The image features of some of the training samples, as many of each data set."""
    parts = []
    for member in mix.members:
        rows = member.rows
        step = -(-len(rows) * len(mix.members) // REFERENCE_PICTURES)
        parts.append(features.images(member.dataset, rows[::step]))
    return torch.cat(parts)


def fit_predictor(mix: Mix, reference: Tensor | None, scores: dict[str, float]) -> Predictor | None:
    """Calibrate the model's classes on val, and learn what its ordinary pictures are like.

    Args:
        mix: The run's data sets. Any other val split counts only if none of these has one.
        reference: The `training_features`, if the run has them at hand. Otherwise val stands in for them.
        scores: Those of the model's validation. If it had none, there is no predictor.
    """
    if not isinstance(scores, ValScores) or not (outputs := scores.outputs):
        return None
    keys = {member.name: member.class_keys for member in mix.members}
    outputs = {name: each for name, each in outputs.items() if name in keys} or outputs
    size = max(each.split.dataset.manifest["settings"]["size"] for each in outputs.values())
    return Predictor(_calibrated(outputs, keys), _outliers(list(outputs.values()), reference), size)


def _calibrated(outputs: dict[str, ValOutputs], keys: dict[str, dict[str, str]]) -> Classifier:
    """One classifier for all the data sets. A class that several have is scored by the first one's prompts."""
    labelled = {name: (each, *each.zero_shot) for name, each in outputs.items() if each.zero_shot}
    if not labelled:
        dim = next(iter(outputs.values())).embeddings.shape[1]
        return Classifier([], "embedding", torch.zeros(0, dim), torch.zeros(0))
    numbers: dict[str, int] = {}  # by the key that a class has across the data sets
    classes: dict[str, Tensor] = {}  # their weights, by id
    columns: dict[str, list[int]] = {}  # of each data set's classes
    for name, (_, _, own) in labelled.items():
        own_keys = [keys.get(name, {}).get(class_id, class_id) for class_id in own.classes]
        for class_id, key, weight in zip(own.classes, own_keys, own.weight, strict=True):
            if key not in numbers:
                numbers[key] = len(numbers)
                classes[class_id if class_id not in classes else f"{class_id} ({name})"] = weight
        columns[name] = [numbers[key] for key in own_keys]
    classifier = Classifier(list(classes), "embedding", torch.stack(list(classes.values())), torch.zeros(len(classes)))

    scores, targets = [], []
    attributes: dict[str, set[int]] = {}
    for name, (each, labels, _) in labelled.items():
        places, given = labels.of(each.split)
        scores.append(classifier.scores(each.embeddings[places]))
        targets.append(np.full(scores[-1].shape, IGNORED, np.int8))
        targets[-1][:, columns[name]] = given[:, None] == np.arange(len(labels.classes)) if labels.exclusive else given
        for attribute, group in labels.attributes.items():
            attributes.setdefault(attribute, set()).update(columns[name][at] for at in group)
    others = set(numbers.values()).difference(*attributes.values())
    if others and all(labels.exclusive or labels.attributes for _, labels, _ in labelled.values()):
        attributes[NO_ATTRIBUTE] = others
    groups = {attribute: sorted(group) for attribute, group in attributes.items()}
    calibration = fit_calibration(np.concatenate(scores), np.concatenate(targets), groups)
    return replace(classifier, calibration=with_tag_threshold(calibration, np.concatenate(scores)))


def _outliers(outputs: Sequence[ValOutputs], reference: Tensor | None) -> OutlierDetector | None:
    """None if there are too few pictures to say what is ordinary."""
    held_out = torch.cat([each.features for each in outputs])
    if reference is not None:
        has_enough = min(len(reference), len(held_out)) >= FEWEST_PICTURES
        return OutlierDetector.fit(reference, held_out) if has_enough else None
    names, groups = np.unique([name for each in outputs for name in each.split.column("group")], return_inverse=True)
    return OutlierDetector.cross_fit(held_out, groups) if len(names) >= FEWEST_PICTURES else None
