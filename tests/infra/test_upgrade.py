from dataclasses import fields

from infra import upgrade
from trainer.config import Config, DataConfig, flatten


def test_a_run_gets_the_old_value_of_each_absent_key_and_keeps_the_others():
    stored = {"data": [{"path": "a"}, {"path": "b", "prompt_share": 0.5}], "model": {"lora": 4}, "inputs": {}}
    config = upgrade.run_config(stored)
    assert [entry["prompt_share"] for entry in config["data"]] == [None, 0.5]
    assert (config["model"]["lora"], config["inputs"]["views"], config["fp32_features"]) == (4, "all", True)
    assert stored["inputs"] == {}


def test_each_old_value_belongs_to_a_training_key():
    keys = {*flatten(Config().to_dict()), *(f"data.{key.name}" for key in fields(DataConfig))}
    assert [key for key in upgrade.TRAINING_KEYS if key not in keys and not key.startswith("loss.")] == []


def test_each_loss_of_a_study_gets_the_old_values():
    settings = {"losses": ["reco", "unicl"], "model.lora of reco": [2, 4], "data of reco": ["0123456789ab"]}
    record = upgrade.study({"format": 1, "settings": settings})
    assert [record["settings"][f"model.lora of {loss}"] for loss in settings["losses"]] == [[2, 4], 0]
    assert record["data"] == ["0123456789ab"]


def test_only_keys_at_their_old_values_are_left_out_of_a_fingerprint():
    blueprint = {"image": {"name": "vit", "grid": 2}, "text": {"grid": None}, "image_hidden": None, "dim": 8}
    assert upgrade.blueprint_to_hash(blueprint) == {"image": {"name": "vit", "grid": 2}, "text": {}, "dim": 8}
