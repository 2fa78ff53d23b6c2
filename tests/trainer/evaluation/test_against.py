"""`evaluate` with another model, and with several data sets."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from infra.errors import UserError
from infra.storage import Location
from trainer import load_model
from trainer.evaluate import main
from trainer.evaluation import intervals
from trainer.model.folder import save_model


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 100)


@pytest.fixture(scope="module")
def worse(model, tmp_path_factory):
    """The model with a random image head, and no record of its training."""
    broken, folder = load_model(model), tmp_path_factory.mktemp("worse") / "model"
    with torch.no_grad():
        for weight in broken.image_head.parameters():
            weight.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
    save_model(broken, Location(folder))
    return folder


def test_the_gap_is_between_the_scores_that_each_gets_alone(
    evaluate, model, worse, captioned, browser, tmp_path, capsys
):
    ours, theirs = (evaluate("retrieval", each, captioned)["metrics"] for each in (model, worse))
    results = main(list(map(str, ["retrieval", model, captioned, "--against", worse, "--out", tmp_path])))
    assert (results["metrics"], results["against"]["metrics"]) == (ours, theirs)
    for name, gap in results["against"]["gaps"].items():
        assert gap["low"] < gap["value"] == pytest.approx(ours[name] - theirs[name])
    assert "In mean recall, the model is higher than the other" in capsys.readouterr().out
    changes, own = (pd.read_csv(tmp_path / name) for name in ("changes.csv", "predictions.csv"))
    assert dict(changes[["item", "model"]].values) == dict(own[["text", "text_to_image_rank"]].values)
    for words in (["--against", str(model)], []):
        with pytest.raises(UserError, match="against was"):
            main(["retrieval", str(model), str(captioned), *words, "--out", str(tmp_path)])
    gained = (changes["model"] < changes["other"]).sum()
    assert f"These are 5 of {gained} that gained. The rest are in changes.csv." in browser.check(
        tmp_path / "report.html"
    )


def test_what_either_model_trained_on_is_left_out(evaluate, trained, worse, labelled):
    assert evaluate("zero-shot", worse, labelled, "--split", "all")["leaked"] == 0
    results = evaluate("zero-shot", worse, labelled, "--split", "all", "--against", trained / "model")
    assert (results["leaked"], results["protocol"]["samples"]) == (48, 24)
    assert results["trained_on"]["labelled (for the other model)"] == 48


def test_a_model_is_probed_with_its_head_against_a_bare_backbone(evaluate, model, labelled):
    words = ["probe", model, labelled, "--fractions", 100]
    results = evaluate(*words, "--against", "test_resnet", "--pretrained", "false", "--image_size", 32)
    assert results["metrics"] == evaluate(*words)["metrics"]
    assert "backbone" in results["protocol"]["against"]["features"]
    assert results["against"]["gaps"].keys() == results["metrics"].keys()


def test_several_data_sets_get_a_row_each_and_their_mean(evaluate, model, worse, labelled, films, tmp_path, capsys):
    words = list(map(str, ["zero-shot", model, labelled, "--against", worse, "--out", tmp_path, films]))
    results = main(words)
    rows = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "  zero_shot/" in line]
    assert rows == ["labelled", "films", "mean"]
    assert results == json.loads((tmp_path / "results.json").read_text()) == main(words)
    assert results["datasets"]["films"] == json.loads((tmp_path / "films/results.json").read_text())
    assert results["datasets"]["films"]["metrics"] == evaluate("zero-shot", model, films)["metrics"]

    terms = list(zip(results["datasets"].values(), ("zero_shot/accuracy", "zero_shot/auc"), strict=True))
    assert results["metrics"] == {"zero_shot/score": np.mean([own["metrics"][name] for own, name in terms])}
    gaps = [own["against"]["gaps"][name]["value"] for own, name in terms]
    assert results["against"]["gaps"]["zero_shot/score"]["value"] == pytest.approx(np.mean(gaps))
    with pytest.raises(UserError, match="something else"):
        main(["zero-shot", str(model), str(labelled), "--out", str(tmp_path)])


def test_a_data_set_that_is_unfit_or_given_twice_is_refused_before_any_work(model, labelled, captioned, tmp_path):
    for second, cause in ((captioned, "has no classes"), (labelled, "given twice")):
        with pytest.raises(UserError, match=cause):
            main(list(map(str, ["zero-shot", model, labelled, second, "--out", tmp_path / "out"])))
    assert not (tmp_path / "out").exists()


def test_the_interval_of_a_mean_adds_its_terms_errors_in_squares():
    assert intervals.of_mean([[50, 47, 56], [70, 66, 78]]) == [60, 57.5, 65]
