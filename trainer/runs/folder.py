"""The run folder: what is in it, whether a command may carry it on, and who may write to it."""

import uuid
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, ClassVar

import yaml

from infra import upgrade
from infra.checksums import read_record
from infra.errors import Damaged, Failure, StorageError, UserError
from infra.settings import differences
from infra.storage import Location
from infra.stored_folder import StoredFolder, remove_own
from trainer.config import MACHINE_KEYS, Config, Layers, LossConfig, flatten
from trainer.config.yaml_text import parse_yaml
from trainer.data.pinned import PinnedDataSets

AUTO = "auto"  # the recipe that plans a run
# An old run does not name its recipe. One that agrees with it in these keys is taken to be the same.
RECIPE_SIGNS = ("model.init", "model.image", "model.text", "loss.name")
# Each file of a model folder or a checkpoint. safetensors writes to .tmpXXXXXX first, which a kill leaves behind.
SAVED_FILES = (
    r"(config|tokenizer|checkpoint|best|lineage)\.json|(model|training|predictor)\.safetensors|README\.md"
    r"|\.tmp[0-9A-Za-z]{6}"
)


class Superseded(Failure):
    """This worker is left over from an earlier attempt."""


class RunFolder(StoredFolder):
    """The names of a run's files, and the checks on them."""

    WHAT, FIRST, LAST, SEALED = "a run", "run.json", "results.json", False
    FIRST_KEYS: ClassVar = {"id": str, "data": dict, "samples": dict}
    LAST_KEYS: ClassVar = {"steps": int, "metrics": dict}
    RESERVED = (".lease", ".stop", ".ray")

    def __init__(self, location: "str | Location") -> None:
        self.location = location = Location(location)
        self.record_file = location / self.FIRST
        self.config_file = location / "config.yaml"
        self.log_file = location / "metrics.jsonl"
        self.results_file = location / self.LAST
        self.verdict_file = location / "verdict.json"
        self.report_file = location / "report.html"
        self.race_file = location / "race.json"  # what the recipe auto has tried and decided
        self.trial = location / "trial"  # its run with layers that train
        self.parent_file = location / "parent.json"  # the lineage of model.init, as it was when the run began
        self.checkpoints = location / "checkpoints"
        self.model = location / "model"
        self.best = location / "best"
        self.stop_file = location / ".stop"  # how a driver asks its workers to save and stop
        self._lease_file = location / ".lease"  # names the one attempt whose workers may write

    @classmethod
    def of_model(cls, model: "str | Location") -> "RunFolder | None":
        """The run that a model folder still lies in."""
        model = Location(model)
        run = cls(model.parent.parent if model.parent.name == "checkpoints" else model.parent)
        ours = model in (run.model, run.best) or model.parent == run.checkpoints
        return run if ours and run.record_file.is_file() else None

    @cached_property
    def record(self) -> dict[str, Any]:
        """`id`, which also finds the run in MLflow; `data` and `samples`, each set's fingerprint and size by name.

        `recipe` is the one that was named, if any. `exclusions` has the rows that the file of `exclude` named.
        If it validates on other data sets, `val_data` lists their fingerprints. `val_changed` is true if it was
        carried on with other `val.` keys, so that its scores no longer compare with those of step 0.
        """
        return read_record(self.record_file, self.FIRST_KEYS)

    def began_with(self) -> list[str]:
        """The fingerprints of the data sets that it trains and validates on, or none if the folder is new."""
        record = self.check()
        return list(map(str, [*record["data"].values(), *record.get("val_data", [])])) if record else []

    def pinned(self) -> PinnedDataSets:
        """Its data as it was when it began, with the samples that it leaves out."""
        return PinnedDataSets(self.began_with(), (self.check() or {}).get("exclusions", []))

    def config(self) -> Config:
        """The settings that the run was last started with. Raises Damaged if config.yaml does not hold them."""
        try:
            stored = parse_yaml(self.config_file.read_text(), self.config_file)
            if not isinstance(stored, dict) or "data" not in stored:
                raise UserError("it does not hold a run's settings")
            stored = upgrade.run_config(stored)
            return Config.of(stored | {"loss": LossConfig.of_stored(stored.get("loss", {}))})
        except StorageError:
            raise
        except UserError as error:
            raise Damaged(self.config_file, str(error).rstrip(".")) from None

    def resumed(self, layers: Layers) -> Layers:
        """The layers, with this run's own keys among them if it has begun. It then keeps the defaults that it had."""
        if self.check() is None or not self.config_file.is_file():
            return layers
        earlier = self.config()
        stored = {key: value for key, value in flatten(earlier.to_dict()).items() if key not in MACHINE_KEYS}
        if upgrade.is_old(self.record):
            layers = replace(layers, recipe=upgrade.recipe(layers.recipe_name, layers.recipe, stored))
        layers = layers.resuming(stored)
        if layers.recipe and not self._began_with_recipe(layers):  # then it wins, and a key that differs is refused
            layers = replace(layers, recipe={}, asked=(layers.recipe, *layers.asked))
        data = layers.chosen().get("data") or []
        if len(data) == len(earlier.data):
            pairs = zip(data, earlier.data, strict=True)
            layers = layers.changed({"data": [replace(now, prompts=now.prompts or was.prompts) for now, was in pairs]})
        return layers

    def _began_with_recipe(self, layers: Layers) -> bool:
        if "recipe" in self.record:
            return self.record["recipe"] == layers.recipe_name
        chosen = layers.chosen()
        return all(chosen[key] == layers.stored.get(key) for key in RECIPE_SIGNS if key in chosen)

    def results(self) -> dict[str, Any] | None:
        """Written last, so None until the run is complete."""
        return upgrade.run_results(self.read_last()) if self.is_finished() else None

    def require_same_run(self, config: Config, data: dict[str, str], samples: dict[str, int]) -> None:
        """Refuse a folder that holds anything but this very run."""
        if (record := self.check()) is None:
            return
        changes = []
        if self.config_file.exists():
            changes.append(differences(*map(lasting_settings, (self.config(), config))))
        elif record.get("recipe") == AUTO != config.layers.recipe_name:
            changes.append("it was begun by the recipe auto")
        self.require_same_data(data, samples, changes)

    def require_same_data(self, data: dict[str, str], samples: dict[str, int], changes: Sequence[str] = ()) -> None:
        """Refuse a folder whose run has other data sets, or has these other `changes`."""
        if (record := self.check()) is None:
            return
        self.record = record
        if list(record["data"].values()) != list(data.values()):
            was, now_is = _describe(record["data"], record["samples"]), _describe(data, samples)
            changes = [*changes, f"the data was {was} and is now {now_is}"]
        if any(changes):
            raise self.other_settings("; ".join(filter(None, changes)))

    def begin_attempt(
        self, config: Config, data: dict[str, str], samples: dict[str, int], pinned: PinnedDataSets
    ) -> None:
        """Write the run's record and settings. From here on, no worker of an earlier attempt can write.

        Args:
            config: The run.
            data, samples: Each training set's fingerprint and number of samples, by its name.
            pinned: It has opened all the data sets that the run trains or validates on.
        """
        earlier = self.record if self.record_file.exists() else {"id": uuid.uuid4().hex}
        val_changed = self.checkpoints.exists() and (earlier.get("val_changed") or self._has_other_val_keys(config))
        self.record = {"format": upgrade.FORMAT, "id": earlier["id"], "data": data, "samples": samples}
        self.record["recipe"] = config.layers.recipe_name or earlier.get("recipe")
        if val_changed:
            self.record["val_changed"] = True
        if others := [fingerprint for fingerprint in pinned.fingerprints() if fingerprint not in data.values()]:
            self.record["val_data"] = others
        if pinned.exclusions:
            self.record["exclusions"] = pinned.exclusions
        self.begin(self.record)
        self.take_lease()
        self.stop_file.remove()
        self.config_file.write_text(yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True))

    def _has_other_val_keys(self, config: Config) -> bool:
        before, now = (self.config() if self.config_file.exists() else config).val, config.val
        return (before.max_samples, before.scoring_rules()) != (now.max_samples, now.scoring_rules())

    def take_lease(self) -> str:
        lease = uuid.uuid4().hex
        self._lease_file.write_text(lease)
        return lease

    def lease(self) -> str | None:
        return self._lease_file.read_text() if self._lease_file.exists() else None

    def check_lease(self, lease: str) -> None:
        if self.lease() != lease:
            raise Superseded(f"A later attempt has taken over {self.location}, so this one has stopped.")


def remove_saved(*folders: Location) -> None:
    """Delete model folders, checkpoints or folders of checkpoints, but no file that the user has put in them."""
    for folder in folders:
        remove_own(folder, rf"(step-\d{{8,}}/)?({SAVED_FILES})")


def lasting_settings(config: Config) -> dict[str, Any]:
    """The settings that decide the result, by dotted key. A data set is known by its fingerprint, not its place."""
    flat = flatten(config.to_dict())
    settings = {key: v for key, v in flat.items() if key not in (*MACHINE_KEYS, "data") and not key.startswith("val.")}
    for number, entry in enumerate(config.data):
        chosen = {key: value for key, value in asdict(entry).items() if key not in ("path", "name", "queries")}
        settings |= {f"data.{number}.{key}": value for key, value in chosen.items() if value is not None}
    return settings


def _describe(data: dict[str, str], samples: dict[str, int]) -> str:
    return " + ".join(f"{name} ({samples[name]:,} samples, fingerprint {data[name][:12]})" for name in data)
