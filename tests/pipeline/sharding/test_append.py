"""--append, and the changed input that asks for it."""

import io
import json
import shutil

import layouts
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from kills import states_of
from layouts import as_csv, as_tar, contents, picture, pictures, reasons, samples, splits, stock, write
from PIL import Image

from infra.errors import UserError
from pipeline import DataSet, check, make_dataset
from pipeline import shard as command
from pipeline.sharding.splits import spot_of
from pipeline.sources import SOURCES

HEADER = ("image", "text", "label", "patient")


def row(number, label="cat", patient=None):
    return f"{number}.jpg", f"Text {number}", label, number // 2 if patient is None else patient


def first_rows(count):
    return [row(number) for number in range(count)]


def table(root, rows, name="t.csv", header=HEADER):
    return write(root, {name: as_csv(header, *rows)} | pictures(*(each[0] for each in rows))) / name


def homes(dataset):
    found = {(each["group"], each["split"]) for each in dataset.index.to_pylist()}
    assert len(found) == len(dict(found)), "a group is in two splits"
    return dict(found)


def as_the_release_left_it(out):
    manifest = json.loads((out / "manifest.json").read_text())
    newer = ("inputs", "own_splits", "meanings", "digests", "checksum", "has_groups", "paths", "findings")
    manifest = {key: value for key, value in manifest.items() if key not in newer} | {"format": 1}
    for rule in ("stratify", "find_patients", "find_attributes", "find_exports"):
        del manifest["settings"][rule]
    for shard in manifest["shards"]:
        del shard["signatures"]
    shutil.rmtree(out / "signatures")
    (out / "manifest.json").write_text(json.dumps(manifest))
    (out / "digests.bin").unlink()


def test_new_samples_follow_the_stored_ones_which_stay_as_they_are(tmp_path, raw, shard):
    out, options = tmp_path / "out", {"val": 0.3, "test": 0.3, "shard_size": 4}
    states = [shard("table", table(raw, first_rows(21)), out, **options)]
    index, tars = states[0].index, contents(out / "shards")
    for count, label in ((30, "ant"), (40, "CAT")):
        rows = [row(n, "cat" if n < 21 else "ant" if n < 30 else label) for n in reversed(range(count))]
        states.append(shard("table", table(raw, rows), out, append=True, **options))
    grown = states[-1]

    assert len(grown) == 40 and grown.index.slice(0, 21) == index
    assert all((out / "shards" / name).read_bytes() == data for name, data in tars.items() if name != "sizes.json")
    assert homes(grown).items() >= homes(states[0]).items()
    assert list(grown.classes) == ["cat", "ant"]
    assert {sample["cls"] for sample in stock(grown).values() if sample["json"]["classes"] == ["cat"]} == {b"0"}
    assert grown.manifest["earlier"] == [
        {
            "fingerprint": old.fingerprint,
            "kept": len(old),
            "shards": len(old.manifest["shards"]),
            "classes": old.classes,
        }
        for old in states[:2]
    ]
    names = [each["name"] for each in grown.manifest["shards"] if each["split"] == "train"]
    assert names == [f"train-{number:06d}.tar" for number in range(len(names))]
    assert sum(json.loads((out / "shards/sizes.json").read_text()).values()) == 40
    check.main([str(out), "--out", str(tmp_path / "page.html")])

    before = contents(out)
    for append in (True, False):
        shard("table", raw / "t.csv", out, append=append, **options)
        assert contents(out) == before


@pytest.mark.parametrize("source", SOURCES)
def test_an_input_that_is_as_it_was_adds_nothing(raw, shard, source):
    origin = layouts.LAYOUTS[source](raw)
    out = shard(source, origin).location.path
    before = contents(out)
    for append in (False, True):
        assert contents(shard(source, origin, out, append=append).location.path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"t.csv": as_csv(HEADER, *first_rows(5)), "4.jpg": None}, "it had 4 samples, and has 5"),
        ({"t.csv": as_csv(HEADER, *first_rows(3))}, "it had 4 samples, and has 3"),
        ({"t.csv": as_csv(HEADER, *first_rows(3), row(3, "dog"))}, "some of its samples differ"),
        ({"2.jpg": picture(size=(90, 90))}, "some of its samples differ"),
    ],
)
def test_a_changed_input_is_refused_by_name(tmp_path, raw, change, message):
    flags = ["table", str(table(raw, first_rows(4))), str(tmp_path / "out"), "--local"]
    command.main(flags)
    before = contents(tmp_path / "out")
    table(raw, first_rows(4)[::-1])  # neither the order nor a file's date counts
    command.main(flags)
    write(raw, change)
    with pytest.raises(UserError, match=rf"raw/t\.csv has changed.*{message}.*--append"):
        command.main(flags)
    assert contents(tmp_path / "out") == before


def test_a_data_set_outlives_its_input(raw, shard, capsys):
    out = shard("table", table(raw, first_rows(4))).location
    shutil.rmtree(raw)
    assert len(shard("table", raw / "t.csv", out, quiet=False)) == 4
    assert "already complete" in capsys.readouterr().out


def test_a_data_set_of_the_release_keeps_its_note_and_can_be_appended_to(raw, shard, capsys):
    out = shard("table", table(raw, first_rows(4))).location.path
    as_the_release_left_it(out)
    assert len(shard("table", table(raw, first_rows(6)), out, quiet=False)) == 4
    assert "already complete. If the input has changed since" in capsys.readouterr().out
    assert len(shard("table", raw / "t.csv", out, append=True)) == 6
    with pytest.raises(UserError, match="has changed"):
        shard("table", table(raw, first_rows(7)), out)


def test_a_known_patient_keeps_their_split_and_a_full_count_stays_full(raw, shard):
    first = shard("table", table(raw, [row(n, patient=n) for n in range(20)]), val=4, test=4)
    more = [row(n, patient=f"{n - 20}.0") for n in range(20, 80)]
    grown = shard("table", table(raw, more, "more.csv"), first.location, val=4, test=4, append=True)
    assert homes(grown) == homes(first) | {str(patient): "train" for patient in range(20, 60)}
    assert grown.manifest["samples"] == {"train": 64, "val": 8, "test": 8}
    for name in ("t.csv", "more.csv"):
        assert shard("table", raw / name, first.location, val=4, test=4).fingerprint == grown.fingerprint


def test_a_stored_102_point_0_is_the_patient_and_the_sample_102(raw, shard):
    def ours(name, sample_id, group):
        facts = {"id": sample_id, "group": group, "texts": ["x"], "classes": None}
        return {f"{name}.jpg": None, f"{name}.json": json.dumps(facts | {"images": [{"name": "a", "view": None}]})}

    write(raw, {"0.tar": as_tar(ours("a", "7.0", "102.0"))})
    out = shard("webdataset", raw).location.path
    as_the_release_left_it(out)
    write(raw, {"0.tar": as_tar(ours("a", "7", "102") | ours("b", "8", "102"))})
    grown = shard("webdataset", raw, out, append=True)
    assert {name: sample.group for name, sample in samples(grown).items()} == {"7.0": "102.0", "8": "102.0"}


def test_the_source_cannot_move_a_stored_patient(raw, shard):
    header = (*HEADER, "split")
    first = shard("table", table(raw, [(*row(0), "train"), (*row(2), "test")], header=header), test=0.9)
    more = [(*row(1), "test"), (*row(3), "train"), *((*row(n), "train") for n in range(4, 12))]
    grown = shard("table", table(raw, more, "more.csv", header), first.location, test=0.9, append=True)
    assert reasons(grown) == dict.fromkeys(["1.jpg", "3.jpg"], "group in two splits")
    only_train = table(raw, [row(n) for n in range(12, 20)], "train.csv")
    assert shard("table", only_train, first.location, test=0.9, append=True).manifest["samples"]["test"] == 1


def test_rejections_are_judged_again_and_counted_once(raw, shard):
    origin = table(raw, first_rows(6))
    write(raw, {"0.jpg": b"junk", "1.jpg": b"junk"})
    out = shard("table", origin).location
    write(raw, pictures("0.jpg"))
    grown = shard("table", origin, out, append=True)
    assert (reasons(grown), grown.manifest["read"], len(grown)) == ({"1.jpg": "not an image"}, 6, 5)
    grown = shard("table", table(raw, [row(6)], "more.csv"), out, append=True)
    assert (reasons(grown), grown.manifest["read"], len(grown)) == ({"1.jpg": "not an image"}, 7, 6)


def test_a_sample_that_takes_a_stored_id_is_not_passed_over_in_silence(tmp_path, raw, shard, capsys):
    first = shard("table", table(raw, first_rows(4)))
    before = contents(first.location.path)
    with pytest.raises(UserError, match=r"2 of 2 samples are rejected \(differs from the stored sample"):
        shard("table", table(tmp_path / "other", [row(0, "dog"), row(1, "dog")]), first.location, append=True)
    (first.location.path / "unfinished/rejected.jsonl").unlink()
    assert contents(first.location.path) == before
    grown = shard("table", table(raw, [row(0, "dog"), *first_rows(5)[1:]]), first.location, append=True)
    assert "such as 0.jpg. What is stored stays" in capsys.readouterr().err
    assert len(grown) == 5 and samples(grown)["0.jpg"].classes == list(grown.classes) == ["cat"]


def test_a_new_tar_with_the_same_keys_adds_only_its_own_samples(raw, shard):
    write(raw, {"b.tar": as_tar({"1.jpg": None, "1.txt": "Old"})})
    out, early = (shard("webdataset", raw).location.path for _ in range(2))
    as_the_release_left_it(early)
    write(raw, {"a.tar": as_tar({"1.jpg": picture("new"), "1.txt": "New"})})
    for folder in (out, early):
        assert layouts.texts(shard("webdataset", raw, folder, append=True)) == {"1": ["Old"], "a.tar/1": ["New"]}


def test_kept_columns_are_those_of_the_old_and_the_new_samples(raw, shard):
    def tar(name, extra):
        facts = {"id": name, "group": name, "texts": ["x"], "classes": None, "images": [{"name": "a", "view": None}]}
        return {f"{name}.tar": as_tar({"1.jpg": picture(name), "1.json": json.dumps(facts | {"extra": extra})})}

    for name, extra in (("a", {}), ("b", {"site": "Oslo"}), ("c", {"age": "7"})):
        grown = shard("webdataset", write(raw, tar(name, extra)), raw.parent / "out", append=True)
    assert (grown.extra("site"), grown.extra("age")) == ([None, "Oslo", None], [None, None, "7"])


def test_other_settings_are_refused_and_a_dry_run_shows_only_the_new(raw, shard, capsys):
    out = shard("table", table(raw, first_rows(4))).location.path
    before = contents(out)
    with pytest.raises(UserError, match="size was 256 and is now 8"):
        shard("table", table(raw, first_rows(7)), out, append=True, size=8)
    shard("table", raw / "t.csv", out, append=True, dry_run=True, quiet=False)
    printed = capsys.readouterr().out
    assert "already holds 4" in printed and "Opened 3 samples" in printed and contents(out) == before


def test_a_kill_after_any_file_leaves_a_whole_data_set_and_carries_on(tmp_path, raw, shard):
    out = shard("table", table(raw, first_rows(4)), shard_size=2).location.path
    old, opened_before = samples(DataSet(out)), DataSet(out)
    table(raw, [*first_rows(7), ("7.jpg", "", "", "")])
    with states_of(out, tmp_path) as moments:
        grown = shard("table", raw / "t.csv", out, shard_size=2, append=True)
    assert len(grown) == 7 and samples(opened_before) == old
    assert (moments[-1] / "index.parquet").read_bytes() == (out / "index.parquet").read_bytes()
    for killed in moments:
        assert samples(DataSet(killed)) == old
        check.main([str(killed), "--out", str(tmp_path / "page.html")])
        assert contents(shard("table", raw / "t.csv", killed, shard_size=2, append=True).location.path) == contents(out)


def embedded(file, numbers, path):
    file.parent.mkdir(parents=True, exist_ok=True)
    cells = [{"bytes": picture(number), "path": path(number)} for number in numbers]
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    pq.write_table(pa.table({"image": pa.array(cells, kind), "label": ["cat"] * len(cells)}), file)
    return file


def assert_refused(message, shard, source, origin, out, **options):
    before = contents(out)
    with pytest.raises(UserError, match=message):
        shard(source, origin, out, append=True, **options)
    assert contents(out) == before


@pytest.mark.parametrize("path", [lambda n: f"{n % 4}.jpg", lambda n: None])
def test_embedded_pictures_are_told_apart_by_content(raw, shard, path):
    out = shard("table", embedded(raw / "0-of-1.parquet", range(4), path).parent).location.path
    (raw / "0-of-1.parquet").rename(raw / "0-of-2.parquet")
    embedded(raw / "1-of-2.parquet", range(4, 8), path)
    grown = shard("table", raw, out, append=True)
    assert sorted(sample.images[0] for sample in samples(grown).values()) == sorted(map(picture, range(8)))


@pytest.mark.parametrize("by_the_release", [False, True])
def test_a_second_week_whose_numbering_restarts_is_added_once(tmp_path, shard, by_the_release):
    def week(number):
        films = [np.asarray(layouts.scene((number, n)).convert("L")) for n in range(4)]
        files = {f"clear/IM{n}.dcm": layouts.dicom(film, PatientID="") for n, film in enumerate(films)}
        return write(tmp_path / f"week{number}", files)

    out = shard("folder", week(1)).location.path
    if by_the_release:
        as_the_release_left_it(out)
    for number in (2, 2, 1):
        grown = shard("folder", week(number), out, append=True)
        assert len(grown) == len(set(layouts.groups(grown).values())) == 8 and not reasons(grown)


@pytest.mark.parametrize("by_the_release", [False, True])
def test_stored_pictures_from_another_folder_are_known_and_copies_join_them(tmp_path, shard, capsys, by_the_release):
    scenes = [layouts.scene(n) for n in range(12)]
    files = {f"cat/{n}.png": layouts.encode(scene, "PNG") for n, scene in enumerate(scenes)}
    out = shard("folder", write(tmp_path / "first", files), val=0.4, test=0.4).location.path
    if by_the_release:
        as_the_release_left_it(out)
    again = {f"cat/again{n}.png": files[f"cat/{n}.png"] for n in range(4)}
    again |= {f"cat/small{n}.jpg": layouts.encode(scenes[n].reduce(2), "JPEG") for n in range(4, 12)}
    grown = make_dataset("folder", write(tmp_path / "second", again), out, append=True, local=True)
    assert "Adding 8 samples to 12; 4 were there already" in capsys.readouterr().out
    assert len(homes(grown)) == 12
    assert all(splits(grown)[f"cat/small{n}.jpg"] == splits(grown)[f"cat/{n}.png"] for n in range(4, 12))


def test_patients_who_lost_their_leading_zeros_keep_their_splits(raw, shard):
    first = shard("table", table(raw, [row(n, patient=f"{n:05d}") for n in range(20)]), val=0.3, test=0.3)
    rows = [row(n, patient=n % 20) for n in range(40)]
    grown = splits(shard("table", table(raw, rows), first.location, val=0.3, test=0.3, append=True))
    assert len(grown) == 40 and all(grown[f"{n}.jpg"] == grown[f"{n + 20}.jpg"] for n in range(20))


def test_a_patient_whom_a_copy_joined_to_another_is_still_known(raw, shard):
    origin = table(raw, [row(0, patient="a"), row(1, patient="b")])
    write(raw, {"1.jpg": picture("0.jpg")})
    out = shard("table", origin).location
    grown = shard("table", table(raw, [row(2, patient="b")], "more.csv"), out, append=True)
    assert set(layouts.groups(grown).values()) == {"a"}


def test_a_new_sample_cannot_bridge_two_stored_splits(raw, shard):
    header = (*HEADER, "split")
    rows = [(*row(0, patient="a"), "train"), (*row(1, patient="b"), "test")]
    out = shard("table", table(raw, rows, header=header)).location
    more = table(raw, [row(2, patient="a"), row(3, patient="c")], "more.csv")
    write(raw, {"2.jpg": picture("1.jpg")})
    assert reasons(shard("table", more, out, append=True)) == {"2.jpg": "group in two splits"}


def test_an_append_takes_the_stored_settings_unless_it_is_given_others(raw, shard):
    class_map = write(raw, {"map.txt": "from,to\ncat,pet"}) / "map.txt"
    header = ("image", "alt", "label", "patient")
    out = shard(
        "table", table(raw, first_rows(2), header=header), size=8, text_column="alt", class_map=class_map
    ).location
    make_dataset("table", table(raw, [row(2)], "b.csv", header), out, append=True, local=True)
    other = table(raw, [row(4)], "c.csv", ("image", "words", "label", "patient"))
    grown = make_dataset("table", other, out, append=True, local=True, text_column="words")
    assert layouts.texts(grown) == {f"{n}.jpg": [f"Text {n}"] for n in (0, 1, 2, 4)} and list(grown.classes) == ["pet"]
    assert {min(Image.open(io.BytesIO(each.images[0])).size) for each in samples(grown).values()} == {8}


def test_another_source_may_be_appended_and_its_dicom_patients_are_the_table_s(tmp_path, raw, shard):
    first = shard("table", table(raw, [row(n, patient=n + 1) for n in range(8)]), test=0.5)
    films = [np.asarray(layouts.scene(n).convert("L")) for n in range(8)]
    files = {f"cat/{n}.dcm": layouts.dicom(film, PatientID=f"00{n + 1}") for n, film in enumerate(films)}
    grown = make_dataset("folder", write(tmp_path / "films", files), first.location, append=True, local=True)
    assert len(grown) == 16 and homes(grown) == homes(first)


def test_a_data_set_of_the_release_keeps_its_own_rule_for_patients(raw, shard):
    header = (*HEADER[:3], "mrn")
    out = shard("table", table(raw, first_rows(4), header=header), group_column="").location.path
    manifest = (out / "manifest.json").read_text()
    (out / "manifest.json").write_text(manifest.replace('"group_column": ""', '"group_column": null'))
    as_the_release_left_it(out)
    grown = shard("table", table(raw, first_rows(6), header=header), out, append=True)
    assert len(homes(grown)) == 6 and not reasons(grown)


def test_new_rows_need_the_patients_that_the_stored_ones_have(raw, shard):
    out = shard("table", table(raw, first_rows(4))).location.path
    more = table(raw, [row(4, patient=0)], "more.csv", (*HEADER[:3], "pid"))
    assert_refused("this input names none", shard, "table", more, out)


@pytest.mark.parametrize(
    ("stored", "new", "message"),
    [
        ([(0, 2), (1, 2), (2, 0), (2, 1)], [(0, 1), (1, 0)], "'a' would be read as yes and no"),
        ([(1, 0), (-1, 1)], [(1, -1), (-1, 1)], "-1 would be read as no, but the data set has it as uncertain"),
        ([(1,), ("",)], [(1,), (1,)], "'a' would be read as names of classes"),
    ],
)
def test_a_few_new_rows_cannot_change_what_a_label_column_means(raw, shard, stored, new, message):
    columns = ["a", "b"][: len(new[0])]
    header, rows = ("image", "text", *columns), [(f"{n}.jpg", "x", *own) for n, own in enumerate(stored + new)]
    out = shard("table", table(raw, rows[: len(stored)], header=header), label_column=columns).location.path
    more = table(raw, rows[len(stored) :], "more.csv", header)
    assert_refused(message, shard, "table", more, out, label_column=columns)
    assert len(shard("table", table(raw, rows, header=header), out, append=True, label_column=columns)) == len(rows)


def test_a_new_tar_needs_the_names_that_the_stored_numbers_had(raw, shard):
    write(raw, {f"{name}/0.tar": as_tar({f"{name}.jpg": None, f"{name}.cls": "0"}) for name in "ab"})
    out = shard("webdataset", write(raw / "a", {"classnames.txt": "cat\ndog"})).location.path
    assert_refused("a class without a name", shard, "webdataset", raw / "b", out)


@pytest.mark.parametrize("by_the_release", [False, True])
def test_a_source_s_own_test_split_never_takes_drawn_samples(raw, shard, by_the_release):
    header = (*HEADER, "split")
    rows = [(*row(n, patient=n), "train" if n < 20 else "test") for n in range(25)]
    out = shard("table", table(raw, rows, header=header), val=0).location.path
    if by_the_release:
        as_the_release_left_it(out)
    table(raw, [(*row(n, patient=n - 5), "train") for n in range(25, 65)], header=header)
    for _ in range(2):
        grown = shard("table", raw / "t.csv", out, val=0, append=True)
        assert grown.manifest["samples"] == {"train": 55, "val": 0, "test": 5}


def test_a_new_group_is_drawn_by_its_hash(raw, shard):
    first = shard("table", table(raw, first_rows(30)), val=0.3, test=0.3)
    as_the_release_left_it(first.location.path)
    more = table(raw, first_rows(60)[30:], "more.csv")
    grown = homes(shard("table", more, first.location, val=0.3, test=0.3, append=True))
    for group in map(str, range(15, 30)):
        assert grown[group] == ("test" if spot_of(group) < 0.3 else "val" if spot_of(group) > 0.7 else "train")


def test_an_uncertain_class_takes_the_stored_spelling(raw, shard):
    options = {"label_column": ["Edema", "Mass"]}
    out = shard("table", table(raw, [("0.jpg", 1, 0)], header=("image", "Edema", "Mass")), **options).location
    grown = shard(
        "table", table(raw, [("1.jpg", -1, 0)], "b.csv", ("image", "edema", "mass")), out, append=True, **options
    )
    assert samples(grown)["1.jpg"].uncertain == ["Edema"]


def test_an_excluded_data_set_may_grow_and_is_remembered(raw, shard):
    held_out = shard("table", table(raw, first_rows(2), "held.csv")).location
    out = shard("table", table(raw, first_rows(6)), exclude_patients=[held_out]).location
    shard("table", table(raw, [row(8, patient=2)], "held.csv"), held_out, append=True)
    assert len(shard("table", table(raw, [row(9)], "more.csv"), out, exclude_patients=[held_out], append=True)) == 5
    more = table(raw, [row(10, patient=0), row(11)], "later.csv")
    assert reasons(shard("table", more, out, append=True))["10.jpg"] == "excluded patient"


def test_new_rows_need_hold_no_class_of_the_class_map(raw, shard, capsys):
    class_map = write(raw, {"map.txt": "from,to\ncat,pet"}) / "map.txt"
    out = shard("table", table(raw, first_rows(2)), class_map=class_map).location
    grown = shard("table", table(raw, [row(2, "ant")], "more.csv"), out, class_map=class_map, append=True, quiet=False)
    assert list(grown.classes) == ["pet", "ant"] and "New classes (1): ant" in capsys.readouterr().out


def test_a_refused_append_leaves_no_shard_for_another_reader_to_find(raw, shard):
    out = shard("table", table(raw, first_rows(2))).location.path
    before, more = contents(out / "shards"), table(raw, first_rows(5)[2:], "more.csv")
    write(raw, {"2.jpg": b"junk", "3.jpg": b"junk"})
    with pytest.raises(UserError, match="not an image"):
        shard("table", more, out, append=True)
    assert contents(out / "shards") == before


def test_neither_the_order_of_captions_nor_a_move_is_a_change(tmp_path, raw, shard):
    rows = [("0.jpg", "One"), ("0.jpg", "Two")]
    first = shard("table", table(raw, rows, header=HEADER[:2]))
    shard("table", table(raw, rows[::-1], header=HEADER[:2]), first.location)
    moved = shutil.copytree(raw, tmp_path / "moved") / "t.csv"
    for append in (True, False):
        assert shard("table", moved, first.location, append=append).fingerprint == first.fingerprint


def tars(root, *names):
    members = {name: name.replace("/", "-") for name in names}
    return write(
        root, {f"{name}.tar": as_tar({f"{key}.jpg": None, f"{key}.txt": key}) for name, key in members.items()}
    )


@pytest.mark.parametrize("more", ["test/5.tar", "test/{5..5}.tar", "test"])
def test_a_tar_that_is_given_by_name_joins_its_split(raw, shard, more):
    out = shard("webdataset", tars(raw, "train/0", "test/0")).location
    grown = shard("webdataset", f"{tars(raw, 'test/5')}/{more}", out, append=True)
    assert splits(grown) == {"train-0": "train", "test-0": "test", "test-5": "test"}
    assert shard("webdataset", f"{raw}/{more}", out).fingerprint == grown.fingerprint
    assert reasons(shard("webdataset", raw, out, append=True)) == {}


@pytest.mark.parametrize(
    ("first", "more", "split"),
    [
        ("train.csv", "new/test.csv", "test"),
        ("t.csv", "valid/more.csv", "val"),
        ("dev/t.csv", "dev/more.csv", "train"),
        ("test-0.csv", "test-1.csv", "train"),
    ],
)
def test_a_table_s_name_tells_its_split_unless_the_first_was_named_alike(raw, shard, first, more, split):
    out = shard("table", table(raw, [row(0)], first), images=raw).location
    grown = shard("table", table(raw, [row(2), row(2, "dog")], more), out, images=raw, append=True)
    assert splits(grown) == {"0.jpg": "train", "2.jpg": split}
