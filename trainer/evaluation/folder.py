"""An evaluation's output folder."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from infra import upgrade
from infra.errors import UserError
from infra.storage import Location
from infra.stored_folder import StoredFolder, remove_own
from infra.upgrade import Record
from trainer.evaluation.saved_work import SavedWork

RESULTS, REPORT, HISTOGRAMS = "results.json", "report.html", "similarity.png"
BEGUN, CHECKPOINTS = "unfinished.json", "unfinished"
PRECISIONS = ("precision", "text_precision")  # the keys of an identity that the hardware may decide
SHAREABLE = (RESULTS, HISTOGRAMS)  # the files that hold no sample's id, text or picture, and so may go to MLflow


class EvaluationFolder(StoredFolder):
    """The folder of one evaluation. It is marked as ours only once there is work to keep, so a mistake leaves it free.

    Args:
        location: The folder.
        identity: All that the scores depend on.
        protocol: How they are computed, for the reader.
    """

    WHAT, FIRST, LAST, KEEPS_FIRST, SEALED = "an evaluation", BEGUN, RESULTS, False, False
    FIRST_KEYS: ClassVar = {"protocol": dict}
    LAST_KEYS: ClassVar = {"protocol": dict, "metrics": dict, "intervals": dict, "dataset": str}

    def __init__(self, location: Location, identity: Record, protocol: Record) -> None:
        super().__init__(location)
        self.record = {"identity": identity, "protocol": protocol}
        self.saved_work = SavedWork(location / CHECKPOINTS, lambda: self.begin(self.record))
        self.other_saved_work = SavedWork(location / CHECKPOINTS / "against", lambda: self.begin(self.record))

    def upgraded(self, record: Record) -> Record:
        return upgrade.evaluation(record)

    @contextmanager
    def claim_results(self, *, any_precision: bool) -> Iterator[Record | None]:
        """Hold the folder for the block. Yields its results if it is finished, and otherwise None.

        Args:
            any_precision: The user left the precision to the hardware, so results in another one will do.

        Raises:
            UserError: It holds something else, or another command is writing to it.
        """
        with self.claim() as stored:
            if stored and upgrade.is_old(stored):
                self._accept_old(stored)
            elif stored:
                ignored = dict.fromkeys(PRECISIONS if any_precision else [])
                self.require_same(stored["identity"] | ignored, self.record["identity"] | ignored)
            yield stored if self.is_finished() else None

    def finish(self, record: Record | None = None) -> None:
        super().finish(record)
        self._remove_saved_work()

    def shareable(self) -> list[Location]:
        return [self.location / name for name in SHAREABLE if (self.location / name).is_file()]

    def _accept_old(self, stored: Mapping[str, Any]) -> None:
        asked = upgrade.old_evaluation_identity(self.record["protocol"])
        self.require_same(stored["identity"], asked | {"against": self.record["identity"].get("against")})
        if not self.is_finished():
            self._remove_saved_work()  # it was trained by other rules
        elif column := stored["identity"]["by"]:
            raise UserError(
                f"An earlier release wrote {self.location}, and did not record the values of {column}, which may have "
                "changed since. Give a new folder as --out."
            )

    def _remove_saved_work(self) -> None:
        remove_own(self.location / CHECKPOINTS, r"(against/)?labels_.*\.safetensors")
