"""What a report shows of the errors, and what it calls the metrics."""

import numpy as np
import pandas as pd
import pytest

from infra import page
from pipeline import DataSet
from trainer import load_model
from trainer.evaluate import main
from trainer.evaluation import ranking
from trainer.evaluation.reports import charts, classes
from trainer.evaluation.reports.metric_names import metric_title


@pytest.mark.parametrize(
    ("key", "title"),
    [
        ("text_to_image/recall_5", "Text-to-image recall at 5"),
        ("image_to_image/negative_below_zero", "Image-to-image negatives below zero"),
        ("zero_shot/auc", "Mean AUC"),
        ("zero_shot/accuracy/val/score", "Accuracy for val/score"),
        ("labels_0.5/auc/pleural_effusion", "AUC for pleural_effusion with 0.5% of the labels"),
        ("val/score", "Score on val"),
        ("my_photos/test/mean_recall", "Mean recall on my_photos (test)"),
        ("val/val/zero_shot/auc/Edema", "AUC for Edema on val (val)"),
        ("pairs/agreement", "pairs/agreement"),
    ],
)
def test_metrics_go_by_their_names(key, title):
    assert metric_title(key) == title


def test_each_miss_of_retrieval_names_what_came_first(model, captioned, tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "TILE_ENTRIES", 50)
    main(["retrieval", str(model), str(captioned), "--precision", "fp32", "--out", str(tmp_path)])
    table = pd.read_csv(tmp_path / "predictions.csv", keep_default_na=False)
    dataset, encoder, texts = DataSet(captioned), load_model(model), sorted(set(table["text"]))
    pictures = {sample.id: sample.images[0] for sample in map(dataset.read, dataset.rows("test"))}
    cosines = encoder.embed_images(list(pictures.values())) @ encoder.embed_texts(texts).T
    cosines = pd.DataFrame(cosines.numpy(), list(pictures), texts)
    for row in table.itertuples():
        assert row.id_instead == (cosines[row.text].idxmax() if row.text_to_image_rank > 1 else "")
        assert row.text_instead == (cosines.loc[row.id].idxmax() if row.image_to_text_rank > 1 else "")
    worst = table.loc[table["text_to_image_rank"].idxmax()]
    report = (tmp_path / "report.html").read_text()
    assert f'title="{worst.id_instead}">✗ rank 1<' in report and f"✓ rank {worst.text_to_image_rank}<" in report


def test_a_report_says_how_many_errors_it_leaves_out(tampered, labelled, tmp_path, monkeypatch):
    monkeypatch.setattr(classes, "MISTAKES_SHOWN", 2)
    backwards = tampered(lambda model: [weight.neg_() for weight in model.image_head.parameters()])
    accuracy = main(["zero-shot", str(backwards), str(labelled), "--out", str(tmp_path / "out")])["metrics"]
    errors = round(12 * (1 - accuracy["zero_shot/accuracy"] / 100))
    said = f'These are 4 of {errors} errors. The rest are in <a href="predictions.csv">'
    assert said in (tmp_path / "out/report.html").read_text()


def test_the_largest_confusion_matrix_and_long_legends_fit(browser, tmp_path):
    names = [f"WIDE_{number}_" * 8 for number in range(classes.MATRIX_CLASSES)]
    matrices = [charts.confusion_matrix(np.full((size, size), 12345), names[:size]) for size in (2, 10, len(names))]
    curves = charts.curves({name: [(0, 0.0), (1_000_000, 100.0)] for name in names}, "step", "val score")
    (tmp_path / "page.html").write_text(page.render("Charts", *matrices, curves), "utf-8")
    assert browser.check(tmp_path / "page.html").count("12,345") == 4 + 100 + 625
