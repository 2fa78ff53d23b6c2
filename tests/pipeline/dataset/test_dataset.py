import json
import pickle
import re
import subprocess
import sys

import layouts
import pytest
from layouts import as_csv, picture, pictures, write

from infra.errors import UserError
from pipeline import DataSet, check


@pytest.fixture
def out(raw, shard):
    return shard("folder", layouts.folder(raw, each=10), shard_size=5, val=4).location.path


def test_samples_are_read_by_number_after_moving_and_pickling(out):
    fingerprint = DataSet(out).fingerprint
    dataset = DataSet(out.rename(out.with_name("moved")))
    assert (dataset.name, dataset.fingerprint, dataset.queries()) == ("moved", fingerprint, [])
    assert [dataset.rows(split).tolist() for split in ("train", "val", "test")] == [[*range(16)], [16, 17, 18, 19], []]
    assert dataset.column("shard").tolist() == [0] * 5 + [1] * 5 + [2] * 5 + [3] + [4] * 4
    copy = pickle.loads(pickle.dumps(dataset))
    for row, name in enumerate(dataset.index["id"].to_pylist()):
        assert (copy.read(row).id, copy.read(row).images) == (name, [picture(name)])


@pytest.mark.parametrize("harm", [lambda tar: tar.unlink(), lambda tar: tar.write_bytes(tar.read_bytes()[:-1])])
def test_a_deleted_or_cut_tar_is_named_on_opening(out, harm):
    harm(out / "shards/train-000001.tar")
    with pytest.raises(UserError, match=r"train-000001\.tar is damaged.*Restore"):
        DataSet(out)


def test_what_is_no_data_set_is_refused(out, raw):
    for path, message in ((raw, "has no manifest.json"), (raw / "none", "does not exist")):
        with pytest.raises(UserError, match=message):
            DataSet(path)
    (out / "manifest.json").write_text(json.dumps(DataSet(out).manifest | {"format": 99}))
    with pytest.raises(UserError, match="format version 99"):
        DataSet(out)


def test_reading_imports_nothing_that_a_bare_box_lacks(out):
    script = "import sys, pipeline.formats.images; pipeline.DataSet(sys.argv[1]).read(0); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, out], cwd=layouts.REPOSITORY, text=True).split()
    assert not {"ray", "mlflow", "webdataset", "pydicom", "pysbd", "braceexpand", "torch"} & set(loaded)


def test_the_page_shows_the_data_and_keeps_text_as_text(raw, shard, capsys, monkeypatch):
    monkeypatch.setattr("pipeline.dataset.signatures.PLACEHOLDER_GROUPS", (1, 1))  # so that the copy stays in its split
    rows = [("a.jpg", "<script>alert(1)</script> [red]", "<b>", "train"), ("gone.jpg", "x", "", "train")]
    rows += [("copy.jpg", "One two three four", "cat", "test"), ("b.jpg", "x", "cat", "test")]
    table = as_csv(("image", "text", "label", "split"), *rows)
    write(raw, pictures("a.jpg", "b.jpg") | {"copy.jpg": picture("a.jpg"), "t.csv": table})
    out = shard("table", raw / "t.csv").location.path
    check.main([str(out)])
    printed = capsys.readouterr()
    assert "Read 4 samples: kept 3, rejected 1." in printed.out and "Twins in two splits: 1" in printed.out

    html = (out / "check.html").read_text()
    assert html.count("<script") == 1 and "&lt;script&gt;alert(1)&lt;/script&gt; [red]" in html
    assert [source[:15] for source in re.findall(r'src="([^"]*)"', html)] == ["data:image/jpeg"] * 5
    words = " ".join(re.sub("<[^>]*>", " ", html).split())
    for expected in ("cat cat 0 0 2", "the longest 4", "missing file the sample 1", "a.jpg test One two"):
        assert expected in words
    assert (out / "check.csv").read_text() == "id,problem,score,other\na.jpg,copy,1.0,copy.jpg\n"
