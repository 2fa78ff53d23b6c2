"""Whether a model, or one that it started from, was trained on the patients that it is scored on.

No id is stored for this. The model's lineage has each training set's fingerprint, and the set itself is read.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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
        source = Fold(str(source.location), fold).as_of(fingerprint) if fold else source
        shared = _trained_groups(source, scored)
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


def _trained_groups(dataset: DataSet, among: set[str]) -> set[str]:
    """Those of these groups that are in the train split."""
    found, wanted, start = set(), pa.array(list(among), pa.large_string()), 0
    for block in dataset.scan("shard", "group"):
        places = pc.indices_nonzero(pc.is_in(block["group"], wanted)).to_numpy().astype(np.int64)
        for shard in block["shard"].take(places).unique().to_pylist():
            trained = np.intersect1d(places, dataset.rows_in(shard, "train") - start)
            found.update(block["group"].take(trained).to_pylist())
        start += len(block)
    return found


def _open(place: str | None, fingerprint: str, scored: DataSet) -> DataSet | None:
    """The training set as it was then, without what has been appended since."""
    if fingerprint in scored.fingerprints:  # wherever it has moved
        return scored.as_of(fingerprint)
    try:
        return DataSet(place).as_of(fingerprint) if place else None
    except StorageError:
        raise
    except Failure:
        return None
