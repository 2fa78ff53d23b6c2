"""`trainer.predict`, and the classifiers that evaluations store for it."""

import csv
import json
import os
import shutil
import tracemalloc

import layouts
import numpy as np
import pytest
import tiny
from sklearn.metrics import brier_score_loss, roc_auc_score

from infra.errors import UserError
from infra.spreadsheet import write_rows
from infra.storage import Location
from pipeline import DataSet
from trainer import evaluate, load_model, predict
from trainer.evaluation.saved_work import SavedWork
from trainer.inference import picture_files, prediction

SHORT = ("--fractions", 100, "--steps", 4, "--batch_size", 8)


def read(file):
    with file.open(encoding="utf-8", newline="") as text:
        return list(csv.DictReader(text))


@pytest.fixture
def run(trained, tmp_path):
    """`run(input, *flags)` gives the rows of the CSV."""

    def call(source, *flags, model=trained / "model", out=tmp_path / "out.csv"):
        predict.main([*map(str, (model, source, out, *flags))])
        return read(out)

    return call


@pytest.fixture
def evaluated(trained, tmp_path, monkeypatch):
    """`evaluated(task, dataset, *flags)` gives the evaluation's folder and its metrics."""
    monkeypatch.setattr("infra.tracking.mirror.add_to_run", lambda *arguments: None)

    def call(task, dataset, *flags, model=trained / "model"):
        evaluate.main([*map(str, (task, model, dataset, *flags, "--out", tmp_path / task))])
        return tmp_path / task, json.loads((tmp_path / task / "results.json").read_text())["metrics"]

    return call


def truth_and_scores(rows, dataset, name):
    index = DataSet(dataset).index.to_pylist()
    truth = {row["id"]: name in row["classes"] for row in index if name not in (row["uncertain"] or [])}
    known = [row for row in rows if row["id"] in truth]
    return [truth[row["id"]] for row in known], [float(row[name]) for row in known]


def auc(rows, dataset, name):
    return 100 * roc_auc_score(*truth_and_scores(rows, dataset, name))


def test_a_split_gets_the_scores_of_its_evaluation(run, evaluated, films, monkeypatch):
    monkeypatch.setattr(prediction, "ROWS_AT_ONCE", 10)
    _, metrics = evaluated("zero-shot", films, "--prompts", "chest-pairs")
    rows = run(films, "--split", "test", "--prompts", "chest-pairs", "--local")
    assert list(rows[0]) == ["id", *sorted(DataSet(films).classes), "unlike_training"]
    assert [row["id"] for row in rows] == DataSet(films).index["id"].take(DataSet(films).rows("test")).to_pylist()
    for name in ("Edema", "Cardiomegaly"):
        assert auc(rows, films, name) == pytest.approx(metrics[f"zero_shot/auc/{name}"], abs=1e-9)


@pytest.mark.parametrize("words", [["zero-shot"], ["probe", "--features", "embedding"], ["finetune", *SHORT]])
def test_a_stored_classifier_gives_the_very_numbers_of_its_evaluation(run, evaluated, films, words):
    folder, metrics = evaluated(words[0], films, *words[1:], "--classes", "edema", "cardiomegaly")
    rows = run(films, "--split", "test", "--classifier", folder, "--local")
    assert rows == [{key: row[key] for key in rows[0]} for row in read(folder / "predictions.csv")]
    prefix = "zero_shot" if words[0] == "zero-shot" else "labels_100"
    assert auc(rows, films, "Edema") == pytest.approx(metrics[f"{prefix}/auc/Edema"], abs=1e-9)

    thresholds = json.loads((folder / "classifier.json").read_text())["calibration"]["thresholds"]
    for row in rows:
        above = [
            name for name, cut in zip(("Cardiomegaly", "Edema"), thresholds, strict=True) if float(row[name]) >= cut
        ]
        assert row["predicted"] == "|".join(above)


def test_the_brier_score_is_that_of_the_predicted_probabilities(run, evaluated, films):
    folder, _ = evaluated("zero-shot", films, "--classes", "edema", "cardiomegaly")
    figures = json.loads((folder / "results.json").read_text())["calibrated"]["Edema"]
    rows = run(films, "--split", "test", "--classifier", folder, "--local")
    assert figures["brier"] == pytest.approx(brier_score_loss(*truth_and_scores(rows, films, "Edema")))


def test_files_are_scored_as_the_data_set_made_from_them(run, evaluated, labelled, tmp_path):
    flags = ("--pretrained", "false", "--image_size", 32, "--fractions", 100)
    folder, metrics = evaluated("probe", labelled, *flags, model="test_resnet")
    rows = run(labelled.with_name("labelled-raw") / "test", "--classifier", folder, model="test_resnet")
    stored = {row["id"]: row for row in read(folder / "predictions.csv")}
    for row in rows:
        assert float(row["red"]) == pytest.approx(float(stored[f"test/{row['id']}"]["red"]), abs=1e-4)
        assert sum(float(row[colour]) for colour in tiny.COLOURS) == pytest.approx(1)
    right = [row["id"].startswith(row["predicted"]) for row in rows]
    assert 100 * np.mean(right) == pytest.approx(metrics["labels_100/accuracy"])


def test_a_folder_gets_a_row_for_each_picture_and_says_why_one_cannot_be_read(run, trained, tmp_path, capsys):
    raw = tmp_path / "raw"
    layouts.write(raw, {"notes.txt": "no picture", "deep/cut.png": "no picture", ".hidden.png": ""})
    good = ["-1.png", "=SUM(A1).png", "deep/a,b.png"]
    for name in good:
        tiny.draw("red", "bar", name).save(raw / name)
    (raw / "deep/IM0001").write_bytes(layouts.dicom(np.arange(1600, dtype=np.uint16).reshape(40, 40)))
    (raw / "deep/up").symlink_to(raw)
    (raw / os.fsdecode(b"caf\xe9.png")).touch()
    (raw / os.fsdecode(b"caf\xe9")).touch()

    rows = {row["id"]: row for row in run(raw, "--classes", "red", "id", "@blue", "--precision", "fp32")}
    assert list(rows) == ["'-1.png", "'=SUM(A1).png", "caf\\xe9.png", "deep/IM0001", "deep/a,b.png", "deep/cut.png"]
    assert list(rows["deep/cut.png"].values())[1:5] == [""] * 4 and "not an image" in rows["deep/cut.png"]["error"]
    assert "UTF-8" in rows["caf\\xe9.png"]["error"]
    scored = [
        [float(row[name]) for name in ("red", "id (class)", "'@blue")] for row in rows.values() if not row["error"]
    ]
    files = [raw / name for name in (*good[:2], "deep/IM0001", good[2])]
    expected = load_model(trained / "model").predict(files, ["red", "id", "@blue"]).iloc[:, 1:4]
    np.testing.assert_allclose(scored, expected, atol=1e-5)
    said = capsys.readouterr()
    assert "2 of 6 files cannot be read" in said.err and "Passing over 2 file" in said.out

    assert [row["id"] for row in run(raw / good[2], "--classes", "red", "id", "@blue")] == ["a,b.png"]
    earlier = (tmp_path / "out.csv").read_bytes()
    with pytest.raises(UserError, match=r"No picture of .* not an image"):
        run(raw / "deep/cut.png", "--classes", "red", "id", "@blue")
    assert (tmp_path / "out.csv").read_bytes() == earlier


def test_a_carriage_return_in_a_name_starts_no_row(run, tmp_path):
    (tmp_path / "raw").mkdir()
    tiny.draw("red", "bar", 0).save(tmp_path / "raw" / "a\r=SUM(1).jpg")
    assert [row["id"] for row in run(tmp_path / "raw", "--classes", "red")] == ["a\r=SUM(1).jpg"]


def test_listing_a_folder_takes_no_more_memory_for_more_files(tmp_path, monkeypatch):
    monkeypatch.setattr(picture_files, "NAMES_AT_ONCE", 50)
    peaks = []
    for count in (200, 4000):
        for number in range(count):
            (tmp_path / f"{number}.png").touch()
        tracemalloc.start()
        assert sum(1 for _ in picture_files.picture_names(Location(tmp_path))) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("data", ["labelled", "films"])
def test_a_csv_with_a_corrected_label_is_never_overwritten(run, evaluated, data, request, tmp_path):
    dataset = request.getfixturevalue(data)
    words = (dataset, "--split", "test", "--classifier", evaluated("zero-shot", dataset)[0], "--local")
    rows = run(*words)
    assert run(*words) == rows
    name = "red" if data == "labelled" else "Edema"
    min(rows, key=lambda row: float(row[name]))["predicted"] = name
    with (tmp_path / "out.csv").open("w", newline="") as text:
        write_rows(text, [list(rows[0]), *(row.values() for row in rows)])
    with pytest.raises(UserError, match="never overwritten"):
        run(*words)


def test_only_its_own_csv_is_overwritten(run, labelled, tmp_path, monkeypatch):
    first = run(labelled, "--local")
    monkeypatch.setenv("UNIRECO_CACHE", str(tmp_path / "empty cache"))
    assert len(run(labelled, "--local")) == len(first)
    corrected = (tmp_path / "out.csv").read_text() + "a.png,0,1,0,0\n"
    for theirs in (corrected, "id,blue,green,red,yellow\na.png,0.123456789012,0,0,0\n", "image,label\na.png,red\n"):
        (tmp_path / "out.csv").write_text(theirs)
        with pytest.raises(UserError, match="never overwritten"):
            run(labelled, "--local")
        assert (tmp_path / "out.csv").read_text() == theirs


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere --classes red", "does not exist"),
        ("empty --classes red", "no picture or DICOM"),
        ("raw --classes red red", "twice"),
        ("raw --classes red --split test", "for a data set"),
        ("raw --classifier empty", "holds no classifier"),
        ("raw --classifier empty --classes red", "Drop --classes"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(run, labelled, tmp_path, words, message):
    places = {"raw": labelled.with_name("labelled-raw"), "empty": tmp_path}
    with pytest.raises(UserError, match=message):
        run(*(places.get(word, word) for word in words.split()))
    assert not list(tmp_path.iterdir())


def test_a_model_that_has_no_classes_must_be_given_some(run, tampered, labelled, captioned):
    classless = tampered(lambda model: model.defaults.classes.clear())
    for place in (labelled.with_name("labelled-raw"), captioned):
        with pytest.raises(UserError, match="Say what to score"):
            run(place, "--local", model=classless)


def test_an_earlier_release_s_classifier_keeps_the_preprocessing_of_its_backbone(run, labelled, tmp_path):
    bare, out = ["--pretrained", "false", "--image_size", "32", "--fractions", "100"], tmp_path / "probe"
    evaluate.main(["probe", "test_resnet", str(labelled), *bare, "--own_preprocessing", "false", "--out", str(out)])
    record = json.loads((out / "classifier.json").read_text())
    del record["checksum"], record["origin"]["backbone"]["own_preprocessing"]
    (out / "classifier.json").write_text(json.dumps(record | {"format": 1}))
    rows = run(labelled, "--split", "test", "--classifier", out, "--local", model="test_resnet")
    assert [row["red"] for row in rows] == [row["red"] for row in read(out / "predictions.csv")]


def test_a_classifier_refuses_another_model_and_damage(run, evaluated, labelled, tampered, tmp_path):
    folder, _ = evaluated("zero-shot", labelled)
    other = tampered(lambda model: model.image_head.bias.add_(1))
    with pytest.raises(UserError, match="another model"):
        run(labelled, "--classifier", folder, "--local", model=other)
    for name in ("classifier.json", "classifier.safetensors"):
        copy = shutil.copytree(folder, tmp_path / name)
        data = (copy / name).read_bytes()
        (copy / name).write_bytes(data.replace(b"red", b"rex") if name.endswith("json") else data[:-40] + bytes(40))
        with pytest.raises(UserError, match="damaged"):
            run(labelled, "--classifier", copy, "--local")


def test_on_a_gpu_a_finetune_saves_its_state_and_its_classifier_predicts(cuda, run, evaluated, labelled, monkeypatch):
    monkeypatch.setattr(SavedWork, "is_due", lambda self: True)
    folder, _ = evaluated("finetune", labelled, *SHORT, "--steps", 1)
    stored = [float(row["red"]) for row in read(folder / "predictions.csv")]
    assert [float(row["red"]) for row in run(labelled, "--split", "test", "--classifier", folder, "--local")] == stored
    assert len(run(labelled.with_name("labelled-raw") / "test", "--classifier", folder, out=folder / "files.csv")) == 12


@pytest.mark.ray
@pytest.mark.slow
def test_ray_gives_what_one_process_gives(run, evaluated, labelled):
    folder, _ = evaluated("finetune", labelled, *SHORT)
    here, there = run(labelled, "--classifier", folder, "--local"), run(labelled, "--classifier", folder)
    assert [row["id"] for row in there] == [row["id"] for row in here]
    assert [float(row["red"]) for row in there] == pytest.approx([float(row["red"]) for row in here], abs=1e-5)
