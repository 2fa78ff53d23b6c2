"""The folder of a sweep or a comparison. Its study.json records each trial, so resuming needs no state of Ray's."""

import hashlib
import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, ClassVar

from infra import upgrade
from infra.checksums import read_record
from infra.errors import Damaged, UserError
from infra.home import home, output
from infra.storage import Location
from infra.stored_folder import StoredFolder
from infra.upgrade import Record
from trainer.data.pinned import PinnedDataSets
from trainer.runs.folder import RunFolder
from tune.study.trial import COMPLETE, FAILED, RUNNING, Trial

ERROR_FILE = "error.txt"


class StudyFolder(StoredFolder):
    """A study's folder and its trials. Making one writes nothing.

    Args:
        kind: "sweep" or "comparison".
        out: The folder. Default: one in UNIRECO_HOME, named by `name` and a digest of `settings`, so a rerun finds it.
        name: Its data sets and losses.
        settings: All that decides the result.
        pinned: Gives its data sets, as they were when it began.

    Raises:
        UserError: The folder holds anything but this very study.
    """

    FIRST, LAST, SEALED, RESERVED = "study.json", "results.json", False, (".ray",)
    FIRST_KEYS: ClassVar = {"kind": str, "id": str, "settings": dict, "trials": list}

    def __init__(
        self, kind: str, out: str | None, name: str, settings: Mapping[str, Any], pinned: PinnedDataSets | None = None
    ) -> None:
        self.pinned = pinned or PinnedDataSets()
        self.kind, self.settings = kind, json.loads(json.dumps(settings))
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()[:8]
        super().__init__(output(out or home() / f"{kind}s" / f"{name[:60]}-{digest}"))
        self.WHAT = f"a {kind}"
        self.record_file = self.location / self.FIRST
        self.results_file = self.location / self.LAST
        self.report_file = self.location / "report.html"
        self.scratch = self.location / ".ray"
        self._adopt(self.check())

    def upgraded(self, record: Record) -> Record:
        return upgrade.study(record)

    @contextmanager
    def claim(self, settings: Mapping[str, Any] | None = None) -> Iterator[Record | None]:
        """Be the only command that writes here, trials included, for the block."""
        with super().claim(settings) as record:
            self._adopt(record)
            yield record

    def run(self, trial: Trial) -> RunFolder:
        return RunFolder(self.location / "trials" / str(trial.number))

    def save(self) -> None:
        record = {"kind": self.kind, "id": self.id, "settings": self.settings, "data": self.pinned.fingerprints()}
        self.begin(record | {"exclusions": self.pinned.exclusions, "trials": [asdict(trial) for trial in self.trials]})

    def write_results(self, metric: str, **more: Any) -> None:
        """Write results.json, which marks the study as finished."""
        self.finish({"metric": metric, "trials": [trial.summary() for trial in self.trials], **more})

    def reopen(self) -> None:
        """Make ready to train. A trial that failed gets another try, since the cause may have been mended."""
        super().reopen()
        for place, trial in enumerate(self.trials):
            if trial.status in (RUNNING, FAILED):
                (self.run(trial).location / ERROR_FILE).remove()
                self.trials[place] = Trial(trial.number, trial.arm, trial.params)

    def done(self) -> int:
        """How many trials need not run again."""
        return sum(trial.status not in (RUNNING, FAILED) for trial in self.trials)

    def ended(self, among: int) -> int:
        """How many of the first trials are no longer running, however they ended."""
        return sum(trial.status != RUNNING for trial in self.trials[:among])

    def best_trials(self) -> list[Trial]:
        """The best complete trial of each arm, best first. Of equals, the earlier wins."""
        best_trials: dict[str, Trial] = {}
        for trial in sorted(self.trials, key=lambda trial: -(trial.score or 0)):
            if trial.status == COMPLETE:
                best_trials.setdefault(trial.arm, trial)
        return list(best_trials.values())

    def _adopt(self, record: Record | None) -> None:
        """Take over the id and the trials of study.json, if it is this very study's."""
        self.id: str = record["id"] if record else uuid.uuid4().hex
        self.trials: list[Trial] = []
        if record is None:
            return
        if record["kind"] != self.kind:
            raise UserError(f"{self.location} holds a {record['kind']}, not a {self.kind}. Give --out a new folder.")
        self.require_same(record["settings"], self.settings)
        try:
            self.trials = [Trial(**trial) for trial in record["trials"]]
        except TypeError:
            raise Damaged(self.record_file, "its trials cannot be read") from None


def stored_studies(kind: str, out: str | None = None, name: str | None = None) -> dict[Location, Record]:
    """The study.json of each study that a command may be carrying on, by its folder. Unfinished ones come first."""
    if out:
        folders = [output(out)]
    else:
        folders = [child for child in (home() / f"{kind}s").children() if not name or child.name[:-9] == name[:60]]
    found = {}
    for folder in sorted(folders, key=lambda folder: (folder / StudyFolder.LAST).is_file()):
        with suppress(UserError):  # `StudyFolder` says what is wrong with it
            if (folder / StudyFolder.FIRST).is_file():
                found[folder] = upgrade.study(read_record(folder / StudyFolder.FIRST, StudyFolder.FIRST_KEYS))
    return found


def file_name(*words: object) -> str:
    """A name that any storage takes, from names of losses and data sets."""
    return "".join(c if c.isalnum() or c in "_+-." else "_" for c in "-".join(map(str, words)))
