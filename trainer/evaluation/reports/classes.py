"""The predictions, curves and worst errors of a classifier."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from infra import page
from infra.page import Html
from pipeline.formats.attributes import value_of
from trainer.evaluation.reports import charts
from trainer.evaluation.reports.predictions import MISTAKES_SHOWN, PREDICTIONS, Mistake, Predictions, Worst
from trainer.evaluation.scores import IGNORED, percent
from trainer.evaluation.task import Split
from trainer.model.classifier import Classifier

CURVES_SHOWN, MATRIX_CLASSES, CONFUSIONS_SHOWN = 15, 25, 20


def class_predictions(
    samples: Split,
    classifier: Classifier,
    scores: np.ndarray,
    targets: np.ndarray,
    val_targets: np.ndarray | None,
    counted: list[str],
    attributes: Mapping[str, list[int]],
) -> Predictions:
    """The predictions of a classification task.

    Args:
        samples: Those that were scored.
        classifier: With a calibration, unless there was no val split to fit one on.
        scores: The classifier's, [samples, classes].
        targets: The samples' labels, as `Labels.of` gives them.
        val_targets: The labels that the calibration was fitted on.
        counted: The classes that the main metric includes.
        attributes: The columns of each attribute that it includes.
    """
    rows = _rows(classifier, samples.column("id"), scores, targets)
    stored = classifier if classifier.calibration else None
    predictions = Predictions(classifier.columns("label", "ignored"), rows, {}, classifier=stored)
    values = classifier.calibration.probabilities(scores) if classifier.calibration else scores
    if targets.ndim == 1:
        _add_confusions(predictions, samples.rows, classifier, classifier.classes, values, targets)
    elif attributes:
        for name, columns in attributes.items():
            places, numbers = np.nonzero(targets[:, columns] == 1)
            classes, own = [value_of(classifier.classes[at]) for at in columns], values[:, columns][places]
            _add_confusions(predictions, samples.rows[places], classifier, classes, own, numbers, f": {name}")
    else:
        _add_curves(predictions, samples, classifier, values, targets, val_targets, counted)
    return predictions


def _rows(classifier: Classifier, ids: list[str], scores: np.ndarray, targets: np.ndarray) -> Iterator[list[object]]:
    """One at a time, since a Python float takes four times the memory of an array's."""
    for name, own, target in zip(ids, scores, targets, strict=True):
        (row,) = classifier.rows([name], own[None])
        if targets.ndim == 1:
            yield [*row, classifier.classes[target], ""]
        else:
            yield [*row, classifier.names_of(target == 1), classifier.names_of(target == IGNORED)]


def _add_confusions(
    predictions: Predictions,
    samples: np.ndarray,
    classifier: Classifier,
    classes: list[str],
    values: np.ndarray,
    targets: np.ndarray,
    suffix: str = "",
) -> None:
    """For `classes` of which each sample has one. `samples` are their numbers, and `suffix` ends each heading."""
    everyone = np.arange(len(targets))
    rivals = values.copy()
    rivals[everyone, targets] = -np.inf
    lead = rivals.max(1) - values[everyone, targets]
    guesses = np.where(lead >= 0, rivals.argmax(1), targets)  # a tie is a miss, as in the metric
    wrong = np.flatnonzero(lead >= 0)
    if len(classes) <= MATRIX_CLASSES:
        counts = np.bincount(targets * len(classes) + guesses, minlength=len(classes) ** 2).reshape(len(classes), -1)
        predictions.sections += [page.tag("h2", f"Confusion matrix{suffix}"), charts.confusion_matrix(counts, classes)]
    elif len(wrong):
        pairs = Counter(sorted(zip(targets[wrong].tolist(), guesses[wrong].tolist(), strict=True)))
        rows = [(classes[true], classes[guess], count) for (true, guess), count in pairs.most_common(CONFUSIONS_SHOWN)]
        predictions.sections += [
            page.tag("h2", f"Commonest confusions{suffix}"),
            page.part_of(len(rows), len(pairs), "confusions", PREDICTIONS),
            page.table(["true", "predicted", "samples"], rows),
        ]
    if classifier.calibration:
        curve = charts.calibration_curve(values.max(1), lead < 0, "share right")
        card = page.card([curve], "The likeliest class's probability, calibrated on val.")
        predictions.sections += [page.tag("h2", f"Calibration{suffix}"), page.cards([card])]

    worst = [
        Mistake(
            int(samples[at]),
            [f"{classes[targets[at]]}, taken for {classes[guesses[at]]}", _value(classifier, values[at, guesses[at]])],
        )
        for at in np.argsort(-lead, kind="stable")[: min(len(wrong), 2 * MISTAKES_SHOWN)]
    ]
    predictions.mistakes[f"The worst errors{suffix}"] = Worst(worst, len(wrong), "errors")


def _add_curves(
    predictions: Predictions,
    samples: Split,
    classifier: Classifier,
    values: np.ndarray,
    targets: np.ndarray,
    val_targets: np.ndarray | None,
    counted: list[str],
) -> None:
    """For any number of classes a sample."""
    classes, calibration = classifier.classes, classifier.calibration
    figures: dict[str, dict[str, Any]] = {}
    if calibration and calibration.thresholds and val_targets is not None:
        for at, name in enumerate(classes):
            if (targets[:, at] == 1).any() and (targets[:, at] == 0).any():
                figures[name] = _figures(values[:, at], targets[:, at], val_targets[:, at], calibration.thresholds[at])
        predictions.details["calibrated"] = figures

    numbers = {name: at for at, name in enumerate(classes)}
    shown = sorted((numbers[name] for name in counted), key=lambda at: -(targets[:, at] == 1).sum())[:CURVES_SHOWN]
    cards = [_curves(classes[at], values[:, at], targets[:, at], figures.get(classes[at])) for at in shown]
    predictions.sections += [
        page.tag("h2", "ROC and calibration" if calibration else "ROC"),
        page.part_of(len(shown), len(counted), "classes, those with the most positives", PREDICTIONS),
    ]
    if calibration:
        legend = (
            "Probabilities and thresholds (the dots on the left) were fitted on val. A lower Brier score is better."
        )
        predictions.sections.append(page.note(legend))
    predictions.sections.append(page.cards(cards, large=True))

    for kind, end, label in (("Positive", "lowest", 1), ("Negative", "highest", 0)):
        ranked = []
        for at in shown:
            places = np.flatnonzero(targets[:, at] == label)
            order = places[np.argsort(values[places, at] * (1 if label else -1), kind="stable")]
            ranked += [(rank, at, place) for rank, place in enumerate(order[:MISTAKES_SHOWN])]
        worst = [
            Mistake(int(samples.rows[place]), [classes[at], _value(classifier, values[place, at])])
            for _, at, place in sorted(ranked, key=lambda each: each[0])[:MISTAKES_SHOWN]  # each class's worst first
        ]
        total = int((targets == label).sum())
        predictions.mistakes[f"{kind}s that score {end}"] = Worst(worst, total, f"{kind.lower()} labels")


def _figures(probabilities: np.ndarray, targets: np.ndarray, val: np.ndarray, threshold: float) -> dict[str, Any]:
    """How one class's probabilities and threshold do on the scored split."""
    probabilities, truth = probabilities[targets != IGNORED], targets[targets != IGNORED] == 1
    decided, prevalence = probabilities >= threshold, (val == 1).sum() / max((val != IGNORED).sum(), 1)
    return {
        "val_positives": int((val == 1).sum()),
        "threshold": threshold,
        "sensitivity": float(percent(decided[truth].sum(), truth.sum())),
        "specificity": float(percent((~decided[~truth]).sum(), (~truth).sum())),
        "brier": float(np.square(probabilities - truth).mean()),
        "brier_of_prevalence": float(np.square(prevalence - truth).mean()),
    }


def _curves(name: str, values: np.ndarray, targets: np.ndarray, figures: dict[str, Any] | None) -> Html:
    values, truth = values[targets != IGNORED], targets[targets != IGNORED] == 1
    heading = page.tag("p", page.tag("b", name), f", {truth.sum():,} positives")
    if not figures:
        return page.card([charts.roc_curve(values, truth, None)], heading)
    return page.card(
        [charts.roc_curve(values, truth, values >= figures["threshold"]), charts.calibration_curve(values, truth)],
        heading,
        "Threshold {threshold:.3f}: sensitivity {sensitivity:.0f}%, specificity {specificity:.0f}%.".format(**figures),
        "Brier score {brier:.4f}; by val's prevalence alone {brier_of_prevalence:.4f}.".format(**figures),
        page.note("Positives in val: {val_positives:,}.".format(**figures)),
    )


def _value(classifier: Classifier, value: float) -> str:
    return f"{'Probability' if classifier.calibration else 'Score'} {value:.3f}"
