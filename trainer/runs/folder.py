"""The run folder: what is in it, whether a command may carry it on, and who may write to it."""

import uuid
from functools import cached_property
from typing import Any

import yaml

from infra.errors import Failure, UserError, check_format
from infra.settings import as_stored, differences
from infra.storage import PARTIAL, Location
from trainer.config import MACHINE_KEYS, Config, flatten
from trainer.config.yaml_text import parse_yaml

FORMAT = 1


class RunFolder:
    def __init__(self, location: "str | Location") -> None:
        self.location = location = Location(location)
        self.record_file = location / "run.json"
        self.config_file = location / "config.yaml"
        self.log_file = location / "metrics.jsonl"
        self.results_file = location / "results.json"
        self.checkpoints = location / "checkpoints"
        self.model = location / "model"
        self.best = location / "best"
        self.stop_file = location / ".stop"  # how a driver asks its workers to save and stop
        self._lease_file = location / ".lease"

    @classmethod
    def of_model(cls, model: "str | Location") -> "RunFolder | None":
        """The run that a model folder still lies in."""
        model = Location(model)
        run = cls(model.parent.parent if model.parent.name == "checkpoints" else model.parent)
        ours = model in (run.model, run.best) or model.parent == run.checkpoints
        return run if ours and run.record_file.is_file() else None

    @cached_property
    def record(self) -> dict[str, Any]:
        """`id`, which also finds the run in MLflow; `data` and `samples`, each set's fingerprint and size by name."""
        return self._read(self.record_file)

    def config(self) -> Config:
        return Config.of(parse_yaml(self.config_file.read_text(), self.config_file))

    def results(self) -> dict[str, Any] | None:
        """Written last, so None until the run is complete."""
        return self._read(self.results_file) if self.results_file.exists() else None

    def check(self, config: Config, data: dict[str, str], samples: dict[str, int]) -> None:
        """Refuse a folder that holds anything but this very run."""
        if not self.record_file.is_file():
            found = [child.name for child in self.location.children() if not child.name.endswith(PARTIAL)]
            if found or self.location.is_file():
                raise UserError(f"{self.location} holds something that is not a run. Give --out a new folder.")
            return
        changes = []
        if self.config_file.exists() and (keys := differences(*map(lasting_settings, (self.config(), config)))):
            changes.append(keys)
        if list(self.record["data"].values()) != list(data.values()):
            was, now_is = _describe(self.record["data"], self.record["samples"]), _describe(data, samples)
            changes.append(f"the data was {was} and is now {now_is}")
        if changes:
            raise UserError(
                f"{self.location} holds a run with other settings: {'; '.join(changes)}. "
                "Undo that to carry it on, or give --out a new folder."
            )

    def begin(self, config: Config, data: dict[str, str], samples: dict[str, int]) -> None:
        """Start an attempt. No worker of an earlier one can write from here on."""
        identity = self.record["id"] if self.record_file.exists() else uuid.uuid4().hex
        self.record = {"format": FORMAT, "id": identity, "data": data, "samples": samples}
        self.record_file.write_json(self.record)
        self.take_lease()
        self.stop_file.remove()
        self.config_file.write_text(yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True))

    def take_lease(self) -> str:
        lease = uuid.uuid4().hex
        self._lease_file.write_text(lease)
        return lease

    def lease(self) -> str | None:
        return self._lease_file.read_text() if self._lease_file.exists() else None

    def check_lease(self, lease: str) -> None:
        if self.lease() != lease:
            raise Failure(f"A later attempt has taken over {self.location}, so this one has stopped.")

    @staticmethod
    def _read(file: Location) -> dict[str, Any]:
        stored = file.read_json()
        check_format(stored, FORMAT, file)
        return stored


def lasting_settings(config: Config) -> dict[str, Any]:
    """The settings that decide the result, by dotted key. A data set is known by its fingerprint, not its place."""
    flat = flatten(as_stored(config) | {"loss": config.loss.resolved()})
    settings = {key: v for key, v in flat.items() if key not in (*MACHINE_KEYS, "data") and not key.startswith("val.")}
    for number, entry in enumerate(config.data):
        chosen = {key: value for key, value in as_stored(entry).items() if key not in ("path", "name", "queries")}
        settings |= {f"data.{number}.{key}": value for key, value in chosen.items() if value is not None}
    return settings


def _describe(data: dict[str, str], samples: dict[str, int]) -> str:
    return " + ".join(f"{name} ({samples[name]:,} samples, fingerprint {data[name][:12]})" for name in data)
