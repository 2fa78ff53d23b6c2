"""Who decides a run's keys: the user, or the model that it starts from."""

import pickle
import shutil
from dataclasses import FrozenInstanceError, replace

import pytest
import runs
import yaml

from infra.errors import Stopped, UserError
from infra.storage import Location
from trainer import Config, train
from trainer.config import InputsConfig, flatten
from trainer.config.flags import config_from
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from trainer.model.architecture import Defaults
from trainer.model.build import open_model
from trainer.model.folder import save_model
from trainer.model.run_keys import with_model_keys
from tune import sweep_lambda
from tune.study import commands

KEYS = ("inputs.image_size", "inputs.resize", "inputs.max_tokens", "model.frozen_image_layers", "loss.tau", "loss.bias")


def warnings_of(config, dicom=None):
    return with_model_keys(config, dicom)[1]


def settled(config):
    keys = flatten(with_model_keys(config)[0].to_dict())
    return [keys.get(key) for key in KEYS]


@pytest.fixture
def flags(captioned):
    return lambda changes, recipe=None: config_from(recipe, {"data": [str(captioned)]} | changes)


def test_a_siglip_brings_its_keys_unless_a_flag_or_a_named_recipe_sets_them(flags, siglip):
    init = {"model.init": str(siglip), "loss.name": "sigmoid"}
    assert settled(flags(init)) == [32, "squash", 12, 0, 0.008, -12]
    assert not warnings_of(flags(init))
    # As given, also where that is the default.
    assert settled(flags(init | {"inputs.resize": "crop", "loss.tau": 0.1})) == [32, "crop", 12, 0, 0.1, -12]
    assert settled(flags(init | {"loss.tau": 0.008}, "align")) == [154, "squash", 12, 0, 0.008, -12]
    assert settled(flags(init | {"loss.name": "unicl"}))[-2:] == [0.01, None]  # its lowest τ


@pytest.mark.parametrize(
    ("tau", "changes", "expected"),
    [
        (0.008, {}, {"name": "unicl", "tau": 0.01}),
        (0.05, {}, {"name": "unicl", "tau": 0.05}),
        (0.05, {"loss.name": "infonce"}, {"name": "infonce", "tau": 0.05}),
        (0.05, {"loss.name": "reco"}, {"name": "reco", "lam": 0.6}),
        (0.05, {"loss.lam": 0.2}, {"name": "reco", "lam": 0.2}),
        (None, {}, {"name": "reco", "lam": 0.6}),
    ],
)
def test_a_model_with_a_temperature_brings_a_loss_that_has_one(tau, changes, expected, flags, trained, tmp_path):
    model = open_model(trained / "model")
    model.defaults = Defaults(tau)
    save_model(model, Location(tmp_path))
    config, warnings = with_model_keys(flags({"model.init": str(tmp_path)} | changes))
    assert expected.items() <= config.loss.resolved().items() and not warnings


def test_a_siglip_trains_with_unicl_from_the_command_line_and_from_python(flags, siglip, captioned):
    for config in (flags({"model.init": str(siglip)}), Config(data=captioned, model={"init": str(siglip)})):
        job = Job(config.changed({"batch_size": 8}))
        assert job.config.loss.name == "unicl" and "-unicl-" in job.run.location.name and not job.warnings


def test_in_python_a_key_is_held_if_it_is_an_argument_or_a_later_change(siglip):
    config = Config(model={"init": str(siglip)}, inputs={"resize": "crop"})
    for copy in (config, config.changed({"seed": 1}), replace(config, seed=1), pickle.loads(pickle.dumps(config))):
        assert settled(copy)[:3] == [32, "crop", 12]
    assert settled(config.changed({"inputs.image_size": 48}))[:3] == [48, "crop", 12]
    with pytest.raises(FrozenInstanceError):
        config.inputs.image_size = 48
    assert settled(replace(config, inputs=InputsConfig(max_tokens=9)))[:3] == [32, "squash", 9]


def test_a_saved_siglip_still_brings_its_keys(flags, siglip, tmp_path):
    save_model(open_model(siglip), Location(tmp_path))
    assert settled(flags({"model.init": str(tmp_path), "loss.name": "sigmoid"})) == [32, "squash", 12, 0, 0.008, -12]


def test_a_transformers_image_tower_brings_only_the_image_s_keys(flags, dinov2):
    config = flags({"model.image": str(dinov2)})
    assert settled(config)[:4] == [32, "crop", 64, 0]


def test_any_model_brings_the_inputs_that_it_was_trained_on(flags, trained):
    config = flags({"model.init": str(trained / "model")})
    assert settled(config)[:4] == [32, "crop", 16, 0] and not warnings_of(config)
    (warning,) = warnings_of(config, "equalize")
    assert "--dicom equalize" in warning


def test_the_log_config_and_mlflow_show_the_model_that_ran(captioned, trained, tmp_path, capsys):
    model, inputs = {"init": str(trained / "model"), "dim": 7}, {"image_size": 32, "max_tokens": 16}
    train(Config(data=[captioned], model=model, inputs=inputs, steps=1, batch_size=8, local=True, out=tmp_path / "run"))
    said = "".join(capsys.readouterr())
    assert "these keys are ignored: model.dim." in said and "test_resnet at 32 px" in said
    stored = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert [stored["model"][key] for key in ("image", "text", "dim")] == ["test_resnet", "bert", 16]
    assert runs.in_mlflow(tmp_path / "run")[1][0].data.params["model.dim"] == "16"
    assert not warnings_of(Config.of(stored))


def test_a_run_carries_on_with_ignored_keys_stored_and_without_its_first_model(flags, siglip, tmp_path):
    init = shutil.copytree(siglip, tmp_path / "init")
    keys = {"model.init": str(init), "loss.name": "sigmoid", "steps": 3, "batch_size": 8, "local": True}
    config = flags(keys | {"keep": "last", "out": str(tmp_path / "run")})
    with pytest.raises(Stopped):
        run_job(Job(config.changed({"max_minutes": 1e-9})), track=False)
    file = tmp_path / "run" / "config.yaml"
    stored = yaml.safe_load(file.read_text())
    stored["model"] |= {"image": "resnet18.a1_in1k", "dim": 512}  # as format 1's first runs have them
    file.write_text(yaml.safe_dump(stored))
    assert Job(config).config.model.dim == 512
    shutil.rmtree(init)
    assert run_job(Job(config), track=False)["steps"] == 3
    learned, last = open_model(tmp_path / "run" / "model").defaults, runs.log(tmp_path / "run")[-1]
    assert (learned.tau, learned.bias) == (last["tau"], last["bias"]) != (0.008, -12)


def test_a_folder_s_own_code_is_not_trusted_by_being_shown(flags, trained, tmp_path):
    model = open_model(trained / "model")
    image = replace(model.architecture.image, library="python", name="own:Tower")
    model.architecture = replace(model.architecture, image=image)
    save_model(model, Location(tmp_path))
    with pytest.raises(UserError, match="needs to import own:Tower"):
        Job(flags({"model.init": str(tmp_path), "batch_size": 8}))


def test_a_sweep_refuses_an_ignored_key_and_takes_the_brought_ones(captioned, siglip, monkeypatch):
    monkeypatch.setattr(commands, "sweep", lambda plan: plan)
    words = ["--data", str(captioned), "--model.init", str(siglip), "--losses", "sigmoid", "--vary"]
    with pytest.raises(UserError, match=r"model\.init decides model\.dim"):
        sweep_lambda.main([*words, "model.dim", "8", "16"])
    for config in sweep_lambda.main([*words, "model.lora", "0", "2"]).configs:
        assert (config.inputs.image_size, config.loss.bias) == (32, -12)
