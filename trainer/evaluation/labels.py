"""Turns the classes in a data set's index into the targets that classifiers learn and are scored by."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from infra.errors import UserError, unknown
from pipeline.dataset.reader import DataSet
from pipeline.formats.attributes import columns_of
from trainer.evaluation import scores
from trainer.evaluation.intervals import effective_groups
from trainer.evaluation.scores import IGNORED
from trainer.evaluation.task import Split, Unsupported

UNCERTAIN = {"ignore": IGNORED, "zeros": 0, "ones": 1}

ENOUGH = 10  # with fewer positives or negatives, an AUC's 95% interval is typically over 30 points wide
MULTI_LABEL_SHARE = 0.05


class Labelled(NamedTuple):
    """A split's labelled samples.

    Attributes:
        places: Their positions in the split.
        targets: Class numbers [N] if the classes are exclusive, and otherwise [N, classes] of 1, 0 and IGNORED.
    """

    places: np.ndarray
    targets: np.ndarray


class Labels:
    """The classes that a task tells apart. They are `exclusive` if nearly every labelled sample has exactly one.

    If the data set has attributes, they are not `exclusive`, but each attribute's are. Their metric is the mean of the
    attributes' accuracies, and a sample that has not exactly one class of an attribute is IGNORED in all its columns.

    Args:
        dataset: A data set with classes.
        classes: Ids or names, or the names of attributes. Default: all of them.
        uncertain: What an uncertain label counts as: "ignore", "zeros" or "ones".
        min_positives: Classes with fewer are left out of the mean AUC. Default: see `counted`.
        multi_label_share: The classes are exclusive while at most this share of the labelled samples have several
            classes, none, or an uncertain one. Those samples are then left out.

    Attributes:
        attributes: The positions in `classes` of each attribute's classes, by its name. Most data sets have none.
    """

    def __init__(
        self,
        dataset: DataSet,
        classes: Sequence[str] | None = None,
        uncertain: str = "ignore",
        min_positives: int | None = None,
        multi_label_share: float = MULTI_LABEL_SHARE,
    ) -> None:
        if min_positives is not None and min_positives < 1:
            raise UserError(f"--min_positives must be at least 1, not {min_positives}.")
        if not 0 <= multi_label_share <= 1:
            raise UserError(f"--multi_label_share must be from 0 to 1, not {multi_label_share}.")
        require_classes(dataset)
        if uncertain not in UNCERTAIN:
            raise unknown("--uncertain", uncertain, UNCERTAIN)
        chosen = set(find_classes(dataset, classes) if classes else dataset.classes)
        self.classes = sorted(chosen)
        self.attributes = columns_of(dataset.attributes, self.classes)
        self.uncertain, self.min_positives = uncertain, min_positives
        tally = dataset.tally("all")
        single, others = int(tally.one_class.sum()), int(tally.other_labels.sum())
        # Where there is only one class, the samples without it are its negatives, however few they are.
        allowed = multi_label_share * (single + others) if len(dataset.classes) > 1 else 0
        self.exclusive = not self.attributes and single > 0 and others <= allowed
        self.metric = "accuracy" if self.exclusive or self.attributes else "auc"

    def of(self, split: Split) -> Labelled:
        """The split's labelled samples. Raises Unsupported if their targets tell no classes apart."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        given, doubted = split.column("classes"), split.column("uncertain")
        if self.exclusive:
            odd = set(self.odd_places(split))
            places = [place for place, own in enumerate(given) if own and own[0] in numbers and place not in odd]
            targets = np.array([numbers[given[place][0]] for place in places], dtype=np.int64)
        else:
            places = [place for place, classes in enumerate(given) if classes is not None]
            targets = np.zeros((len(places), len(numbers)), np.int8)
            for target, place in zip(targets, places, strict=True):
                for names, value in ((given[place], 1), (doubted[place] or [], UNCERTAIN[self.uncertain])):
                    target[[numbers[name] for name in names if name in numbers]] = value
        if self.attributes:
            for columns in self.attributes.values():
                targets[np.ix_((targets[:, columns] == 1).sum(1) != 1, columns)] = IGNORED
            is_labelled = (targets == 1).any(1)
            places, targets = np.array(places)[is_labelled].tolist(), targets[is_labelled]

        cure = "Choose another --split or other --classes, or shard more labelled samples."
        if not places:
            raise Unsupported(f"No sample of {split} is labelled with these classes. {cure}")
        if self.exclusive and len(set(targets.tolist())) == 1:
            raise Unsupported(f"{split} has only one class, {self.classes[targets[0]]!r}, and needs two. {cure}")
        if self.attributes and not self.scored_attributes(targets):
            raise Unsupported(f"No attribute has two classes in {split}. {cure}")
        if len(self.undefined(targets)) == len(self.classes):
            raise Unsupported(f"No class has both positive and negative samples in {split}. {cure}")
        return Labelled(np.array(places), targets)

    def scored_attributes(self, targets: np.ndarray) -> dict[str, list[int]]:
        """Those of `attributes` that have two classes in these targets. Any model would score 100 on the others."""
        is_present = (targets == 1).any(0)
        return {name: columns for name, columns in self.attributes.items() if is_present[columns].sum() > 1}

    def odd_places(self, split: Split) -> list[int]:
        """The labelled samples that exclusive classes leave out: those with several, none, or an uncertain one."""
        if not self.exclusive:
            return []
        labels = enumerate(zip(split.column("classes"), split.column("uncertain"), strict=True))
        return [place for place, (own, doubted) in labels if doubted or (own is not None and len(own) != 1)]

    def positives(self, targets: np.ndarray) -> dict[str, int]:
        counts = np.bincount(targets, minlength=len(self.classes)) if self.exclusive else (targets == 1).sum(0)
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def undefined(self, targets: np.ndarray) -> list[str]:
        """The classes that these targets cannot score: those with no positive or, for AUC, no negative."""
        has_negatives = np.ones(len(self.classes), bool) if self.exclusive else (targets == 0).any(0)
        counts = zip(self.positives(targets).items(), has_negatives, strict=True)
        return [name for (name, positives), negatives in counts if not (positives and negatives)]

    def counted(self, targets: np.ndarray) -> list[str]:
        """The classes that the main metric includes: for a mean AUC, those with enough cases.

        By default that is ENOUGH positives, and as many negatives. A small split may have no such class and must still
        be scored, so there it is more than half of what the best class has.
        """
        undefined, counts = set(self.undefined(targets)), np.array(list(self.positives(targets).values()))
        if self.metric == "accuracy":
            least = 1
        elif self.min_positives is not None:
            least = self.min_positives
        else:
            counts = np.minimum(counts, (targets == 0).sum(0))
            least = ENOUGH if counts.max() >= ENOUGH else counts.max() // 2 + 1
        cases = zip(self.classes, counts, strict=True)
        return [name for name, count in cases if count >= least and name not in undefined]

    def sample_sizes(self, targets: np.ndarray, groups: Sequence[str]) -> dict[str, float]:
        """For each class and attribute that these samples can score, the effective number of groups behind its score.

        For an AUC those are its positives or its negatives, whichever are fewer.
        """
        owners, sizes = np.array(groups, dtype=object), {}
        for number in np.unique(targets) if self.exclusive else np.flatnonzero((targets == 1).any(0)):
            if self.exclusive:
                sides = [targets == number]
            else:
                sides = [targets[:, number] == value for value in ((1,) if self.attributes else (1, 0))]
            sizes[self.classes[number]] = min(effective_groups(owners[side]) for side in sides)
        for name, columns in self.attributes.items():
            sizes[name] = effective_groups(owners[(targets[:, columns] == 1).any(1)])
        return {name: size for name, size in sizes.items() if size}

    def measure(self, predictions: np.ndarray, targets: np.ndarray) -> scores.Measure:
        if self.exclusive:
            return scores.accuracy(predictions, targets, self.classes)
        if self.attributes:
            return self._measure_attributes(predictions, targets)
        # Val may have no class with the --min_positives that were asked for, and must still choose a classifier.
        return scores.auc(predictions, targets, self.classes, self.counted(targets) or None)

    def _measure_attributes(self, predictions: np.ndarray, targets: np.ndarray) -> scores.Measure:
        """The accuracy of each attribute on the samples that have it, their mean, and that of each class."""
        parts = {}
        for name, columns in self.scored_attributes(targets).items():
            places, numbers = np.nonzero(targets[:, columns] == 1)
            classes = [self.classes[column] for column in columns]
            parts[name] = places, scores.accuracy(predictions[:, columns][places], numbers, classes)

        def measure(weights: np.ndarray) -> dict[str, float]:
            by_attribute, by_class = {}, dict[str, float]()
            for name, (places, accuracy) in parts.items():
                by_class |= accuracy(weights[places])
                by_attribute[f"accuracy/{name}"] = by_class.pop("accuracy")
            return {"accuracy": scores.defined_mean(list(by_attribute.values()))} | by_attribute | by_class

        return measure

    def describe(self, targets: np.ndarray) -> dict[str, Any]:
        """The labels' part of a task's protocol."""
        if self.metric == "accuracy":
            rule: dict[str, Any] = {"labels": "one a sample; top-1 accuracy", "ties": "a tie for first place is a miss"}
            if self.attributes:
                rule["labels"] = "one of each attribute a sample; the mean of the attributes' top-1 accuracies"
                rule["in_mean"] = list(self.scored_attributes(targets))
        else:
            rule = {
                "labels": "several a sample; a class that is not mentioned is negative; the mean AUC of the classes",
                "uncertain": self.uncertain,
                "ties": "a tie counts half",
            }
            rule |= {"min_positives": self.min_positives, "in_mean": self.counted(targets)}
        return rule | {
            "classes": self.classes,
            "positives": self.positives(targets),
            "undefined": self.undefined(targets),
        }


def require_classes(dataset: DataSet) -> None:
    if not dataset.classes:
        raise Unsupported(
            f"{dataset.location} has no classes. Give a labelled data set, or score its texts with the task retrieval."
        )


def has_class(dataset: DataSet, name: str) -> bool:
    """Whether a class has this id or name, or an attribute this name, in any letter case."""
    known = (each for class_id, names in dataset.classes.items() for each in (class_id, *names))
    return name.strip().casefold() in map(str.casefold, (*known, *dataset.attributes))


def find_classes(dataset: DataSet, wanted: Iterable[str]) -> list[str]:
    """The ids of classes, each given by its id, a name that only it has, or its attribute, in any letter case."""
    owners: dict[str, set[str]] = {}
    for class_id, names in dataset.classes.items():
        for name in names:
            owners.setdefault(name.casefold(), set()).add(class_id)
    owners |= {class_id.casefold(): {class_id} for class_id in dataset.classes}
    attributes = {name.casefold(): own for name, own in dataset.attributes.items()}

    found = []
    for name in wanted:
        if own := attributes.get(name.strip().casefold()):
            found += own
            continue
        ids = sorted(owners.get(name.strip().casefold(), ()))
        if not ids:
            raise unknown(f"class of {dataset.name}", name, dataset.classes)
        if len(ids) > 1:
            raise Unsupported(f"Several classes are named {name!r}. Give one of their ids: {', '.join(ids)}.")
        found.append(ids[0])
    return found
