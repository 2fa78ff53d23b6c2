import importlib
import pkgutil
import re
import shlex
import subprocess
import sys
import tomllib
from collections import defaultdict

import layouts
import pytest
from release.documented import DOCUMENTED, REMOVED, UPGRADE_STEPS

import pipeline
import trainer
import unireco
from infra.errors import UserError
from pipeline.sources import SOURCES
from trainer.config import flags
from trainer.evaluation.tasks import TASKS
from unireco.cli import COMMANDS, command

# Every command that takes flags of ours, with each of its sources and tasks.
LINES = [
    *(name for name in COMMANDS if name not in ("shard", "evaluate", "ui")),
    *(f"shard {source}" for source in SOURCES),
    *(f"evaluate {task}" for task in TASKS),
]
PACKAGES = ("infra", "pipeline", "trainer", "tune")


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the installed command's entry point. Returns its exit code and all that it printed."""
    scripts = tomllib.loads((layouts.REPOSITORY / "pyproject.toml").read_text())["project"]["scripts"]
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "1000")

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["unireco", *map(str, words)])
        with pytest.raises(SystemExit) as exit:
            pkgutil.resolve_name(scripts["unireco"])()
        return exit.value.code, "".join(capsys.readouterr())

    return call


def shown_flags(page):
    """Each flag of a help page, with the name of its value."""
    return dict(re.findall(r"^  (--(?!help)[\w.]+) ?(\S*)", page, re.MULTILINE))


def parse(line):
    words = shlex.split(line)
    names = {entry.module: name for name, entry in COMMANDS.items()} | {"pipeline.check": "check"}  # less --model
    name, *rest = words[1:] if words[0] == "unireco" else [names[words[2]], *words[3:]]
    given = command(name).given(rest)
    return flags.given_keys(given) if name in ("train", "sweep", "compare") else given


def test_every_module_that_runs_as_a_command_is_listed():
    files = [file for package in PACKAGES for file in (layouts.REPOSITORY / package).glob("*.py")]
    runnable = {f"{file.parent.name}.{file.stem}" for file in files if "cli.run(main)" in file.read_text()}
    # pipeline.check is `unireco check` without --model, which the package pipeline cannot load.
    assert runnable == {entry.module for entry in COMMANDS.values()} | {"pipeline.check"}
    assert [command(name).name for name in COMMANDS] == list(COMMANDS)


def test_every_hint_names_a_command():
    files = [file for package in PACKAGES for file in (layouts.REPOSITORY / package).rglob("*.py")]
    named = {name for file in files for name in re.findall(r"spelled\([\"']([\w.]+)", file.read_text())}
    assert named and named <= set(COMMANDS)


def test_the_package_has_every_public_name():
    for package in (pipeline, trainer):
        assert all(getattr(unireco, name) is getattr(package, name) for name in package.__all__)
    assert set(unireco.__all__) >= {*pipeline.__all__, *trainer.__all__}


def test_help_lists_the_commands_and_imports_no_library():
    script = """
import atexit, sys
before = set(sys.modules)
atexit.register(lambda: print(*set(sys.modules) - before))
from unireco.cli import main
main()
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=layouts.REPOSITORY, text=True)
    assert re.findall(r"^    (\w+)", output, re.MULTILINE) == list(COMMANDS)
    loaded = {name.partition(".")[0] for name in output.splitlines()[-1].split()}
    assert loaded - sys.stdlib_module_names == {"infra", "pipeline", "trainer", "unireco"}


def test_no_help_and_no_mistyped_flag_waits_for_a_large_library():
    script = """
import sys
from contextlib import suppress
from infra.errors import UserError
from unireco.cli import dispatch
for line in sys.argv[1:]:
    for flag in ("--help", "--help_all") if line == "ui" else ("--help", "--help_all", "--lcoal"):
        with suppress(SystemExit, UserError):
            dispatch([*line.split(), flag])
    if loaded := {"torch", "transformers", "ray", "mlflow", "scipy", "matplotlib", "pandas"} & set(sys.modules):
        sys.exit(f"`unireco {line} --help` imports {loaded}")
"""
    lines = dict.fromkeys([*COMMANDS, *LINES])
    ended = subprocess.run(
        [sys.executable, "-c", script, *lines], cwd=layouts.REPOSITORY, capture_output=True, text=True
    )
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("line", LINES)
def test_help_is_short_and_the_rest_comes_on_request(run, line):
    (code, short), (_, whole) = run(*line.split(), "--help"), run(*line.split(), "--help_all")
    assert code == 0 and len(shown_flags(short)) <= 14
    assert {"--local", *shown_flags(short)} <= set(shown_flags(whole))
    assert not re.findall(r"^  --\S+ \S+\n(?!   )", whole, re.MULTILINE), "A flag has no line under Args."


def test_a_flag_takes_the_same_kind_of_value_everywhere(run):
    values = defaultdict(set)
    for line in LINES:
        for flag, value in shown_flags(run(*line.split(), "--help_all")[1]).items():
            values[flag].add(value)
    assert {flag for flag, own in values.items() if len(own) > 1} <= {"--out", "--losses"}


@pytest.mark.parametrize("line", LINES)
def test_a_mistake_points_to_the_help(run, line):
    assert run(*line.split(), "--zzz") == (2, f"error: Unknown flag --zzz. See `unireco {line} --help`.\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Unknown command 'trian'. Did you mean train?"),
        ("shard tabel a b", "Unknown source 'tabel'. Did you mean table?"),
        ("evaluate --split val retrieval a b", "Name the task first"),
        ("shard", "Name the source first"),
        ("train --lr 1", "Did you mean --optim.lr"),
        ("train --steps many", "steps takes a whole number, not 'many'."),
        ("export a b", "Give --to."),
        ("shard chexpert a b --views frontal", "Did you mean --view_position?"),
        ("shard mimic-cxr a b --tables c", "Did you mean --table_folder?"),
        ("search a b --maps 3", "Did you mean --top_maps?"),
    ],
)
def test_a_mistake_is_named(run, line, message):
    code, output = run(*line.split())
    assert code == 2 and message in output


def test_a_command_runs_and_its_hints_are_quoted(run, tmp_path):
    code, output = run("shard", "folder", "--local", layouts.folder(tmp_path / "raw"), "--out", tmp_path / "my set")
    assert code == 0 and f"unireco check '{tmp_path}/my set'" in output
    assert run("check", tmp_path / "my set", "--local")[0] == 0


def test_training_flags_are_read_as_a_file_s_keys_are():
    line = (
        "unireco train --data a '{path: b, share: 0.5}' --batch-size 8 --optim.lr 1e-3 --optim.clip null --compile "
        "--model.pretrained false --micro_batch auto --model.image_options '{depth: 2}' --loss.options.bias -5 --out 7"
    )
    assert parse(line) == {
        "data": ["a", {"path": "b", "share": 0.5}],
        "batch_size": 8,
        "optim.lr": 0.001,
        "optim.clip": None,
        "compile": True,
        "model.pretrained": False,
        "micro_batch": "auto",
        "model.image_options": {"depth": 2},
        "loss.options.bias": -5,
        "out": "7",
    }


def test_every_command_that_the_release_documented_parses_or_has_an_upgrade_step():
    changelog = (layouts.REPOSITORY / "CHANGELOG.md").read_text()
    for line in DOCUMENTED:
        if any(flag in line and f"`{flag}` is gone" in changelog for flag in REMOVED):
            continue
        for old, new in UPGRADE_STEPS.items():
            if old in line:
                with pytest.raises(UserError):
                    parse(line)
                assert f"`{new}` for `{old}`" in changelog
                line = line.replace(old, new)
        parse(line)


def test_a_plug_in_in_the_working_folder_is_found(run, tmp_path, monkeypatch):
    (tmp_path / "beside_me.py").touch()
    monkeypatch.chdir(tmp_path)
    run("check")
    assert importlib.util.find_spec("beside_me")
