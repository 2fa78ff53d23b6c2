"""The recipe auto, from tiny starts."""

import csv
import json
import signal

import pytest
import tiny
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

from infra.errors import Stopped
from infra.tracking.mirror import ID_TAG
from infra.tracking.store import Store
from pipeline import DataSet
from trainer import Config, load_model, train
from trainer.auto import driver, planner, screening, starts, top_layers
from trainer.auto.entry import is_auto
from trainer.auto.record import RaceRecord
from trainer.config.flags import layers_from
from trainer.encoding import features
from trainer.model.tokens import TextTokenizer
from tune import sweep_lambda
from unireco.cli import dispatch

HERE = {"local": True, "precision": "fp32", "batch_size": 16}


@pytest.fixture(scope="module", autouse=True)
def tiny_starts(siglip, text_encoder, tmp_path_factory):
    """A list of a SigLIP, a pair of encoders, and a model that cannot be had."""
    folder = tmp_path_factory.mktemp("starts")
    image = tiny.write_image_encoder(folder / "dinov2", num_hidden_layers=3)
    pair = {"model.image": str(image), "model.text": str(text_encoder), "model.dim": 16, "inputs.image_size": 32}
    listed = [
        {"name": "joint", "keys": {"model.init": str(siglip), "epochs": 2}},
        {"name": "absent", "keys": {"model.init": str(folder / "absent")}},
        {"name": "pair", "keys": pair | {"epochs": 2}},
    ]
    (folder / "starts.yaml").write_text(yaml.safe_dump(listed))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(starts, "LIST", folder / "starts.yaml")
        patch.setattr(top_layers, "MOST_EPOCHS", 3)
        yield


@pytest.fixture
def short_race(monkeypatch):
    """Only the trials that every start gets, with no MLflow."""
    monkeypatch.setattr(planner, "PASSES", 0)
    monkeypatch.setattr(top_layers, "NOTHING_TO_GAIN", 0)
    monkeypatch.setattr("trainer.launch.driver.find_spec", lambda name: None)


@pytest.fixture(scope="module")
def run(captioned, labelled, tmp_path_factory):
    out = tmp_path_factory.mktemp("auto") / "run"
    train(data=[captioned, labelled], out=out, **HERE)
    return out


def read(file):
    return json.loads(file.read_text())


def weights(run):
    return load_file(run / "model/model.safetensors")


@pytest.mark.parametrize(
    ("recipe", "keys", "expected"),
    [
        (None, {}, True),
        ("auto", {}, True),
        (None, {"loss.name": "reco", "batch_size": 8, "optim.lr": 0.1, "minutes": 1}, True),
        (None, {"steps": 3}, False),
        (None, {"epochs": 1}, False),
        (None, {"model.lora": 0}, False),
        ("align", {}, False),
    ],
)
def test_what_leaves_a_run_to_auto(recipe, keys, expected):
    assert is_auto(layers_from(recipe, {"data": ["photos"]} | keys)) is expected
    if recipe is None:
        assert is_auto(Config(data=["photos"]).changed(keys).layers) is expected


def test_minutes_are_refused_in_a_manual_run():
    with pytest.raises(ValueError, match=r"minutes is for the recipe auto.*but the recipe align sets those"):
        train("align", data="photos", minutes=5, local=True)


def test_keys_may_be_dotted_with_no_recipe_too():
    with pytest.raises(ValueError, match=r"but model\.lora sets those"):
        train(**{"model.lora": 4}, data="photos", minutes=5, local=True)


def test_the_model_is_the_best_candidate_on_val(run):
    race, results = read(run / "race.json"), read(run / "results.json")
    scored = [each for each in race["candidates"] if each["status"] == "complete"]
    assert {each["start"] for each in scored} == {"joint", "pair"}
    assert {each["kind"] for each in scored} == {"untrained", "probe", "heads", "layers"}
    losses = [each["keys"].get("loss.name") for each in race["candidates"] if each["slot"][0] == "race"]
    assert set(losses) >= {"infonce", "unicl", "sigmoid", "reco", "unireco"}
    assert losses.index("unireco") < min(losses.index("infonce"), losses.index("reco"))
    assert any(each["status"] == "stopped early" for each in race["candidates"])
    assert results["metrics"]["val/score"] == pytest.approx(max(each["score"] for each in scored))


def test_the_verdict_is_on_test_against_the_untrained_start(run, browser):
    verdict = read(run / "verdict.json")
    assert (verdict["split"], verdict["samples"], verdict["start"]["name"]) == ("test", 24, "joint")
    assert verdict["gain"]["value"] == pytest.approx(verdict["trained"]["score"] - verdict["start"]["score"])
    assert verdict["gain"]["low"] > 0
    assert "Training helped" in browser.check(run / "report.html")


def test_every_candidate_is_a_child_run_in_mlflow(run):
    client, experiment = Store.from_environment().open()
    (parent,) = client.search_runs([experiment], f"tags.`{ID_TAG}` = '{read(run / 'run.json')['id']}'")
    children = client.search_runs([experiment], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    assert parent.info.status == "FINISHED" and "loss.name" in parent.data.params
    assert len(parent.inputs.dataset_inputs) == 2 and len(parent.outputs.model_outputs) == 1
    assert list(run.rglob("model.safetensors")) == [run / "model/model.safetensors"]
    assert len(children) == len(read(run / "race.json")["candidates"])
    assert all("val/score" in child.data.metrics for child in children)


def test_its_config_repeats_the_model_without_the_race(run, tmp_path):
    train(run / "config.yaml", out=tmp_path)
    assert not (tmp_path / "race.json").exists()
    assert_close(weights(tmp_path), weights(run))


def test_a_finished_run_repeats_its_verdict_and_predicts_with_no_flag(run, labelled, tmp_path, capsys):
    before = (run / "race.json").read_bytes()
    dispatch(["train", "--out", str(run), "--local"])
    assert capsys.readouterr().out.splitlines()[-2] == "Training helped."
    assert (run / "race.json").read_bytes() == before

    pictures = labelled.with_name("labelled-raw") / "test" / "red"
    dispatch(["predict", str(run / "model"), str(pictures), str(tmp_path / "out.csv"), "--local"])
    rows = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert all(sum(float(row[name]) for name in tiny.COLOURS) == pytest.approx(1, abs=1e-3) for row in rows)


def test_other_keys_are_refused_in_its_folder(run, captioned, labelled):
    with pytest.raises(ValueError, match="minutes was 20 and is now 5"):
        train(data=[captioned, labelled], out=run, minutes=5, **HERE)


@pytest.mark.usefixtures("short_race")
def test_stopped_at_each_stage_it_goes_on_with_the_same_plan(labelled, tmp_path, monkeypatch):
    listed = tmp_path / "exclude.csv"
    listed.write_text("\n".join(["id", *DataSet(labelled).index["id"].to_pylist()[::12]]))
    train(data=labelled, out=tmp_path / "whole", exclude=listed, **HERE)
    assert read(tmp_path / "whole/run.json")["samples"] == {"labelled": 44}
    save, saves = RaceRecord.save, iter(range(1000))

    def save_and_stop(record):
        save(record)
        if (count := next(saves)) % 4 == 3:
            signal.raise_signal(signal.SIGINT if count % 8 == 3 else signal.SIGTERM)

    monkeypatch.setattr(RaceRecord, "save", save_and_stop)
    stops = 0
    while not (tmp_path / "broken/report.html").exists():
        try:
            train(data=labelled, out=tmp_path / "broken", exclude=listed, **HERE)
        except Stopped as stop:
            assert f"run the same command with --out {tmp_path / 'broken'}" in str(stop)
            stops += 1
            listed.unlink(missing_ok=True)
    whole, broken = (read(tmp_path / name / "race.json")["candidates"] for name in ("whole", "broken"))
    assert stops >= 3
    assert [(each["keys"], each["score"]) for each in broken] == [(each["keys"], each["score"]) for each in whole]
    assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"))


@pytest.mark.usefixtures("short_race")
def test_the_users_keys_are_held(captioned, tmp_path):
    train(data=captioned, out=tmp_path, loss={"lam": 0.2}, inputs={"resize": "pad"}, max_samples=40, **HERE)
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (config["loss"]["name"], config["loss"]["lam"], config["inputs"]["resize"]) == ("reco", 0.2, "pad")
    assert read(tmp_path / "run.json")["samples"] == {"captioned": 40}


@pytest.mark.usefixtures("short_race")
def test_a_temperature_alone_and_an_augmentation_are_held_too(captioned, tmp_path, capsys):
    train(data=captioned, out=tmp_path, loss={"tau": 0.05}, inputs={"augment": "crop"}, **HERE)
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (config["loss"]["tau"], config["inputs"]["augment"]) == (0.05, "crop")
    assert "The winner was then trained with it" in capsys.readouterr().out


@pytest.mark.usefixtures("short_race")
def test_the_plan_s_work_is_not_done_again(captioned, tmp_path, monkeypatch):
    """Pieces of encoding divide each text once, and the verdict loads no start, nor hashes the winner's towers."""
    divided, hashed, judge = [], [], driver._judge
    parts, name = TextTokenizer.parts, features.tower_name
    monkeypatch.setattr(TextTokenizer, "parts", lambda self, text: divided.append((self, text)) or parts(self, text))

    def watched(*arguments):
        monkeypatch.setattr(features, "tower_name", lambda *given: hashed.append(given) or name(*given))
        judge(*arguments)

    monkeypatch.setattr(driver, "_judge", watched)
    verdict = train(data=captioned, out=tmp_path, **HERE)["verdict"]
    assert not hashed
    first_start = [text for owner, text in divided if owner is divided[0][0] and "number" in text]
    assert len(first_start) == len(set(first_start)) == 48

    (tmp_path / "report.html").unlink()
    assert train(data=captioned, out=tmp_path, **HERE)["verdict"] == verdict and hashed


def test_a_start_with_mlp_heads_is_not_solved_by_cca():
    assert starts.Start.of("own", {"model.head": "mlp"}).keys["model.head_init"] == "random"


@pytest.mark.usefixtures("short_race")
def test_with_too_little_time_it_trains_on_a_part_and_says_what_more_would_buy(labelled, tmp_path, capsys):
    train(data=labelled, out=tmp_path, minutes=0.001, **HERE)
    assert read(tmp_path / "run.json")["samples"] == {"labelled": 16}
    assert "There was time to encode 16 of the 48 training samples. With --minutes 1 " in capsys.readouterr().out


@pytest.mark.usefixtures("short_race")
@pytest.mark.parametrize(("sizes", "split"), [({"train": 32, "val": 32}, "val"), ({"train": 32, "test": 12}, "test")])
def test_with_no_test_or_no_val_split(sizes, split, tmp_path):
    data = tiny.make_set(tmp_path / "set", captions=False, classes=True, sizes=sizes)
    verdict = train(data=data, out=tmp_path / "run", **HERE)["verdict"]
    hold_out = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["val"]["hold_out"]
    assert (verdict["split"], hold_out) == (split, driver.HOLD_OUT if split == "val" else 0)
    assert verdict["samples"] < 32


@pytest.mark.usefixtures("short_race")
def test_layers_that_win_become_the_run(captioned, tmp_path, monkeypatch):
    def favouring_layers(candidates):
        return next((each for each in candidates if each.kind == "layers"), None) or best_of(candidates)

    best_of = planner.best_of
    monkeypatch.setattr(planner, "best_of", favouring_layers)
    monkeypatch.setattr(top_layers, "NOTHING_TO_GAIN", 101)
    results = train(data=captioned, out=tmp_path / "run", **HERE)
    assert results["metrics"]["val/score"] == read(tmp_path / "run/race.json")["candidates"][-1]["score"]
    assert not list((tmp_path / "run/trial").rglob("*.safetensors"))
    assert load_model(tmp_path / "run/model").embed_texts("a red bar").shape == (1, 16)
    train(tmp_path / "run/config.yaml", out=tmp_path / "again")
    assert_close(weights(tmp_path / "again"), weights(tmp_path / "run"))


@pytest.mark.parametrize("named", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_a_sweep_with_no_recipe_takes_the_best_start_and_keeps_it(
    named, captioned, text_encoder, tmp_path, monkeypatch
):
    flags = ["--data", captioned, "--lam", 0.3, "--steps", 2, "--local", "--batch_size", 16, "--precision", "fp32"]
    flags = list(map(str, [*flags, *(["--out", tmp_path] if named else [])]))
    with monkeypatch.context() as patch:
        patch.setattr(screening, "first_score", lambda contender, record: contender.name == "pair")
        results = sweep_lambda.main(flags)
    if named:
        best = yaml.safe_load((tmp_path / "best.yaml").read_text())
        assert (best["model"]["text"], best["model"]["freeze"], best["steps"]) == (str(text_encoder), "both", 2)
        assert (best["loss"]["name"], best["val"]["max_samples"]) == ("reco", 5000)
    monkeypatch.setattr(starts, "LIST", None)
    assert sweep_lambda.main(flags) == results
