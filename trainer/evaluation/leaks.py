"""Whether a model, or one that it started from, was trained on the patients that it is scored on.

No id is stored for this. The model's lineage has each training set's fingerprint, and the set itself is read.
"""

from infra import console
from infra.errors import Failure, StorageError
from pipeline.dataset.reader import DataSet
from trainer.data.folds import Fold
from trainer.runs.lineage import Lineage


def trained_on(lineage: Lineage, dataset: DataSet, scored: set[str]) -> dict[str, int | None] | None:
    """Count the `scored` groups of `dataset` that are in each training set's train split, and warn of any.

    Returns:
        The counts by the sets' names, with None for a set that is not at hand. None if no training is on record.
    """
    counts: dict[str, int | None] = {}
    for (fingerprint, fold), name in _training_sets(lineage).items():
        place = lineage.places.get(fingerprint)
        try:
            source = _open(place, fingerprint, dataset)
        except StorageError as error:
            console.warn(f"{name} was not checked for the groups scored here. {error}")
            counts[name] = None
            continue
        if source is None:
            why = f"{place} is gone or has changed" if place else f"The model does not know where {name} is"
            console.say(f"{why}, so it was not checked for the groups scored here.")
            counts[name] = None
            continue
        source = Fold(str(source.location), fold) if fold else source
        shared = scored.intersection(source.index["group"].take(source.rows("train")).unique().to_pylist())
        counts[name] = len(shared)
        if shared:
            console.warn(
                f"{len(shared):,} of the {len(scored):,} groups (patients) scored here were trained on: the train "
                f"split of {name} has the same ids, such as {min(shared)[:80]!r}. If they are the same people "
                "or pictures, these scores are too high. Score a held-out split, or train without them."
            )
    return counts or None


def _training_sets(lineage: Lineage) -> dict[tuple[str, str | None], str]:
    """A distinct name for each fingerprint and fold, the last run's first. Earlier runs are numbered as in the card."""
    names: dict[tuple[str, str | None], str] = {}
    for number, training in reversed(list(enumerate(lineage.trainings, 1))):
        suffix = f" (earlier run {number})" if number < len(lineage.trainings) else ""
        for each in training.data:
            names.setdefault((each["fingerprint"], each.get("fold")), each["name"] + suffix)
    return names


def _open(place: str | None, fingerprint: str, scored: DataSet) -> DataSet | None:
    if scored.fingerprint == fingerprint:  # wherever it has moved
        return scored
    try:
        dataset = DataSet(place) if place else None
    except StorageError:
        raise
    except Failure:
        return None
    return dataset if dataset and dataset.fingerprint == fingerprint else None
