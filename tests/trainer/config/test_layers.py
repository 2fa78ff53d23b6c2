"""Which layer decides a key."""

import pytest

from trainer import losses
from trainer.config import Config, Layers
from trainer.config.flags import config_from
from tune.study.flags import read_arms

ORDER = ("defaults", "model", "recipe", "stored", "asked", "fixed")


@pytest.mark.parametrize("top", range(len(ORDER)), ids=ORDER)
def test_each_layer_wins_over_those_before_it(top):
    layers = {name: {"seed": place + 1} for place, name in enumerate(ORDER[: top + 1])}
    assert Config.of_layers(Layers(**layers | {"asked": (layers.get("asked", {}),)})).seed == top + 1


def test_an_argument_that_equals_its_default_still_wins():
    def seed(config):
        return Config.of_layers(config.layers.resuming({"seed": 3})).seed

    assert (seed(Config()), seed(Config(seed=0)), seed(Config().changed({"seed": 0}))) == (3, 0, 0)


def test_an_option_survives_a_loss_that_is_itself_replaced():
    layers = Layers(model={"loss.name": "unicl", "loss.tau": 0.02}, recipe={"loss.name": "reco", "loss.lam": 0.3})
    assert layers.changed({"loss.name": "infonce"}).merged() == {"loss.name": "infonce", "loss.tau": 0.02}


def test_another_encoder_drops_the_options_of_the_old_one():
    config = Config(model={"image": "vit_tiny_patch16_224", "image_options": {"depth": 2}})
    assert config.changed({"model.image_options.mlp_ratio": 2}).model.image_options == {"depth": 2, "mlp_ratio": 2}
    assert config.changed({"model.image": "resnet18"}).model.image_options == {}


def test_a_change_in_another_working_folder_keeps_the_paths(tmp_path, monkeypatch):
    (tmp_path / "bert").mkdir()
    monkeypatch.chdir(tmp_path)
    config = config_from("align", {"data": ["photos"], "model.text": "bert"})
    monkeypatch.chdir(tmp_path / "bert")
    assert config.changed({"seed": 0}) == config


def test_code_that_only_a_stored_run_names_is_not_imported():
    stored = {"loss.name": "theirs:Loss", "loss.options.a": 1, "model.image": "theirs:Tower", "seed": 3}
    assert Layers().resuming(stored).merged() == {"seed": 3}
    trusting = Layers().changed({"loss.name": "theirs:Loss", "model.image": "theirs:Tower"})
    assert trusting.resuming(stored).merged() == stored


@pytest.mark.parametrize("recipe", ["align", "mimic-reco", "mimic-infonce"])
def test_compare_gives_each_loss_the_options_that_train_does(recipe):
    keys = {"data": ["photos"], "model.init": None}
    arms = read_arms(keys | {"config": recipe, "losses": list(losses.LOSSES)}, {}, files=True)
    for arm in arms:
        assert arm.config.loss.resolved() == config_from(recipe, keys | {"loss.name": arm.name}).loss.resolved()


def test_a_loss_with_an_option_of_its_own_needs_only_to_be_listed(monkeypatch):
    class Margin(losses.ReCo):
        def __init__(self, lam=0.6, margin=0.1):
            super().__init__(lam)

    monkeypatch.setitem(losses.LOSSES, "margin", Margin)
    config = config_from(None, {"loss.lam": 0.3}).changed({"loss.name": "margin", "loss.options.margin": 0.2})
    assert config.to_dict()["loss"] == {"name": "margin", "lam": 0.3, "options": {"margin": 0.2}}
    assert Config.of(config.to_dict()) == config
    assert config.changed({"loss.name": "reco"}).loss.options == {}
