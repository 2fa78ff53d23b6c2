import importlib
import pkgutil
import subprocess
import sys
import tomllib

import layouts
import pytest

from infra import commands


@pytest.fixture
def unireco(monkeypatch, capsys):
    """Run the installed command's entry point. Returns its exit code and all that it printed."""
    scripts = tomllib.loads((layouts.REPOSITORY / "pyproject.toml").read_text())["project"]["scripts"]
    monkeypatch.setattr(commands, "_typed_program", False)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["unireco", *map(str, words)])
        try:
            code = pkgutil.resolve_name(scripts["unireco"])() or 0
        except SystemExit as exit:
            code = exit.code
        return code, "".join(capsys.readouterr())

    return run


def test_every_module_that_runs_as_a_command_is_listed():
    files = [
        file
        for package in ("infra", "pipeline", "trainer", "tune")
        for file in (layouts.REPOSITORY / package).glob("*.py")
    ]
    runnable = {f"{file.parent.name}.{file.stem}" for file in files if "cli.run(main)" in file.read_text()}
    assert runnable == {command.module for command in commands.COMMANDS.values()}
    assert all(callable(importlib.import_module(module).main) for module in runnable)


def test_help_lists_the_commands_and_imports_no_library():
    script = "import sys; a = set(sys.modules); import infra.commands as c; c.main(); print(*set(sys.modules) - a)"
    output = subprocess.check_output([sys.executable, "-c", script, "--help"], cwd=layouts.REPOSITORY, text=True)
    *lines, loaded = output.splitlines()
    assert [line.split()[0] for line in lines if line.startswith("  ")] == list(commands.COMMANDS)
    assert {name.partition(".")[0] for name in loaded.split()} - sys.stdlib_module_names == {"infra"}


@pytest.mark.parametrize("name", [name for name in commands.COMMANDS if name != "ui"])
def test_a_mistake_points_to_the_help_of_the_form_that_was_typed(unireco, name):
    code, output = unireco(name, "--no_such_flag")
    assert code == 2 and f"See `unireco {name} --help`" in output


def test_a_command_runs_and_its_hints_name_the_form_that_was_typed(unireco, tmp_path):
    assert commands.spelled("pipeline.check", "a b") == "python -m pipeline.check 'a b'"
    code, output = unireco("shard", "folder", layouts.folder(tmp_path / "raw"), tmp_path / "my set", "--local")
    assert code == 0 and f"unireco check '{tmp_path}/my set'" in output and "python -m" not in output


def test_an_unknown_command_gets_the_nearest(unireco):
    assert unireco("trian") == (2, "error: Unknown command 'trian'. Did you mean train?\n")


def test_a_plug_in_in_the_working_folder_is_found(unireco, tmp_path, monkeypatch):
    (tmp_path / "beside_me.py").touch()
    monkeypatch.chdir(tmp_path)
    unireco("check")
    assert importlib.util.find_spec("beside_me")
