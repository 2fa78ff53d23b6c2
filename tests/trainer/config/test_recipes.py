import importlib
import json
import math
import shutil

import layouts
import pages
import pytest
import runs
import torch

from infra.errors import UserError
from pipeline import make_dataset
from trainer.config.flags import config_from, recipes
from trainer.launch.driver import run_job
from trainer.launch.job import Job

# The same architectures, with random weights, for checkpoints that are large or may be out of reach.
STAND_INS = {
    "emilyalsentzer/Bio_ClinicalBERT": "google-bert/bert-base-cased",
    "open_clip:RN50:openai": "open_clip:RN50-quickgelu:random",
}
LARGE = ("flickr30k-reco", "mimic-infonce", "unicl-resnet50", "unicl-swin")
FIXED = [name for name in recipes() if name != "auto"]
SAMPLES = 6


def mimic(root):
    studies = {f"files/p10/p1000000{n}/s5000000{n}": n for n in range(SAMPLES)}
    reports = {f"{study}.txt": layouts.REPORT.format(n) for study, n in studies.items()}
    return layouts.write(root, reports | layouts.pictures(*(f"{study}/{n}.jpg" for study, n in studies.items())))


def open_i(root):
    reports = [(n, "normal", f"The heart is {n} cm wide.", "No effusion.") for n in range(SAMPLES)]
    views = [(n, f"{n}_{view}.png", view) for n in range(SAMPLES) for view in ("Lateral", "Frontal")]
    tables = {
        "indiana_reports.csv": layouts.as_csv(("uid", "Problems", "findings", "impression"), *reports),
        "indiana_projections.csv": layouts.as_csv(("uid", "filename", "projection"), *views),
    }
    return layouts.write(root, tables | layouts.pictures(*(view[1] for view in views)))


def flickr(root):
    lines = [f"{n}.jpg#{k}\tCaption {k} of photo {n} ." for n in range(SAMPLES) for k in range(5)]
    photos = layouts.pictures(*(f"flickr30k-images/{n}.jpg" for n in range(SAMPLES)))
    return layouts.write(root, {"results_20130124.token": "\n".join(lines), **photos})


LAYOUTS = layouts.LAYOUTS | {"mimic-cxr": mimic, "open-i": open_i, "flickr": flickr}  # with enough for a batch


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.thorough] * (n in LARGE)) for n in FIXED])
@pytest.mark.slow
def test_a_recipe_takes_two_steps_on_data_of_its_layout(name, tmp_path):
    sources = [words[0] for module, words in pages.commands(recipes()[name]) if module == "pipeline.shard"]
    for source in (sources := [source for source in sources if source in LAYOUTS] or ["flickr"]):
        make_dataset(
            source,
            LAYOUTS[source](tmp_path / "raw" / source),
            tmp_path / source,
            local=True,
            val=0,
            test=0,
            max_rejected=0.5,
        )
    changes = {"data": [str(tmp_path / source) for source in sources], "out": str(tmp_path / "run"), "local": True}
    config = config_from(name, changes | {"steps": 2, "batch_size": 4, "log_every": 1, "model.pretrained": False})
    text, init = (STAND_INS.get(given, given) for given in (config.model.text, config.model.init))
    config = config.changed({"model.text": text, "model.init": init, "model.text_options": config.model.text_options})

    run_job(Job(config, keep_checkpoints=False), track=False)
    lines = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2]
    assert all(0 < line[key] < math.inf for line in lines for key in ("loss", "gradient_norm"))
    shutil.rmtree(tmp_path / "run" / "model")  # half a gigabyte


def test_the_hint_after_sharding_needs_no_recipe(tmp_path, capsys):
    make_dataset("flickr", flickr(tmp_path / "raw"), tmp_path / "set", local=True, val=0, test=0)
    assert capsys.readouterr().out.endswith(f" train --data {tmp_path / 'set'}\n")


@pytest.mark.parametrize("freeze", ["both", "none"], ids=["cached", "raw"])
def test_with_the_first_view_no_lateral_film_is_trained_on(freeze, tiny_config, tmp_path):
    def weights(name, trained_on, **flags):
        make_dataset(
            "open-i", open_i(tmp_path / "raw"), tmp_path / name, local=True, val=0, test=0, max_rejected=0.5, **flags
        )
        keys = {"inputs.views": trained_on, "inputs.augment": "none", "model.freeze": freeze}
        run_job(Job(tiny_config(keys, data=[tmp_path / name], batch_size=3, out=tmp_path / f"{name}-run")), track=False)
        return runs.weights(tmp_path / f"{name}-run" / "model")

    torch.testing.assert_close(weights("both", "first"), weights("frontal", "all", views="frontal"))


def test_the_two_mimic_recipes_differ_only_in_the_loss():
    reco, infonce = (config_from(name, {}).to_dict() for name in ("mimic-reco", "mimic-infonce"))
    assert [key for key in reco if reco[key] != infonce[key]] == ["loss"]


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_s_command_names_that_recipe(name):
    commands = [words for module, words in pages.commands(recipes()[name]) if module == "trainer.run"]
    assert all(words[words.index("--config") + 1] == name for words in commands if "--config" in words)


TEXTS = recipes() | {page: "".join(pages.blocks(page, "sh")) for page in ("reproduce.md", "using.md")}


@pytest.mark.parametrize("name", TEXTS)
def test_each_written_command_lacks_only_its_input(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("infra.cluster.RayExecutor.check", lambda self: None)  # some ask for eight workers
    commands = pages.commands(TEXTS[name])
    assert commands
    for module, words in commands:
        with pytest.raises(UserError, match="does not exist"):
            importlib.import_module(module).main(words)
