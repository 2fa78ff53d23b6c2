"""Whether a model was trained on the patients that it is scored on. No id is stored for this: the data is read."""

from infra import console
from infra.errors import Failure
from pipeline.dataset.reader import DataSet
from trainer.runs.folder import RunFolder


def trained_on(run: RunFolder, dataset: DataSet, scored: set[str]) -> dict[str, int | None]:
    """For each training set, how many of the scored groups are in its train split; None if it is not at hand."""
    counts: dict[str, int | None] = {}
    for entry in run.config().data:
        name = str(entry.name)
        source = _training_set(entry.path, run.record["data"].get(name), dataset)
        if source is None:
            console.say(f"{entry.path} is gone or has changed, so it was not checked for the groups scored here.")
            counts[name] = None
            continue
        shared = scored.intersection(source.index["group"].take(source.rows("train")).unique().to_pylist())
        counts[name] = len(shared)
        if shared:
            console.warn(
                f"{len(shared):,} of the {len(scored):,} groups (patients) scored here were trained on: the train "
                f"split of {name} has the same ids, such as {min(shared)[:80]!r}. If they are the same people "
                "or pictures, these scores are too high. Score a held-out split, or train without them."
            )
    return counts


def _training_set(path: str, fingerprint: str | None, scored: DataSet) -> DataSet | None:
    if scored.fingerprint == fingerprint:  # wherever it has moved
        return scored
    try:
        dataset = DataSet(path)
    except Failure:
        return None
    return dataset if dataset.fingerprint == fingerprint else None
