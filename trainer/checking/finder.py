"""Looks for each kind of problem that a data set can have, in a model's features from the store."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from pipeline.checking.problems import (
    CAPTION,
    COPY,
    LABEL,
    NEAR_COPY,
    Findings,
    Problem,
    first_equal,
    keeping_order,
)
from pipeline.dataset.reader import DataSet
from trainer.checking.components import principal_components
from trainer.checking.near_copies import NEIGHBOURS, find_near_copies, search_space
from trainer.checking.wrong_captions import FEWEST_SAMPLES, Captions, Space, find_wrong_captions
from trainer.checking.wrong_labels import LabelledPictures, choices_of, find_wrong_labels
from trainer.encoding.features import FeatureCache
from trainer.encoding.inputs import StoredImages
from trainer.encoding.neighbours import nearest_others
from trainer.encoding.workers import ModelHandle
from trainer.evaluation.task import Split, Unsupported
from trainer.model.backbone import Backbone
from trainer.runs import lineage

CAPTION_FOLDS = 5


def add_problems(dataset: DataSet, handle: ModelHandle, findings: Findings) -> None:
    """Add near copies, doubtful labels and doubtful captions. A sample is seen by its first picture."""
    rows, order = dataset.rows("all"), keeping_order(dataset)
    originals = first_equal(StoredImages.of(dataset, rows, every=False).keys(), order)
    distinct = order[originals[order] == order]
    if len(distinct) <= NEIGHBOURS:
        findings.notes.append(
            f"The model was not used, since it needs over {NEIGHBOURS} different pictures to compare."
        )
        return
    trainings = lineage.of_model(handle.name).trainings
    has_trained = any(each["fingerprint"] in dataset.fingerprints for run in trainings for each in run.data)
    if has_trained:
        findings.notes.append("The model was trained on this data. One that was not may find more.")
    # A group stays in one fold, so that a patient's samples or a picture's copies cannot vouch for each other.
    groups = dataset.index["group"].combine_chunks().dictionary_encode().indices.to_numpy()

    with handle.running(f"Comparing {len(rows):,} samples", dataset.location) as features:
        components = principal_components(len(rows), lambda part: features.images(dataset, rows[part]))
        neighbours = nearest_others(search_space(components)[distinct], NEIGHBOURS)
        twins = {each.row: each for each in find_near_copies(dataset, distinct, neighbours)}
        listed = {each.row for each in findings.problems[COPY]}
        sharing = (row for row in np.flatnonzero(np.isin(originals, list(twins))).tolist() if row not in listed)
        findings.problems[NEAR_COPY] = [twins[originals[row]]._replace(row=row) for row in sharing]

        near_rows = torch.empty(len(rows), NEIGHBOURS, dtype=torch.int64)
        near_rows[distinct] = torch.from_numpy(distinct)[neighbours.places]
        pictures = LabelledPictures(torch.tensor(groups), components, near_rows[originals])
        with suppress(Unsupported):  # it has no classes to tell apart
            choices = choices_of(Split.of(dataset, "all"))
            findings.problems[LABEL] = _surest(
                each for choice in choices for each in find_wrong_labels(pictures, choice)
            )

        rows, folds = np.flatnonzero(dataset.column("texts")), groups % CAPTION_FOLDS
        if len(rows) and isinstance(features.model, Backbone):
            findings.notes.append("Captions were not checked, since the model has no text encoder.")
        elif len(rows) >= FEWEST_SAMPLES and len(set(folds[rows])) > 1:
            findings.problems[CAPTION] = _captions(dataset, rows, folds, components, features, not has_trained)
        elif len(rows):
            findings.notes.append(
                f"Captions were not checked, since that needs {FEWEST_SAMPLES} samples with texts, in several groups."
            )


def _captions(
    dataset: DataSet, rows: np.ndarray, folds: np.ndarray, images: Tensor, features: FeatureCache, trusts_heads: bool
) -> list[Problem]:
    """The doubtful texts of these samples. Heads that were trained on them would defend the wrong ones."""
    texts, are_separate = [], []
    dataset.prefetch(rows)
    for sample in map(dataset.read, rows):
        texts += sample.texts
        are_separate.append(not sample.is_report)
    captions = Captions(rows, folds[rows], dataset.column("texts")[rows], np.array(are_separate))
    components = Space(images[rows], principal_components(len(texts), lambda part: features.texts(texts[part])))
    own = Space(features.image_embeddings(dataset, rows), features.text_embeddings(texts)) if trusts_heads else None
    return list(find_wrong_captions(captions, components, own))


def _surest(problems: Iterable[Problem]) -> list[Problem]:
    """One problem for each sample."""
    return list({each.row: each for each in sorted(problems, key=lambda each: each.score)}.values())
