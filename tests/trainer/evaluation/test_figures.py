"""What keeps a figure from misleading: chance, positives, warnings, views, subgroups, and the report."""

import csv
import itertools
import json
import tracemalloc
from html.parser import HTMLParser

import layouts
import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from sklearn.metrics import roc_auc_score
from torch.nn.functional import normalize

from infra import upgrade
from infra.errors import UserError
from pipeline import DataSet, make_dataset
from trainer import embed, load_model, search, train
from trainer.config import flags
from trainer.data.pinned import PinnedDataSets
from trainer.evaluate import main
from trainer.evaluation.tasks import TASKS, classification
from trainer.evaluation.tasks.retrieval import chance_of_a_hit
from trainer.evaluation.validation import Validator
from tune.study.driver import shared_validation

MARKUP = "<script>alert(1)</script>"
RARE = "=<b>rare"


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    """Two pictures a study, of which only the second shows the class red. Every report has one sentence in common."""
    raw, lines = tmp_path_factory.mktemp("studies"), []
    for number in range(84):
        colour, split = list(tiny.COLOURS)[number % 2], ("train", "val", "test")[number // 28]
        labels = [colour] * (colour == "red") + ["bar"] * (number % 3 == 0) + [RARE] * (number % 28 == 5)
        for view, text in enumerate([f"a {MARKUP} photo", f"{colour} number {number}"]):
            name = f"{number}-{view}.png"
            tiny.draw(colour if view else "blue", "bar" if number % 3 == 0 else "circle", name).save(raw / name)
            lines.append(
                (number, name, text, "|".join([*labels, "any"]), split, "F" if number % 7 < 4 else "M", number)
            )
    layouts.write(raw, {"t.csv": layouts.as_csv(("study", "image", "text", "label", "split", "sex", "age"), *lines)})
    options = {"id_column": "study", "keep_columns": ["sex", "age"], "local": True, "quiet": True}
    return make_dataset("table", raw / "t.csv", raw / "studies", **options).location.path


def held_out(dataset):
    dataset = DataSet(dataset)
    return [dataset.read(row) for row in dataset.rows("test")]


@pytest.mark.parametrize(("right", "depth"), [(1, 1), (2, 3), (4, 3), (1, 10)])
def test_chance_is_the_share_of_all_orders_that_hit(right, depth):
    hits = [min(order[:depth]) < right for order in itertools.permutations(range(6))]
    assert chance_of_a_hit(np.array([right]), 6, depth) == pytest.approx(np.mean(hits))


def test_shared_sentences_raise_chance_and_whole_reports_do_not(evaluate, model, studies, capsys):
    each = evaluate("retrieval", model, studies)
    said = capsys.readouterr()
    assert each["chance_levels"]["text_to_image/recall_1"] == pytest.approx(100 * (1 + 1 / 28) / 2)
    assert each["positives"]["text_to_image/recall_1"] == (28 + 1) / 2
    assert "one is right for 28 images" in said.out

    whole, samples, encoder = (
        evaluate("retrieval", model, studies, "--texts", "whole", "--precision", "fp32"),
        held_out(studies),
        load_model(model),
    )
    texts = encoder.embed_texts([" ".join(sample.texts) for sample in samples])
    cosines = texts @ encoder.embed_images([sample.images[0] for sample in samples]).T
    found = (cosines >= cosines.diag()[:, None]).sum(1) <= 10
    assert whole["metrics"]["text_to_image/recall_10"] == pytest.approx(100 * found.double().mean())
    assert whole["chance_levels"]["text_to_image/recall_10"] == pytest.approx(100 * 10 / 28)
    assert "share texts" not in capsys.readouterr().out


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Four reports in each split, which share a sentence. The last two differ only in letter case."""
    raw, lines = tmp_path_factory.mktemp("reports"), []
    for number, split in enumerate(["train"] * 4 + ["val"] * 4):
        tiny.draw("red", "bar", number).save(raw / f"{number}.png")
        finding = ("Mild edema.", "Small effusion.", "No change.", "No CHANGE.")[number % 4]
        lines.append((f"{number}.png", "The heart is normal.", finding, split))
    layouts.write(raw, {"t.csv": layouts.as_csv(("image", "findings", "impression", "split"), *lines)})
    return make_dataset("table", raw / "t.csv", raw / "reports", test=0, local=True, quiet=True).location.path


def test_reports_are_retrieved_whole_and_equal_ones_are_equal_hits(evaluate, model, reports):
    results = evaluate("retrieval", model, reports, "--split", "val")
    assert results["protocol"]["gallery"] == {"images": 4, "texts": 3}
    assert results["positives"]["text_to_image/recall_1"] == (1 + 1 + 2 + 2) / 4
    assert (
        evaluate("retrieval", model, reports, "--split", "val", "--texts", "each")["protocol"]["gallery"]["texts"] == 5
    )


def test_an_old_run_validates_by_its_own_rules(tiny_config, studies, reports, table_set):
    rows = [(colour, "", colour, f"{colour}{n}", "val") for colour in ("red", "blue") for n in range(10)]
    odd = table_set([*rows, ("red", "", "red|blue", "both", "train")])
    old = {key: value for key, value in upgrade.TRAINING_KEYS.items() if key.startswith("val.")}

    def rules(keys):
        tasks = Validator(tiny_config(keys, data=[studies, reports, odd])).tasks
        return len(tasks["studies"][1].counted), len(tasks["reports"][0].pairing[0]), tasks["set"][0].names

    assert rules({}) == (1, 3, ["zero_shot/accuracy"])
    assert rules(old) == (3, 5, ["zero_shot/auc"])

    def runs(dataset):
        return [(tiny_config(keys, data=[dataset]), PinnedDataSets()) for keys in (old, {})]

    shared_validation(runs(table_set(rows)))  # on which the rules make no difference
    for dataset, key in ((reports, "texts"), (odd, "min_positives")):
        with pytest.raises(UserError, match=f"validated differently: .*val.{key}"):
            shared_validation(runs(dataset))


def test_rare_classes_are_listed_and_out_of_the_mean(evaluate, model, studies, capsys):
    results = evaluate("zero-shot", model, studies)
    metrics, said = results["metrics"], capsys.readouterr()
    assert metrics["zero_shot/auc"] == metrics["zero_shot/auc/red"] != metrics["zero_shot/auc/bar"]
    assert f"too few positives or negatives: {RARE} (1), bar (9)" in said.out and not said.err
    assert (results["positives"]["zero_shot/auc"], results["positives"]["zero_shot/auc/bar"]) == ([14, 14], 9)

    every = evaluate("zero-shot", model, studies, "--min_positives", 1)["metrics"]
    assert every.pop("zero_shot/auc") == pytest.approx(np.mean(list(every.values())))
    with pytest.raises(UserError, match="No class has 15 positives"):
        evaluate("zero-shot", model, studies, "--min_positives", 15)


def test_a_split_with_no_common_class_is_scored_by_its_commonest(evaluate, model, studies):
    assert evaluate("zero-shot", model, studies, "--classes", "bar", RARE)["protocol"]["in_mean"] == ["bar"]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """One class a sample, but for the last, which has two. One sample is alone at its site."""
    raw, lines = tmp_path_factory.mktemp("shop"), []
    for number in range(25):
        colour, site = ("red", "blue")[number % 2], "far" if number == 0 else "near" if number < 7 else "here"
        tiny.draw("green" if number == 0 else colour, "square", number).save(raw / f"{number}.png")
        lines.append((f"{number}.png", "red|blue" if number == 24 else colour, "test", site))
    layouts.write(raw, {"t.csv": layouts.as_csv(("image", "label", "split", "site"), *lines)})
    options = {"keep_columns": ["site"], "val": 0, "local": True, "quiet": True}
    return make_dataset("table", raw / "t.csv", raw / "shop", **options).location.path


def test_the_metric_follows_the_bulk_of_the_labels_and_the_odd_rows_are_said(evaluate, model, shop, capsys):
    results = evaluate("zero-shot", model, shop)
    assert "zero_shot/accuracy" in results["metrics"] and results["protocol"]["samples"] == 24
    assert "'24.png'" in capsys.readouterr().out
    assert "zero_shot/auc" in evaluate("zero-shot", model, shop, "--multi_label_share", 0)["metrics"]


def test_a_subgroup_of_one_gets_no_interval(evaluate, model, shop, capsys):
    rows = {row["value"]: row for row in evaluate("zero-shot", model, shop, "--by", "site")["subgroups"]["rows"]}
    assert (rows["far"]["samples"], rows["far"]["score_interval"], rows["far"]["gap_interval"]) == (1, None, None)
    assert "too few" in capsys.readouterr().out
    low, high = rows["near"]["gap_interval"]
    assert low < rows["near"]["gap"] < high and high - low > 30  # of six samples


def test_memory_does_not_grow_with_the_square_of_the_classes(evaluate, model, table_set, tmp_path, monkeypatch):
    held = [(colour, "", colour, f"{colour}{n}", "test") for colour in ("red", "blue") for n in "123"]
    many = [("green", "", "|".join(f"{kind}{number}" for number in range(1000)), kind, "train") for kind in "ab"]
    dataset = table_set([*held, *many])
    (tmp_path / "prompts").write_text("{}")
    words = ("zero-shot", model, dataset, "--prompts", tmp_path / "prompts", "--multi_label_share", 0.5)
    load_model(model)  # so that no import is counted
    tracemalloc.start()
    metrics = evaluate(*words)["metrics"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(metrics) == 3 and peak < 25e6

    monkeypatch.setattr(classification, "MOST_SCORES", 10_000)
    with pytest.raises(UserError, match="limit for their product is 10,000"):
        evaluate(*words)


def test_validation_scores_the_chosen_classes(tiny_config, studies, labelled):
    def validator(keys):
        return Validator(tiny_config(flags.typed(keys), data=[studies, labelled]))

    assert validator({}).tasks["studies"][1].counted == ["red"]
    assert f"{RARE} (1), bar (9)" in validator({}).notes()[0]
    assert len(validator({"val.min_positives": 1}).tasks["studies"][1].counted) == 3
    chosen = validator({"val.classes": "BAR"})
    assert (chosen.tasks["studies"][1].counted, list(chosen.tasks)) == (["bar"], ["studies"])
    for keys, message in (({"val.classes": ["baz"]}, "Did you mean bar"), ({"val.min_positives": 99}, "Change val")):
        with pytest.raises(UserError, match=message):
            validator(keys)


def test_all_views_are_averaged_in_evaluate_embed_and_search(evaluate, model, studies, tmp_path, capsys):
    samples, encoder = held_out(studies), load_model(model)
    means = normalize(torch.stack([encoder.embed_images(sample.images).sum(0) for sample in samples]))
    cosines = means @ encoder.embed_texts("red")[0]
    (tmp_path / "prompts").write_text("{}")
    results = evaluate("zero-shot", model, studies, "--views", "all", "--prompts", tmp_path / "prompts")
    wanted = 100 * roc_auc_score(["red" in sample.classes for sample in samples], cosines)
    assert results["metrics"]["zero_shot/auc/red"] == pytest.approx(wanted)

    common = [str(model), str(studies), "--split", "test", "--precision", "fp32"]
    embed.main([*common, str(tmp_path / "out"), "--views", "all", "--local"])
    torch.testing.assert_close(torch.tensor(pq.read_table(tmp_path / "out")["embedding"].to_pylist()), means)
    for more in ([], ["--embeddings", str(tmp_path / "out")]):
        capsys.readouterr()
        search.main([*common, "--text", "red", "--top", "1", "--views", "all", *more])
        assert capsys.readouterr().out.split("\t")[:2] == [f"{cosines.max():.3f}", samples[cosines.argmax()].id]
    with pytest.raises(UserError, match="another --views"):
        search.main([*common, "--text", "red", "--embeddings", str(tmp_path / "out")])


@pytest.mark.parametrize("words", [["probe"], ["finetune", "--steps", 10, "--batch_size", 16, "--lr", 0.001]])
def test_a_classifier_learns_what_only_the_second_view_shows(evaluate, model, studies, words):
    more = [*words[1:], "--fractions", 100, "--classes", "red", "--views", "all"]
    assert evaluate(words[0], model, studies, *more)["metrics"]["labels_100/auc"] > 95


def test_subgroups_get_their_scores_and_the_interval_of_each_gap(browser, model, studies, tmp_path, capsys):
    def run(column):
        main(
            [
                "zero-shot",
                str(model),
                str(studies),
                "--by",
                column,
                "--min_positives=1",
                "--out",
                str(tmp_path / column),
            ]
        )
        return json.loads((tmp_path / column / "results.json").read_text())["subgroups"]

    found = {(row["metric"].rpartition("/")[2], row["value"]): row for row in run("sex")["rows"]}
    rows = list(csv.DictReader((tmp_path / "sex/predictions.csv").read_text().splitlines()))
    for name, sex in itertools.product(("red", "bar"), "FM"):
        own = [row for row in rows if (int(row["id"]) % 7 < 4) == (sex == "F")]
        truth = [name in row["label"].lstrip("'").split("|") for row in own]
        assert found[name, sex]["score"] == pytest.approx(100 * roc_auc_score(truth, [float(row[name]) for row in own]))
        assert (found[name, sex]["samples"], found[name, sex]["positives"]) == (len(own), sum(truth))
    red, mean = found["red", "M"], found["auc", "M"]
    assert red["gap"] == pytest.approx(red["score"] - found["red", "F"]["score"])
    assert red["gap_interval"][0] < red["gap"] < red["gap_interval"][1]
    # Only one sex has the rare class, so it is in no gap.
    assert mean["gap"] == pytest.approx((red["gap"] + found["bar", "M"]["gap"]) / 2)
    assert "A gap is against F" in capsys.readouterr().out

    assert {row["value"] for row in run("age")["rows"]} == {"56 to 62", "63 to 69", "70 to 76", "77 to 83"}
    with pytest.raises(UserError, match="no kept column 'site'"):
        run("site")
    assert "AUC for red" in browser.check(tmp_path / "sex/report.html").partition("Subgroups")[2]


class Elements(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("task", TASKS)
def test_every_task_writes_its_scores_and_a_page_that_keeps_markup_as_text(model, studies, browser, tmp_path, task):
    (queries := tmp_path / "q.csv").write_text(f"class,text,image\nred,{MARKUP},57\n")
    (boxes := tmp_path / "b.csv").write_text(f"id,class,x,y,w,h\n57,{MARKUP},1,1,9,9\n58,=red,1,1,9,9\n")
    flags = {"precision": ["--queries", queries], "finetune": ["--steps", 1, "--batch_size", 4]}
    more = (flags | {"grounding": ["--boxes", boxes]}).get(task, [])
    main([*map(str, (task, model, studies, *more, "--out", tmp_path / "out"))])

    rows = list(csv.reader((tmp_path / "out/predictions.csv").read_text().splitlines()))
    assert len(rows) - 1 == {"retrieval": 56, "precision": 2, "grounding": 2}.get(task, 28)
    assert rows[0][0] == "id" and not any(cell.startswith("=") for row in rows for cell in row)
    page = Elements((tmp_path / "out/report.html").read_text())
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert sources and all(source.startswith("data:image/") for source in sources)
    assert "script" not in dict(page.tags) and MARKUP in page.text
    results = (tmp_path / "out/results.json").read_text()  # which goes to MLflow
    assert "script" not in results or task == "grounding"  # where the markup is a class's name
    assert f"{next(iter(json.loads(results)['metrics'].values())):.1f}" in page.text
    shown = browser.check(tmp_path / "out/report.html").partition("The protocol")[0]
    assert not any(key.partition("/")[0] in shown for key in json.loads(results)["metrics"])


def test_the_ranks_in_predictions_give_the_recall(model, studies, tmp_path):
    main(["retrieval", str(model), str(studies), "--out", str(tmp_path)])
    rows = list(csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines()))
    metrics = json.loads((tmp_path / "results.json").read_text())["metrics"]
    for way in ("text_to_image", "image_to_text"):
        assert metrics[f"{way}/recall_5"] == pytest.approx(
            100 * np.mean([int(row[f"{way}_rank"]) <= 5 for row in rows])
        )


def test_without_a_val_split_the_scores_are_raw_and_no_classifier_is_stored(model, table_set, tmp_path, capsys):
    dataset = table_set([(colour, "", colour, f"{colour}{n}", "test") for colour in ("red", "blue") for n in "12"])
    main(["zero-shot", str(model), str(dataset), "--out", str(tmp_path)])
    assert {file.name for file in tmp_path.iterdir()} == {"results.json", "predictions.csv", "report.html"}
    assert "no classifier is calibrated" in capsys.readouterr().out


def test_classes_that_tokenise_alike_are_named_once(tiny_config, table_set, tmp_path, capsys):
    names = {"red": "red", "green": "mauve", "blue": "taupe"}  # the last two are unknown words
    splits = ("train", "val")
    rows = [(colour, "", name, colour + split, split) for colour, name in names.items() for split in splits]
    train(tiny_config({"val.every": 1}, data=[table_set(rows)], steps=2, batch_size=2, out=tmp_path / "run"))
    assert capsys.readouterr().err.count("cannot tell them apart: 'mauve', 'taupe'. Rename them") == 1


def test_evaluate_says_that_its_thresholds_are_not_those_of_predict(model, studies, tmp_path, capsys):
    main(["zero-shot", str(model), str(studies), "--out", str(tmp_path)])
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert "maximise sensitivity plus specificity" in text
