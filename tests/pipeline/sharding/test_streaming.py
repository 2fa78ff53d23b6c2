"""A large input is planned in many tasks that spill. Here the limits are lowered, so that small inputs go that way."""

import gzip
import json
import random
import shutil

import layouts
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from layouts import as_csv, as_tar, contents, picture, pictures, write

from infra import cluster
from infra.cluster import spill
from infra.errors import StorageError, UserError
from infra.storage import Location
from pipeline.sharding import job, output
from pipeline.sources.table import reading
from pipeline.sources.webdataset import listing

ROWS = 90


def messy_table(root, count=ROWS):
    """Rows that depend on rows far away: merged, misplaced, in two splits, and spelled in several ways."""
    chance = random.Random(0)
    rows = [("image", "text", "label", "patient", "split")]
    for _ in range(count):
        number = chance.randrange(70)
        path = chance.choice([f"in/{number}.jpg"] * 14 + [f"{number}", "https://example.org/a.jpg"])
        patient = chance.choice([f"{number // 2}", f"{number // 2}.0"])
        split = chance.choice(["train"] * 20 + ["test"] * 4 + ["nowhere"])
        rows.append((path, f"Text {chance.random()}", chance.choice(["cat", "CAT|Dog", "dog", ""]), patient, split))
    files = pictures(*(f"in/{number}.jpg" for number in range(4, 75))) | {"in/5.txt": "A sidecar"}
    return write(root, files | {"t.csv": as_csv(*rows)}) / "t.csv"


def embedded_parquet(root):
    images = [{"bytes": picture(number % 70), "path": f"{number % 35}.jpg"} for number in range(ROWS)]
    for part in range(2):
        table = pa.table({"image": images[part::2], "text": [f"Text {number}" for number in range(part, ROWS, 2)]})
        pq.write_table(table, root / f"{part}.parquet", row_group_size=3)
    return root


def many_tars(root):
    for tar in range(20):
        members = {}
        for key in range(3 * tar, 3 * tar + 4):
            members |= {f"{key}.jpg": None, f"{key}.cls": json.dumps([key % 2, key % 3 - 1, int(key == 50)])}
        (root / f"{tar:02d}.tar.gz").write_bytes(gzip.compress(as_tar(members), mtime=0))
    return root


INPUTS = {
    "table": ("table", messy_table, {"val": 9, "max_rejected": 1}),
    "parquet": ("table", embedded_parquet, {"val": None, "test": 7}),
    "tars": ("webdataset", many_tars, {"val": 0.2, "test": 5}),
}


@pytest.fixture
def call_it_large(monkeypatch):
    def lower():
        monkeypatch.setattr(spill, "ROWS_A_TASK", 1)
        monkeypatch.setattr(spill, "ROWS_A_PART", 4)
        for module, limit in ((reading, "LARGE_TABLES"), (listing, "LARGE_TARS"), (job, "LARGE_DATA_SET")):
            monkeypatch.setattr(module, limit, 0)

    return lower


@pytest.mark.parametrize("kind", INPUTS)
def test_many_tasks_give_the_bytes_of_one(raw, shard, call_it_large, monkeypatch, kind):
    source, make, options = INPUTS[kind]
    origin = make(raw)
    whole = shard(source, origin, shard_size=7, **options)
    assert whole.manifest["samples"]["val"] and whole.manifest["samples"]["test"]

    call_it_large()
    finish, spilled = output.finish, []
    monkeypatch.setattr(
        output, "finish", lambda out, *more: spilled.extend(out.path.rglob("*.spill")) or finish(out, *more)
    )
    in_tasks = shard(source, origin, shard_size=7, **options)
    assert len(spilled) > 30 and contents(in_tasks.location.path) == contents(whole.location.path)
    assert contents(shard(source, origin, whole.location, shard_size=7, **options).location.path) == contents(
        in_tasks.location.path
    )


def test_an_append_and_a_class_map_in_many_tasks(raw, shard, call_it_large, monkeypatch):
    def grow():
        options = {"val": 9, "shard_size": 7, "max_rejected": 1, "class_map": raw.parent / "map.csv"}
        out = shard("table", messy_table(raw, ROWS // 2), **options).location
        return contents(shard("table", messy_table(raw), out, append=True, **options).location.path)

    write(raw.parent, {"map.csv": "from,to\ndog,wolf"})
    monkeypatch.setattr(output, "ROWS_A_ROW_GROUP", 10)
    whole = grow()
    call_it_large()
    assert grow() == whole and pq.ParquetFile(pa.BufferReader(whole["index.parquet"])).num_row_groups > 3


def test_a_refused_large_input_leaves_its_folder_to_the_mended_command(tmp_path, raw, shard, call_it_large):
    call_it_large()
    with pytest.raises(UserError, match="missing file"):
        shard("table", layouts.table(raw), tmp_path / "out", images=tmp_path / "elsewhere")
    assert list(contents(tmp_path / "out")) == ["unfinished/settings.json"]
    assert len(shard("table", raw / "table.csv", tmp_path / "out")) == 4


def test_spill_that_another_has_written_is_never_unpickled(tmp_path):
    first, second = (spill.Spill(Location(tmp_path)).put(word) for word in ("ours", "else"))
    Location(first.source).write_bytes(Location(second.source).read_bytes())
    with pytest.raises(StorageError, match="changed or deleted"):
        first.load()


def test_many_tasks_update_as_one_does(tmp_path, shard, call_it_large):
    first = shard("table", messy_table(tmp_path / "whole"), **INPUTS["table"][2])
    copy, fewer = shutil.copytree(first.location.path, tmp_path / "copy"), messy_table(tmp_path / "fewer", ROWS // 2)
    options = {"update": True, "max_removed": 1, **INPUTS["table"][2]}
    assert len(shard("table", fewer, first.location, **options)) < len(first)
    call_it_large()
    shard("table", fewer, copy, **options)
    assert contents(copy) == contents(first.location.path)


@pytest.mark.ray
def test_ray_shards_and_updates_the_same_bytes(tmp_path, shard, call_it_large):
    jobs = [
        (source, make(write(tmp_path / kind, {"README": ""})), more)
        for kind, (source, make, more) in INPUTS.items()
        if kind != "parquet"
    ]
    here = [contents(shard(source, origin, **options).location.path) for source, origin, options in jobs]
    with cluster.connect():
        mimic = layouts.mimic(tmp_path / "mimic")  # a small input, whose reports the workers parse
        small = [contents(shard("mimic-cxr", mimic, local=local).location.path) for local in (True, False)]
        assert small[0] == small[1]
        call_it_large()
        on_ray = [shard(source, origin, local=False, **options) for source, origin, options in jobs]
        assert [contents(dataset.location.path) for dataset in on_ray] == here
        # An update takes the steps of an append, and also cuts samples out of their shards.
        fewer, options = messy_table(tmp_path / "table", ROWS // 2), jobs[0][2] | {"update": True, "max_removed": 1}
        shutil.copytree(on_ray[0].location.path, tmp_path / "here")
        for out, local in ((on_ray[0].location, False), (tmp_path / "here", True)):
            updated = shard("table", fewer, out, local=local, **options)
            assert len(updated) < len(on_ray[0])
            assert len(updated.manifest["shards"]) > len(on_ray[0].manifest["shards"])  # with the corrected samples
    assert contents(on_ray[0].location.path) == contents(tmp_path / "here")
