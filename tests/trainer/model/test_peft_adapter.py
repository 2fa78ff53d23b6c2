import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import WORDS, draw, write_siglip
from transformers import SiglipModel

from infra.errors import UserError
from trainer.config import InputsConfig, ModelConfig
from trainer.model.build import build_model
from trainer.model.loading import load_model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A base model, its adapter alone, both in one folder, and peft's own merge."""
    root = tmp_path_factory.mktemp("peft")
    base = write_siglip(root / "base")
    settings = LoraConfig(r=2, lora_alpha=32, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = get_peft_model(SiglipModel.from_pretrained(base), settings)
    adapted.save_pretrained(root / "adapter")
    shutil.copytree(root / "adapter", shutil.copytree(base, root / "both"), dirs_exist_ok=True)
    adapted.merge_and_unload().save_pretrained(shutil.copytree(base, root / "merged"))
    return root


def embeddings(folder):
    model = load_model(folder)
    return torch.cat([model.embed_images([draw("red", "circle", 0)]), model.embed_texts([WORDS[0]])])


def test_an_adapter_embeds_as_its_merged_model_does(models):
    expected = embeddings(models / "merged")
    assert not torch.allclose(embeddings(models / "base"), expected, atol=1e-2)
    for name in ("both", "adapter"):
        torch.testing.assert_close(embeddings(models / name), expected)


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_that_cannot_be_merged_is_refused(models, tmp_path):
    folder = shutil.copytree(models / "adapter", tmp_path / "adapter")
    weights, settings = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    save_file({name.replace("text_model", "bert"): tensor for name, tensor in load_file(weights).items()}, weights)
    with pytest.raises(UserError, match="does not fit its base model"):
        load_model(folder)
    settings.write_text(settings.read_text().replace(str(models / "base"), str(tmp_path / "gone")))
    with pytest.raises(UserError, match=r"needs its base model.*gone"):
        load_model(folder)
    with pytest.raises(UserError, match=r"model\.image.*PEFT adapter"):
        build_model(ModelConfig(image=str(models / "both")), InputsConfig())
