import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerFast, SiglipImageProcessorPil, SiglipModel

from infra.errors import UserError
from infra.storage import Location
from trainer import export, load_model
from trainer.config import ModelConfig
from trainer.exports import onnx_embed
from trainer.model.architecture import Defaults
from trainer.model.build import open_model, read_init_config
from trainer.model.folder import save_model

TEXTS = ["A Red circle", "", "the bar is green . " * 20, "blue"]
PICTURES = [Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, side, 3), np.uint8)) for side in (40, 57)]
REAL = ("google/siglip2-base-patch16-224", "google/siglip-base-patch16-224")


@torch.no_grad()
def assert_embeds_as_transformers(model, name, tolerance):
    """By the model card's instructions: lower case, padded to the whole context, and no mask."""
    source, tokenizer = SiglipModel.from_pretrained(name), PreTrainedTokenizerFast.from_pretrained(name)
    length = source.config.text_config.max_position_embeddings
    ids = tokenizer(
        [text.lower() for text in TEXTS], padding="max_length", max_length=length, truncation=True
    ).input_ids
    pixels = SiglipImageProcessorPil.from_pretrained(name)(PICTURES, return_tensors="pt")
    expected = source(input_ids=torch.tensor(ids), **pixels)
    for found, wanted in (
        (model.embed_images(PICTURES), expected.image_embeds),
        (model.embed_texts(TEXTS), expected.text_embeds),
        (model.embed_texts(TEXTS[3:]), expected.text_embeds[3:]),  # with no longer text beside it
    ):
        torch.testing.assert_close(torch.as_tensor(found), wanted, atol=tolerance, rtol=0)


def test_a_siglip_gives_its_library_s_embeddings_and_is_saved(siglip, tmp_path):
    save_model(open_model(siglip), Location(tmp_path))
    model = load_model(tmp_path)
    assert_embeds_as_transformers(model, siglip, 1e-5)
    assert model.defaults == Defaults(tau=0.008, bias=-12)
    assert torch.equal(model.image_head.weight, torch.eye(16)) and torch.equal(model.text_head.weight, torch.eye(16))


def test_a_run_learns_its_keys_without_the_towers_weights_or_the_tokenizer(siglip, tmp_path):
    folder = shutil.copytree(siglip, tmp_path / "siglip", ignore=shutil.ignore_patterns("tokenizer*"))
    weights = load_file(siglip / "model.safetensors")
    save_file({name: weights[name] for name in ("logit_scale", "logit_bias")}, folder / "model.safetensors")
    architecture, defaults = read_init_config(ModelConfig(init=str(folder)))
    whole = open_model(siglip)
    assert defaults == whole.defaults
    assert replace(architecture, text=whole.architecture.text) == whole.architecture


@pytest.mark.slow
def test_a_siglip_is_exported_to_onnx(siglip, tmp_path):
    export.main([str(siglip), str(tmp_path), "--to", "onnx"])
    assert_embeds_as_transformers(onnx_embed.Model(tmp_path), siglip, 1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("UNIRECO_TEST_LARGE_MODELS"), reason="UNIRECO_TEST_LARGE_MODELS is not set")
@pytest.mark.parametrize("name", REAL)
def test_the_published_weights_give_their_library_s_embeddings_once_exported(name, tmp_path):
    export.main([name, str(tmp_path / "model"), "--to", "model"])
    assert_embeds_as_transformers(load_model(tmp_path / "model"), name, 1e-4)
    shutil.rmtree(tmp_path / "model")


def test_a_siglip_of_any_shape_is_refused(siglip, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "siglip2"}))
    with pytest.raises(UserError, match="NaFlex"):
        open_model(tmp_path)
