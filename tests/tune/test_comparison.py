import csv
import io
import shutil

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

from infra.errors import UserError
from pipeline.dataset.reader import DataSet
from trainer import load_model, train
from trainer.config import flags
from tune import compare
from tune.reports import tables
from tune.reports.estimates import ComparisonRow, estimate_rows

SCORE = "val/score"


def row(loss, scores, first_seed=0, **params):
    return ComparisonRow(loss, params, {seed: {SCORE: score} for seed, score in enumerate(scores, first_seed)})


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), min_size=2, max_size=8))
def test_a_difference_is_the_paired_t_test(pairs):
    first, second = zip(*pairs, strict=True)
    assume(len({b - a for a, b in pairs}) > 1)
    estimate = estimate_rows([row("a", first), row("b", second)])[1].metrics[SCORE]
    expected = stats.ttest_rel(second, first)
    assert estimate.standard_error == pytest.approx(stats.sem(second))
    assert estimate.difference.interval == pytest.approx(tuple(expected.confidence_interval()))
    assert (estimate.difference.verdict == "within noise") == (expected.pvalue > 0.05)


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        (row("b", [11, 21.1, 30.9]), "better"),  # the seeds spread ten times as far as the gap
        (row("b", [9, 19.1, 28.9]), "worse"),
        (row("b", [11, 19, 31]), "within noise"),
        (row("b", [10, 20, 30]), "within noise"),
        (row("b", [99, 99], first_seed=2), "needs two seeds"),
    ],
)
def test_only_shared_seeds_decide_the_verdict(other, verdict):
    rows = estimate_rows([row("a", [10, 20, 30]), other])
    assert other.metrics[SCORE].difference.verdict == verdict
    assert f", {verdict} |" in tables.markdown(rows, SCORE)


def test_a_row_is_set_against_the_first_loss_at_its_own_setting():
    rows = estimate_rows([row(loss, [1, 2], dim=dim) for loss in "ab" for dim in (8, 16)])
    assert [each.against for each in rows] == [None, None, "a, dim 8", "a, dim 16"]
    assert [each.against for each in estimate_rows(rows[:2])] == [None, "a, dim 8"]


def test_a_name_stays_text_in_every_table():
    rows = estimate_rows([row("a", [1, 2]), row("=1|<b>", [2, 4])])
    assert list(csv.DictReader(io.StringIO(tables.csv_text(rows))))[1]["loss"] == "'=1|<b>"
    assert r"| =1\|\<b> |" in tables.markdown(rows, SCORE)
    assert "<b>" not in "".join(tables.html(rows, SCORE))


@pytest.fixture(scope="module")
def apart(recipe, tmp_path_factory):
    """Run folders of two losses and two seeds, with encoders that were fine-tuned."""
    root = tmp_path_factory.mktemp("apart")
    for loss in ("infonce", "reco"):
        for seed in (0, 1):
            keys = {"loss.name": loss, "seed": seed, "model.freeze": "none", "steps": 4, "local": True}
            train(flags.config_from(recipe, keys | {"out": str(root / f"{loss}-{seed}")}))
    return sorted(root.iterdir())


def gather(folders, out):
    return compare.main(["--runs", *map(str, folders), "--out", str(out)])


def test_runs_that_were_trained_apart_are_gathered_and_only_read(apart, captioned, tmp_path):
    files = {file: file.stat().st_mtime_ns for file in apart[0].parent.rglob("*")}
    results = gather(apart, tmp_path)
    assert {file: file.stat().st_mtime_ns for file in apart[0].parent.rglob("*")} == files
    infonce, reco = results["rows"]
    assert (infonce["loss"], reco["loss"], reco["against"]) == ("infonce", "reco", "infonce, τ 0.07")
    assert reco["metrics"]["test/score"]["difference"]["pairs"] == 2
    assert "| reco, λ 0.6 | 2 |" in (tmp_path / "table.md").read_text()
    assert gather(apart, tmp_path) == results

    dataset, model = DataSet(captioned), load_model(apart[3] / "model")
    samples = [dataset.read(number) for number in dataset.rows("test")]
    texts = sorted({text for sample in samples for text in sample.texts})
    cosines = model.embed_images([sample.images[0] for sample in samples]) @ model.embed_texts(texts).T
    hits = [texts[best] in sample.texts for best, sample in zip(cosines.argmax(1), samples, strict=True)]
    assert reco["scores"]["1"]["captioned/test/image_to_text/recall_1"] == pytest.approx(100 * sum(hits) / len(hits))


def test_what_cannot_be_gathered_is_named(apart, tmp_path):
    copy = shutil.copytree(apart[0], tmp_path / "copy")
    with pytest.raises(UserError, match="same settings and seed"):
        gather([*apart, copy], tmp_path / "out")
    config = copy / "config.yaml"
    config.write_text(config.read_text().replace("max_samples: 5000", "max_samples: 5"))
    with pytest.raises(UserError, match=r"val\.max_samples was 5000 and is now 5"):
        gather([apart[1], copy], tmp_path / "out")
    (copy / "results.json").unlink()
    with pytest.raises(UserError, match="not finished"):
        gather([copy], tmp_path / "out")
    with pytest.raises(UserError, match="not a run folder"):
        gather([tmp_path], tmp_path / "out")
    assert not (tmp_path / "out").exists()
