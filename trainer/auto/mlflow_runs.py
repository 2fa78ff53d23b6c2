"""A run of `auto`, as MLflow shows it: the run, with a child for each candidate."""

from infra.tracking.mirror import Run
from trainer.auto.record import COMPLETE, FAILED, STOPPED, RaceRecord
from trainer.launch.mlflow_run import MirroredRun

STATUSES = {COMPLETE: "FINISHED", STOPPED: "KILLED", FAILED: "FAILED"}


class MirroredRace:
    """Calling it with the run's status reads how far the run has come."""

    def __init__(self, record: RaceRecord) -> None:
        self.record = record
        self._final: MirroredRun | None = None

    def __call__(self, status: str) -> list[Run]:
        folder = self.record.run
        if self._final is None and folder.config_file.exists():
            self._final = MirroredRun(folder)
        parent = self._final(status) if self._final else Run(folder.record["id"], folder.location.name, status=status)
        parent.tags = {**parent.tags, "recipe": "auto", "minutes": self.record.limit / 60}
        children = [
            Run(
                id=f"{parent.id}-{number}",
                name=f"{number}: {candidate}",
                params={key: value for key, value in candidate.keys.items() if value is not None},
                tags={"start": candidate.start, "kind": candidate.kind, "samples": candidate.samples},
                lines=candidate.lines,
                status=STATUSES.get(candidate.status, status),
                parent=parent.id,
            )
            for number, candidate in enumerate(list(self.record.candidates))
        ]
        return [parent, *children]
