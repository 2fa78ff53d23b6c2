"""What users stored with each release opens, and carries on. Only public names are used, so no move can break these."""

import json
import re

import pyarrow.parquet as pq
import pytest
import torch
import yaml
from release import commands
from release.commands import call
from safetensors.torch import load_file

from infra import upgrade
from infra.errors import Stopped, UserError
from pipeline import DataSet
from trainer import load_model
from trainer.config import Config
from trainer.config.flags import config_from, read_settings
from trainer.config.layers import nest
from trainer.runs.folder import RunFolder
from tune.study.driver import _as_begun
from tune.study.plan import Arm


@pytest.fixture(params=commands.RELEASES)
def commit(request):
    return request.param


only_477af60 = pytest.mark.parametrize("commit", ["477af60"])


def read(file):
    return json.loads(file.read_text())


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def samples(folder):
    """All but the JPEG bytes, which depend on Pillow's version."""
    dataset = DataSet(folder)
    splits = {split: map(dataset.read, dataset.rows(split)) for split in ("train", "val", "test")}
    return {split: [(s.id, s.group, s.texts, s.classes, len(s.images)) for s in own] for split, own in splits.items()}


def weights(folder):
    """All but attention's key bias. Its true gradient is zero, so Adam moves it by each CPU's own rounding."""
    return {name: tensor for name, tensor in load_file(folder / "model.safetensors").items() if "key.bias" not in name}


def losses(run):
    return [json.loads(line).get("loss", 0) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_a_data_set_opens_whole(stored):
    found = samples(stored / "shapes")
    assert {split: len(own) for split, own in found.items()} == {"train": 16, "val": 8, "test": 8}
    assert ("0.png", "0.png", ["a red circle", "red circle number 0"], ["red"], 1) in found["train"]
    call("pipeline.check {root}/shapes --out {out}", stored, "check.html")
    assert (stored / "check.html").is_file()


def test_a_killed_sharding_carries_on(stored):
    call(commands.SHARD, stored, "half-shapes", "--local")
    assert samples(stored / "half-shapes") == samples(stored / "shapes")


def test_a_model_gives_the_same_embeddings(stored):
    model, expected = load_model(stored / "run" / "model"), read(stored / "embedded.json")
    found = {"images": model.embed_images(commands.pictures(stored)), "texts": model.embed_texts(commands.TEXTS)}
    torch.testing.assert_close(found, {kind: torch.tensor(rows) for kind, rows in expected.items()}, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("commit", "command", "name", "step"),
    [
        ("5fb1dc1", commands.TRAIN, "run", 3),
        ("477af60", commands.TRAIN, "run", 3),
        ("477af60", commands.TRAIN_HEADS, "heads", 6),
    ],
    ids=["5fb1dc1", "477af60", "477af60 with frozen towers"],
)
def test_a_stopped_run_ends_with_the_weights_that_its_own_release_gives(stored, command, name, step, capsys):
    half, unbroken = stored / f"half-{name}", stored / name
    with pytest.raises(Stopped):  # so that the second attempt reads what this release made of the old folder
        call(command, stored, half.name, "--max_minutes", 1e-9)
    # A stored run needs no recipe, and so can be carried on by a command that names a retired one.
    call(command.replace("{root}/recipe.yaml", "small --log_every 1") if name == "run" else command, stored, half.name)
    assert re.findall(r"from step (\d+)", capsys.readouterr().out) == [str(step), str(step + 1)]
    assert losses(half) == pytest.approx(losses(unbroken), rel=1e-3)
    assert read(half / "results.json")["best"] == pytest.approx(read(unbroken / "results.json")["best"])
    torch.testing.assert_close(weights(half / "model"), weights(unbroken / "model"), atol=1e-5, rtol=0)


@only_477af60
def test_a_run_and_a_sweep_of_chest_keep_the_recipe_that_they_began_with(stored):
    then = read_settings("chest") | {"model.image": "facebook/dinov2-small", "model.cca_image_ridge": 10}
    then = {key: value for key, value in then.items() if not key.endswith(("margin", "landmarks"))}
    then["model.cca_gap"] = 3
    asked, run = config_from("chest", {"data": [str(stored / "shapes")]}), RunFolder(stored / "half-heads")
    run.config_file.write_text(yaml.safe_dump(nest(then) | {"data": [str(stored / "shapes")]}))
    study = upgrade.study({"format": 1, "settings": then | {"losses": ["infonce"]}})

    resumed = Config.of_layers(run.resumed(asked.layers)), _as_begun(Arm("infonce", asked, {}), study, False).config
    for model in (config.model for config in resumed):
        assert (model.image, model.image_options) == ("facebook/dinov2-small", {"num_hidden_layers": 7})
        assert (model.cca_image_ridge, model.cca_gap, model.cca_landmarks, model.grid_margin) == (10, 3, 0, 0)


@only_477af60
def test_a_blend_and_a_best_model_open(stored):
    for folder in (stored / "blend", stored / "heads" / "best"):
        loaded = load_model(folder).state_dict()
        torch.testing.assert_close({name: loaded[name] for name in weights(folder)}, weights(folder), atol=0, rtol=0)


@only_477af60
def test_old_heat_maps_are_replaced(stored):
    (stored / "maps" / "red" / "0.png.jpg").rename(stored / "maps" / "red" / "of-a-picture-that-is-gone.jpg")
    call(commands.MAPS, stored, "maps")
    assert sorted(map(str, contents(stored / "maps"))) == ["maps.json", "red/0.png.jpg"]


@only_477af60
def test_a_stored_classifier_predicts(stored):
    (evaluation,) = stored.glob("home/evaluations/*-probe-*")
    call("trainer.predict {root}/run/model {root}/shapes {out} --local --classifier", stored, "a.csv", evaluation)
    assert len((stored / "a.csv").read_text().splitlines()) == 1 + 32


def test_a_killed_sweep_carries_on_with_its_own_defaults(stored):
    half, (unbroken,) = stored / "half-sweep", (stored / "home" / "sweeps").iterdir()
    first_log = (half / "trials" / "0" / "metrics.jsonl").read_bytes()
    call(commands.SWEEP, stored, None, "--out", half, "--local")
    assert [trial["status"] for trial in read(half / "results.json")["trials"]] == ["complete"] * 3
    assert (half / "trials" / "0" / "metrics.jsonl").read_bytes() == first_log
    begun_now = yaml.safe_load((half / "trials" / "2" / "config.yaml").read_text())
    assert (begun_now["keep"], begun_now["fp32_features"]) == ("last", True)
    for number in "012":
        assert losses(half / "trials" / number) == pytest.approx(losses(unbroken / "trials" / number), rel=1e-3)


def test_a_finished_sweep_is_found_again_by_its_settings(stored, stored_home):
    (folder,) = (stored_home / "sweeps").iterdir()
    before = contents(folder)
    call(commands.SWEEP, stored)
    assert list((stored_home / "sweeps").iterdir()) == [folder]
    assert contents(folder) == before


def test_embeddings_carry_on_with_the_same_rows(stored):
    before = pq.read_table(stored / "embeddings").to_pydict()
    for name in ("_SUCCESS", "part-000001.parquet"):
        (stored / "embeddings" / name).unlink()
    call(commands.EMBED, stored, "embeddings")
    after = pq.read_table(stored / "embeddings").to_pydict()
    torch.testing.assert_close(after.pop("embedding"), before.pop("embedding"), atol=1e-4, rtol=0)
    assert all(after.pop("class"))  # in every part, so that they still read as one table
    assert after == before  # with the model's fingerprint


def test_stored_embeddings_are_searched(stored, capsys):
    call("trainer.search {root}/run/model {root}/shapes --embeddings {out} --top 1 --text", stored, "embeddings", "red")
    table = pq.read_table(stored / "embeddings").to_pydict()
    cosines = torch.tensor(table["embedding"]) @ load_model(stored / "run" / "model").embed_texts(["red"])[0]
    assert table["id"][cosines.argmax()] in capsys.readouterr().out.split()


@pytest.mark.parametrize(
    ("command", "folder"),
    [(commands.SHARD, "shapes"), (commands.TRAIN, "run"), (commands.EMBED, "embeddings"), (commands.EXPORT, "export")],
    ids=["shard", "train", "embed", "export"],
)
def test_a_finished_folder_accepts_its_own_command(stored, command, folder):
    before = contents(stored / folder)
    call(command, stored, folder)
    assert contents(stored / folder) == before


@pytest.mark.parametrize("task", commands.EVALUATE)
def test_an_evaluation_is_shown_as_it_was_and_only_to_its_own_command(stored, task, capsys):
    (file,) = stored.glob(f"home/evaluations/*-{task}-*/results.json")
    before = contents(file.parent)
    results = call(commands.EVALUATE[task], stored, None, "--out", file.parent)
    assert results["metrics"] == read(file)["metrics"]
    assert "An earlier release computed" in capsys.readouterr().err
    with pytest.raises(UserError, match="split was 'test' and is now 'val'"):
        call(commands.EVALUATE[task], stored, None, "--out", file.parent, "--split", "val")
    assert contents(file.parent) == before


@pytest.mark.parametrize("task", commands.EVALUATE)
def test_a_task_gives_the_same_scores(stored, task):
    (file,) = stored.glob(f"home/evaluations/*-{task}-*/results.json")
    old_defaults = [
        "--precision",
        "fp32",
        *(["--features", "backbone"] if task in ("probe", "finetune", "precision") else []),
    ]
    call(commands.EVALUATE[task], stored, None, "--out", stored / "again", *old_defaults)
    expected, found = read(file)["metrics"], read(stored / "again" / "results.json")["metrics"]
    assert expected
    assert {name: found.get(name) for name in expected} == pytest.approx(expected, abs=0.01)
