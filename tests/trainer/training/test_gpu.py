"""Training on a CUDA device, real or simulated. These tests need no network, Ray or MLflow."""

import numpy as np
import pytest
import simulated_cuda
import tiny
import torch
from on_card import run_without_syncs, train_on_card
from stepping import PLAIN, assert_same, prepare, raw_step
from torch.testing import assert_close

from infra.errors import Stopped
from trainer import load_model, losses
from trainer.data.augment import AUGMENTATIONS
from trainer.data.batches import RawBatches
from trainer.data.triplets import Triplets
from trainer.launch.job import Job
from trainer.losses import LOSSES
from trainer.training.distributed import World
from trainer.training.step import Trainer

pytestmark = pytest.mark.usefixtures("cuda")

# One layer each, to keep compiling short.
SHALLOW = PLAIN | {"model.image_options.depth": 1, "model.text_options.num_hidden_layers": 1}
DROPOUT = {"model.text_options.hidden_dropout_prob": 0.3, "model.text_options.attention_probs_dropout_prob": 0.3}


# The paper's model and CLIP B/32, at their real depth but narrow, since a count does not depend on the width. The last
# number is the first release's count for the same settings and data, from moving the batch to the end of the update.
DEEP_MODELS = {
    "paper": (
        "bert",
        {
            "model.image": "resnet50",
            "model.image_options": {"channels": [4, 4, 4, 4]},
            "model.frozen_text_layers": 6,
            "model.text_pooling": "max",
            "model.head": "mlp",
            "inputs.augment": "convirt",
            "optim.name": "adam",
        },
        1380,
    ),
    "clip": (
        "clip_text_model",
        {
            "model.image": "vit_base_patch32_clip_224",
            "model.image_options": {"img_size": 32, "embed_dim": 32, "num_heads": 2},
            "model.text_pooling": "last",
            "loss.name": "unicl",
        },
        1815,
    ),
}


def run(config, should_stop=lambda: False):
    """Train on the GPU, and return the logged losses."""
    return [line["loss"] for line in train_on_card(config, World(), should_stop)]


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


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        ("bert", {"loss.name": "unicl", "precision": "auto", "inputs.augment": "convirt"}),
        ("bert", {"loss.name": "unireco", "precision": "fp16", "micro_batch": 4, "optim.name": "sgd"}),
        ("clip_text_model", {"loss.name": "sigmoid", "precision": "auto", "model.text_pooling": "last"}),
        ("gpt2", {"loss.name": "infonce", "precision": "fp16", "model.text_pooling": "max"}),
    ],
)
def test_an_unlogged_step_never_waits_for_the_device(text, changes, tiny_config, text_encoder, tmp_path):
    encoder = tiny.write_other_encoder(tmp_path / "text", text_encoder, text)
    assert run_without_syncs(tiny_config(changes | {"model.text": str(encoder)}, out=tmp_path / "run"), World()) == 2


def test_that_check_sees_a_wait(tiny_config, tmp_path):
    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        run_without_syncs(tiny_config(out=tmp_path / "run"), World(), log_every=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", DEEP_MODELS)
def test_a_step_has_no_more_device_operations_than_the_release_s(name, simulated, tiny_config, text_encoder, tmp_path):
    text, changes, in_release = DEEP_MODELS[name]
    encoder = tiny.write_other_encoder(tmp_path / "text", text_encoder, text, layers=12)
    job = Job(tiny_config(changes | {"model.text": str(encoder)}, precision="bf16"))
    model = job.model_at(0).to(simulated)
    trainer = Trainer(model, job.config, job.steps, World())
    on_host = RawBatches(Triplets(job.mix, job.config, slice(None)), model)[0]
    for step in (1, 2):  # the first also makes the optimizer's state
        with simulated_cuda.recorded() as work:
            trainer.train_step(step, on_host.to(simulated))
    assert in_release / 2 < work.operators.total() <= in_release


def test_sgd_s_momentum_is_zero_after_a_skipped_first_step(tiny_config):
    trainer, batch = prepare(tiny_config({"optim.name": "sgd"}, precision="fp16"), device="cuda")
    trainer.train_step(1, batch)
    trainer.check()
    assert trainer.measure()["skipped_steps"] == 1
    moments = [state["momentum_buffer"] for state in trainer.optimizer.state.values()]
    assert len(moments) == len(trainer.grad_cache.parameters)
    assert not any(moment.any() for moment in moments)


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
