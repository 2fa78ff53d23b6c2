"""A study, as MLflow shows it: a parent run, with a child for each trial. Only the driver writes to the store."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from infra.errors import Stopped
from infra.tracking.mirror import Mirror, Run
from trainer.launch.mlflow_run import MirroredRun
from tune.study.folder import StudyFolder
from tune.study.trial import COMPLETE, DIVERGED, FAILED, RUNNING, STOPPED, Trial

STATUSES = {COMPLETE: "FINISHED", STOPPED: "KILLED", DIVERGED: "FAILED", FAILED: "FAILED"}


class MirroredStudy:
    """Copies a study's folder to MLflow. Set the scores and files of `parent` before the block of `following` ends."""

    def __init__(self, folder: StudyFolder) -> None:
        self.folder = folder
        self.parent = Run(folder.id, folder.location.name, tags={"kind": folder.kind, "out": folder.location})
        self.complete = False  # after the block: whether MLflow has everything
        self._open: dict[int, MirroredRun] = {}
        self._ended: dict[int, Run] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        """Mirror in the background for the block. How the block ends sets the parent run's status."""
        with Mirror(self._runs) as mirror:
            try:
                yield
                self.parent.status = "FINISHED"
            except BaseException as error:
                self.parent.status = "KILLED" if isinstance(error, Stopped | KeyboardInterrupt) else "FAILED"
                raise
        self.complete = mirror.complete

    def _runs(self) -> list[Run]:
        children = [self._ended.get(trial.number) or self._child(trial) for trial in list(self.folder.trials)]
        return [replace(self.parent), *filter(None, children)]

    def _child(self, trial: Trial) -> Run | None:
        folder = self.folder.run(trial)
        if trial.number not in self._open:
            if not folder.config_file.exists():
                return None
            self._open[trial.number] = MirroredRun(folder)
        run = self._open[trial.number](STATUSES.get(trial.status, self.parent.status))
        self.parent.inputs = self.parent.inputs or run.inputs
        child = replace(
            run,
            name=f"{trial.number}: {trial}",
            parent=self.parent.id,
            tags={**run.tags, "trial.status": trial.status, "trial.note": trial.note},
            model=None,
        )
        if trial.status != RUNNING:
            self._ended[trial.number] = child
        return child
