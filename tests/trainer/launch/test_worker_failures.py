"""On Ray, only a lost worker is restarted. tests/cluster loses some."""

import os
from pathlib import Path

import pytest
import torch

from infra import cluster
from infra.errors import Failure, UserError
from trainer.launch.driver import run_job
from trainer.launch.job import Job

pytestmark = pytest.mark.ray

BUGGY_LOSS = """
import psutil
import torch

class Buggy(torch.nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, image, text, labels=None):
        if torch.distributed.is_initialized():
            with open(self.calls + ".listening", "a") as file:
                print(*(each.laddr.ip for each in psutil.Process().net_connections() if not each.raddr), file=file)
            torch.distributed.barrier()
        if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
            with open(self.calls, "a") as file:
                file.write("x")
            return {}["no such key"]
        return (image * text).mean()
"""


@pytest.fixture(scope="module", autouse=True)
def ray_that_counts_a_gpu(tmp_path_factory):
    plugins = tmp_path_factory.mktemp("plugins")
    (plugins / "buggy_loss.py").write_text(BUGGY_LOSS)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(plugins)  # the workers must find a plug-in in the user's working folder
        patch.syspath_prepend(plugins)  # as `python -m` does
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
        with cluster.connect():
            yield


def test_two_workers_listen_only_on_loopback_and_a_bug_in_one_ends_the_run(tiny_config, tmp_path, capsys):
    loss = {"loss.name": "buggy_loss:Buggy", "loss.options": {"calls": str(tmp_path / "calls")}}
    job = Job(tiny_config(loss, local=False, workers=2, gpus_per_worker=0, out=tmp_path / "run"))
    with pytest.raises(Failure, match=r"(?s)buggy_loss\.py.*KeyError: 'no such key'"):
        run_job(job, track=False)
    assert (tmp_path / "calls").read_text() == "x"
    assert "worker was lost" not in capsys.readouterr().out
    assert {each.removeprefix("::ffff:") for each in (tmp_path / "calls.listening").read_text().split()} == {
        "127.0.0.1"
    }


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU that torch can use")
def test_a_gpu_that_ray_counts_and_torch_cannot_use_is_an_error_with_the_cure(tiny_config, tmp_path):
    with pytest.raises(UserError, match=r"docs/install\.md"):
        run_job(Job(tiny_config(local=False, out=tmp_path / "run")), track=False)
