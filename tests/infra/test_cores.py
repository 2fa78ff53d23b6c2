import os

import pytest
import torch

from infra import cores
from trainer.data.loader import default_loaders


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 6),
        ({"cpu.max": "max 100000\n"}, 6),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "6400000 100000\n"}, 6),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_cores_and_loaders_follow_the_affinity_and_the_container_s_limit(files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)), raising=False)
    assert cores.usable_cores() == expected
    assert default_loaders(torch.device("cuda")) == expected - 1


def test_memory_follows_the_container_s_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "CGROUP", tmp_path)
    machine = cores.usable_memory()
    for limit, expected in (("max", machine), (2 * machine, machine), (2**20, 2**20)):
        (tmp_path / "memory.max").write_text(f"{limit}\n")
        assert cores.usable_memory() == expected
