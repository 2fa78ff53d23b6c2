"""A run that starts from a finished model: its score at step 0, its card, and the leak check over its parents."""

import json
import shutil

import pytest
import runs
import tiny
import yaml
from damage import flip

from infra.errors import Damaged, Stopped
from pipeline.dataset.reader import DataSet
from trainer import evaluate
from trainer.auto.command import run
from trainer.evaluation.leaks import find_leaks, training_sets
from trainer.evaluation.task import Split
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from trainer.runs import lineage

WRECKING = {"optim.lr": 1.0, "optim.warmup": 0}


def finish(config):
    return run_job(Job(config), track=False)


def leaks(model, dataset):
    dataset = DataSet(dataset)
    return find_leaks(Split.of(dataset, "train"), training_sets(lineage.of_model(model), [dataset])).trained_on


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Eight samples with the pictures of eight in `captioned`, and in `labelled`."""
    return tiny.make_set(tmp_path_factory.mktemp("other") / "other", captions=True, classes=False, sizes={"train": 8})


@pytest.fixture(scope="module")
def child(trained, other, tiny_config, tmp_path_factory):
    """A run on `other`, whose parent has been deleted."""
    folder = tmp_path_factory.mktemp("family")
    parent = shutil.copytree(trained, folder / "parent")
    changes = {"model.init": str(parent / "model"), "model.freeze": "text", "model.frozen_image_layers": 2}
    finish(tiny_config(changes, data=[other], steps=2, out=folder / "child"))
    shutil.rmtree(parent)
    return folder / "child"


def test_a_run_that_harms_its_model_says_so_and_keeps_it_as_best(trained, tiny_config, tmp_path, capsys):
    config = tiny_config(WRECKING | {"model.init": str(trained / "model")}, out=tmp_path / "run")
    with pytest.raises(Stopped):
        finish(config.changed({"max_minutes": 1e-6}))
    run(config.layers)
    results, printed = json.loads((tmp_path / "run" / "results.json").read_text()), capsys.readouterr()
    before = json.loads((trained / "results.json").read_text())["metrics"]["captioned/val/mean_recall"]
    assert results["before"]["val/score"] == pytest.approx(before)
    assert results["best"] == {"metric": "val/score", "step": 0, "score": pytest.approx(before)}
    runs.assert_same_weights(tmp_path / "run" / "best", trained / "model")
    assert f"was {before:.1f} before training, and is {results['metrics']['val/score']:.1f} after" in printed.out
    assert "Training made the model worse" in printed.err
    assert f"retrieval {tmp_path}/run/best" in printed.out
    assert "| Training | 0 of 6 steps of 8 |" in (tmp_path / "run" / "best" / "README.md").read_text()


def test_with_cca_the_score_to_beat_is_still_that_of_model_init(trained, tiny_config, tmp_path, capsys):
    keys = {"model.init": str(trained / "model"), "model.head_init": "cca", "optim.lr": 0, "optim.head_lr": 0}
    results = finish(tiny_config(keys, steps=1, out=tmp_path / "run"))
    parent = json.loads((trained / "results.json").read_text())["metrics"]["captioned/val/mean_recall"]
    assert results["before"]["val/score"] == pytest.approx(parent)
    assert "CCA replaces the heads of model.init" in capsys.readouterr().err
    weights = runs.weights(tmp_path / "run" / "model")
    assert not weights["image_head.weight"].equal(runs.weights(trained / "model")["image_head.weight"])


def test_scores_on_other_val_samples_are_not_set_beside_those_of_step_0(tiny_config, tmp_path):
    config = tiny_config({"val.at_start": True, "max_minutes": 1e-6}, steps=3, out=tmp_path / "run")
    for samples in (4, 8):
        with pytest.raises(Stopped):
            finish(config.changed({"val.max_samples": samples}))
    assert "before" not in finish(config.changed({"val.max_samples": 8}))


def test_a_damaged_lineage_is_written_again_by_the_run_s_command(tiny_config, tmp_path):
    finish(config := tiny_config(steps=1, out=tmp_path / "run"))
    sound = lineage.of_model(tmp_path / "run" / "model")
    flip(tmp_path / "run" / "model" / lineage.FILE)
    finish(config)
    assert lineage.of_model(tmp_path / "run" / "model") == sound


def test_the_code_that_a_run_folder_names_is_not_imported_to_use_its_model(trained, captioned, tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    folder = shutil.copytree(trained, tmp_path / "run")
    settings = yaml.safe_load((folder / "config.yaml").read_text())
    settings["loss"], settings["model"]["image"] = {"name": "theirs:Loss", "options": {"margin": 1}}, "theirs:Tower"
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    (folder / "model" / lineage.FILE).unlink()
    assert lineage.of_model(folder / "model").trainings[-1].loss == {"name": "theirs:Loss"}
    evaluate.main(["retrieval", str(folder / "model"), str(captioned), "--out", str(tmp_path / "scores")])


@pytest.mark.parametrize(("head_init", "first_step"), [("random", 1), ("cca", 0)])
def test_a_new_model_is_scored_at_step_0_only_with_cca_heads(head_init, first_step, tiny_config, tmp_path):
    results = finish(tiny_config({"model.head_init": head_init}, steps=1, out=tmp_path / "run"))
    assert runs.log(tmp_path / "run")[0]["step"] == first_step
    assert ("before" in results) == (first_step == 0)


def test_the_card_names_the_encoders_what_was_frozen_the_parent_and_the_scores(trained, child, text_encoder):
    score = json.loads((trained / "results.json").read_text())["metrics"]["val/score"]
    assert f"| val/score | {score:.1f} |" in (trained / "model" / "README.md").read_text().partition("## Scores")[2]
    own, _, parent = (child / "model" / "README.md").read_text().partition("## Earlier run 1")
    for words in ("test_resnet, at 32 px", f"| {text_encoder.name}, up", "up to layer 2, the text encoder", "other (8"):
        assert words in own
    for words in ("random weights", "captioned (48 samples), labelled", "60 of 60 steps", f"val/score | {score:.1f}"):
        assert words in parent


def test_the_folder_of_a_child_holds_no_path(child, tmp_path_factory):
    for file in (child / "model").iterdir():
        assert str(tmp_path_factory.getbasetemp()).encode() not in file.read_bytes(), file.name


@pytest.mark.parametrize("folder", ["model", "checkpoints/step-00000002"])
def test_the_leak_check_follows_the_parents(folder, child, other):
    found = leaks(child / folder, other)
    assert found == {"other": 8, "captioned (earlier run 1)": 8, "labelled (earlier run 1)": 8}


def test_a_model_away_from_its_run_knows_its_training_sets_when_it_meets_them(child, captioned, tmp_path, capsys):
    found = leaks(shutil.copytree(child / "model", tmp_path / "model"), captioned)
    assert found == {"other": None, "captioned (earlier run 1)": 48, "labelled (earlier run 1)": None}
    assert "does not know where other is" in capsys.readouterr().out


def test_runs_that_stored_no_lineage_are_followed_by_their_settings(trained, other, tiny_config, tmp_path):
    parent = shutil.copytree(trained, tmp_path / "parent", ignore=shutil.ignore_patterns("lineage.json"))
    finish(tiny_config({"model.init": str(parent / "model")}, data=[other], steps=1, out=tmp_path / "child"))
    for file in ("parent.json", "model/lineage.json"):
        (tmp_path / "child" / file).unlink()
    assert leaks(tmp_path / "child" / "model", other)["captioned (earlier run 1)"] == 8
    shutil.rmtree(parent)
    assert leaks(shutil.move(tmp_path / "child", parent) / "model", other) == {"other": 8}  # now its own parent


def test_a_damaged_lineage_is_named(child, tmp_path):
    flip(shutil.copytree(child / "model", tmp_path / "model") / "lineage.json")
    with pytest.raises(Damaged, match=r"lineage\.json"):
        lineage.of_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("given", "public"),
    [
        ("google/siglip2-base-patch16-224", "google/siglip2-base-patch16-224"),
        ("hf-hub:microsoft/BiomedCLIP", "hf-hub:microsoft/BiomedCLIP"),
        ("/home/ada/models/clip/", "clip"),
        ("s3://hospital/models/clip", "clip"),
        ("open_clip:RN50:/home/ada/epoch_3.pt", "open_clip:RN50:epoch_3.pt"),
    ],
)
def test_a_published_model_keeps_its_name_but_not_its_path(given, public):
    assert lineage._public_name(given) == public
