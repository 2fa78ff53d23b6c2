"""A model is used with its own prompts and classes, with no flag."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
import torch

from infra.errors import UserError
from trainer import load_model, predict, train
from trainer.encoding.features import FeatureCache
from trainer.evaluation.validation import Validator
from trainer.model.prompts import TEMPLATES, prompts_for_names

PROMPTS = ["the bar is {} .", "{} on grey"]
COLOURS = ["blue", "green", "red", "yellow"]


@pytest.fixture(scope="module")
def prompted(tiny_config, labelled, tmp_path_factory):
    out = tmp_path_factory.mktemp("prompted") / "run"
    train(tiny_config(data=[{"path": labelled, "prompts": PROMPTS}], steps=2, out=out))
    return out / "model"


@pytest.fixture(scope="module")
def pictures(labelled):
    return labelled.with_name("labelled-raw") / "test" / "red"


def test_classify_and_predict_need_neither_classes_nor_prompts(prompted, pictures, tmp_path):
    model, files = load_model(prompted), sorted(pictures.iterdir())
    expected = model.classify(files, COLOURS, PROMPTS)
    assert not torch.allclose(expected, model.classify(files, COLOURS, "photo"))
    torch.testing.assert_close(model.classify(files), expected)

    predict.main([str(prompted), str(pictures), str(tmp_path / "scores.csv"), "--precision", "fp32"])
    rows = csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())
    stored = [model.predictor.as_stored(file, "window") for file in files]
    probabilities = model.predictor.classifier.calibration.probabilities(model.classify(stored).double().numpy())
    np.testing.assert_allclose([[float(row[name]) for name in COLOURS] for row in rows], probabilities, atol=1e-3)


def test_evaluate_and_validation_use_them(prompted, evaluate, labelled, tiny_config):
    assert evaluate("zero-shot", prompted, labelled)["protocol"]["prompts"] == PROMPTS
    assert evaluate("similarity", prompted, labelled)["protocol"]["pairs"]["prompts"] == PROMPTS
    assert len(evaluate("zero-shot", prompted, labelled, "--prompts", "photo")["protocol"]["prompts"]) == 12

    validator = Validator(tiny_config({"val.data": [labelled]}))
    validator.score(FeatureCache(load_model(prompted), keep=False, precision="fp32"))
    assert validator.tasks["labelled"][0].templates.lines == PROMPTS


def test_with_chest_pairs_normal_is_the_opposite_of_a_disease(prompted, pictures):
    scores = load_model(prompted).classify(pictures.iterdir(), ["No Finding", "disease", "red"], "chest-pairs")
    assert scores[:, 0].any()
    torch.testing.assert_close(scores[:, 0], -scores[:, 1])


def test_a_run_that_starts_from_it_takes_its_prompts(prompted, tiny_config, labelled, tmp_path):
    train(tiny_config({"model.init": str(prompted)}, data=[labelled], steps=1, out=tmp_path))
    assert json.loads((tmp_path / "model/config.json").read_text())["defaults"]["prompts"] == PROMPTS


def test_a_model_of_photos_is_not_asked_for_a_photo_of_a_pneumonia(trained):
    own = load_model(trained / "model").defaults.prompts
    assert prompts_for_names(["normal", "Pneumonia"], own).lines == TEMPLATES["chest"]
    assert prompts_for_names(["chest", "lungfish"], own).lines == TEMPLATES["photo"]


def test_a_table_is_not_taken_for_paths_or_texts(prompted, pictures):
    model, frame = load_model(prompted), pd.DataFrame({"image": sorted(pictures.iterdir()), "text": "red"})
    for embed in (model.embed_images, model.embed_texts, model.classify):
        with pytest.raises(UserError, match="A DataFrame is a whole table"):
            embed(frame)
    assert model.embed_images(frame["image"]).shape == model.embed_texts(frame["text"]).shape == (3, 16)
    with pytest.raises(UserError, match="A float is no picture"):
        model.embed_images([float("nan")])
