"""No flag, key, name or argument of the release is lost. Optional ones may be added."""

import json
import re

import pytest
from release import surface
from release.commands import FIXTURES

from trainer import run

RELEASE = json.loads((FIXTURES / "surface.json").read_text())
RENAMED = {"--views": "--view_position", "--tables": "--table_folder"}  # CHANGELOG.md has the upgrade step
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.mark.parametrize("command", RELEASE["commands"])
def test_a_command_keeps_its_flags_with_their_choices(command):
    renamed = RENAMED if command.endswith(("chexpert", "mimic-cxr", "open-i")) else {}
    flags = RELEASE["commands"][command]
    was = {renamed.get(name, name): flag for name, flag in flags.items() if name not in ("SOURCE", "TASK")}
    now = surface.help_entries(command, "--help_all")
    assert [name for name in was if name not in now] == []
    assert [name for name in now if name.isupper()] == [name for name in was if name.isupper()]
    for name, flag in was.items():
        assert set(flag.get("choices", [])) <= set(re.findall(r"[\w-]+", now[name])), name


def test_a_recipe_is_still_offered_or_says_what_replaces_it():
    offered = re.findall(r"[\w-]+", surface.help_entries("trainer.run")["--config"])
    for name in set(RELEASE["recipes"]) - set(offered):
        with pytest.raises(ValueError, match=f"The recipe {name} is retired. .*--config"):
            run.main(["--config", name, "--data", "photos"])


@pytest.mark.parametrize("loss", RELEASE["config"])
def test_no_config_key_is_lost(loss):
    assert RELEASE["config"][loss].keys() <= surface.config_defaults(loss).keys()


def test_every_call_that_worked_still_binds():
    callables = surface.callables(FIXTURES, RELEASE["config"])
    assert [name for name in RELEASE["signatures"] if name not in callables] == []
    for name, was in RELEASE["signatures"].items():
        now = surface.signature(callables[name])
        in_order, still = ([key for key, each in own.items() if each["kind"] in POSITIONAL] for own in (was, now))
        assert still[: len(in_order)] == in_order, name
        for key, each in was.items():
            if each["kind"].startswith("VAR_"):
                assert each["kind"] in [other["kind"] for other in now.values()], name
            else:
                assert key in now and now[key]["kind"] in (each["kind"], "POSITIONAL_OR_KEYWORD"), (name, key)
                assert "default" not in each or "default" in now[key], (name, key)
        added = [each for key, each in now.items() if key not in was]
        assert all("default" in each or each["kind"].startswith("VAR_") for each in added), name


def test_data_sets_and_samples_keep_their_attributes():
    for kind, names in surface.attributes(FIXTURES).items():
        assert set(RELEASE["attributes"][kind]) <= set(names)
