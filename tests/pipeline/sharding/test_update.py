"""--update, which makes a data set match its source."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from kills import states_of
from layouts import as_csv, as_tar, contents, picture, pictures, reasons, samples, splits, write

from infra.errors import UserError
from pipeline import DataSet, check
from pipeline import shard as command

HEADER = ("sku", "image", "title", "type", "colour", "price")
OPTIONS = {"id_column": "sku", "label_column": ["type", "colour"], "keep_columns": ["price"], "shard_size": 4}


def products(numbers):
    return {
        n: [f"sku{n}", f"{n}.jpg", f"Item {n}", ("hat", "bag")[n % 2], ("red", "blue")[n // 2 % 2], n] for n in numbers
    }


def table(raw, rows, name="t.csv"):
    new = [row[1] for row in rows.values() if not (raw / row[1]).exists()]
    return write(raw, {name: as_csv(HEADER, *rows.values())} | pictures(*new)) / name


def facts(dataset):
    return {name: (each.texts, each.classes, each.extra, each.images) for name, each in samples(dataset).items()}


def assert_refused(message, shard, origin, out, source="table", **options):
    before = contents(out)
    with pytest.raises(UserError, match=message):
        shard(source, origin, out, update=True, **options)
    assert contents(out) == before


def test_every_reader_sees_what_a_fresh_data_set_would_hold_and_samples_keep_their_splits(raw, shard, capsys):
    rows = products(range(20))
    rows[3][4] = "bleu"
    first = shard("table", table(raw, rows), val=4, test=4, **OPTIONS)
    out, old, old_splits = first.location.path, facts(first), splits(first)

    rows |= products([3, 20, 21, 22])
    rows[4][2], rows[5][5], rows[6][4], rows[7][1] = "Renamed", 99, "", "107.jpg"
    rows[23] = ["sku23", *rows.pop(8)[1:]]  # the same product under another id
    del rows[9]
    command.main(["table", str(table(raw, rows, "week2.csv")), str(out), "--update", "--local"])
    assert "Added 4, corrected 5 and removed 2 samples; 13 stay" in capsys.readouterr().out

    updated, fresh = DataSet(out), shard("table", raw / "week2.csv", **OPTIONS)
    assert facts(updated) == facts(fresh)
    assert updated.attributes == fresh.attributes and "colour=bleu" not in updated.classes
    now = splits(updated)
    assert all(now[name] == old_splits[name] for name in now.keys() & old_splits) and now["sku23"] == old_splits["sku8"]
    tars = sorted(map(str, out.rglob("*.tar")))
    in_tars = [json.loads(each["json"]) for each in webdataset.WebDataset(tars, shardshuffle=False)]
    assert sorted((each["id"], each["classes"]) for each in in_tars) == sorted(
        (n, f[1]) for n, f in facts(fresh).items()
    )
    assert sum(json.loads((out / "shards/sizes.json").read_text()).values()) == len(fresh)
    check.main([str(out)])

    assert facts(first) == facts(updated.as_of(first.fingerprint)) == old
    before = contents(out)
    shard("table", raw / "week2.csv", out, update=True, val=None, test=None)
    assert contents(out) == before


def test_each_earlier_state_opens_after_appends_and_updates_that_empty_shards(raw, shard):
    out, states = raw.parent / "set", {}
    for numbers, flag in (
        [range(4), "update"],
        [range(6), "append"],
        [[0, 6], "update"],
        [[7], "append"],
        [[1], "update"],
    ):
        dataset = shard("table", table(raw, products(numbers)), out, max_removed=1, **OPTIONS | {flag: True})
        states[dataset.fingerprint] = facts(dataset), dataset.classes
    assert list(samples(dataset)) == ["sku1"] and dataset.fingerprints == list(states)
    for fingerprint, state in states.items():
        assert (facts(dataset.as_of(fingerprint)), dataset.as_of(fingerprint).classes) == state
    assert len(shard("webdataset", out / "shards")) == 1

    shutil.rmtree(out / "earlier")
    check.main([str(out)])
    with pytest.raises(UserError, match="earlier/ has been deleted"):
        DataSet(out).as_of(next(iter(states)))


def test_a_kill_after_any_file_leaves_the_old_data_set_and_any_command_carries_on(tmp_path, raw, shard):
    out = shard("table", table(raw, products(range(4)), "old.csv"), **OPTIONS).location.path
    old, rows = facts(DataSet(out)), products([0, 1, 2, 4])
    rows[0][3] = "shoe"
    with states_of(out, tmp_path) as moments:
        shard("table", table(raw, rows), out, update=True, max_removed=0.25)
    undone = shutil.copytree(moments[-1], tmp_path / "undone")
    for killed in moments:
        assert facts(DataSet(killed)) == old
        shard("table", raw / "t.csv", killed, update=True, max_removed=0.25)
        assert contents(killed) == contents(out)

    check.main([str(undone)])
    shard("table", raw / "old.csv", undone, append=True)
    shutil.rmtree(undone / "earlier")
    check.main([str(undone)])
    assert facts(DataSet(undone)) == old


def test_a_part_of_the_source_removes_nothing(raw, shard):
    rows = products(range(12))
    out = shard("table", table(raw, rows), **OPTIONS).location.path
    assert_refused("lacks 12 stored samples.*--append", shard, table(raw, products([12, 13]), "new.csv"), out)
    assert_refused("16.7%.*--max_removed 2", shard, table(raw, products(range(10))), out)
    assert_refused("does not exist", shard, raw / "gone.csv", out)
    table(raw, rows | {11: [*rows[11], "one cell", "too many"]})
    assert_refused("sku11.*cannot be read.*t.csv:13", shard, raw / "t.csv", out)

    table(raw, rows)
    (raw / "3.jpg").unlink()
    kept = shard("table", raw / "t.csv", out, update=True)
    assert (len(kept), reasons(kept)) == (12, {"sku3": "missing file"})
    assert len(shard("table", table(raw, products(range(10))), out, update=True, max_removed=2)) == 10


def test_a_tar_that_is_cut_short_removes_nothing(raw, shard):
    members = {f"{n}.{kind}": data for n in range(12) for kind, data in (("jpg", picture(n)), ("txt", b"a text"))}
    out = shard("webdataset", write(raw, {"a.tar": as_tar(members)})).location.path
    data = (raw / "a.tar").read_bytes()
    (raw / "a.tar").write_bytes(data[: data.index(b"11.jpg") + 600])
    assert_refused("cannot be read", shard, raw, out, "webdataset")


def test_a_picture_that_moves_to_another_class_folder_keeps_its_split(raw, shard):
    write(raw, {f"{('cat', 'dog')[n % 2]}/{n}.jpg": picture(n) for n in range(12)} | {"dog/0.jpg": picture(0)})
    first = shard("folder", raw, test=6)
    name = next(name for name, split in splits(first).items() if split == "test" and name.startswith("dog"))
    (raw / name).rename(raw / name.replace("dog", "cat"))
    expected = {each.replace("dog", "cat") if each == name else each: own for each, own in splits(first).items()}
    assert splits(shard("folder", raw, first.location, update=True, test=None)) == expected


@pytest.mark.parametrize("release", ["5fb1dc1", "477af60"])
def test_an_earlier_release_s_data_set_is_updated(tmp_path, shard, release):
    fixtures = Path(__file__).parents[2] / "release" / "fixtures"
    raw = shutil.copytree(fixtures / "inputs/raw", tmp_path / "raw")
    first = DataSet(shutil.copytree(fixtures / release / "shapes", tmp_path / "set"))
    old = facts(first)
    lines = [line for line in (raw / "shapes.csv").read_text().splitlines() if not line.startswith("0.png")]
    (raw / "shapes.csv").write_text("\n".join(lines).replace("\n1.png,", "\n1.png,new "))
    updated = shard("table", raw / "shapes.csv", first.location, update=True, val=None, test=None)
    new = facts(updated)
    differing = {name for name, own in old.items() if new.get(name) != own}
    assert (differing, len(updated)) == ({"0.png", "1.png"}, len(old) - 1)
    assert splits(updated).items() < splits(first).items()
    assert facts(updated.as_of(first.fingerprint)) == old
    check.main([str(first.location)])


def test_row_numbers_are_no_ids_to_update_by(raw, shard):
    pq.write_table(pa.table({"image": [picture(0), picture(1)], "label": ["cat", "dog"]}), raw / "t.parquet")
    assert_refused("--id_column", shard, raw / "t.parquet", shard("table", raw / "t.parquet").location.path)
