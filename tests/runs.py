"""What tests ask of a run, and do to it."""

import json
import os
import signal
import time

import torch
from safetensors.torch import load_file

from infra.tracking import mirror
from infra.tracking.store import Store
from trainer.launch.driver import run_job
from trainer.launch.job import Job

PACE = ("samples_per_second", "data_wait")


def log(run):
    """The lines of metrics.jsonl, less what depends on the clock."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name not in PACE} for line in lines]


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(weights(one), weights(other), atol=tolerance, rtol=0)


def in_mlflow(run):
    """A client, and the MLflow runs that mirror this folder."""
    client, experiment = Store.from_environment().open()
    identity = json.loads((run / "run.json").read_text())["id"]
    return client, client.search_runs([experiment], f"tags.`{mirror.ID_TAG}` = '{identity}'")


def die_at_step_7(config, environment):
    """Train in a child process, and kill it."""
    os.environ.update(environment)
    mirror.SECONDS_BETWEEN_PASSES = 0.05

    def on_line(line):
        # By now MLflow has steps that the checkpoint lacks, and that the next attempt will make again.
        while line["step"] == 7:
            if any(run.data.metrics.get("step") == 7 for run in in_mlflow(job.run.location.path)[1]):
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.05)

    job = Job(config)
    run_job(job, track=True, on_line=on_line)
