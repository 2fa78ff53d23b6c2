"""Training and scoring on a data set in which a sample has a shape and a colour."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
import tiny
from layouts import as_csv, write

from pipeline import make_dataset
from trainer import load_model, predict, train
from trainer.data.mix import Mix
from trainer.data.triplets import Triplets
from trainer.encoding.features import FeatureCache
from trainer.evaluate import main
from trainer.evaluation.labels import Labels
from trainer.evaluation.task import Split
from trainer.training.cached import CachedTexts

FROZEN = {"model.freeze": "both", "inputs.augment": "none", "loss.name": "unicl"}


def make_catalogue(folder, lacking):
    rows, kinds = [("image", "shape", "colour", "brand", "split")], list(itertools.product(tiny.SHAPES, tiny.COLOURS))
    for split, times in (("train", 3), ("val", 1), ("test", 1)):
        for shape, colour in kinds * times:
            tiny.draw(colour, shape, len(rows)).save(folder / f"{len(rows)}.png")
            rows.append((f"{len(rows)}.png", shape, "" if lacking and len(rows) % 5 == 0 else colour, "ours", split))
    table = write(folder, {"t.csv": as_csv(*rows)}) / "t.csv"
    return make_dataset("table", table, folder / "shop", label_column=list(rows[0][1:4]), local=True, quiet=True)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return make_catalogue(tmp_path_factory.mktemp("shop"), lacking=True)


@pytest.fixture(scope="module")
def run(shop, tiny_config, tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "run"
    train(tiny_config(FROZEN, data=[shop.location.uri], steps=30, out=out))
    return out


def test_no_negative_is_a_prompt_that_is_true_of_the_picture(tiny_config, tmp_path):
    dataset = make_catalogue(tmp_path, lacking=False)
    mix, drawn = Mix(tiny_config(data=[dataset.location.uri])), set()
    for index in range(6):
        batch = Triplets(mix, slice(None)).draw(index)
        for one, other in itertools.product(batch, batch):
            true = {dataset.classes[each][0] for each in dataset.read(one.row).classes}
            said = true.intersection(other.text.replace(".", " ").replace(",", " ").split())
            assert (one.label == other.label) == bool(said)
            drawn |= said
    assert drawn == {name for name, *_ in dataset.classes.values()}


def test_there_are_prompts_for_each_class_and_none_for_combinations(shop, run, tiny_config):
    mix = Mix(tiny_config(FROZEN, data=[shop.location.uri]))
    texts = CachedTexts(mix, FeatureCache(load_model(run / "model"), keep=False))
    assert len(texts.numbers) == len(shop.classes) * len(mix.members[0].templates)


def test_the_metric_is_the_mean_of_the_attributes_each_on_the_samples_that_have_it(shop):
    labels, split = Labels(shop), Split(shop, "train", shop.rows("train"))
    places, targets = labels.of(split)
    scores = np.random.default_rng(0).random(targets.shape)
    hits = {"shape": [], "colour": []}
    for own, row in zip(scores, split.rows[places], strict=True):
        by_id = dict(zip(labels.classes, own, strict=True))
        for name in hits:
            if true := set(shop.read(row).classes).intersection(shop.attributes[name]):
                hits[name].append(max(shop.attributes[name], key=by_id.get) in true)
    assert len(hits["colour"]) < len(hits["shape"])
    measured = labels.measure(scores, targets)(np.ones(len(places)))
    assert [measured[f"accuracy/{name}"] for name in hits] == pytest.approx([100 * np.mean(h) for h in hits.values()])
    assert measured["accuracy"] == pytest.approx(np.mean([100 * np.mean(own) for own in hits.values()]))
    assert list(Labels(shop, ["Colour"]).attributes) == ["colour"]


def test_a_run_validates_each_attribute_and_its_model_knows_them(shop, run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    last = [line for line in lines if "val/score" in line][-1]
    each = [last[f"shop/val/zero_shot/accuracy/{name}"] for name in ("shape", "colour")]
    assert last["val/score"] == pytest.approx(np.mean(each), abs=0.01)
    assert load_model(run / "model").defaults.attributes == shop.attributes


@pytest.mark.parametrize(
    ("task", "prefix"),
    [
        (["zero-shot"], "zero_shot"),
        (["probe", "--fractions", 100, "--features", "backbone"], "labels_100"),
        (["finetune", "--fractions", 100, "--steps", 2, "--batch_size", 8], "labels_100"),
    ],
)
def test_each_task_scores_and_reports_each_attribute(shop, run, tmp_path, task, prefix):
    main([task[0], str(run / "model"), shop.location.uri, *map(str, task[1:]), "--out", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())
    each = {name: results["metrics"][f"{prefix}/accuracy/{name}"] for name in ("shape", "colour")}
    assert results["metrics"][f"{prefix}/accuracy"] == pytest.approx(np.mean(list(each.values())))
    assert results["intervals"].keys() == results["metrics"].keys()
    assert task[0] != "probe" or each["colour"] > 70
    (page,) = tmp_path.rglob("report.html")
    assert all(f"Confusion matrix: {name}" in page.read_text() for name in each)


def test_predict_names_one_class_of_each_attribute_and_keeps_a_corrected_file(shop, run, tmp_path):
    words = [str(run / "model"), str(shop.location), str(out := tmp_path / "out.csv"), "--local"]
    for _ in range(2):
        predict.main(words)
    table = pd.read_csv(out, keep_default_na=False).query("not unlike_training")
    for name in shop.attributes:
        own = table[shop.attributes[name]]
        assert (own.idxmax(axis=1) == f"{name}=" + table[f"predicted_{name}"]).all()
        np.testing.assert_allclose(own.sum(axis=1), 1)
    out.write_text(out.read_text().replace(f",{table['predicted_shape'].iloc[0]},", ",other,", 1))
    with pytest.raises(ValueError, match="never overwritten"):
        predict.main(words)
