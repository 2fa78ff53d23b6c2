"""Reads what earlier releases stored as if this release had stored it. It works in memory, and changes no file.

A key that an old folder lacks gets the value that was in force when the folder was made. A value whose meaning has
changed gets its old meaning. So defaults are free to change, and no other module knows what old folders look like.

When you add a stored key or change a default, add the old value to the table of that kind of folder. When you change
what a value means, translate it in that kind's function, under `if is_old(record)`.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy
from typing import Any

Record = dict[str, Any]

# The version of every file that this release writes. 5fb1dc1 and 477af60 wrote 1.
FORMAT = 2

# Training keys, of runs and of sweeps. "data.KEY" stands for that key of each data set.
TRAINING_KEYS: Record = {
    "fold": None,
    "fp32_features": True,
    "keep": "last",
    "minutes": None,
    "starts": [],
    "max_samples": None,
    "exclude": None,
    "data.prompt_share": None,
    "model.head_init": "random",
    "model.lora": 0,
    "model.probe": None,
    "model.image_grid": None,
    "model.grid_margin": 0.0,
    "model.cca_image_ridge": 0.3,
    "model.cca_text_ridge": 0.3,
    "model.cca_gap": 0.0,
    "model.cca_landmarks": 0,
    "model.as_published": False,
    "inputs.views": "all",
    "inputs.prompt_share": 0.0,
    "inputs.follow_data": False,
    "val.classes": None,
    "val.min_positives": 1,
    "val.multi_label_share": 0.0,
    "val.texts": "each",
    "val.features": "backbone",
    "val.keep_leaked": True,
    "val.hold_out": 0.0,
}

# The keys in which a recipe was different. An old run does not name its recipe, and is known by the encoder.
RECIPE_KEYS: dict[str, Record] = {
    "chest": {
        "model.image": "facebook/dinov2-small",
        "model.grid_margin": 0.0,
        "model.cca_image_ridge": 10.0,
        "model.cca_gap": 3.0,
        "model.cca_landmarks": 0,
    }
}

# The settings of a data set, and those that only one source has. A setting that is absent and not listed is unset.
DATA_SET_KEYS: Record = {
    "encoding": "utf-8",
    "stratify": False,
    "find_patients": False,
    "find_attributes": False,
    "find_exports": False,
}
SOURCE_KEYS: dict[str, Record] = {"webdataset": {"label_separators": "|;"}}

# The keys of a model's config.json. Those under "blueprint" are left out of its fingerprint while they have this value.
MODEL_KEYS: Record = {
    "blueprint.image.grid": None,
    "blueprint.text.grid": None,
    "blueprint.image.margin": 0.0,
    "blueprint.text.margin": 0.0,
    "blueprint.image.dense": None,
    "blueprint.text.dense": None,
    "blueprint.preprocess.crop_pct": 1.0,
    "blueprint.image_hidden": None,
    "blueprint.text_hidden": None,
    "blueprint.text_landmarks": None,
    "defaults.tau": None,
    "defaults.bias": None,
    "defaults.prompts": None,
    "defaults.classes": {},
    "defaults.revisions": {},
    "defaults.attributes": {},
}

# Old embeddings name no precision. On a CPU the default was fp32.
EMBEDDING_KEYS: Record = {"views": "first", "precision": "fp32"}

# The keys of an old evaluation's protocol that hold its inputs and flags.
EVALUATION_SETTINGS = (
    *("task", "model_fingerprint", "data_fingerprint", "split", "by", "queries_sha256"),
    *("classes", "uncertain", "seed", "loss", "epochs", "steps", "batch_size", "lr", "head_lr", "augment"),
    *("frozen_image_layers", "frozen_batch_norm"),
)


def is_old(record: Mapping[str, Any]) -> bool:
    """Whether a release before this one wrote the record. An unfinished data set's had no version at all."""
    return record.get("format", 1) < FORMAT


def data_set_settings(settings: Record) -> Record:
    """The settings that a data set was made with."""
    return _filled(settings, DATA_SET_KEYS | SOURCE_KEYS.get(str(settings.get("source")), {}))


def run_config(config: Record) -> Record:
    """The content of a run's config.yaml."""
    return _filled(config, TRAINING_KEYS)


def recipe(name: str | None, keys: Mapping[str, Any], stored: Mapping[str, Any]) -> Record:
    """A recipe's `keys`, as they were when the run or the study with these `stored` keys began."""
    former = RECIPE_KEYS.get(name or "", {})
    has_former_encoder = stored.get("model.image") == former.get("model.image")
    return {**keys, **former} if has_former_encoder else dict(keys)


def study(record: Record) -> Record:
    """The study.json of a sweep or a comparison."""
    settings = dict(record["settings"])
    losses = settings.get("losses", [])  # a comparison of finished runs has none
    for suffix in [f" of {loss}" for loss in losses] if len(losses) > 1 else [""] * len(losses):
        for key, value in TRAINING_KEYS.items():
            if not key.startswith(("data.", "val.")):  # a study lists those only when they are set
                settings.setdefault(key + suffix, value)
    if losses and is_old(record):  # they were unset then, and are not today's defaults
        for key in ("val.min_positives", "val.multi_label_share", "val.texts", "val.features", "val.keep_leaked"):
            settings.setdefault(key, TRAINING_KEYS[key])
    # 5fb1dc1 kept the data sets' fingerprints only among the settings.
    data = record.get("data") or re.findall(r"\b[0-9a-f]{12}", json.dumps(settings))
    return record | {"settings": settings, "data": data}


def former_defaults(keys: Record, record: Mapping[str, Any]) -> Record:
    """Those of a study's training keys whose values were once the defaults. `record` is its study.json."""
    defaults = dict(TRAINING_KEYS)
    if is_old(record):  # a loss that was given no τ took the default of the recipe's loss, not its own
        defaults["loss.tau"] = keys.get("loss.tau")
    return {key: value for key, value in keys.items() if key in defaults and value == defaults[key]}


def model(record: Record) -> Record:
    """The config.json of a model folder."""
    return _filled({"defaults": {}} | record, MODEL_KEYS)


def embeddings(record: Record) -> Record:
    """The _settings.json of a folder of embeddings."""
    return _filled(record, EMBEDDING_KEYS)


def classifier(record: Record) -> Record:
    """The classifier.json of an evaluation. An old one's bare backbone lacked timm's interpolation and crop."""
    return _filled(record, {"origin.backbone.own_preprocessing": False}) if is_old(record) else record


def run_results(record: Record) -> Record:
    """A run's results.json."""
    return _filled(record, {"kept_step": record["steps"]})


def evaluation(record: Record) -> Record:
    """An evaluation's results.json or unfinished.json. An old one is known by the settings among its protocol."""
    return record if "identity" in record else record | {"identity": old_evaluation_identity(record["protocol"])}


def old_evaluation_identity(protocol: Mapping[str, Any]) -> Record:
    """The settings in a protocol, without its sentences. They tell whether a command asks for an old evaluation."""
    identity = {key: protocol.get(key) for key in EVALUATION_SETTINGS}
    identity["fractions"] = list(protocol.get("fractions", []))
    identity["prompts"] = protocol.get("pairs", protocol).get("prompts")
    return identity | {key: key in protocol for key in ("views", "hubness")}


def maps(record: Record, files: Iterable[str], class_folders: Collection[str]) -> Record:
    """The maps.json of old heat maps, which lists no files. Its maps are the JPEGs in the folders of its classes."""
    own = [name for name in files if name.endswith(".jpg") and name.rpartition("/")[0] in class_folders]
    return record | {"files": dict.fromkeys(own)}


def best_step(card: str) -> int | None:
    """The step of a best/ that 5fb1dc1 wrote, which only its model card names."""
    row = re.search(r"\| Training \| ([\d,]+) of", card)
    return int(row[1].replace(",", "")) if row else None


def blueprint_to_hash(blueprint: Record) -> Record:
    """An architecture without the keys that have their old values, so that an old model keeps its fingerprint."""
    record = {"blueprint": deepcopy(blueprint)}
    for key, value in MODEL_KEYS.items():
        for group, name in _places(record, key):
            if name in group and group[name] == value:
                del group[name]
    return record["blueprint"]


def _filled(record: Record, old_values: Mapping[str, Any]) -> Record:
    record = deepcopy(record)
    for key, value in old_values.items():
        for group, name in _places(record, key):
            group.setdefault(name, deepcopy(value))
    return record


def _places(record: Any, key: str) -> list[tuple[Record, str]]:
    """Each mapping that a dotted key leads to, with the key's last part. The reader reports a group that is damaged."""
    if isinstance(record, list):
        return [place for entry in record for place in _places(entry, key)]
    if not isinstance(record, dict):
        return []
    group, _, rest = key.partition(".")
    return _places(record.get(group), rest) if rest else [(record, key)]
