import pickle
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tokenizers import Tokenizer
from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, PreTrainedTokenizerFast

from infra.errors import Failure, UserError
from infra.storage import Location
from pipeline.formats.images import load_image
from trainer import load_model
from trainer.config import InputsConfig, ModelConfig
from trainer.export import main
from trainer.exports import to_transformers, transformers_modeling
from trainer.model.build import build_model, open_model
from trainer.model.folder import save_model
from trainer.model.preprocess import Preprocess

pytestmark = pytest.mark.slow

TEXTS = ["A Red circle", "blue", "the bar is green . " * 20]
AS_CHEST = {"grid_margin": 0.25, "head_init": "cca", "cca_landmarks": 5}
# What each model must leave as.
CLASSES = {
    "trained": "UnirecoModel",
    "clip": "CLIPModel",
    "clip with a stubborn bias": "UnirecoModel",
    "siglip": "SiglipModel",
    "trained siglip": "UnirecoModel",
    "dinov2": "UnirecoModel",
    "dinov2 in a grid": "UnirecoModel",
    "vit": "UnirecoModel",
    "timm with buffers": "UnirecoModel",
}
RECIPIENT = """
import pickle, sys
sys.modules.update(dict.fromkeys(["infra", "pipeline", "trainer", "tune"]))
from transformers import AutoModel, AutoProcessor

KEYS = "image_embeds", "text_embeds", "logits_per_image"
answers = {}
for name, (folder, has_code, pictures, texts, padding) in pickle.load(sys.stdin.buffer).items():
    model = AutoModel.from_pretrained(folder, trust_remote_code=has_code)
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=has_code)
    output = model(**processor(images=pictures, text=texts, padding=padding, truncation=True, return_tensors="pt"))
    answers[name] = type(model).__name__, {key: output[key].tolist() for key in KEYS}
pickle.dump(answers, open("answers", "wb"))
"""


def noise(*shape):
    return Image.fromarray(np.random.default_rng(shape).integers(0, 256, shape, np.uint8))


def pictures_for(name):
    """transformers' own processors resize with other rounding, so they get pictures that need no resizing."""
    other = {"SiglipModel": noise(32, 32), "CLIPModel": noise(32, 41, 3), "UnirecoModel": noise(50, 37, 4)}
    return [noise(32, 32, 3), other[CLASSES[name]]]


def write_clip(folder, siglip):
    tokenizer = Tokenizer.from_file(str(siglip / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)
    CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32, image_mean=[0.2, 0.5, 0.7]).save_pretrained(folder)
    text = tiny.LAYERS | {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 12}
    vision = tiny.LAYERS | {"image_size": 32, "patch_size": 8}
    CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=12)).save_pretrained(folder)
    return folder


@torch.no_grad()
def shaken(model, spare=None):
    """As if trained: every weight has moved, and so have the heads' biases."""
    for parameter in model.parameters():
        if parameter is not spare:
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model


@pytest.fixture(scope="module")
def sources(trained, siglip, text_encoder, tmp_path_factory):
    """A model folder for each name in CLASSES."""
    root = tmp_path_factory.mktemp("sources")
    torch.manual_seed(0)

    def built(image, **keys):
        config = ModelConfig(image=str(image), text=str(text_encoder), dim=8, **keys)
        return shaken(build_model(config, InputsConfig(image_size=32, max_tokens=16, resize="pad")))

    clip, whole = write_clip(root / "source", siglip), open_model(siglip)
    stubborn = shaken(open_model(clip))
    stubborn.text_head.weight.data[0] = 0  # so no input can stand in for this row's bias
    swin = {"img_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}
    models = {
        "clip": shaken(open_model(clip)),
        "clip with a stubborn bias": stubborn,
        "siglip": shaken(whole, spare=whole.image_head.weight),
        "trained siglip": shaken(open_model(siglip)),
        "dinov2": built(tiny.write_image_encoder(root / "dino", "dinov2_with_registers"), text_pooling="max"),
        "dinov2 in a grid": built(root / "dino", image_grid=3, image_options={"num_hidden_layers": 1}, **AS_CHEST),
        "vit": built(tiny.write_image_encoder(root / "plain", "vit"), head="mlp", text_pooling="cls"),
        "timm with buffers": built("swin_tiny_patch4_window7_224", pretrained=False, image_options=swin),
    }
    for name, model in models.items():
        save_model(model, Location(root / name))
    return {name: root / name for name in models} | {"trained": trained / "model"}


@pytest.fixture(scope="module")
def exports(sources, tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    for name, source in sources.items():
        main([str(source), str(root / name), "--to", "transformers"])
    return root


@pytest.fixture(scope="module")
def answers(exports):
    """What a process that cannot import unireco makes of each export."""
    questions = {
        name: (
            exports / name,
            kind == "UnirecoModel",
            pictures_for(name),
            TEXTS,
            "max_length" if name == "siglip" else True,
        )
        for name, kind in CLASSES.items()
    }
    subprocess.run([sys.executable, "-c", RECIPIENT], input=pickle.dumps(questions), cwd=exports, check=True)
    return pickle.loads((exports / "answers").read_bytes())


@pytest.mark.parametrize("name", CLASSES)
def test_transformers_alone_gives_the_model_s_embeddings(name, sources, exports, answers):
    model, (kind, output) = load_model(sources[name]), answers[name]
    images, texts = model.embed_images(pictures_for(name)), model.embed_texts(TEXTS)
    assert kind == CLASSES[name] and len(list((exports / name).glob("*.py"))) == (kind == "UnirecoModel")
    np.testing.assert_allclose(output["image_embeds"], images, atol=1e-4, rtol=0)
    np.testing.assert_allclose(output["text_embeds"], texts, atol=1e-4, rtol=0)
    logits = images @ texts.T / (model.defaults.tau or 0.07) + (model.defaults.bias or 0)
    np.testing.assert_allclose(output["logits_per_image"], logits, atol=1e-2, rtol=0)


@pytest.mark.parametrize("name", ["trained", "clip", "siglip"])
def test_the_card_is_the_hub_s_and_its_example_runs(name, sources, exports, tmp_path, monkeypatch):
    from huggingface_hub import ModelCard

    card = ModelCard.load(exports / name / "README.md")
    assert card.data.library_name == "transformers" and ("captioned" in card.text) == (name == "trained")
    assert ("trust_remote_code" in card.text) == (CLASSES[name] == "UnirecoModel")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "this-folder").symlink_to(exports / name)
    noise(32, 32, 3).save("photo.jpg")
    names, model = {}, load_model(sources[name])
    exec(card.text.split("```python")[1].split("```")[0], names)
    cosine = model.embed_texts("a dog on a beach") @ model.embed_images("photo.jpg").T
    assert names["cosines"].item() == pytest.approx(cosine.item(), abs=1e-4)
    assert not [file for file in (exports / name).iterdir() if str(exports.parent).encode() in file.read_bytes()]


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_a_stock_export_comes_back_in(name, sources, exports):
    back, model = open_model(exports / name), load_model(sources[name])
    torch.testing.assert_close(back.embed_texts(TEXTS), model.embed_texts(TEXTS), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        back.embed_images(noise(40, 50, 3)), model.embed_images(noise(40, 50, 3)), atol=1e-4, rtol=0
    )


def test_an_export_that_is_off_is_not_written(sources, tmp_path, monkeypatch):
    monkeypatch.setattr(to_transformers, "TOLERANCE", -1)
    with pytest.raises(Failure, match="Nothing was written"):
        main([str(sources["clip"]), str(tmp_path / "out"), "--to", "transformers"])
    assert not (tmp_path / "out").exists()


def test_a_tower_of_one_s_own_is_refused(text_encoder, tmp_path):
    config = ModelConfig(image="torch.nn:Flatten", text=str(text_encoder), dim=8)
    with pytest.raises(UserError, match="your own code"):
        to_transformers.write(build_model(config, InputsConfig(image_size=16)), tmp_path)


@given(
    shape=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    resize=st.sampled_from(["crop", "pad", "squash"]),
    rounding=st.sampled_from(["even", "down"]),
)
def test_the_file_of_code_makes_the_model_s_pixels(shape, resize, rounding):
    picture, preprocess = noise(*shape, 4), Preprocess(32, resize, [], [], crop_rounding=rounding, crop_pct=0.9)
    theirs = transformers_modeling.square(transformers_modeling.flatten(picture), asdict(preprocess))
    np.testing.assert_array_equal(theirs, preprocess.square(load_image(picture)))
