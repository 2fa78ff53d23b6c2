"""make_dataset on a table that a notebook holds."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from layouts import classes, picture, pictures, reasons, samples, splits, write
from PIL import Image

from infra.errors import UserError


def opened(number):
    return Image.open(io.BytesIO(picture(number)))


def test_a_data_frame_holds_pictures_in_any_form_and_leaves_no_file(raw, shard, monkeypatch, tmp_path):
    monkeypatch.chdir(write(raw, {"a.jpg": picture(0), "b.jpg": picture(1)}))
    frame = pd.DataFrame(
        {
            "photo": ["a.jpg", raw / "b.jpg", picture(2), opened(3), np.asarray(opened(4)), None],
            "type": pd.Categorical(["hat", "bag"] * 3),
            "size": [42, "XL", 42, None, "XL", 42],
            "price": [1.5, 2.0, np.nan, 4, 5, 6],
        },
        index=pd.Index(range(100, 106), name="sku"),
    )
    options = {"image_column": "photo", "id_column": "sku", "label_column": ["type", "size"], "keep_columns": "price"}
    dataset = shard("table", frame, **options)
    found = samples(dataset)
    assert reasons(dataset) == {"105": "no image"}
    assert [found[sku].classes for sku in ("100", "103")] == [["type=hat", "size=42"], ["type=bag"]]
    assert [found[sku].extra["price"] for sku in ("100", "101", "102")] == ["1.5", "2", None]
    for number in range(5):
        stored = Image.open(io.BytesIO(found[str(100 + number)].images[0]))
        assert np.abs(np.asarray(stored, float) - np.asarray(opened(number))).mean() < 3
    assert sorted(each.name for each in tmp_path.iterdir()) == ["out0", "raw"]
    assert shard("table", frame, dataset.location, **options).fingerprint == dataset.fingerprint


def test_paths_are_ids_and_start_from_the_working_folder(raw, shard, monkeypatch):
    monkeypatch.chdir(write(raw, pictures("p/a.jpg", "p/b.jpg")))
    frame = pd.DataFrame({"image": ["p/a.jpg", raw / "p/b.jpg"], "label": ["cat", "dog"]})
    assert classes(shard("table", frame)) == {"p/a.jpg": ["cat"], "p/b.jpg": ["dog"]}


def test_a_picture_keeps_its_id_when_other_rows_go(shard):
    table = pa.table({"image": list(map(picture, range(4))), "label": ["cat", "dog"] * 2})
    first = shard("table", table)
    updated = shard("table", table.slice(1), first.location, update=True, max_removed=0.25)
    assert len(updated) == 3 and classes(updated).items() < classes(first).items()


def test_a_mapping_gives_the_splits(shard):
    parts = {name: pa.table({"image": [picture(n)], "text": ["x"]}) for n, name in enumerate(["train", "validation"])}
    assert sorted(splits(shard("table", parts)).values()) == ["train", "val"]


def test_a_hugging_face_dataset_brings_its_names_of_classes(shard):
    datasets = pytest.importorskip("datasets")
    features = {"image": datasets.Image(), **{name: datasets.ClassLabel(names=["a1", "b1"]) for name in ("x", "y")}}
    columns = {"image": list(map(opened, range(3))), "x": [0, 1, 1], "y": [1, -1, 0]}
    given = datasets.Dataset.from_dict(columns, datasets.Features(features)).select([0, 1])
    assert sorted(classes(shard("table", given, label_column=["x", "y"])).values()) == [["x=a1", "y=b1"], ["x=b1"]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (pd.DataFrame({"image": [np.zeros((4, 4, 3))], "label": ["a"]}), "Row 0 of the column 'image'.*uint8"),
        (pd.DataFrame({"photo": [opened(0)], "label": ["a"]}), "photo.*--image_column"),
        (pd.DataFrame({"image": [], "label": []}), "no samples"),
        (["a.jpg"], "The input is a list"),
        ({"image": ["a.jpg"]}, "a table for each split"),
    ],
)
def test_what_is_no_table_of_pictures_is_refused(shard, tmp_path, given, message):
    with pytest.raises(UserError, match=message):
        shard("table", given)
    assert not list(tmp_path.iterdir())
