"""`ray job submit` to a head and a second node, with S3 and MLflow behind them."""

import os
import shutil
import signal
import tempfile
import urllib.error
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import tiny
import yaml
from cluster.checks import assert_mirrored, assert_same_run, in_mlflow
from cluster.nodes import Cluster
from cluster.services import KEY, SECRET, wait_for

from infra.errors import UserError
from infra.storage import Location
from pipeline import DataSet, make_dataset
from trainer import embed
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from tune import sweep_lambda

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1800)]
TWO_TRIALS = ["--losses", "reco", "--lam", 0.3, 0.6]
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.fixture(scope="module")
def ray(s3_relay, with_own_disk):
    """The cluster. The second node has its own, empty, folder `unshared`."""
    with tempfile.TemporaryDirectory(prefix="ray") as name:  # short, since Ray's sockets lie in it
        (unshared := Path(name, "unshared")).mkdir()
        cluster = Cluster(Path(name), with_own_disk(unshared))
        try:
            yield cluster
        finally:
            cluster.kill()


@pytest.fixture
def one_node(ray, s3):
    if not ray.head:
        ray.start_head()
    ray.kill_node()
    wait_for(lambda: ray.size() == 1, ray.head)
    return ray


@pytest.fixture
def two_nodes(ray, s3):
    if not ray.head:
        ray.start_head()
    if not ray.node:
        ray.start_node()
    wait_for(lambda: ray.size() == 2, ray.head, ray.node)
    return ray


@pytest.fixture(scope="module")
def pauses(tmp_path_factory):
    return tmp_path_factory.mktemp("pauses")


@pytest.fixture(scope="module")
def config(tiny_config, pauses):
    """With no dropout or batch norm, one worker that takes a batch in halves does the very sums that two do."""
    changes = {"model.image": "test_vit", "model.image_options.depth": 2, "model.text_options": NO_DROPOUT}
    changes |= {"loss.name": "cluster.pauses:Pausing", "loss.options.folder": str(pauses)}
    return tiny_config(changes, steps=12, checkpoint_every=4, micro_batch=4, cpus_per_worker=1, local=False)


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    job = Job(config.changed({"local": True, "out": tmp_path_factory.mktemp("unbroken")}))
    return run_job(job, track=False)["out"]


@pytest.fixture
def flags(config, bucket, upload, captioned):
    """Both the config and its data are in S3."""
    (bucket / "config.yaml").write_text(yaml.safe_dump(config.changed({"data": [upload(captioned)]}).to_dict()))
    return ["--config", bucket / "config.yaml"]


def succeeded(job):
    assert job.wait() == 0, job.output()
    assert "Traceback" not in job.output()
    return job.output()


def test_a_growing_cluster_a_killed_worker_and_a_killed_node(one_node, flags, pauses, unbroken, mlflow, tmp_path):
    ray, out = one_node, tmp_path / "run"

    def paused_workers(step):
        """Their pids, once both are in this step and the checkpoint before it is whole."""
        wait_for(lambda: len(list((pauses / step).iterdir())) == 2, job)
        wait_for((out / f"checkpoints/step-{int(step) // 4 * 4:08d}/checkpoint.json").exists, job)
        assert all("working_dir_files" in note.read_text() for note in (pauses / step).iterdir())
        return [int(note.name) for note in (pauses / step).iterdir()]

    for step in ("6", "10"):
        (pauses / step).mkdir()
    command = ["trainer.run", *flags, "--out", out, "--workers", 2, "--wait", 600]
    job = ray.submit(*command, checkout=True, MLFLOW_TRACKING_URI=mlflow.uri, HF_HUB_VERBOSITY="error")
    wait_for(lambda: "Waiting up to 600 s for the cluster to grow" in job.output(), job)
    ray.start_node()

    os.kill(paused_workers("6")[0], signal.SIGKILL)
    shutil.rmtree(pauses / "6")

    paused_workers("10")
    ray.kill_node()
    shutil.rmtree(pauses / "10")
    wait_for(lambda: "A node was lost" in job.output(), job)
    ray.start_node()

    log = succeeded(job)
    assert "A worker was lost" in log and f"The run folder {out} is on this node's own disk" in log
    assert_same_run(out, unbroken)
    assert_mirrored(mlflow.client, out)
    stored = [file.read_bytes() for file in out.rglob("*") if file.is_file()]
    everything = b"".join([*stored, log.encode(), repr(in_mlflow(mlflow.client, out)).encode()])
    assert KEY.encode() not in everything and SECRET.encode() not in everything


def test_the_cluster_listens_on_loopback_and_wants_its_token(two_nodes):
    processes = [*two_nodes.head.family(), *two_nodes.node.family()]
    listening = [c for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in {p.pid for p in processes}]
    assert {connection.laddr.ip.removeprefix("::ffff:") for connection in listening} == {"127.0.0.1"}
    with pytest.raises(urllib.error.HTTPError, match=r"40[13]"):
        two_nodes.get("/api/jobs/", token="")


def test_a_path_that_one_node_lacks_fails_the_job_at_launch(two_nodes, flags):
    out = two_nodes.folder / "unshared/run"
    job = two_nodes.submit("trainer.run", *flags, "--out", out)
    assert job.wait() == 1 and "exit code 2" in job.output()
    assert f"1 of the cluster's 2 nodes cannot see {out}. Use a shared mount, or an s3://" in job.output()
    assert "Traceback" not in job.output() and not Location(out).files()


@pytest.fixture
def submit_auto(two_nodes, siglip, text_encoder, upload, captioned, bucket, mlflow, tmp_path):
    """Submits auto with two tiny starts. Its own starts cannot be had, and held keys shorten the race."""
    image = tiny.write_image_encoder(tmp_path / "dinov2", num_hidden_layers=3)
    pair = {"model.image": str(image), "model.text": str(text_encoder), "model.dim": 16, "inputs.image_size": 32}
    (bucket / "pair.yaml").write_text(yaml.safe_dump(pair))
    command = ["trainer.run", "--data", upload(captioned), "--out", bucket / "run"]
    command += ["--starts", siglip, bucket / "pair.yaml", "--loss.name", "infonce", "--optim.head_lr", 1e-3]
    variables = {"MLFLOW_TRACKING_URI": mlflow.uri, "HF_HOME": str(tmp_path / "no-models")}
    return lambda: two_nodes.submit(*command, **variables)


def assert_auto_finished(log, run, mlflow):
    candidates = (run / "race.json").read_json()["candidates"]
    assert {each["kind"] for each in candidates} == {"untrained", "heads", "layers"}
    assert {each["status"] for each in candidates} <= {"complete", "stopped early"}
    best = max(each["score"] for each in candidates if each["status"] == "complete")
    assert (run / "results.json").read_json()["metrics"]["val/score"] == pytest.approx(best)
    verdict = (run / "verdict.json").read_json()
    assert verdict["gain"]["value"] > 0 and "On 12 test samples" in log and (run / "report.html").exists()

    (parent,) = in_mlflow(mlflow.client, run)
    children = mlflow.client.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId='{parent.info.run_id}'")
    assert parent.info.status == "FINISHED" and len(children) == len(candidates)


def test_auto_into_s3_with_no_model_hub(submit_auto, s3, bucket, mlflow):
    log = succeeded(submit_auto())
    assert_auto_finished(log, bucket / "run", mlflow)
    assert "SigLIP 2 base is left out." in log
    assert any("/run/.ray/" in request and "experiment_state" in request for request in s3.requests)  # Ray Tune's file


@pytest.mark.thorough
def test_auto_goes_on_after_it_is_stopped_and_killed(submit_auto, two_nodes, bucket, mlflow):
    def raced():
        candidates = (bucket / "run/race.json").read_json()["candidates"]
        return [each for each in candidates if each["slot"][0] == "race" and each["status"] != "running"]

    def has_raced(more_than):
        with suppress(UserError):  # the file may be replaced while it is read
            return len(raced()) > more_than

    def end_in_the_race(number, after):
        job = submit_auto()
        wait_for(lambda: has_raced(after), job)
        processes = [*two_nodes.head.family(), *two_nodes.node.family()]
        (driver,) = (each for each in processes if each.cmdline()[1:3] == ["-m", "trainer.run"])
        driver.send_signal(number)
        assert job.wait() == 1
        return job.output()

    log = end_in_the_race(signal.SIGTERM, after=0)
    assert f"run the same command with --out {bucket / 'run'}" in log and "exit code 75" in log
    assert "Traceback" not in log
    end_in_the_race(signal.SIGKILL, after=len(raced()))
    before = raced()
    log = succeeded(submit_auto())
    assert "Carrying on after" in log and all(each in raced() for each in before)
    assert_auto_finished(log, bucket / "run", mlflow)


@pytest.mark.thorough
def test_embedding_from_and_to_s3(two_nodes, unbroken, upload, captioned, bucket):
    model, data = upload(Path(unbroken, "model")), upload(captioned)
    succeeded(two_nodes.submit("trainer.embed", model, data, bucket / "there"))
    embed.main([str(model), str(data), str(bucket / "here"), "--local"])
    there, here = (
        pq.read_table((bucket / name).arrow()[1], filesystem=bucket.arrow()[0]) for name in ("there", "here")
    )
    assert there["id"] == here["id"] and len(there) == 72
    np.testing.assert_allclose(there["embedding"].to_pylist(), here["embedding"].to_pylist(), atol=1e-5)


def test_sweeping_into_s3_in_one_process(flags, bucket, mlflow):
    sweep_lambda.main([*map(str, [*TWO_TRIALS, *flags, "--steps", 2, "--out", bucket / "sweep", "--local"])])
    assert_swept(bucket, mlflow)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "command",
    [["tune.sweep_lambda", *TWO_TRIALS], ["tune.compare", "--losses", "reco", "infonce", "--seeds", 1]],
    ids=["sweep_lambda", "compare"],
)
def test_sweeping_into_s3(command, two_nodes, flags, bucket, mlflow):
    succeeded(
        two_nodes.submit(*command, *flags, "--steps", 2, "--out", bucket / "sweep", MLFLOW_TRACKING_URI=mlflow.uri)
    )
    assert_swept(bucket, mlflow)


def assert_swept(bucket, mlflow):
    trials = (bucket / "sweep/trials").children()
    assert len(trials) == 2 and (bucket / "sweep/report.html").exists()
    for trial in trials:
        assert (trial / "results.json").read_json()["steps"] == 2
        assert [found.info.status for found in in_mlflow(mlflow.client, trial)] == ["FINISHED"]


def test_sharding_to_s3_outlives_a_node(two_nodes, s3, bucket, upload, tmp_path):
    raw = tiny.write_folder(tmp_path / "raw", captions=True, classes=True)
    command = ["pipeline.shard", "folder", upload(raw), bucket / "set", "--shard_size", 10]
    s3.stalled = r"PUT .*/shards/.*\.tar"
    job = two_nodes.submit(*command)
    wait_for(lambda: len(set(s3.held)) == 2, job)  # each node has one CPU, so each is now writing a shard
    two_nodes.kill_node()
    s3.stalled = None
    succeeded(job)

    there, here = DataSet(bucket / "set"), make_dataset("folder", raw, tmp_path / "set", local=True, shard_size=10)
    assert there.manifest["shards"] == here.manifest["shards"] and there.fingerprint == here.fingerprint
    assert [there.read(row) for row in range(72)] == [here.read(row) for row in range(72)]


@pytest.mark.thorough
def test_a_head_lost_during_a_checkpoint_and_another_worker_count(two_nodes, flags, unbroken, s3, bucket, mlflow):
    ray, command = two_nodes, ["trainer.run", *flags, "--out", bucket / "run"]
    s3.stalled = "PUT .*step-00000008/training.safetensors"
    job = ray.submit(*command, "--workers", 2)
    wait_for(lambda: s3.held, job)
    assert "mlflow.db is on this node's own disk" in job.output() and "The run folder" not in job.output()
    ray.kill()
    s3.stalled = None

    ray.start_head()
    log = succeeded(ray.submit(*command, "--workers", 1, MLFLOW_TRACKING_URI=mlflow.uri))
    assert "Carrying on from step 4." in log
    assert_same_run(bucket / "run", unbroken)
    assert_mirrored(mlflow.client, bucket / "run")
