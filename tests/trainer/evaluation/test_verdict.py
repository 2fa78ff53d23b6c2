"""The verdict of a run: its samples, its figures, its words and its page."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE

from infra.errors import UserError
from pipeline import DataSet
from trainer import load_model, train
from trainer.data.pinned import PinnedDataSets
from trainer.encoding.features import FeatureCache
from trainer.evaluation import intervals
from trainer.evaluation.reports.run_page import CandidateRow, render_run_report
from trainer.evaluation.reports.verdict import verdict_lines
from trainer.evaluation.validation import Validator
from trainer.evaluation.verdict import Judge


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 100)


@pytest.fixture(scope="module")
def trained_cache(model):
    return FeatureCache(load_model(model), keep=True)


@pytest.fixture(scope="module")
def start(model):
    untrained = load_model(model)
    with torch.no_grad():
        for weight in untrained.image_head.parameters():
            weight.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
    return "<start>", FeatureCache(untrained, keep=True)


@pytest.fixture
def judge(tiny_config):
    return lambda changes=(), cap=None, **top: Judge(tiny_config(changes, **top), PinnedDataSets(), cap)


class Guesser:
    """Stands for the cache of a model that names the class `guess(truth)` for a picture, of red and blue."""

    model = SimpleNamespace(defaults=SimpleNamespace(prompts=None), image_head=None, project=lambda head, rows: rows)
    model.tokenize = SimpleNamespace(tokenizer=Tokenizer(BPE()))

    def __init__(self, guess):
        self.guess = guess

    def images(self, dataset, rows, every):
        truths = [classes[0] for classes in dataset.take("classes", rows).to_pylist()]
        return self.text_embeddings(list(map(self.guess, truths)))

    def text_embeddings(self, texts):
        return torch.tensor([["red" in text, "blue" in text] for text in texts]).float()


def test_the_verdict_has_the_scores_that_evaluate_gives(judge, trained_cache, start, evaluate, model, labelled):
    record = json.loads(json.dumps(judge(data=[labelled]).verdict(trained_cache, start).record))
    score = evaluate("zero-shot", model, labelled)["metrics"]["zero_shot/accuracy"]
    assert (record["metric"], record["split"], record["samples"]) == ("zero_shot/accuracy", "test", 12)
    assert (record["trained"], record["start"]["name"]) == ({"score": score}, "<start>")
    assert record["gain"]["value"] == pytest.approx(score - record["start"]["score"])
    assert record["gain"]["low"] < record["gain"]["value"] <= record["gain"]["high"]


def test_several_parts_are_averaged_and_a_model_gains_nothing_on_itself(judge, trained_cache, captioned, labelled):
    record = judge(data=[captioned, labelled]).verdict(trained_cache, ("same", trained_cache)).record
    parts = {(part["data"], part["metric"]): part["trained"]["score"] for part in record["parts"]}
    assert list(parts) == [("captioned", "mean_recall"), ("labelled", "zero_shot/accuracy")]
    assert (record["metric"], record["samples"]) == ("score", 24)
    assert record["trained"]["score"] == pytest.approx(np.mean(list(parts.values())))
    assert record["gain"]["low"] < record["gain"]["value"] == 0 < record["gain"]["high"]
    assert verdict_lines(record)[0] == "Training did not measurably help."


def test_the_verdict_follows_val_metric_and_a_cap(judge, trained_cache, captioned, labelled):
    keys = {"val.metric": "captioned/val/text_to_image/recall_1"}
    judges = [judge(keys, cap=5, data=[labelled, captioned], seed=seed) for seed in (0, 1)]
    first, second = ([part.task.split.rows.tolist() for part in each.parts] for each in judges)
    assert first == second
    record = judges[0].verdict(trained_cache, None).record
    assert (record["metric"], record["samples"]) == ("text_to_image/recall_1", 5)
    assert (record["start"], record["gain"], record["chance"]["score"]) == (None, None, pytest.approx(20))
    assert "chance" in verdict_lines(record)[0]


def test_without_a_test_split_it_is_on_patients_that_validation_never_reads(judge, tiny_config, table_set):
    colours = ["red", "blue"]
    dataset = table_set([(colours[n % 2], "", colours[n % 2], n // 2, "val" if n > 1 else "train") for n in range(18)])
    assert not judge(data=[dataset]).can_judge

    keys = {"val.hold_out": 0.5, "data": [dataset]}
    (part,), ((read,),) = judge(keys).parts, Validator(tiny_config(keys)).tasks.values()
    held_out = part.task.split
    assert sorted([*held_out.rows, *read.split.rows]) == DataSet(dataset).rows("val").tolist()
    assert set(held_out.column("group")).isdisjoint(read.split.column("group"))
    assert (held_out.name, len(held_out.rows)) == ("val", 8)


def test_learning_only_the_commonest_class_is_no_gain(judge, table_set):
    colours = ["red"] * 31 + ["blue"] * 10
    dataset = table_set([(name, "", name, n, "test" if n else "train") for n, name in enumerate(colours)])
    right, wrong = Guesser(lambda truth: truth), Guesser({"red": "blue", "blue": "red"}.get)

    def verdict(trained, start):
        record = judge(data=[dataset]).verdict(trained, ("start", start)).record
        return record, verdict_lines(record)

    record, lines = verdict(Guesser(lambda truth: "red"), wrong)
    assert record["gain"]["low"] <= 0 < record["gain"]["value"] == record["chance"]["score"]
    assert lines[0] == "Training did not measurably help."
    assert "ignores the pictures" in lines[2]
    assert verdict(right, wrong)[1][0] == "Training helped."
    assert verdict(wrong, right)[1][0] == "Training made the model worse."


def test_a_watched_set_shows_what_was_lost(judge, trained_cache, start, labelled):
    record = judge(watch=[labelled]).verdict(start[1], ("better", trained_cache)).record
    (watched,) = record["watch"]
    assert (record["metric"], watched["data"], watched["metric"]) == ("mean_recall", "labelled", "zero_shot/accuracy")
    assert watched["gain"]["high"] < 0
    assert "On labelled, which is watched, the model lost." in verdict_lines(record)[-1]


def test_a_run_that_watches_writes_its_verdict_and_may_add_sets_later(tiny_config, model, labelled, browser, tmp_path):
    config = tiny_config({"model.init": str(model)}, steps=2, out=tmp_path)
    assert "verdict" not in train(config)
    record = train(config.changed({"watch": [labelled]}))["verdict"]
    assert record == json.loads((tmp_path / "verdict.json").read_text())
    assert record["watch"][0]["start"]["score"] > record["watch"][0]["chance"]["score"]
    assert "Watched data sets" in browser.check(tmp_path / "report.html")


def test_a_set_is_watched_though_there_is_no_verdict(judge, trained_cache, labelled, table_set):
    only_train = table_set([("red", "red", "", "1", "train")])
    verdict = judge(data=[only_train], watch=[labelled]).verdict(trained_cache, None)
    assert (verdict.record["gain"], verdict.record["watch"][0]["samples"]) == (None, 12)
    assert all(line in render_run_report("run", verdict) for line in verdict_lines(verdict.record))


def test_a_watched_set_that_is_trained_on_or_cannot_be_scored_is_refused(judge, captioned, table_set, tmp_path):
    (tmp_path / "link").symlink_to(captioned)
    for path in (captioned, tmp_path / "link", table_set([("red", "red", "", "1", "train")])):
        with pytest.raises(UserError, match=r"rop it from watch"):
            judge(watch=[path])


def test_the_page_shows_it_all_as_text_and_the_record_holds_no_sample(judge, trained_cache, start, captioned, labelled):
    verdict = judge(watch=[labelled]).verdict(trained_cache, start)
    rows = [
        CandidateRow("<a>", "<start>", 48, 50.0, "finished", True),
        CandidateRow("b", "", 9, None, "failed"),
    ]
    html = render_run_report("<run>", verdict, rows, {"<a>": [(0, 10.0), (5, 50.0)], "b": []}, ["<note>"])
    for text in ("run", "a", "start", "note"):
        assert f"&lt;{text}&gt;" in html
        assert f"<{text}>" not in html
    assert "Classes of labelled that gained most" in html
    texts = [text for row in DataSet(captioned).rows("test") for text in DataSet(captioned).read(row).texts]
    assert any(text in html for text in texts)
    assert not any(text in json.dumps(verdict.record) for text in texts)
    assert "There is no verdict" in render_run_report("run", None)
