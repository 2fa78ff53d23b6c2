from contextlib import suppress

import pytest
import runs
import tiny
import torch
from on_card import run_without_syncs, stop_after
from sharing import TOP_LAYER, train_top_layers
from torch.testing import assert_close

from infra.errors import Stopped
from trainer.launch.job import Job
from trainer.launch.worker import run_worker
from trainer.model.activations import ActivationCache
from trainer.training import cached, frozen
from trainer.training.distributed import World

PICTURES = tiny.SIZES["train"] + tiny.SIZES["val"]


@pytest.fixture
def top_layer(tiny_config, tmp_path, monkeypatch):
    """`top_layer(kind)` is the config of two epochs that train the second of an image tower's two layers."""
    monkeypatch.setenv("UNIRECO_CACHE", str(tmp_path / "cache"))

    def config(kind="dinov2", changes=()):
        image = kind if kind.startswith("test_") else str(tiny.write_image_encoder(tmp_path / kind, kind))
        return tiny_config(TOP_LAYER | {"model.image": image, "out": tmp_path / "run"} | dict(changes))

    return config


def with_and_without_caches(config, tmp_path, device="cpu"):
    ours = train_top_layers(World(), config, tmp_path / "cache", device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cached, "MAX_FEATURES", 0)
        theirs = train_top_layers(World(), config.changed({"out": tmp_path / "plain"}), tmp_path / "other", device)
    assert_close(ours["last weights"], theirs["last weights"], atol=1e-5, rtol=1e-4)
    return ours, theirs


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("dinov2", {"model.head_init": "cca", "micro_batch": 5}),
        ("siglip_vision_model", {"model.lora": 2, "activation_checkpointing": True}),
        ("test_vit", {"model.image_options": {"depth": 2, "drop_path_rate": 0.5}}),
    ],
)
def test_frozen_parts_run_once_and_train_the_same_weights(kind, changes, top_layer, tmp_path):
    ours, theirs = with_and_without_caches(top_layer(kind, changes), tmp_path)
    assert ours["pictures"] == PICTURES <= theirs["pictures"] / 2
    assert ours["steps through the text tower"] == 0 < theirs["steps through the text tower"]


def test_what_does_not_fit_is_computed_again(top_layer, tmp_path, monkeypatch):
    picture = 17 * 16 * 4  # bytes: its tokens, their width, and fp32
    monkeypatch.setattr(frozen, "usable_memory", lambda: 20.5 * picture / frozen.HOST_SHARE)
    ours, theirs = with_and_without_caches(top_layer(), tmp_path)
    assert ours["pictures"] == theirs["pictures"] - 20


@pytest.mark.parametrize("kind", ["clip_vision_model", "dinov2_with_registers", "vit"])
def test_held_and_new_pictures_in_one_batch_get_their_own_features(kind, top_layer):
    model = Job(top_layer(kind)).model_at(0)
    pixels = torch.randint(256, (3, 3, 32, 32), generator=torch.Generator().manual_seed(0))
    model.activations = ActivationCache(model.image)
    model.activations.room = 2**20
    assert len(model.activations.lower) == 1
    for picks in ([1], [2, 1, 2, 0]):
        features = model.encoder.pixels(pixels[picks], list(map(str, picks)))
        assert_close(features, model.encoder.pixels(pixels[picks]))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("dinov2", {"inputs.augment": "crop"}),
        ("dinov2", {"model.frozen_image_layers": 0}),
        ("swin", {}),
        ("test_vit", {"model.image_options.patch_drop_rate": 0.5}),
    ],
)
def test_only_activations_that_cannot_change_are_cached(kind, changes, top_layer):
    job = Job(top_layer(kind, changes))
    model = job.model_at(0)
    frozen.cache_activations(model, job.config, job.mix)
    assert model.activations is None


def test_the_model_can_be_saved_in_the_middle_of_a_pass(top_layer):
    model = Job(top_layer(changes={"model.lora": 2})).model_at(0)
    model.activations, modules = ActivationCache(model.image), dict(model.named_modules())
    with model.reusing_activations(["a picture"]):
        assert dict(model.named_modules()) == modules


def test_a_resumed_run_needs_none_of_the_activations_that_it_lost(top_layer, tmp_path):
    config = top_layer()
    train_top_layers(World(), config, tmp_path / "cache")
    for should_stop in (stop_after(4), lambda: False):
        job = Job(config.changed({"out": tmp_path / "resumed"}))
        job.begin()
        with suppress(Stopped):
            run_worker(job, torch.device("cpu"), World(), should_stop)
    runs.assert_same_weights(tmp_path / "run/model", tmp_path / "resumed/model")


@pytest.mark.usefixtures("cuda")
def test_a_card_holds_activations_from_the_second_step_on_and_never_waits_for_them(top_layer, tmp_path):
    config = top_layer(changes={"loaders": 0})
    ours, _ = with_and_without_caches(config, tmp_path, "cuda")
    assert ours["pictures"] == PICTURES + config.batch_size
    assert run_without_syncs(config.changed({"out": tmp_path / "quiet"}), World()) == 2
