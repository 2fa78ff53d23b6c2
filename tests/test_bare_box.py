"""`make gpu` works on a machine that has only the packages of `bare_box`. No time is asserted."""

import json
import re
import subprocess

import bare_box
import pytest

from benchmarks import gpu

# One process, since importing is most of the cost.
SCRIPT = """
import importlib, importlib.util, json, sys, pytest
from benchmarks import gpu
from trainer import Config, train

assert not any(map(importlib.util.find_spec, ["ray", "mlflow", "matplotlib", "webdataset", "open_clip"]))
for commands in gpu.ON_GPU.values():
    for command in commands:
        importlib.import_module(command.split()[0])
importlib.import_module("benchmarks.plain_loop")
print("steps:", train(Config(**json.loads(sys.argv[1])))["steps"])
sys.exit(pytest.main(["-q", "-m", "gpu", "-k", "resumed_run_follows", *gpu.gpu_test_files()]))
"""


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    return bare_box.make(tmp_path_factory.mktemp("bare"))


@pytest.mark.slow
def test_every_part_loads_and_a_run_trains(bare_python, tiny_config, tmp_path):
    config = json.dumps(tiny_config(out=tmp_path / "run").to_dict())
    done = subprocess.run([bare_python, "-c", SCRIPT, config], cwd=gpu.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "steps: 6" in done.stdout
    assert "1 passed" in done.stdout


@pytest.mark.thorough
def test_the_rehearsal_gives_the_headline_its_baseline_and_the_passed_tests(bare_python, tmp_path):
    command = [bare_python, "-m", "benchmarks.gpu", "--out", tmp_path]
    done = subprocess.run(command, cwd=gpu.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(
        r"Headline: .* minutes with unireco.* with the plain loop", (tmp_path / "headline.txt").read_text()
    )
    assert "aten::" in (tmp_path / "profile.txt").read_text()
    assert re.search(r"tests: done\. [1-9]\d+ passed, 0 failed", done.stdout)


def test_a_part_that_runs_out_of_time_keeps_what_it_had_written(tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text("import time\nprint('Headline: so far')\ntime.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setitem(gpu.ON_GPU, "headline", ["stuck", "never_started"])
    assert gpu.run_part("headline", True, 2 / 60, tmp_path / "headline.txt") == ("out of time", "so far")
