"""Names compare as a person reads them, and an id becomes a readable name."""

import pytest
from layouts import classes, pictures, splits, texts, write

from infra.errors import UserError
from pipeline.formats.names import readable_name


@pytest.mark.parametrize(
    ("class_id", "name"),
    [
        ("aquarium_fish", "aquarium fish"),
        ("AnnualCrop", "Annual Crop"),
        ("HerbaceousVegetation", "Herbaceous Vegetation"),
        ("goldenRetriever", "golden Retriever"),
        ("NoTumor", "No Tumor"),
        ("Tomato_YellowLeaf", "Tomato Yellow Leaf"),
        ("GrünerApfel", "Grüner Apfel"),
        *((name, name) for name in ("iPhone", "McIntosh", "MacBook", "COVID-19", "T-Shirt", "macOS", "X-Ray", "mRNA")),
        ("Sony PlayStation", "Sony PlayStation"),
    ],
)
def test_an_id_becomes_a_readable_name(class_id, name):
    assert readable_name(class_id) == name


def test_a_name_that_is_given_is_kept_as_written(raw, shard):
    write(raw, pictures("logos/SeaLake/1.jpg", "logos/YouTube/1.jpg") | {"names.txt": "YouTube YouTube"})
    dataset = shard("folder", raw / "logos", class_names=raw / "names.txt")
    assert dataset.classes == {"SeaLake": ["Sea Lake"], "YouTube": ["YouTube"]}


@pytest.mark.parametrize("other", ["cafe\u0301 noir", "café\xa0noir", "café  noir\u200b", "\ufeffcafé noir"])
def test_class_folders_that_look_the_same_are_one_class(raw, shard, other):
    dataset = shard("folder", write(raw, pictures(f"test/{other}/1.jpg", "train/café noir/1.jpg", "train/tea/1.jpg")))
    assert dataset.classes == {"café noir": ["café noir"], "tea": ["tea"]}
    assert classes(dataset)[f"test/{other}/1.jpg"] == ["café noir"]


def test_sidecars_lists_and_names_find_what_looks_the_same(raw, shard):
    files = pictures("cafe\u0301/the\u0301.jpg", "café/IMG 1.jpg", "tea/a.jpg", "tea/A.jpg")
    files |= {"cafe\u0301/thé.txt": "One", "café/img\xa01.txt": "Two", "tea/a.txt": "Three"}
    lists = {"train.txt": "IMG\u202f1\na", "test.txt": "café/thé.jpg"}
    write(raw, lists | {"names.csv": "id,name\ncafé,black\xa0coffee\u200b\n"})
    options = {"class_names": raw / "names.csv", "split_lists": [raw / name for name in lists]}
    dataset = shard("folder", write(raw / "photos", files), **options)
    assert dataset.classes == {"café": ["black coffee"], "tea": ["tea"]}
    assert [texts(dataset)[name] for name in list(files)[:4]] == [["One"], ["Two"], ["Three"], []]
    assert splits(dataset)["cafe\u0301/the\u0301.jpg"] == "test"


def test_labels_and_groups_that_look_the_same_are_one(raw, shard):
    write(
        raw, pictures("Jose\u0301/a.jpg", "José/b.jpg") | {"t.csv": "image,label\na.jpg,sea lion\nb.jpg,ｓｅａ\xa0Lion"}
    )
    assert list(shard("table", raw).classes) == ["sea lion"]
    assert shard("folder", raw, folders="groups", keep_bare=True).groups() == {"José"}


def test_a_row_finds_a_macs_screenshot(raw, shard):
    write(raw, {"At 9.41\u202fAM.png": None, "t.csv": "image,label\nAt 9.41 AM.png,a"})
    assert classes(shard("table", raw / "t.csv")) == {"At 9.41\u202fAM.png": ["a"]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("n.csv", "id,name\nc01,\nc02, \nc03,mug\n"),
        ("n.csv", "c01;\nc02;\nc03;mug\n"),
        ("n.tsv", "c01\t\r\nc02\t\r\nc03\tmug"),
        ("n.txt", "c01\nc02\nc03\n"),
        ("n.json", '{"c01": "", "c02": null, "c03": "mug"}'),
    ],
)
def test_blank_class_names_are_refused(raw, shard, name, content):
    write(raw, pictures("c01/a.jpg", "c02/a.jpg", "c03/a.jpg") | {name: content})
    with pytest.raises(UserError, match=r"no name to \d classes \(c01, c02"):
        shard("folder", raw, class_names=raw / name)
