"""A large index: mapped from the cache, block by block. Here, large is more than 4 rows, and a block has 7."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
from damage import cut, flip
from layouts import as_csv, pictures, samples, write

from infra.errors import Damaged, StorageError
from pipeline import DataSet
from pipeline.dataset import index, summary
from pipeline.dataset.index_cache import IndexCopy


@pytest.fixture
def out(raw, shard):
    """40 samples, with a text or none, with up to two classes, and with a kept column."""
    splits = ["train"] * 28 + ["val"] * 8 + ["test"] * 4
    rows = [(f"{n}.jpg", "words" * (n % 2), ["", "cat", "cat|dog"][n % 3], n // 2, splits[n], n % 5) for n in range(40)]
    table = as_csv(("image", "text", "label", "patient", "split", "site"), *rows)
    write(raw, pictures(*(row[0] for row in rows)) | {"t.csv": table})
    return shard("table", raw / "t.csv", shard_size=5, keep_bare=True, keep_columns=["site"]).location.path


@pytest.fixture
def copies(out, tmp_path, monkeypatch):
    """From here on the index is large. Returns a function that lists its copies."""
    monkeypatch.setenv("UNIRECO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(index, "MAX_ROWS_IN_MEMORY", 4)
    monkeypatch.setattr(index, "BLOCK_ROWS", 7)
    return lambda: list((tmp_path / "cache").glob("indexes/*/*"))


def test_the_mapped_index_is_the_stored_one(out, copies):
    dataset, stored = pickle.loads(pickle.dumps(DataSet(out))), pq.read_table(out / "index.parquet")
    assert not copies()
    assert dataset.index.to_pylist() == stored.to_pylist()
    assert len(copies()) == 1
    rows = np.random.default_rng(0).integers(40, size=30)
    assert dataset.take("classes", rows).to_pylist() == stored["classes"].take(rows).to_pylist()
    assert dataset.take("id", []).to_pylist() == []
    assert dataset.column("size").tolist() == stored["size"].to_pylist()
    read = [dataset.read(row) for row in range(40)]
    assert [sample.id for sample in read] == stored["id"].to_pylist()
    assert [sample.extra["site"] for sample in read] == dataset.extra("site")
    assert dataset.read(-1) == read[39]
    with pytest.raises(IndexError):
        dataset.read(40)


@pytest.mark.parametrize("split", ["train", "val", "all"])
def test_the_tally_and_the_summary_count_what_the_samples_hold(out, copies, split):
    dataset = DataSet(out)
    own = [dataset.read(row) for row in dataset.rows(split)]
    assert {name: counts.sum() for name, counts in dataset.tally(split)._asdict().items()} == {
        "text_only": sum(bool(each.texts and not each.classes) for each in own),
        "class_only": sum(bool(each.classes and not each.texts) for each in own),
        "both": sum(bool(each.classes and each.texts) for each in own),
        "texts": sum(len(each.texts) for each in own),
        "texts_of_both": sum(len(each.texts) for each in own if each.classes),
        "images": sum(len(each.images) for each in own if each.classes or each.texts),
        "one_class": sum(len(each.classes or []) == 1 for each in own),
        "other_labels": sum(each.classes is not None and len(each.classes) != 1 for each in own),
    }
    counted = [row[1:5] for row in summary.split_counts(dataset) if split in (row[0], "all")]
    assert np.sum(counted, 0).tolist() == [len(own), len(own) // 2, len(own), len(own) // 2]


def test_a_damaged_copy_is_made_again(out, copies, capsys):
    def read_all():
        dataset = DataSet(out)
        return samples(dataset), dataset.index.to_pylist(), np.array(dataset.tally("all")).tolist()

    sound, [copy] = read_all(), copies()
    written = copy.read_bytes()
    harms = [(cut, share) for share in (0, 0.0003, 0.5, 0.999)]
    harms += [
        (flip, share) for share in (*np.linspace(0, 0.98, 20), 0.995, 1 - 12 / len(written), 1 - 6 / len(written))
    ]
    for harm, share in harms:
        harm(copy, share)
        assert read_all() == sound
        assert copy.read_bytes() == written
        assert capsys.readouterr().err.count("is damaged, so it is made again") == 1


def test_readers_that_start_together_make_one_copy_and_clear_what_a_kill_left(out, copies, monkeypatch):
    DataSet(out).read(0)
    [copy] = copies()
    copy.rename(copy.with_suffix(".partial"))
    for age, name in enumerate(["before the last append", "before that"]):
        copy.with_stem(name).touch()
        os.utime(copy.with_stem(name), (9 - age, 9 - age))
    made, make = [], IndexCopy._write
    monkeypatch.setattr(IndexCopy, "_write", lambda self: made.append(1) or make(self))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: DataSet(out).read(39).id, range(4)))) == 1
    assert (made, set(copies())) == ([1], {copy, copy.with_stem("before the last append")})


def test_a_damaged_index_and_a_cache_that_cannot_be_written_are_named(out, copies, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(StorageError, match="Set UNIRECO_CACHE"):
        DataSet(out).read(0)
    (tmp_path / "cache").unlink()
    flip(out / "index.parquet")
    with pytest.raises(Damaged, match=r"index\.parquet"):
        DataSet(out).read(0)
    assert not copies()
