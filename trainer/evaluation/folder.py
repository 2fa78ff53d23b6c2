"""An evaluation's output folder. results.json is written last, so a folder that has it is complete."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from infra.checksums import write_sealed
from infra.output_dir import OutputDir, remove_own
from infra.storage import Location
from trainer.evaluation.saved_work import SavedWork

FORMAT = 1
RESULTS, PREDICTIONS, REPORT, HISTOGRAMS = "results.json", "predictions.csv", "report.html", "similarity.png"
BEGUN, CHECKPOINTS = "unfinished.json", "unfinished"
RESULT_KEYS = {"protocol": dict, "metrics": dict, "intervals": dict, "dataset": str}
SHAREABLE = (RESULTS, HISTOGRAMS)  # the files that hold no sample's id, text or picture, and so may go to MLflow


class EvaluationFolder:
    """The folder of the evaluation that `protocol` describes."""

    def __init__(self, location: Location, protocol: dict[str, Any]) -> None:
        self.location, self.protocol = location, protocol
        self.saved_work = SavedWork(location / CHECKPOINTS, self.begin)

    @contextmanager
    def claim(self) -> Iterator[dict[str, Any] | None]:
        """Hold the folder for the block. Yields its results if it is complete, and otherwise None.

        Raises:
            UserError: It holds something else, or another command is writing to it.
        """
        is_complete = (self.location / RESULTS).is_file()
        marker, keys = (RESULTS, RESULT_KEYS) if is_complete else (BEGUN, {"protocol": dict})
        output_dir = OutputDir(self.location, "an evaluation", marker, keys, FORMAT)
        with output_dir.claim() as stored:
            if stored:
                output_dir.require_same(stored["protocol"], self.protocol)
            yield stored if is_complete else None

    def begin(self) -> None:
        """Mark the folder as ours. Until then, a command that fails leaves it free for other flags."""
        write_sealed(self.location / BEGUN, {"format": FORMAT, "protocol": self.protocol})

    def finish(self, results: dict[str, Any]) -> None:
        (self.location / RESULTS).write_json(results)
        remove_own(self.location / CHECKPOINTS, r"labels_.*\.safetensors")
        (self.location / BEGUN).remove()

    def shareable(self) -> list[Location]:
        return [self.location / name for name in SHAREABLE if (self.location / name).is_file()]
