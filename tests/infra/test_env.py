"""What a user's program is left with, and what it loads. Most of this needs a process in which nothing has run yet."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import layouts
import pytest
from pyarrow import fs

from infra import cluster, env, file_systems
from unireco.cli import COMMANDS

READ_AT_IMPORT = {"ray", "mlflow", "huggingface_hub", "transformers", "timm"}


def fresh(script, *arguments):
    """The JSON that a script prints last, in a process that has none of our variables."""
    clean = {name: value for name, value in os.environ.items() if name not in env.DEFAULTS}
    words = [sys.executable, "-c", f"import json, os, sys\n{script}", *map(str, arguments)]
    output = subprocess.check_output(words, env=clean, cwd=layouts.REPOSITORY, text=True)
    return json.loads(output.splitlines()[-1])


@pytest.fixture
def users_process(monkeypatch):
    """This process, as if nobody had called `env.apply`."""
    import mlflow  # noqa: F401 (first, so that it is imported with its telemetry off)
    from huggingface_hub import constants

    monkeypatch.setattr(os, "environ", {name: v for name, v in os.environ.items() if name not in env.DEFAULTS})
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(env, "_holders", 0)
    monkeypatch.setattr(env, "_undo", ExitStack())
    return constants


@pytest.mark.slow
def test_importing_sets_no_variable_and_loads_only_what_is_used():
    script = """
before, seen = dict(os.environ), {}
import infra, pipeline, trainer, tune, unireco
seen["packages"], seen["changed"] = list(sys.modules), dict(os.environ) != before
from trainer import make_loss
make_loss("reco")
seen["make_loss"] = list(sys.modules)
from trainer import load_model
seen["load_model"] = list(sys.modules)
from trainer import *
from pipeline import *
from unireco import *
for module in sys.argv[1:]:
    __import__(module)
print(json.dumps(seen | {"commands": list(sys.modules), "variables": list(os.environ)}))
"""
    seen = fresh(script, *(command.module for command in COMMANDS.values()))
    assert not seen["changed"] and not set(seen["variables"]) & set(env.DEFAULTS)
    assert not set(seen["packages"]) & {"torch", "numpy", "pyarrow"}
    assert not set(seen["make_loss"]) & {"pyarrow", "PIL", "tokenizers", "trainer.model", "trainer.config"}
    assert not set(seen["load_model"]) & {"trainer.launch", "trainer.training", "pipeline.sharding", "ray"}
    # `python -m` imports a command before `cli.run` has set the variables.
    assert not set(seen["commands"]) & READ_AT_IMPORT


def test_blocks_may_overlap_and_the_user_s_own_value_wins(users_process):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "false"
    before, first, second = dict(os.environ), env.applied(), env.applied()
    first.__enter__(), second.__enter__()
    env.set_defaults({"UNIRECO_ANOTHER": "1"})
    first.__exit__(None, None, None)
    assert (os.environ["MLFLOW_DISABLE_TELEMETRY"], os.environ["AWS_EC2_METADATA_DISABLED"]) == ("true", "false")
    second.__exit__(None, None, None)
    assert os.environ == before


def test_train_and_make_dataset_silence_the_libraries_while_they_run(users_process, tiny_config, tmp_path, monkeypatch):
    from infra import console
    from pipeline import make_dataset
    from trainer import train

    seen = []

    def look(*lines):
        seen.append(env.DEFAULTS.items() <= os.environ.items() and users_process.HF_HUB_DISABLE_TELEMETRY)

    monkeypatch.setattr(console, "say", look)
    ours = {name for name in os.environ if name.startswith(("MLFLOW", "RAY", "HF", "AWS"))}
    for call in (
        lambda: make_dataset("folder", layouts.folder(tmp_path / "raw"), tmp_path / "set", local=True),
        lambda: train(tiny_config(out=tmp_path / "run", steps=2)),
    ):
        seen.clear()
        call()
        assert seen and all(seen)
        assert {name for name in os.environ if name.startswith(("MLFLOW", "RAY", "HF", "AWS"))} == ours
        assert not users_process.HF_HUB_DISABLE_TELEMETRY


def test_an_s3_client_is_made_with_the_metadata_address_off_outside_any_call(users_process, monkeypatch):
    monkeypatch.setattr(fs, "S3FileSystem", lambda **_: os.environ.get("AWS_EC2_METADATA_DISABLED"))
    assert file_systems.file_system.__wrapped__("s3", 0) == "true"
    assert "AWS_EC2_METADATA_DISABLED" not in os.environ


@pytest.mark.ray
def test_a_private_ray_s_workers_have_the_variables_and_the_caller_keeps_none(monkeypatch, tmp_path):
    monkeypatch.setenv("UNIRECO_CACHE", str(tmp_path))  # so its token is not that of an earlier Ray in this process
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)
    for name in env.NO_CHATTER:
        monkeypatch.delenv(name)
    monkeypatch.setattr(env, "_holders", 0)
    monkeypatch.setattr(env, "_undo", ExitStack())
    with cluster.connect():
        import ray

        theirs = ray.get(ray.remote(lambda: dict(os.environ)).remote())
    assert env.DEFAULTS.items() <= theirs.items() and theirs["RAY_AUTH_MODE"] == "token"
    assert not {*env.NO_CHATTER, "RAY_AUTH_TOKEN_PATH"} & set(os.environ)
