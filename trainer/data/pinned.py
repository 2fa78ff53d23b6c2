"""Open the data sets of a run or a sweep, as they were when it began."""

from collections.abc import Iterable

from infra.checksums import sha256_of
from infra.storage import Location
from pipeline.dataset.reader import DataSet
from trainer.config import Config
from trainer.data.exclusions import Exclusion, read_exclusion
from trainer.data.folds import open_dataset


class PinnedDataSets:
    """Opens each data set once, at the version that a run began with. Training and validation then see the same one.

    Args:
        began_with: Fingerprints, or their first characters. A data set that had one of them is opened as it was then.
        exclusions: What the files of `exclude` named then.
    """

    def __init__(self, began_with: Iterable[str] = (), exclusions: Iterable[Exclusion] = ()) -> None:
        self.began_with, self.exclusions = tuple(began_with), list(exclusions)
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

    def exclusion(self, config: Config) -> Exclusion | None:
        """The samples that `config.exclude` names. Its file is read only the first time."""
        if not config.exclude:
            return None
        datasets = {str(entry.name): self.open(entry.path, config.fold) for entry in config.data}
        for known in self.exclusions:
            if known["file"] == config.exclude and set(known["rows"]) == {d.fingerprint for d in datasets.values()}:
                return known
        self.exclusions.append(read_exclusion(config.exclude, datasets))
        return self.exclusions[-1]

    def fingerprints(self) -> list[str]:
        """Those of the data sets that it has opened."""
        return list(dict.fromkeys(dataset.fingerprint for dataset in self._opened.values()))

    def unopened(self) -> "PinnedDataSets":
        """A light copy for a trial, which opens the data as this has."""
        return PinnedDataSets(self.fingerprints(), self.exclusions)

    def left_out(self, what: str) -> list[str]:
        """A warning for each data set or file of ids that has changed since `what`, such as "run", began."""
        files = {each["file"] for each in self.exclusions if sha256_of(Location(each["file"])) != each["sha256"]}
        return [
            f"{change} after this {what} began, and it goes on with the samples that it began with. "
            "To use the present ones, give a new --out."
            for change in [*self._changes.values(), *(f"{file} was changed or removed" for file in sorted(files))]
        ]
