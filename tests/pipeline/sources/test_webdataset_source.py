"""Tars that other programs, and people, have made."""

import bz2
import io
import json

import numpy as np
import pytest
from layouts import as_tar, classes, picture, reasons, samples, texts, write

from infra.errors import UserError


def npy(values, **options):
    np.save(buffer := io.BytesIO(), np.array(values, **options))
    return buffer.getvalue()


def labelled(field, *contents):
    members = {}
    for number, content in enumerate(contents):
        members |= {f"s{number}.webp": None, f"s{number}.{field}": content}
    return as_tar(members)


def in_order(dataset):
    return [own for _, own in sorted(classes(dataset).items())]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("\nnear\nfar\n", ["0", "near", "far"]),
        ("near\r\n\r\nfar\r\n\r\n", ["near", "1", "far"]),
        ("crane\nCrane\nfar", ["crane (0)", "Crane (1)", "far"]),
        ("My classes\n\nName;Seen;ID\nhere;x;0\n;;\nnear;x;1\nfar;x;2\n", ["here", "near", "far"]),
        ("here,0\nfar,2\nnear,1\n", ["here", "near", "far"]),
        ("id,name\n2,far\n0,here\n1,near\n", ["here", "near", "far"]),
    ],
)
def test_line_n_names_class_n(raw, shard, names, expected):
    dataset = shard("webdataset", write(raw, {"classnames.txt": names, "test/0.tar": labelled("cls", "0", "1", "2")}))
    assert (list(dataset.classes), in_order(dataset)) == (expected, [[name] for name in expected])


def test_classes_that_count_from_one_are_not_moved_by_one(raw, shard):
    with pytest.raises(UserError, match="numbered from 1 to 2"):
        shard("webdataset", write(raw, {"classnames.txt": "cat\ndog", "0.tar": labelled("cls", "1", "2")}))


@pytest.mark.parametrize("order", ["0.jpg 0.txt 1.jpg 2.txt 2.jpg 1.txt", "0.jpg 1.jpg 2.jpg 0.txt 1.txt 2.txt"])
def test_a_tar_need_not_be_sorted(raw, shard, order):
    members = {f"d/{name}": None if name.endswith("jpg") else f"Of {name[0]}" for name in order.split()}
    dataset = shard("webdataset", write(raw, {"a.tar": as_tar(members)}) / "a.tar")
    found = {name: (sample.texts, sample.images) for name, sample in samples(dataset).items()}
    assert (found, reasons(dataset)) == ({f"d/{n}": ([f"Of {n}"], [picture(f"d/{n}.jpg")]) for n in range(3)}, {})


def test_names_with_dots_of_their_own(raw, shard):
    members = {"1.2.3.jpg": None, "1.2.3.txt": "One", "1.2.4.jpg": None, "1.2.4.txt": "Two"}
    assert texts(shard("webdataset", write(raw, {"a.tar": as_tar(members)}))) == {"1.2.3": ["One"], "1.2.4": ["Two"]}


def test_the_only_text_member_is_the_caption(raw, shard):
    write(
        raw,
        {
            "a.tar": as_tar(
                {"s0.depth.png": None, "s0.input.jpg": None, "s0.input.json": "{}", "s0.outputs.txt": "A moth"}
            )
        },
    )
    dataset = shard("webdataset", raw)
    assert (texts(dataset), samples(dataset)["s0"].images) == ({"s0": ["A moth"]}, [picture("s0.input.jpg")])
    assert dataset.manifest["unused"][0].startswith("The member .depth.png of 1 sample:")


def test_among_several_text_members_the_user_chooses(raw, shard):
    facts = json.dumps({"alt": "Third", "kind": ["a", "b"]})
    write(raw, {"a.tar": as_tar({"s0.jpg": None, "s0.en.txt": "One", "s0.de.txt": "Eins", "s0.json": facts})})
    with pytest.raises(
        UserError, match=r"(?s)\.en\.txt of 1 sample: --text_field.*\.de\.txt.*alt, kind.*starts with s0\.jpg"
    ):
        shard("webdataset", raw)
    assert texts(shard("webdataset", raw, text_field="de.txt")) == {"s0": ["Eins"]}
    sample = samples(shard("webdataset", raw, text_field="alt", label_field="kind"))["s0"]
    assert (sample.texts, sample.classes) == (["Third"], ["a", "b"])
    with pytest.raises(UserError, match=r"No sample has .*'fr\.txt'"):
        shard("webdataset", raw, text_field="fr.txt")


@pytest.mark.parametrize(
    ("field", "contents"),
    [
        ("npy", [npy([1, 0, 1]), npy([0, 1, 0])]),
        ("npy", [npy([True, False, True]), npy([0, 1, 0], dtype="float32")]),
        ("labels.npy", [npy([0, 2]), npy(1)]),
        ("cls", ["0 2", "1"]),
        ("cls", ["[0, 2]", "1.0"]),
        ("json", ['{"labels": [0, 2]}', '{"labels": ["boat"]}']),
    ],
)
def test_several_labels(raw, shard, field, contents):
    write(raw, {"classnames.txt": "bird\nboat\ncar\n", "test/0.tar": labelled(field, *contents)})
    assert in_order(shard("webdataset", raw)) == [["bird", "car"], ["boat"]]


def test_an_array_is_never_unpickled_and_features_are_no_labels(raw, shard):
    tar = labelled("npy", npy([1, 0]), npy([1, None], dtype=object))
    dataset = shard("webdataset", write(raw, {"classnames.txt": "bird\nboat", "0.tar": tar}))
    assert (classes(dataset), reasons(dataset)) == ({"s0": ["bird"]}, {"s1": "malformed row"})
    (raw / "classnames.txt").unlink()
    assert in_order(shard("webdataset", raw, keep_bare=True)) == [None, None]


@pytest.mark.parametrize(
    ("tar", "message"),
    [
        (as_tar({"cat/1.jpg": None, "dog/1.jpg": None}), r"(?s)starts with cat/1\.jpg, dog/1\.jpg.*`folder`"),
        (as_tar({"1.mp4": b"x", "1.txt": "A film"}), r"members are only \.mp4, \.txt"),
        (bz2.compress(labelled("cls", "0")), "packed with bzip2"),
    ],
    ids=["class folders", "no images", "bzip2"],
)
def test_a_tar_that_cannot_be_read_shows_its_members_and_the_cause(raw, shard, tar, message):
    with pytest.raises(UserError, match=message):
        shard("webdataset", write(raw, {"a.tar": tar}))


@pytest.mark.parametrize(
    ("field", "content"), [("cls", "Mass|Edema\n"), ("cls", "[Mass, Edema]"), ("json", '{"label": "Mass; Edema"}')]
)
def test_several_names_in_a_label(raw, shard, field, content):
    assert in_order(shard("webdataset", write(raw, {"0.tar": labelled(field, content)}))) == [["Mass", "Edema"]]


def test_a_name_may_hold_a_separator(raw, shard, capsys):
    dataset = shard("webdataset", write(raw, {"0.tar": labelled("cls", "tench, Tinca tinca")}), quiet=False)
    assert in_order(dataset) == [["tench, Tinca tinca"]] and "is taken as one name" in capsys.readouterr().out
    assert in_order(shard("webdataset", raw, label_separators=",", quiet=False)) == [["tench", "Tinca tinca"]]
    assert "--label_separators ''" in capsys.readouterr().out


def test_a_label_beside_a_caption_is_said_to_be_passed_over(raw, shard):
    dataset = shard("webdataset", write(raw, {"0.tar": labelled("json", '{"caption": "A moth", "label": 0}')}))
    assert in_order(dataset) == [None] and "--label_field label takes it" in dataset.manifest["unused"][0]
    dataset = shard("webdataset", raw, label_field="label")
    assert in_order(dataset) == [["0"]] and "unused" not in dataset.manifest
