"""Tables, tars and folders know a split by the same names."""

import pytest
from layouts import as_tar, pictures, splits, write


@pytest.mark.parametrize(
    "expected",
    [
        {"trainset": "train", "TestSet": "test", "validationset": "val"},
        {"traindata": "train", "testdata_2": "test"},
        {"train_val": "train", "test": "test"},
        {"CovidTrain": "train", "CovidTest": "test"},
    ],
)
@pytest.mark.parametrize("source", ["table", "webdataset", "folder"])
def test_every_source_knows_the_same_names(raw, shard, source, expected):
    for name in expected:
        tar = as_tar({f"{name}.jpg": None, f"{name}.txt": "x"})
        write(raw, {f"{name}.csv": f"image,text\n{name}/0.jpg,x", f"{name}/0.tar": tar} | pictures(f"{name}/0.jpg"))
    found = splits(shard(source, raw, keep_bare=True))
    assert {name.removesuffix("/0.jpg"): split for name, split in found.items()} == expected


@pytest.mark.parametrize(
    "expected",
    [
        {"SemEval": "train", "contest": "train", "latest": "train"},
        {"train": "train", "train_val": "val", "pretrain_test": "test"},
        {"training_data_val": "val", "train_test_split_test": "test"},
        {"train_and_val": "train", "train_test": "train"},
    ],
)
def test_names_that_only_look_like_another_split(raw, shard, expected):
    write(raw, {f"{name}.tar": as_tar({f"{name}.jpg": None, f"{name}.txt": "x"}) for name in expected})
    assert splits(shard("webdataset", raw)) == expected


def test_the_first_of_a_list_of_tars_keeps_its_split(raw, shard, capsys):
    write(raw, {f"{name}/0.tar": as_tar({f"{name}.jpg": None, f"{name}.txt": "x"}) for name in ("test", "train")})
    assert splits(shard("webdataset", f"{raw}/{{test,train}}/0.tar", quiet=False)) == {"test": "test", "train": "train"}
    assert "Splits by name: 0.tar is test" in capsys.readouterr().out
