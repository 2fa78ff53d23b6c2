"""The gradient and resuming, over transformers' image towers, SigLIP and LoRA."""

import shutil
import signal

import pytest
import runs
import tiny
import torch
from ranks import on_two_ranks
from stepping import LABELS, PLAIN, assert_same, prepare, raw_step, raw_steps
from torch.testing import assert_close
from transformers import GPT2Config, GPT2Model

from infra.errors import Stopped
from infra.storage import Location
from trainer import load_model
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from trainer.model.build import open_model
from trainer.model.folder import save_model

KINDS = ("dinov2", "siglip", "siglip with lora", "vit with lora")
PICTURES, TEXTS = [tiny.draw("red", "circle", 0), tiny.draw("blue", "bar", 1)], ["a red circle", "the bar is blue ."]


@pytest.fixture(scope="module")
def config_of(tiny_config, dinov2, siglip):
    from_siglip = {"model.init": str(siglip), "loss.name": "sigmoid", "loss.tau": 0.1, "inputs.max_tokens": 12}
    texts = {key: value for key, value in PLAIN.items() if "image" not in key}
    keys = {
        "dinov2": texts | {"model.image": str(dinov2), "model.pretrained": True},
        "siglip": from_siglip,
        "siglip with lora": from_siglip | {"model.lora": 2, "model.frozen_image_layers": 1},
        "vit with lora": PLAIN | {"model.lora": 2},
    }
    return lambda kind, changes=(), **top: tiny_config(keys[kind] | dict(changes), **top)


def moved(trainer, batch):
    """Half of LoRA's weights start at zero, which would leave the other half no gradient."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in trainer.model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.1, generator=generator)
    return trainer, batch


def embeddings(model):
    return torch.cat([model.embed_images(PICTURES), model.embed_texts(TEXTS)])


@pytest.mark.parametrize("kind", KINDS)
def test_parts_and_checkpointed_activations_give_the_gradient_of_one_plain_pass(kind, config_of):
    trainer, batch = moved(*prepare(config_of(kind)))
    (part,) = batch.micro_batches
    value = trainer.loss(*trainer.model(trainer.grad_cache.augment(part.pixels, part.draws), part.tokens), LABELS)
    named = [*trainer.model.named_parameters(), *trainer.loss.named_parameters("loss")]
    trained = {name: weight for name, weight in named if weight.requires_grad}
    gradients = dict(zip(trained, torch.autograd.grad(value, list(trained.values())), strict=True))
    divided = raw_step(*moved(*prepare(config_of(kind, micro_batch=3, activation_checkpointing=True))))
    assert_same(divided, {"losses": divided["losses"] | {"loss": value.detach()}, "gradients": gradients})


@pytest.mark.thorough  # test_gradients.py has two ranks, with LoRA too
def test_two_ranks_give_the_gradient_of_one(config_of, tmp_path):
    configs = {kind: config_of(kind) for kind in KINDS}
    first, second = on_two_ranks(raw_steps, tmp_path, configs, "cpu")
    for kind, config in configs.items():
        assert_same(first[kind], raw_step(*prepare(config)))
        assert_close(second[kind], first[kind], rtol=0, atol=0)


@pytest.fixture(scope="module")
def finished(config_of, tmp_path_factory):
    folders = {}

    def finish(kind):
        if kind not in folders:
            folders[kind] = tmp_path_factory.mktemp("finished") / "run"
            run_job(Job(config_of(kind, steps=4, out=folders[kind])), track=False)
        return folders[kind]

    return finish


@pytest.mark.parametrize("kind", KINDS)
def test_a_stopped_run_ends_bit_for_bit(kind, config_of, finished, tmp_path):
    config = config_of(kind, steps=4, out=tmp_path / "run")
    with pytest.raises(Stopped, match="saved at step 2"):
        run_job(
            Job(config), track=False, on_line=lambda line: line["step"] == 1 and signal.raise_signal(signal.SIGTERM)
        )
    run_job(Job(config), track=False)
    runs.assert_same_weights(tmp_path / "run" / "model", finished(kind) / "model")
    assert runs.log(tmp_path / "run") == runs.log(finished(kind))


def test_lora_trains_only_adapters_above_the_frozen_layers_and_saves_them_merged(finished, siglip):
    run, first = finished("siglip with lora"), open_model(siglip).state_dict()
    weights = runs.weights(run / "model")
    assert weights.keys() == first.keys()
    changes = {name: weights[name] - first[name] for name in first if "_head." not in name}
    changed = [name for name, change in changes.items() if change.any()]
    assert {name.split(".")[0] for name in changed} == {"image", "text"}
    assert not [name for name in changed if name.startswith("image") and (".0." in name or "embeddings" in name)]
    assert all(torch.linalg.matrix_rank(changes[name], atol=1e-6) <= 2 for name in changed)
    assert torch.equal(
        embeddings(load_model(run / "checkpoints" / "step-00000004")), embeddings(load_model(run / "model"))
    )
    assert "LoRA of rank 2" in (run / "model" / "README.md").read_text()


def test_merging_changes_no_embedding_of_convolutions_or_of_gpt2_s_transposed_layers(
    tiny_config, text_encoder, tmp_path
):
    gpt2 = shutil.copytree(text_encoder, tmp_path / "gpt2")
    GPT2Model(GPT2Config(vocab_size=128, n_embd=16, n_layer=1, n_head=2)).save_pretrained(gpt2)
    keys = {"model.text": str(gpt2), "model.freeze": "both"}
    trainer, batch = prepare(tiny_config(keys | {"model.lora": 2}))
    before = embeddings(trainer.model)
    assert torch.equal(before, embeddings(Job(tiny_config(keys)).model_at(0)))
    after = embeddings(moved(trainer, batch)[0].model)
    assert ((after - before).norm(dim=1) > 1e-3).all()
    save_model(trainer.model, Location(tmp_path / "model"))
    assert_close(embeddings(load_model(tmp_path / "model")), after, atol=1e-5, rtol=0)
