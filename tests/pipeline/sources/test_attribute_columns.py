"""Label columns that each hold one of several names, as in a shop's catalogue."""

import json

import pytest
from layouts import as_csv, classes, pictures, write

from infra.errors import UserError


def catalogue(raw, header, *rows, name="t.csv", first=0):
    rows = [(f"{number}.jpg", "a product", *row) for number, row in enumerate(rows, first)]
    return write(raw, pictures(*(row[0] for row in rows)) | {name: as_csv(("image", "title", *header), *rows)}) / name


def test_each_column_is_an_attribute_that_a_sample_may_lack(raw, shard):
    header = ["articleType", "colour", "size", "on_sale"]
    rows = [
        ("Tops, Tees", "Navy Blue", "XL", "yes"),
        ("Other", "other", "42", "no"),
        ("tops, tees", "NA", "", ""),
        ("todo", "", "", ""),
    ]
    dataset = shard("table", catalogue(raw, header, *rows), label_column=header, ignore_labels=["todo"])
    assert classes(dataset) == {
        "0.jpg": ["articleType=Tops, Tees", "colour=Navy Blue", "size=XL", "on_sale=yes"],
        "1.jpg": ["articleType=Other", "colour=other", "size=42", "on_sale=no"],
        "2.jpg": ["articleType=Tops, Tees"],
        "3.jpg": None,
    }
    assert {name: [dataset.classes[each][0] for each in own] for name, own in dataset.attributes.items()} == {
        "articleType": ["article type Other", "Tops, Tees"],
        "colour": ["Navy Blue", "colour other"],
        "size": ["size 42", "size XL"],
        "on_sale": ["not on sale", "on sale"],
    }


@pytest.mark.parametrize(
    ("header", "rows", "expected"),
    [
        (["a", "b"], [(1, 1), (0, 1)], ["a", "b"]),
        (["tag_1", "tag_2"], [("cat", "dog"), ("dog", "")], ["cat", "dog"]),
        (["tags", "view"], [("cat|dog", "side"), ("dog", "top")], ["cat", "dog", "side"]),
        (["option1", "option2"], [("red", "wool"), ("blue", "silk")], ["option1=red", "option2=wool"]),
    ],
)
def test_findings_and_lists_stay_one_set_of_classes(raw, shard, header, rows, expected):
    dataset = shard("table", catalogue(raw, header, *rows), label_column=header)
    assert classes(dataset)["0.jpg"] == expected
    assert bool(dataset.attributes) == ("=" in expected[0])


def test_a_class_map_renames_within_an_attribute(raw, shard):
    header = ["type", "colour"]
    file = catalogue(raw, header, ("other", "navy"), ("shirt", "other"))
    write(raw, {"map.csv": as_csv(("from", "to"), ("navy", "blue"), ("type=other", ""))})
    dataset = shard("table", file, label_column=header, class_map=raw / "map.csv")
    assert classes(dataset) == {"0.jpg": ["colour=blue"], "1.jpg": ["type=shirt", "colour=other"]}


def test_an_append_adds_to_the_attributes_and_brings_no_other_classes(raw, shard):
    header = ["type", "colour"]
    first = shard("table", catalogue(raw, header, ("shirt", "red"), ("hat", "blue")), label_column=header)
    more = catalogue(raw, ["Type", "Colour"], ("Shirt", ""), ("bag", ""), name="more.csv", first=2)
    with pytest.raises(UserError, match="belong to none"):
        shard("table", more, first.location, append=True, label_column="type")
    grown = shard("table", more, first.location, append=True)
    assert list(grown.classes)[:4] == list(first.classes)
    assert grown.attributes["type"] == ["type=hat", "type=shirt", "Type=bag"]
    assert grown.as_of(first.fingerprint).attributes == first.attributes


def test_an_old_data_set_keeps_its_one_list_of_classes(raw, shard, tmp_path):
    header, out = ["type", "colour"], tmp_path / "old"
    file = catalogue(raw, header, ("shirt", "red"), ("hat", "blue"))
    manifest = shard("table", file, out, label_column="type").manifest
    del manifest["settings"]["find_attributes"]
    manifest.pop("checksum", None)
    (out / "manifest.json").write_text(json.dumps(manifest))
    more = catalogue(raw, header, ("bag", "red"), name="more.csv", first=2)
    grown = shard("table", more, out, append=True, label_column=header)
    assert (classes(grown)["2.jpg"], grown.attributes) == (["bag", "red"], {})
