"""Folders of images as public data sets lay them out."""

import json

import pytest
from layouts import classes, pictures, reasons, samples, splits, texts, write

from infra.errors import UserError


def captioned(*names, suffix="txt"):
    return pictures(*(f"{name}.jpg" for name in names)) | {f"{name}.{suffix}": f"Of {name}" for name in names}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("chest_xray/chest_xray/train/{}", "chest_xray/chest_xray/test/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("archive/Training/{}", "archive/Testing/{}"),
        ("training_set/training_set/{}", "test_set/test_set/{}"),
        ("train2017/images/{}", "test2017/images/{}"),
        ("images/TrainData/{}/images", "images/TestData/{}/images"),
        ("train/part1/{}", "test/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_wrappers_are_looked_through_and_splits_known(raw, shard, train, test):
    forms = {train: "train", test: "test"}
    expected = {f"{form.format(name)}/0.jpg": (split, [name]) for form, split in forms.items() for name in ("A", "B")}
    dataset = shard("folder", write(raw, pictures(*expected)))
    assert {name: (splits(dataset)[name], own) for name, own in classes(dataset).items()} == expected


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["PetImages/Cat", "PetImages/Dog"], ["Cat", "Dog"]),
        (["batch_1/cat", "batch_2/dog"], ["cat", "dog"]),
        (["bullet_train", "test_tube"], ["bullet_train", "test_tube"]),
        (["00000", "00001"], ["00000", "00001"]),
        (["drawings", "photos"], ["drawings", "photos"]),
        (["image", "text"], ["image", "text"]),
        (["train/cat", "train/dog", "test/test"], ["cat", "dog"]),
        (["cat/2024"], ["cat"]),
        (["train/cat", "train/dog", "val/cat/a", "val/cat/b"], ["cat", "dog"]),
        (["images_001/images", "images_002/images"], []),
        (["part-0", "part-1"], []),
        (["train/images", "test/images"], []),
    ],
)
def test_a_folder_is_a_class_if_it_looks_like_one(raw, shard, folders, expected):
    dataset = shard("folder", write(raw, pictures(*(f"{folder}/0.jpg" for folder in folders))), keep_bare=True)
    assert (list(dataset.classes), len(dataset)) == (expected, len(folders))


def test_img2datasets_folders_are_shards(raw, shard, capsys):
    write(raw, captioned("00000/000000000", "00000/000000001", "00001/000010000") | {"00000/000000000.txt": ""})
    dataset = shard("folder", write(raw, {"00000/000000001.json": "{}", "00000_stats.json": "{}"}), quiet=False)
    assert (dataset.classes, reasons(dataset)) == ({}, {"00000/000000000.jpg": "no text or class"})
    printed = capsys.readouterr().out
    assert "Taken as shards" in printed and "--folders classes" in printed and "1 sidecar" in printed
    assert list(shard("folder", raw, folders="classes").classes) == ["00000", "00001"]


def test_what_lies_beside_the_folder_of_splits_is_in_none(raw, shard):
    dataset = shard("folder", write(raw, pictures("set/Train/cat/1.jpg", "set/Test/dog/1.jpg", "samples/1.jpg")))
    assert (list(dataset.classes), reasons(dataset)) == (["cat", "dog"], {"samples/1.jpg": "in no split"})


def test_food_101s_splits_are_in_lists(raw, shard):
    write(raw, pictures("images/pie/1.jpg", "images/sushi/1.jpg") | {"train.txt": "pie/1", "test.txt": "sushi/1"})
    assert "--split_lists" in shard("folder", raw).manifest["unused"][0]
    dataset = shard("folder", raw, split_lists=[raw / "train.txt", raw / "test.txt"])
    assert splits(dataset) == {"images/pie/1.jpg": "train", "images/sushi/1.jpg": "test"}


def test_patients_folders_are_groups(raw, shard):
    dataset = shard("folder", write(raw, captioned("patient01/a", "patient01/b", "patient02/a")))
    assert (dataset.classes, dataset.groups()) == ({}, {"patient01", "patient02"})


def test_masks_are_no_samples(raw, shard):
    dataset = shard("folder", write(raw, pictures("COVID/images/1.png", "COVID/masks/1.png", "with_mask/1.png")))
    assert classes(dataset) == {"COVID/images/1.png": ["COVID"], "with_mask/1.png": ["with_mask"]}
    assert "COVID/masks/1.png" in dataset.manifest["unused"][0]


def test_tiny_imagenets_val_is_labelled_from_its_annotations(raw, shard):
    photos = [
        "train/n01443537/images/a.JPEG",
        "train/n01629819/images/b.JPEG",
        "val/images/v.JPEG",
        "test/images/t.JPEG",
    ]
    write(raw, pictures(*photos) | {"val/val_annotations.txt": "v.JPEG\tn01629819\t0\t0\t7\t7\n"})
    dataset = shard("folder", raw)
    assert list(dataset.classes) == ["n01443537", "n01629819"]
    assert (classes(dataset)[photos[2]], reasons(dataset)) == (["n01629819"], {photos[3]: "no text or class"})


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"10_zwx dog/a.png": None, "10_zwx dog/a.caption": "Café"}, {}),
        ({"a.png": None, "a.json": '{"caption": "Café"}'}, {}),
        ({"images/a.png": None, "captions/a.txt": "Café"}, {}),
        ({"a.png": None, "a.txt": "Other", "a.tags": "Café"}, {"sidecars": "tags"}),
        ({"a.png": None, "a.txt": "Café".encode("cp1252")}, {"encoding": "cp1252"}),
    ],
)
def test_sidecars(raw, shard, files, options):
    assert list(texts(shard("folder", write(raw, files), **options)).values()) == [["Café"]]


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("a.txt", "0 0.5 0.5 0.2 0.2\n1 0.1 0.1 0.2 0.2\n", "1 sidecar.*--sidecars"),
        ("labels.csv", "image,label\na.jpg,cat", "1 table.*`table`"),
        ("metadata.csv", "image,label\na.jpg,cat", "1 table.*`table`"),
        ("captions_val2017.json", "{}", "`coco`"),
    ],
)
def test_what_was_passed_over_is_named_with_what_would_use_it(raw, shard, name, content, advice):
    with pytest.raises(UserError, match=f"(?s)no text or class.*Passed over.*{advice}"):
        shard("folder", write(raw, {"a.jpg": None, name: content}))


def test_a_metadata_file_with_a_column_for_each_caption(raw, shard):
    metadata = "file_name,caption_0,caption_1,caption_2\n0.jpg,a dog,a hound,a pet\n"
    write(raw / "f8", {"dev/metadata.csv": metadata, "test/metadata.csv": metadata} | captioned("dev/0", "test/0"))
    dataset = shard("folder", raw)
    assert splits(dataset) == {"f8/dev/0.jpg": "val", "f8/test/0.jpg": "test"}
    assert samples(dataset)["f8/dev/0.jpg"].texts == ["a dog", "a hound", "a pet"]
    assert dataset.manifest["unused"][0].startswith("2 sidecars")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("n.json", json.dumps({"1": "pink primrose", "2": "sweet pea"})),
        ("n.json", json.dumps(["pink primrose", "sweet pea"])),
        ("n.json", json.dumps({"pink primrose": 1, "sweet pea": 2})),
        ("n.txt", "pink primrose\nsweet pea\n\n"),
        ("n.txt", "1\xa0 pink primrose\n2 sweet pea"),
        ("n.txt", "\ufeff002: 'sweet pea',\r\n001: 'pink primrose',\r\n"),
        ("n.csv", 'id;name;\n1.0;"pink primrose";\n2.0;sweet pea;\n'),
        ("n.csv", "class,label,remark\npink primrose,1,checked\nsweet pea,2,\n"),
    ],
)
def test_class_names_as_people_save_them(raw, shard, name, content):
    write(raw, pictures("flowers/1/0.jpg", "flowers/2/0.jpg") | {name: content})
    dataset = shard("folder", raw / "flowers", class_names=raw / name)
    assert dataset.classes == {"1": ["pink primrose"], "2": ["sweet pea"]}


@pytest.mark.parametrize("content", ["1 primrose\n", "primrose\npea\nrose\n", "cat kitten\n"])
def test_class_names_that_leave_out_a_number_are_refused(raw, shard, content):
    write(raw, pictures("1/0.jpg", "2/0.jpg") | {"n.txt": content})
    with pytest.raises(UserError, match=r"gives no name to .*2\)"):
        shard("folder", raw, class_names=raw / "n.txt")


def test_class_names_that_match_nothing_are_counted(raw, shard):
    write(raw, pictures("sea lion/0.jpg", "cat/0.jpg") | {"n.txt": "sea lion eared seal, otary\ndgo puppy\n"})
    dataset = shard("folder", raw, class_names=raw / "n.txt")
    assert dataset.classes == {"cat": ["cat"], "sea lion": ["eared seal", "otary"]}
    assert [line.partition(")")[0] for line in dataset.manifest["unused"]] == ["1 line (dgo puppy", "1 class (cat"]


@pytest.mark.parametrize(("photos", "masks"), [("image", "mask"), ("PNG", "Ground Truth"), ("raw", "lung_masks")])
def test_masks_beside_any_folder_of_pictures(raw, shard, photos, masks):
    dataset = shard("folder", write(raw, pictures(f"COVID/{photos}/1.png", f"COVID/{masks}/1.png")))
    assert classes(dataset) == {f"COVID/{photos}/1.png": ["COVID"]} and "masks" in dataset.manifest["unused"][0]


@pytest.mark.parametrize("names", [["drawings", "masks", "photos"], ["mask", "no_mask", "unknown"]])
def test_masks_may_be_a_class(raw, shard, names):
    assert list(shard("folder", write(raw, pictures(*(f"{name}/1.png" for name in names)))).classes) == names


def test_folders_that_may_be_masks_are_named(raw, shard, capsys):
    shard("folder", write(raw, pictures("COVID/xray/1.png", "COVID/mask/1.png", "Normal/1.png")), quiet=False)
    assert "Taken as pictures: 1 folder (COVID/mask)" in capsys.readouterr().out


def test_a_stray_image_does_not_make_its_wrapper_a_class(raw, shard, capsys):
    dataset = shard("folder", write(raw, pictures("Pets/Cat/1.jpg", "Pets/Dog/1.jpg", "Pets/preview.png")))
    assert (list(dataset.classes), reasons(dataset)) == (["Cat", "Dog"], {"Pets/preview.png": "no text or class"})
    assert list(shard("folder", write(raw, pictures("Pets/1.jpg", "Pets/2.jpg")), quiet=False).classes) == ["Pets"]
    assert "2 folders (Cat, Dog). If those are the classes" in capsys.readouterr().out
