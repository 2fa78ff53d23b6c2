"""A run folder, as MLflow shows it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from infra.errors import UserError
from infra.storage import Location
from infra.tracking.mirror import Input, Run
from infra.tracking.store import Store
from trainer.config import Config, flatten
from trainer.data.pinned import PinnedDataSets
from trainer.exports import to_mlflow
from trainer.runs.folder import RunFolder, lasting_settings
from trainer.runs.log import LogReader


class MirroredRun:
    """Calling it reads how far the run has come."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.log = folder, LogReader(folder.log_file)
        config, data = folder.config(), folder.record["data"]
        lasting = lasting_settings(config)
        self.model, self.inputs = model_writer(folder, config.log_model), list(_inputs(folder, config))
        self.main_metrics = ["loss", config.val.metric]
        self.params = lasting | {f"data.{n}.fingerprint": fingerprint for n, fingerprint in enumerate(data.values())}
        self.tags = {key: value for key, value in flatten(config.to_dict()).items() if key not in lasting}
        self.tags["data"] = ", ".join(data)
        self.tags |= {f"data.{number}.path": entry.path for number, entry in enumerate(config.data)}

    def __call__(self, status: str) -> Run:
        folder = self.folder
        return Run(
            id=folder.record["id"],
            name=folder.location.name,
            params=self.params,
            tags=self.tags,
            lines=self.log.lines(),
            status=status,
            files=[folder.config_file, folder.log_file, folder.results_file],
            main_metrics=self.main_metrics,
            inputs=self.inputs,
            model=self.model if status == "FINISHED" else None,
        )


def model_writer(folder: RunFolder, log_model: bool | None) -> Callable[[Path], None] | None:
    """The `model` of a Run, or None if the store is not to get weights."""
    return partial(to_mlflow.package, folder.model) if Store.from_environment().takes_weights(log_model) else None


def _inputs(folder: RunFolder, config: Config) -> Iterator[Input]:
    """The data sets that the run trains on, and then any others that it validates on."""
    record = folder.record
    for entry, (name, fingerprint) in zip(config.data, record["data"].items(), strict=True):
        yield Input(name, fingerprint, Location(entry.path), "training", record["samples"][name])
    pinned, trained_on = PinnedDataSets(folder.began_with()), {entry.path for entry in config.data}
    for entry in config.scored_data():
        if entry.path not in trained_on:
            with suppress(UserError):  # a sweep may go on after its data has moved from where a trial had it
                dataset = pinned.open(entry.path, config.fold)
                yield Input(
                    str(entry.name), dataset.fingerprint, dataset.location, "validation", len(dataset.rows("val"))
                )
