from contextlib import nullcontext

import pytest
import yaml

from infra.errors import UserError
from trainer import Config
from trainer.config import flatten
from trainer.config.flags import config_from, recipes
from trainer.launch import demo
from trainer.losses import LOSSES


@pytest.fixture
def from_file(tmp_path):
    def read(text, **changes):
        (tmp_path / "run.yaml").write_bytes(text.encode())
        return config_from(str(tmp_path / "run.yaml"), changes)

    return read


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_opens_with_its_command_and_survives_a_round_trip(name, from_file):
    config = config_from(name, {"data": ["photos"]})
    assert "unireco train" in "".join(line for line in recipes()[name].splitlines() if line.startswith("#"))
    assert from_file(yaml.safe_dump(config.to_dict())).to_dict() == config.to_dict()


def test_nothing_given_is_the_demo():
    assert demo.is_used(config_from(None, {}))
    assert config_from(None, {"data": ["photos"]}) == Config(data=["photos"])


@pytest.mark.parametrize(
    "text",
    [
        "optim:\n  lr: 0.0003\nsteps: 5\n",
        "\ufeffoptim:\r\n  lr: 3e-4\r\nsteps: 5\r\n",
        "---\n# mine\noptim.lr: '3e-4'\nloss:\n\nsteps: 5",
        '{"optim": {"lr": 3E-4}, "steps": 5}',
    ],
)
def test_a_file_is_read_however_it_was_saved(from_file, text):
    assert from_file(text) == Config(steps=5, optim={"lr": 3e-4})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  rl: 1", "optim.rl.*optim.lr"),
        ("steps: 5\nsteps: 6", "given twice"),
        ("steps: many", "steps"),
        ("steps: 2.5", "steps"),
        ("steps: 5\nepochs: 2", "one of them"),
        ("optim: {lr: .nan}", "optim.lr must be"),
        ("optim: {lr: '0,1'}", "optim.lr"),
        ("model: {head: deep}", "mlp.*linear|linear.*mlp"),
        ("loss: {name: reco, tau: 0.1}", "tau"),
        ("data: [{name: x}]", "needs a path"),
        ("data: [a/set, b/set]", "Two data sets"),
        ("- steps", "mapping"),
        ("steps: [", "not valid YAML"),
        ("# " + "x" * 2**20, "no config"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_names_the_cause(from_file, text, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        from_file(text)


@pytest.mark.parametrize("key", flatten(Config().to_dict()))
def test_an_empty_value_is_refused_by_name_unless_the_key_can_be_unset(from_file, key):
    can_be_unset = flatten(Config().to_dict())[key] is None or key in ("loss.reference_batch", "optim.clip")
    with nullcontext() if can_be_unset else pytest.raises(UserError, match=f"{key} is empty"):
        assert flatten(from_file(f"{key}:").to_dict())[key] is None


def test_flags_win_and_steps_replace_epochs(from_file):
    config = from_file("epochs: 2\nseed: 1\nbatch_size: 8", steps=7, seed=3)
    assert (config.steps, config.epochs, config.seed, config.batch_size) == (7, None, 3, 8)


@pytest.mark.parametrize("name", LOSSES)
def test_changing_the_loss_keeps_only_the_options_that_it_has(name):
    taus = {"infonce": 0.07, "unicl": 0.07, "sigmoid": 0.1}
    loss = Config(loss={"name": "reco", "lam": 0.2}).changed({"loss.name": name}).loss.resolved()
    assert (loss.get("lam"), loss.get("tau")) == ((None, taus[name]) if name in taus else (0.2, None))


def test_paths_are_made_absolute_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bert").mkdir()
    config = Config(data="photos", model={"text": "bert"})
    assert (config.data[0].path, config.model.text) == (str(tmp_path / "photos"), str(tmp_path / "bert"))
