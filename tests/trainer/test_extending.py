"""docs/extending.md, run as it is written, with a short run's flags added."""

import importlib
import json
import os
import shutil
import sys

import layouts
import pages
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from safetensors.torch import load_file

from infra.errors import UserError
from trainer import export, load_model, make_loss, search

PAGE = "extending.md"
COMMANDS = pages.commands("".join(pages.blocks(PAGE, "sh")))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, captioned, text_encoder):
    """The reader's folder, with the page's files in it."""
    loss, towers, _ = pages.blocks(PAGE, "python")
    towers = towers.replace("sentence-transformers/all-MiniLM-L6-v2", str(text_encoder))
    files = {"my_loss.py": loss, "my_towers.py": towers, "towers.yaml": pages.blocks(PAGE, "yaml")[0]}
    folder = layouts.write(tmp_path_factory.mktemp("reader"), files)
    (folder / "sets").mkdir()
    (folder / "sets" / "photos").symlink_to(captioned)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)  # as `python -m` does
        patch.setenv("PYTHONPATH", str(layouts.REPOSITORY), prepend=os.pathsep)  # for workers, if it is not installed
        yield folder
    for module in ("my_loss", "my_towers"):
        sys.modules.pop(module, None)


def run(command, *more):
    module, words = command
    return importlib.import_module(module).main([*words, *map(str, more)])


SHORT = ["--steps", 3, "--batch_size", 8, "--inputs.image_size", 32, "--val.every", 0]


def test_the_loss_is_twenty_lines():
    assert len(pages.blocks(PAGE, "python")[0].splitlines()) <= 20


@pytest.mark.parametrize("local", [True, pytest.param(False, marks=[pytest.mark.ray, pytest.mark.thorough])])
def test_the_page_s_loss_trains_and_is_swept(folder, text_encoder, local):
    for earlier in ("runs/sigmoid", "sweeps/sigmoid"):
        shutil.rmtree(folder / earlier, ignore_errors=True)
    tiny = ["--model.image", "test_resnet", "--model.text", text_encoder, "--model.pretrained", "false", *SHORT]
    tiny += ["--model.frozen_image_layers", 0, "--model.frozen_text_layers", 0, "--model.freeze", "none"]
    run(COMMANDS[0], *tiny, "--local", "--keep", "last")
    run(COMMANDS[1], *tiny, "--gpus_per_worker", 0, "--local", local)

    stored = yaml.safe_load((folder / "runs/sigmoid/config.yaml").read_text())
    assert stored["loss"] == {"name": "my_loss:Sigmoid", "options": {"bias": -5}}
    tensors = {
        k: v for file in folder.glob("runs/sigmoid/checkpoints/*/*.safetensors") for k, v in load_file(file).items()
    }
    assert 0 < abs(tensors["loss/bias"] + 5) < 0.1
    assert load_model("runs/sigmoid/model").embed_texts("a").isfinite().all()
    trials = json.loads((folder / "sweeps/sigmoid/results.json").read_text())["trials"]
    assert sorted((trial["params"]["loss.options.bias"], trial["steps"]) for trial in trials) == [(-10, 3), (-5, 3)]


def test_the_page_s_towers_train_and_then_load_only_when_trusted(folder, capsys):
    train, embed = COMMANDS[2:4]
    run(train, *SHORT, "--local")
    del sys.modules["my_towers"]
    with pytest.raises(UserError, match="trust_code=True"):
        load_model("runs/towers/model")
    with pytest.raises(UserError, match="--trust_code"):
        search.main(["runs/towers/model", "sets/photos", "--text", "red"])
    assert "my_towers" not in sys.modules

    model = load_model("runs/towers/model", trust_code=True)
    assert (model.image_width, model.text_width) == (128, 128)
    torch.testing.assert_close(model.embed_texts(["red", "a red circle"])[0], model.embed_texts("red")[0])
    run(embed, "--local")
    assert pq.read_table("embeddings/towers").num_rows == 72
    with pytest.raises(UserError, match="not a timm model"):
        export.main(["runs/towers/model", "exports/towers", "--to", "timm", "--trust_code"])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("my_los:Sigmoid", {}, "Cannot import my_los:Sigmoid"),
        ("my_loss:Sigmod", {}, "has no attribute 'Sigmod'"),
        ("my_loss:math", {}, "not a subclass of torch.nn.Module"),
        ("my_loss:Sigmoid", {"bais": 1}, r"\(scale=10.0, bias=-10.0\) does not fit its options.*bais"),
    ],
)
def test_a_wrong_class_or_option_is_refused(folder, name, options, message):
    with pytest.raises(UserError, match=message):
        make_loss(name, **options)
