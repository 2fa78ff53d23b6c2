"""Open the data sets of a run or a sweep, as they were when it began."""

from collections.abc import Iterable

from pipeline.dataset.reader import DataSet
from trainer.data.folds import open_dataset


class PinnedDataSets:
    """Opens each data set once, at the version that a run began with. Training and validation then see the same one.

    Args:
        began_with: Fingerprints, or their first characters. A data set that had one of them is opened as it was then.
    """

    def __init__(self, began_with: Iterable[str] = ()) -> None:
        self.began_with = tuple(began_with)
        self._opened: dict[tuple[str, str | None], DataSet] = {}
        self._changes: dict[str, str] = {}

    def open(self, path: str, fold: str | None = None) -> DataSet:
        if (path, fold) not in self._opened:
            latest = open_dataset(path, fold)
            known = [each for each in latest.fingerprints if each.startswith(self.began_with)]
            self._opened[path, fold] = dataset = latest.as_of(known[-1]) if known else latest
            since = latest.manifest.get("earlier", [])[len(dataset.fingerprints) - 1 :]
            if any(state.get("updated") for state in since):
                self._changes[path] = f"{path} was updated"
            elif since:
                self._changes[path] = f"{len(latest) - len(dataset):,} samples were appended to {path}"
        return self._opened[path, fold]

    def fingerprints(self) -> list[str]:
        """Those of the data sets that it has opened."""
        return list(dict.fromkeys(dataset.fingerprint for dataset in self._opened.values()))

    def left_out(self, what: str) -> list[str]:
        """A warning for each data set that has changed since `what`, such as "run", began."""
        return [
            f"{change} after this {what} began, and it goes on with the samples that it began with. "
            "To use the present ones, give a new --out."
            for change in self._changes.values()
        ]
