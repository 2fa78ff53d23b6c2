"""Training on a CUDA device, real or simulated. These tests need no network, Ray or MLflow."""

import json

import numpy as np
import pytest
import torch
from ranks import on_two_ranks
from stepping import PLAIN, assert_same, prepare, raw_step, raw_steps
from torch.testing import assert_close

from infra.errors import Stopped
from trainer import load_model, losses
from trainer.data.augment import AUGMENTATIONS
from trainer.launch.job import Job
from trainer.launch.worker import run_worker
from trainer.losses import LOSSES
from trainer.training.distributed import World

pytestmark = pytest.mark.usefixtures("cuda")

# One layer each, to keep compiling short.
SHALLOW = PLAIN | {"model.image_options.depth": 1, "model.text_options.num_hidden_layers": 1}
DROPOUT = {"model.text_options.hidden_dropout_prob": 0.3, "model.text_options.attention_probs_dropout_prob": 0.3}


def run(config, should_stop=lambda: False):
    """Train on the GPU, and return the logged losses."""
    job = Job(config)
    job.run.begin(job.config, job.fingerprints, job.samples)
    run_worker(job, torch.device("cuda"), World(), should_stop)
    return [json.loads(line)["loss"] for line in job.run.log_file.read_bytes().splitlines()]


@pytest.mark.parametrize("name", LOSSES)
def test_tiles_and_parts_on_a_gpu_give_the_cpus_gradient(name, tiny_config, monkeypatch):
    config = tiny_config(PLAIN | {"loss.name": name})
    on_cpu = raw_step(*prepare(config))
    monkeypatch.setattr(losses, "TILE_ENTRIES", 24)
    assert_same(raw_step(*prepare(config.changed({"micro_batch": 3}), device="cuda")), on_cpu, 1e-3)


@pytest.mark.parametrize("channels", [1, 3])
def test_convirt_pictures_are_the_cpus(channels):
    convirt, rng = AUGMENTATIONS["convirt"], np.random.default_rng(0)
    pixels = torch.tensor(rng.integers(0, 256, (16, 224, 224, channels), np.uint8)).permute(0, 3, 1, 2)
    draws = torch.tensor(convirt.draw(rng, 16))
    assert_close(convirt.finish(pixels.cuda(), draws.cuda()).cpu(), convirt.finish(pixels, draws), atol=0.1, rtol=0)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("name", ["unicl", "unireco"])
def test_a_step_never_waits_for_the_device(name, precision, tiny_config):
    config = tiny_config({"loss.name": name, "inputs.augment": "convirt"}, precision=precision, micro_batch=4)
    trainer, batch = prepare(config, device="cuda")
    trainer.train_step(1, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.train_step(2, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    trainer.check()
    assert trainer.measure()["loss"] > 0


@pytest.mark.parametrize("compiled", [False, True])
def test_a_part_has_the_same_dropout_in_both_passes(compiled, tiny_config, request):
    if compiled:
        request.getfixturevalue("real_card")
    config = tiny_config(SHALLOW | DROPOUT, micro_batch=4, precision="auto", compile=compiled)
    trainer, batch = prepare(config, device="cuda")
    seen = []
    trainer.model.text_head.register_forward_hook(lambda _, __, out: seen.append(out.detach()))
    raw_step(trainer, batch._replace(micro_batches=[batch.micro_batches[0]] * 2))
    first, last, again = seen
    assert_close(again, first)
    assert not torch.allclose(last, first)


@pytest.mark.slow
def test_batch_norm_is_shared_by_two_ranks(tiny_config, tmp_path):
    """Both are on the one GPU, so they talk through gloo."""
    config = tiny_config({key: value for key, value in PLAIN.items() if "text" in key})
    one = raw_step(*prepare(config, device="cuda"))
    for results in on_two_ranks(raw_steps, tmp_path, {"shared": config}, "cuda"):
        assert_same(results["shared"], one, 1e-2)
        assert_close(results["shared"]["statistics"], one["statistics"], rtol=1e-3, atol=1e-5)


def test_cuda_graphs_learn_the_same_and_the_model_loads_on_a_cpu(real_card, tiny_config, tmp_path):
    config = tiny_config(SHALLOW | {"optim.name": "sgd", "val.every": 4}, steps=12, loaders=2)
    eager, compiled = (run(config.changed({"compile": on, "out": str(tmp_path / str(on))})) for on in (False, True))
    assert compiled == pytest.approx(eager, rel=1e-2)
    assert_close(
        *(load_model(tmp_path / str(on) / "model").cpu().embed_texts(["a red bar"]) for on in (False, True)),
        atol=1e-2,
        rtol=0,
    )


def test_a_resumed_run_follows_an_unbroken_one(tiny_config, tmp_path):
    config = tiny_config({"inputs.augment": "convirt", "optim.name": "sgd"}, loaders=0, out=tmp_path / "broken")
    with pytest.raises(Stopped):
        run(config, iter([False, False, True]).__next__)
    assert run(config) == pytest.approx(run(config.changed({"out": str(tmp_path / "unbroken")})), rel=1e-3)
