"""The model of a sweep that names none: the start of `auto` whose frozen heads score best."""

from collections.abc import Mapping
from typing import Any

from trainer.auto.screening import best_start
from trainer.config import Config
from trainer.config.layers import Keys
from trainer.data.pinned import PinnedDataSets
from tune.study.folder import stored_studies

START = "start"  # the name of its keys, as a recipe and among the settings in study.json
LENGTHS = ("steps", "epochs", "max_minutes")  # which are for the sweep's own trials


def start_for(given: Mapping[str, Any]) -> Keys:
    """The keys of the start, for a sweep with these training keys. An earlier sweep's choice is taken again."""
    config = Config().changed({key: value for key, value in given.items() if key not in LENGTHS})
    if config.out:
        earlier = list(stored_studies("sweep", config.out).values())
    else:
        data = [PinnedDataSets().open(entry.path).fingerprint for entry in config.data]
        earlier = [
            record
            for record in stored_studies("sweep").values()
            if START in record["settings"] and set(data) <= set(record["data"]) and not config.starts
        ]
    return earlier[0]["settings"].get(START, {}) if earlier else best_start(config)
