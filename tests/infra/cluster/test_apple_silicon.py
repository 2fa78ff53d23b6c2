"""The choice of device on a Mac, as Ray's own detection and torch report it. Nothing is computed on its GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# Python runs this in each process, Ray's too. Ray asks `platform` and then the program system_profiler.
SITECUSTOMIZE = """
import sys
from importlib.machinery import PathFinder
from types import SimpleNamespace

MAC = SimpleNamespace(system=lambda: "Darwin", machine=lambda: "arm64")
CHANGES = {
    "ray._private.accelerators.apple_gpu": {"platform": MAC},
    "torch.backends.mps": {"is_available": lambda: True},
}

class Hook:
    def find_spec(name, path=None, target=None):
        if name in CHANGES:
            spec = PathFinder.find_spec(name, path)
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), vars(module).update(CHANGES[name]))
            return spec

sys.meta_path.insert(0, Hook)
"""
PROGRAM = """
import sys
import torch
from infra.cluster import make_executor
from infra.devices import choose_device
from infra.storage import Location

class Task:
    scratch, stop_file, collective_errors = Location(sys.argv[1]) / "scratch", Location(sys.argv[1]) / "stop", ()
    follow = has_started = lambda self: True

    def run(self, device, should_stop):
        return device.type

for local, gpus in eval(sys.argv[2]):
    executor = make_executor(local, gpus_per_worker=gpus)
    executor.check()
    if sys.argv[3] == "False":  # the calls that a worker's device comes from, with no Ray started
        print((allocation := executor.allocate()).gpus, choose_device(allocation.gpus).type)
        continue
    with executor.start() as allocation:
        print(allocation.gpus, executor.run_workers(Task(), allocation, lambda: False))
"""


@pytest.fixture
def on_a_mac(tmp_path):
    """Given pairs of `local` and `gpus_per_worker`, it returns the GPUs and the device of a worker for each."""
    pytest.importorskip("ray._private.accelerators.apple_gpu", reason="this Ray does not count Apple's GPU")
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (profiler := tmp_path / "system_profiler").write_text("#!/bin/sh\necho 'Chip: Apple M2'\necho 'Metal Support: 3'\n")
    profiler.chmod(0o755)
    variables = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{tmp_path}{os.pathsep}{Path(__file__).parents[3]}",
        "CUDA_VISIBLE_DEVICES": "",
    }

    def run(*asked, start):
        command = [sys.executable, "-c", PROGRAM, tmp_path, repr(asked), str(start)]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return [line for line in result.stdout.splitlines() if line.endswith(("mps", "cpu"))]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("start", [False, pytest.param(True, marks=[pytest.mark.ray, pytest.mark.thorough])])
def test_the_gpu_that_ray_counts_is_mps(on_a_mac, start):
    assert on_a_mac((False, None), (True, None), (True, 0), start=start) == ["1 mps", "1 mps", "0 cpu"]
