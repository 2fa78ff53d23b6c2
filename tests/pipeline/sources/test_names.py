"""Names compare as a person reads them, and an id becomes a readable name."""

import pytest
from layouts import classes, pictures, write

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
