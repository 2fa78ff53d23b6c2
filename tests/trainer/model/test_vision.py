import json

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

from infra.errors import UserError
from infra.storage import Location
from trainer.config import InputsConfig, ModelConfig
from trainer.model.build import build_model, freeze
from trainer.model.folder import save_model
from trainer.model.loading import load_model

# What each library's own classifier reads.
FEATURES = {
    "dinov2": lambda out: torch.cat([out.last_hidden_state[:, 0], out.last_hidden_state[:, 1:].mean(1)], 1),
    "dinov2_with_registers": lambda out: torch.cat([out.pooler_output, out.last_hidden_state[:, 3:].mean(1)], 1),
    "vit": lambda out: out.last_hidden_state[:, 0],
    "swin": lambda out: out.pooler_output,
    "resnet": lambda out: out.pooler_output.flatten(1),
}
PICTURES = [Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, side, 3), np.uint8)) for side in (32, 39)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: tiny.write_image_encoder(tmp_path_factory.mktemp(kind), kind) for kind in FEATURES}


@pytest.fixture
def build(text_encoder):
    def build(image, size=32, **keys):
        config = ModelConfig(image=str(image), text=str(text_encoder), dim=8, **keys)
        return build_model(config, InputsConfig(image_size=size, max_tokens=16))

    return build


@pytest.mark.parametrize("kind", FEATURES)
def test_a_vision_model_gives_its_library_s_features_trains_and_is_saved(folders, build, kind, tmp_path):
    model = build(folders[kind])
    pixels = AutoImageProcessor.from_pretrained(folders[kind])(PICTURES, return_tensors="pt")
    expected = FEATURES[kind](AutoModel.from_pretrained(folders[kind])(**pixels))
    torch.testing.assert_close(model.features_of_images(PICTURES), expected, atol=1e-5, rtol=0)

    save_model(model, Location(tmp_path))
    assert torch.equal(load_model(tmp_path).embed_images(PICTURES), model.embed_images(PICTURES))
    assert str(folders[kind].parent) not in (tmp_path / "config.json").read_text()

    freeze(model, ModelConfig(frozen_image_layers=1))
    model.train().image_features(255 * torch.rand(2, 3, 32, 32)).square().sum().backward()
    assert all((weight.grad is not None) == weight.requires_grad for weight in model.image.parameters())
    for name, weight in model.image.named_parameters():
        layer = next((part for part in name.split(".") if part.isdigit()), None)
        if layer or "embed" in name:
            assert weight.requires_grad == (layer == "1"), name


@pytest.mark.parametrize("kind", ["dinov2", "vit"])
def test_activation_checkpointing_keeps_less_and_gives_the_same_gradients(folders, build, kind):
    model, pixels = build(folders[kind]).train(), 255 * torch.rand(4, 3, 32, 32)
    weights = [weight for weight in model.image.parameters() if weight.requires_grad]

    def step():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            features = model.image_features(pixels)
        return sum(kept), torch.autograd.grad(features[:, 0].sum(), weights)

    kept, gradients = step()
    model.image.set_grad_checkpointing()
    kept_now, gradients_now = step()
    assert kept_now < kept * 0.7
    torch.testing.assert_close(gradients_now, gradients)


@pytest.mark.parametrize("kind", ["dinov2", "vit"])
def test_any_whole_number_of_patches_is_taken_and_no_other_size(folders, build, kind):
    assert build(folders[kind], size=48).embed_images(PICTURES).shape == (2, 8)
    with pytest.raises(UserError, match=r"patches of 8 px.*image_size to 40 or 48"):
        build(folders[kind], size=44)


@pytest.mark.parametrize("kind", FEATURES)
def test_a_grid_gives_each_cell_s_mean_patch_and_is_saved(folders, build, kind, tmp_path):
    model = build(folders[kind], image_grid=2)
    pixels = AutoImageProcessor.from_pretrained(folders[kind])(PICTURES, return_tensors="pt")
    states = AutoModel.from_pretrained(folders[kind])(**pixels).last_hidden_state
    patches = states if kind == "resnet" else states[:, -16:].reshape(2, 4, 4, -1).permute(0, 3, 1, 2)
    top_right = model.features_of_images(PICTURES).unflatten(1, (-1, 2, 2))[:, :, 0, 1]
    torch.testing.assert_close(top_right, patches[:, :, :2, 2:].mean((2, 3)), atol=1e-5, rtol=0)

    model = build(folders[kind], image_grid=2, grid_margin=0.25)
    top_right = model.features_of_images(PICTURES).unflatten(1, (-1, 2, 2))[:, :, 0, 1]
    torch.testing.assert_close(top_right, patches[:, :, 1, 2], atol=1e-5, rtol=0)

    save_model(model, Location(tmp_path))
    assert torch.equal(load_model(tmp_path).embed_images(PICTURES), model.embed_images(PICTURES))


def test_an_encoder_that_is_cut_short_opens_again(folders, build, tmp_path):
    model = build(folders["dinov2"], image_options={"num_hidden_layers": 1})
    save_model(model, Location(tmp_path))
    assert len(model.image.encoder.encoder.layer) == 1
    assert torch.equal(load_model(tmp_path).embed_images(PICTURES), model.embed_images(PICTURES))


def test_a_grid_is_refused_for_a_tower_that_pools_by_itself(build):
    with pytest.raises(UserError, match="vision model of transformers"):
        build("test_resnet", pretrained=False, image_grid=2)


def test_rad_dino_s_layout_is_read(build, tmp_path):
    """It has a backbone's keys in its configuration, and one grey mean."""
    backbone = {"out_features": ["stage2"], "apply_layernorm": True, "reshape_hidden_states": True}
    tiny.write_image_encoder(tmp_path, "dinov2", **backbone)
    file = tmp_path / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": [0.5307] * 3, "image_std": [0.2583] * 3}))
    model = build(tmp_path)
    assert (model.image_width, model.architecture.preprocess.std) == (32, [0.2583] * 3)


def test_a_text_encoder_is_not_taken_for_an_image_encoder(build, text_encoder):
    with pytest.raises(UserError, match="takes no pictures"):
        build(text_encoder)


def test_preprocessing_that_we_cannot_follow_is_refused(build, tmp_path):
    file = tiny.write_image_encoder(tmp_path, "vit") / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_rescale": False}))
    with pytest.raises(UserError, match="does more than make a square"):
        build(tmp_path)
