"""One run: begun locally, carried on by two sharded Ray workers, stopped with Ctrl-C, and finished locally."""

import os
import re
import signal
import socketserver
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import runs
import yaml

from infra.errors import Stopped
from trainer import load_model, train
from trainer.launch.driver import run_job
from trainer.launch.job import Job

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def proxy():
    """It hears every HTTP request that is not for this machine, and passes none on."""

    class Listener(socketserver.StreamRequestHandler):
        def handle(self):
            server.heard.append(self.rfile.readline())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Listener) as server:
        server.heard = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def relay(tiny_config, captioned, labelled, proxy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("relay")
    # With no dropout and no batch norm, the division of a batch changes nothing. SGD shows a wrongly scaled gradient.
    changes = {
        "model.image": "test_vit",
        "model.image_options": {"img_size": 32},
        "model.text_options": {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
        "loss.name": "unicl",
        "optim": {"name": "sgd", "clip": None},
    }
    config = tiny_config(changes, data=[captioned, labelled], steps=60, out=folder / "run")
    with pytest.raises(Stopped):
        train(config.changed({"max_minutes": 1e-6}))

    (folder / "tiny.yaml").write_text(yaml.safe_dump(config.to_dict()))
    data = [os.path.relpath(dataset, folder) for dataset in (captioned, labelled)]
    flags = ["--config", "tiny.yaml", "--data", *data, "--out", "run", "--local", "false", "--workers", "2"]
    flags += ["--shard_weights", "true"]
    address = f"http://127.0.0.1:{proxy.server_address[1]}"
    variables = {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1,localhost"}
    variables["PYTHONPATH"] = str(Path(__file__).parents[3])
    driver = subprocess.Popen(
        [sys.executable, "-m", "trainer.run", *flags],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        while driver.poll() is None and (folder / "run" / "metrics.jsonl").read_text().count("\n") < 3:
            time.sleep(0.02)
        os.killpg(driver.pid, signal.SIGINT)  # as a terminal does
        output = driver.communicate(timeout=200)[0]
    finally:
        driver.kill()

    saved = Job(config).saved_step()
    train(config)
    run_job(Job(config.changed({"out": folder / "alone"})), track=False)
    return SimpleNamespace(
        run=folder / "run", alone=folder / "alone", code=driver.returncode, output=output, saved=saved
    )


def test_ctrl_c_saves_and_exits_75_with_no_chatter(relay):
    assert relay.code == 75, relay.output
    assert f"Stopped and saved at step {relay.saved} of 60" in relay.output
    assert relay.saved >= 3
    assert "in 2 Ray workers" in relay.output
    by_the_clock = re.compile(r" so far| left|Waiting for Ray")
    assert len([line for line in relay.output.splitlines() if not by_the_clock.search(line)]) <= 3, relay.output


def test_two_workers_train_as_one_does(relay):
    runs.assert_same_weights(relay.run / "model", relay.alone / "model", tolerance=1e-3)
    losses = [[line["loss"] for line in runs.log(run)] for run in (relay.run, relay.alone)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_a_checkpoint_from_two_ranks_loads_in_one_process(relay):
    assert load_model(relay.run / "checkpoints" / f"step-{relay.saved:08d}").embed_texts(["a red bar"]).shape == (1, 16)


def test_all_three_attempts_are_one_mlflow_run(relay):
    client, [run] = runs.in_mlflow(relay.run)
    assert sorted(m.step for m in client.get_metric_history(run.info.run_id, "loss")) == list(range(1, 61))
    assert (run.info.status, run.data.tags["workers"]) == ("FINISHED", "1")


def test_a_private_ray_contacts_no_other_host(relay, proxy):
    assert proxy.heard == []
