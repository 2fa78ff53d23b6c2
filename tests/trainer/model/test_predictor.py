"""What a run stores with its model: the calibrated classifier, and the detector of unlike pictures."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from PIL import Image

from infra.errors import Damaged, UserError
from infra.storage import Location
from pipeline import DataSet
from trainer import load_model, predict, train
from trainer.evaluation.classifiers.calibration import fit_calibration, with_tag_threshold
from trainer.model.fingerprint import fingerprint
from trainer.model.folder import save_model
from trainer.model.outliers import OutlierDetector, tail_threshold

STRIPES = np.tile(np.repeat(np.array([0, 255], np.uint8), 4), (48, 6))


@pytest.mark.parametrize("count", [30, 200, 5000])
@pytest.mark.parametrize("spread", [0.1, 0.4])
def test_about_one_ordinary_picture_in_a_hundred_passes_the_threshold(count, spread):
    rng = np.random.default_rng(0)
    thresholds = [tail_threshold(rng.lognormal(0, spread, count)) for _ in range(200)]
    rate = (rng.lognormal(0, spread, (20_000, 1)) > thresholds).mean()
    assert 0.003 < rate < 0.016


@pytest.mark.parametrize(("pictures", "width"), [(30, 6144), (100, 6144), (300, 4)])
def test_other_pictures_are_flagged_and_no_picture_s_vector_is_kept(pictures, width):
    torch.manual_seed(0)
    kinds, factors = 3 * torch.randn(2, width), torch.randn(3, width) / 4

    def draw(count, kind=0):
        return kinds[kind] + torch.randn(count, 3) @ factors + torch.randn(count, width) / 4

    reference = draw(pictures)
    twice = np.repeat(np.arange(pictures), 2)  # each patient has two equal pictures
    for detector in (OutlierDetector.fit(reference, draw(30)), OutlierDetector.cross_fit(reference[twice], twice)):
        assert detector.flags(draw(200)).float().mean() < 0.05
        assert detector.flags(draw(50, kind=1)).all()
        assert (detector.distances(reference) > 0).all() and len(detector.directions) <= pictures / 2


def test_each_attribute_gets_its_own_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(5000, 5)) * 2
    truth = [np.exp(part) / np.exp(part).sum(1, keepdims=True) for part in (logits[:, :2], logits[:, 2:])]
    targets = np.hstack([np.eye(p.shape[1])[(rng.random((len(p), 1)) > p.cumsum(1)).sum(1)] for p in truth])
    targets[::3, 2:] = -1
    scores = logits / [10, 10, 50, 50, 50]
    calibration = fit_calibration(scores, targets, {"size": [0, 1], "colour": [2, 3, 4]})
    assert np.abs(calibration.probabilities(scores) - np.hstack(truth)).mean() < 0.01
    assert (calibration.decide(calibration.probabilities(scores)).sum(1) == 2).all()


def test_a_class_with_few_val_positives_or_none_is_seldom_predicted():
    rng = np.random.default_rng(0)
    scores, targets = rng.normal(size=(100, 5)), np.zeros((100, 5), np.int8)
    for count in range(4):
        targets[:count, count] = 1
    targets[:, 4] = scores[:, 4] + rng.normal(size=100) / 4 > 0.5
    calibration = with_tag_threshold(fit_calibration(scores, targets), scores)
    probabilities = calibration.probabilities(new := rng.normal(size=(1000, 5)))
    decided = calibration.decide(probabilities)
    assert (probabilities[:, :4].mean(0) < 0.06).all() and decided[:, :4].mean() < 0.01
    assert (decided[:, 4] == (new[:, 4] > 0.5)).mean() > 0.9


def test_the_tag_threshold_gives_the_best_f1_on_new_pictures():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(6000, 30))
    truth = rng.logistic(size=scores.shape) < scores - np.linspace(2, 6, 30)
    calibration = with_tag_threshold(fit_calibration(scores[:1000], truth[:1000].astype(np.int8)), scores[:1000])
    probabilities, truth = calibration.probabilities(scores[1000:]), truth[1000:]

    def f1(decided):
        return 2 * (decided & truth).sum() / (decided.sum() + truth.sum())

    best = max(f1(probabilities >= cut) for cut in np.arange(0.02, 0.6, 0.02))
    assert f1(calibration.decide(probabilities)) == pytest.approx(best, abs=0.005)


def test_python_gives_the_table_of_the_command_for_any_kind_of_picture(trained, labelled, tmp_path, capsys):
    raw = shutil.copytree(labelled.with_name("labelled-raw") / "test", tmp_path / "raw")
    Image.fromarray(STRIPES).save(raw / "stripes.png")
    for _ in range(2):  # it knows its own file
        predict.main([str(trained / "model"), str(raw), str(tmp_path / "out.csv"), "--precision", "fp32"])
    written = pd.read_csv(tmp_path / "out.csv", keep_default_na=False).drop(columns="error")
    assert list(written) == ["id", *sorted(tiny.COLOURS), "predicted", "unlike_training"]
    assert written[list(tiny.COLOURS)].sum(axis=1).tolist() == pytest.approx([1] * 13)
    assert written.set_index("id").loc["stripes.png", ["predicted", "unlike_training"]].tolist() == ["", True]
    assert f"training data: {written['unlike_training'].sum()} of 13" in capsys.readouterr().out
    assert sum(row.id.startswith(f"{row.predicted}/") for row in written.itertuples()) >= 11

    model, files = load_model(trained / "model"), [raw / name for name in written["id"]]
    opened = [Image.open(file).copy() for file in files]
    for pictures in (files, [file.read_bytes() for file in files], opened, list(map(np.asarray, opened))):
        table = model.predict(pictures)
        pd.testing.assert_frame_equal(table.drop(columns="id"), written.drop(columns="id"), atol=1e-4)
    assert model.predict(pd.Series(files[:2], [7, 3]))["id"].to_dict() == {7: str(files[0]), 3: str(files[1])}
    assert list(model.predict([])) == list(written)
    with pytest.raises(UserError, match=r"nowhere\.png"):
        model.predict("nowhere.png")


def test_the_predictor_is_that_of_the_kept_step(tiny_config, labelled, trained, tmp_path):
    keys = {
        "model.freeze": "both",
        "inputs.augment": "none",
        "optim.head_lr": 10.0,
        "loss.name": "unicl",
        "keep": "best",
    }
    start = {"model": {"init": trained / "model"}}
    assert train(tiny_config(start, data=[labelled], steps=2, out=tmp_path).changed(keys))["kept_step"] == 0
    model, val = load_model(tmp_path / "model"), DataSet(labelled)
    samples = [val.read(row) for row in val.rows("val")]
    scores = model.classify([sample.images[0] for sample in samples]).double().numpy()
    targets = np.array([sorted(tiny.COLOURS).index(sample.classes[0]) for sample in samples])
    table = model.predict([sample.images[0] for sample in samples])
    expected = fit_calibration(scores, targets).probabilities(scores)
    np.testing.assert_allclose(table[sorted(tiny.COLOURS)], expected, atol=0.05)
    assert model.predictor.outliers and not (tmp_path / "best" / "predictor.safetensors").exists()


def test_a_model_without_one_is_the_same_model_and_gives_plain_scores(trained, tmp_path):
    model = load_model(trained / "model")
    save_model(model, Location(tmp_path))
    plain = load_model(tmp_path)
    assert fingerprint(plain) == fingerprint(model)
    table = plain.predict(STRIPES)
    assert list(table) == ["id", *sorted(tiny.COLOURS)]
    np.testing.assert_allclose(table.drop(columns="id"), plain.classify(STRIPES), atol=1e-6)
    assert list(model.predict(STRIPES, ["a bar"])) == ["id", "a bar", "unlike_training"]


def test_a_predictor_that_is_missing_or_does_not_fit_is_refused(trained, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    record = json.loads((folder / "config.json").read_text())
    del record["checksum"], record["predictor"]["classes"][0]
    (folder / "config.json").write_text(json.dumps(record))
    with pytest.raises(Damaged, match="does not fit"):
        load_model(folder)
    (folder / "predictor.safetensors").unlink()
    with pytest.raises(Damaged, match=r"predictor\.safetensors"):
        load_model(folder)
