"""What must be true of a run after any failure."""

import json

import torch

from infra.storage import Location
from trainer.model.tensors import read_tensors


def losses(run):
    lines = map(json.loads, (Location(run) / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss"]) for line in lines]


def assert_same_run(run, unbroken):
    """The same final weights, to the bit, and each step in the log once."""
    weights = [read_tensors(Location(each) / "model/model.safetensors") for each in (run, unbroken)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert losses(run) == losses(unbroken)


def in_mlflow(client, run):
    identity = (Location(run) / "run.json").read_json()["id"]
    experiment = client.get_experiment_by_name("unireco")
    return client.search_runs([experiment.experiment_id], f"tags.`unireco.id` = '{identity}'") if experiment else []


def assert_mirrored(client, run):
    (found,) = in_mlflow(client, run)
    history = client.get_metric_history(found.info.run_id, "loss")
    assert sorted((metric.step, metric.value) for metric in history) == losses(run)
    assert found.info.status == "FINISHED"
    assert "results.json" in {file.path for file in client.list_artifacts(found.info.run_id)}
    assert found.inputs.dataset_inputs
