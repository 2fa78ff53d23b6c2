"""What a run with no recipe takes for the keys that are left open."""

import pytest

from infra.flags import flags_of
from infra.parser import flag_help
from trainer import Config
from trainer.config import flatten
from trainer.config.flags import config_from
from trainer.model.best_keys import best_keys
from trainer.model.run_keys import with_model_keys

FROZEN = {"model.freeze": "both", "model.head_init": "cca", "inputs.augment": "none"}


def test_with_no_model_named_it_is_align():
    keys = {"data": ["photos"], "steps": 9}
    align = with_model_keys(config_from("align", keys))[0]
    assert with_model_keys(config_from(None, keys))[0] == with_model_keys(Config(**keys))[0] == align


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, FROZEN | {"inputs.image_size": 224, "loss.name": "sigmoid"}),
        ({"loss.lam": 0.2}, FROZEN | {"loss.name": "reco"}),
        ({"model.head": "mlp"}, {"model.freeze": "both", "model.head_init": "random", "optim.head_lr": 2e-3}),
        (
            {"model.freeze": "text"},
            {"model.frozen_image_layers": 0, "model.head_init": "random", "optim.head_lr": 2e-3},
        ),
        ({"model.frozen_image_layers": 3}, {"model.freeze": "none", "model.frozen_text_layers": 0}),
        ({"optim.lr": 3e-4}, {"model.freeze": "none", "optim.head_lr": None}),
        ({"model.pretrained": False}, {"model.freeze": "none", "inputs.augment": "crop", "loss.name": "reco"}),
    ],
)
def test_named_encoders_stay_frozen_unless_a_key_asks_that_they_train(keys, expected, text_encoder):
    config = Config(model={"image": "resnet50", "text": str(text_encoder)}).changed(keys)
    assert expected.items() <= flatten(with_model_keys(config)[0].to_dict()).items()


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({}, (1e-5, None)),
        ({"model.lora": 8}, (1e-3, 1e-4)),
        ({"model.freeze": "both"}, (1e-4, 1e-4)),
        ({"model.lora": 8, "optim.lr": 0.01}, (0.01, None)),
    ],
)
def test_a_model_to_start_from_gets_the_rates_for_what_trains(keys, rates, siglip):
    config = with_model_keys(Config(model={"init": str(siglip)}).changed(keys))[0]
    assert (config.optim.lr, config.optim.head_lr, config.loss.name) == (*rates, "unicl")


@pytest.mark.parametrize("keys", [{}, {"model.freeze": "both"}, {"model.freeze": "text"}, {"model.lora": 4}])
@pytest.mark.parametrize("init", [None, "a-model"])
def test_the_help_names_each_default_that_a_run_takes(init, keys):
    flags = {flag.name: flag_help(flag) for flag in flags_of(Config)}
    for key, value in best_keys(config_from(None, keys | {"data": ["photos"], "model.init": init})).items():
        assert str(value).removesuffix(".0") in flags[key].split("Default:")[-1], key
