import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import as_csv, picture, pictures, reasons, samples, splits, write

from infra.errors import UserError
from pipeline.formats.limits import MAX_ROW_BYTES, MAX_TEXT_CHARACTERS
from pipeline.formats.tables import read_rows

ROWS = [{"image": "a.jpg", "caption": "One, two; three"}, {"image": "b.jpg", "caption": "Café"}]
CLEAN = 'image,caption\na.jpg,"One, two; three"\nb.jpg,Café\n'
PHOTOS = pictures("a.jpg", "b.jpg", "c.jpg", "d.jpg", "e.jpg")


def rows_of(folder, text, name="t.csv"):
    return read_rows(write(folder, {name: text}) / name, ["image", "caption"])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        'IMAGE;Caption\na.jpg;"One, two; three"\nb.jpg;Café',
        "image\tcaption\na.jpg\tOne, two; three\nb.jpg\tCafé",
        "sep=,\nMy photos, 2024, all of them\n\n" + CLEAN,
        'Caption , Image,\n"One, two; three" , a.jpg,\n,,\n\nCafé, b.jpg',
        CLEAN.replace("b.jpg", "image,caption\nb.jpg"),
        "\n\n".join(map(json.dumps, ROWS)),
        json.dumps(ROWS, indent=2),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    assert rows_of(tmp_path, text) == rows_of(tmp_path, text, "t.csv.gz") == ROWS


@given(st.lists(st.text('ab ,;\t"\né|', min_size=1).map(str.strip), min_size=1, max_size=5), st.sampled_from(",;"))
def test_what_csv_writes_comes_back(tmp_path_factory, captions, delimiter):
    text = as_csv(("image", "caption"), *(("a.jpg", caption) for caption in captions), delimiter=delimiter)
    assert [row["caption"] for row in rows_of(tmp_path_factory.mktemp("t"), text)] == captions


@pytest.mark.parametrize(
    "captions",
    [
        ['a 12" pizza', "plain", 'a 9" pie'],
        ['"never closed', "plain", "more"],
        ['"never closed', "plain", 'twelve inches: 12"'],
        ['"Hello" she said', '"Bye', 'say "hi" twice'],
    ],
)
def test_a_lone_quote_in_a_tsv_merges_no_rows(tmp_path, captions):
    text = "image\tcaption\n" + "".join(f"a.jpg\t{caption}\n" for caption in captions)
    assert [row["caption"] for row in rows_of(tmp_path, text)] == captions


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("My title\nfoto;words\na.jpg;b", "no column 'image'. Its columns are: foto, words"),
        ("", "Its columns are: none"),
        ("image,caption,caption\na,b,c", "2 columns called 'caption'"),
        ("image,caption\na.jpg,one, two", "line 2: malformed row"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ('[{"image": "a.jpg", "caption": "cut', "cannot be read as JSON"),
        (b"PK\x03\x04", "workbook"),
        (b"PAR1 and no more", "damaged Parquet"),
    ],
)
def test_an_unreadable_table_is_an_error_with_its_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        rows_of(tmp_path, text)


def test_a_json_list_on_one_line_may_be_longer_than_a_row(tmp_path):
    rows = [{"image": "a.jpg", "caption": "x" * 2**16}] * (MAX_ROW_BYTES // 2**16)
    assert rows_of(tmp_path, json.dumps(rows), "t.json") == rows


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet"])
def test_cells_are_kept_as_written(raw, shard, name):
    captions = ["null", "NA", "None", ' A "big", red\nbus ', " "]
    rows = [{"filename": n, "Caption": text, "Patient ID": "007"} for n, text in zip(PHOTOS, captions, strict=True)]
    write(
        raw, PHOTOS | {"t.csv": as_csv(rows[0], *map(dict.values, rows)), "t.jsonl": "\n".join(map(json.dumps, rows))}
    )
    pq.write_table(pa.Table.from_pylist(rows), raw / "t.parquet")
    dataset = shard("table", raw / name)
    found = samples(dataset)
    assert [found[n].texts for n in sorted(found)] == [["null"], ["NA"], ["None"], ['A "big", red\nbus']]
    assert {sample.group for sample in found.values()} == {"007"}
    assert reasons(dataset) == {"e.jpg": "no text or class"}


def test_a_wrong_column_lists_those_found(raw, shard):
    write(raw, PHOTOS | {"t.csv": CLEAN})
    with pytest.raises(UserError, match=r"no column 'notes'. Its columns are: image, caption.*--text_column"):
        shard("table", raw / "t.csv", text_column="notes")


def test_rows_of_one_id_are_one_sample(raw, shard):
    rows = [("a.jpg", "1", "Same", "x"), ("./b.jpg", "1", "Same", "y"), ("a.jpg", "2", "Other", "")]
    write(raw, PHOTOS | {"t.csv": as_csv(("image", "study", "text", "label"), *rows)})
    assert samples(shard("table", raw / "t.csv"))["a.jpg"].texts == ["Same", "Other"]
    study = samples(shard("table", raw / "t.csv", id_column="study"))["1"]
    assert (study.texts, study.classes, study.images) == (["Same"], ["x", "y"], [picture("a.jpg"), picture("b.jpg")])


def test_labels(raw, shard):
    cells = ["Cat, dog", "cat|TODO;bird", "['dog', 'a, b']", "todo", "[]"]
    write(raw, PHOTOS | {"t.csv": as_csv(("image", "labels"), *zip(PHOTOS, cells, strict=True))})
    found = samples(shard("table", raw / "t.csv", ignore_labels=["todo"]))
    expected = {"a.jpg": ["Cat", "dog"], "b.jpg": ["Cat", "bird"], "c.jpg": ["dog", "a, b"], "e.jpg": []}
    assert {name: sample.classes for name, sample in found.items()} == expected
    assert samples(shard("table", raw / "t.csv", label_separators="|"))["a.jpg"].classes == ["Cat, dog"]


def test_an_accent_typed_apart_is_the_same_label_and_patient(raw, shard):
    rows = [("image", "label", "patient"), ("a.jpg", "café", "Zoé"), ("b.jpg", "cafe\u0301", "Zoe\u0301")]
    dataset = shard("table", write(raw, PHOTOS | {"t.csv": as_csv(*rows)}) / "t.csv")
    assert (list(dataset.classes), dataset.groups()) == (["café"], {"Zoé"})


@pytest.mark.slow
def test_a_huge_row_is_passed_over_without_being_held(raw, shard):
    with (write(raw, PHOTOS) / "t.csv").open("wb") as file:
        file.write(b"image,text\na.jpg,x\nb.jpg,x")
        file.seek(6 * MAX_ROW_BYTES)
        file.write(b"\nc.jpg,x\n")
    tracemalloc.start()
    dataset = shard("table", raw / "t.csv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(dataset), reasons(dataset)) == (2, {"t.csv:3": "row too large"})
    assert peak < 5 * MAX_ROW_BYTES


def test_a_bad_row_is_rejected_and_the_job_goes_on(raw, shard):
    lines = [
        '{"image": "a.jpg", "text": ["One", "Two"], "split": "Validation"}',
        '{"image": "b.jpg", "text": "cut sho',
        "[1]",
        json.dumps({"image": "b.jpg", "text": "x" * (MAX_TEXT_CHARACTERS + 1)}),
        json.dumps({"image": "c.jpg", "text": "x" * MAX_ROW_BYTES}),
        '{"image": "c.jpg", "text": "half \\ud83d"}',
        '{"image": "d.jpg", "text": "x", "split": "spare"}',
        '{"image": "https://example.org/a.jpg", "text": "x"}',
        json.dumps({"image": "n" * 300, "text": "x"}),
        '{"text": "x"}',
        '{"image": "e.jpg", "text": 1.50}',
    ]
    dataset = shard("table", write(raw, PHOTOS | {"t.jsonl": "\n".join(lines)}) / "t.jsonl", max_rejected=1)
    assert {name: sample.texts for name, sample in samples(dataset).items()} == {
        "a.jpg": ["One", "Two"],
        "e.jpg": ["1.50"],
    }
    assert splits(dataset) == {"a.jpg": "val", "e.jpg": "train"}
    assert reasons(dataset) == {
        "t.jsonl:2": "malformed row",
        "t.jsonl:3": "malformed row",
        "b.jpg": "text too long",
        "t.jsonl:5": "row too large",
        "c.jpg": "unreadable text",
        "d.jpg": "unknown split",
        "t.jsonl:8": "web address",
        "t.jsonl:9": "missing file",
        "t.jsonl:10": "no image",
    }


def test_hugging_face_parquet(raw, shard):
    def save(name, cells, labels):
        features = {"info": {"features": {"label": {"names": ["tench, a fish", "cat"], "_type": "ClassLabel"}}}}
        images = pa.array(cells, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
        table = pa.table({"image": images, "label": labels}, metadata={"huggingface": json.dumps(features)})
        pq.write_table(table, raw / "data" / name, row_group_size=2)

    write(raw, pictures("data/outside.jpg"))
    cells = [(picture(0), "0.jpg"), (picture(1), "0.jpg"), (picture(0), "0.jpg"), (None, "outside.jpg"), (None, None)]
    save("train-00000-of-00001.parquet", cells, [0, 1, 1, 1, 0])
    save("test-00000-of-00001.parquet", [(picture(2), None), (picture(3), None)], [1, -1])
    dataset = shard("table", raw)
    found = {sample.images[0]: (splits(dataset)[name], sample.classes) for name, sample in samples(dataset).items()}
    assert found == {
        picture(0): ("train", ["tench, a fish", "cat"]),
        picture(1): ("train", ["cat"]),
        picture("data/outside.jpg"): ("train", ["cat"]),
        picture(2): ("test", ["cat"]),
    }
    assert sorted(reasons(dataset).values()) == ["missing file", "no text or class"]


def test_parquet_of_bare_bytes_alone(raw, shard):
    pq.write_table(pa.table({"image": [picture(n) for n in range(40)]}), raw / "t.parquet", row_group_size=2)
    found = samples(shard("table", raw / "t.parquet", keep_bare=True, shard_size=7))
    assert [found[f"t.parquet:{n}"].images for n in range(40)] == [[picture(n)] for n in range(40)]


def test_real_covid_table_shards_by_patient(real_data, shard):
    root = real_data / "covid-chestxray"
    dataset = shard("table", root / "metadata.csv", images=root / "images", ignore_labels="todo", val=None, test=None)
    assert (dataset.manifest["read"], dataset.manifest["reasons"]["missing file"]) == (758, 153)
    homes = dataset.index.group_by("group").aggregate([("split", "count_distinct")])
    assert set(homes["split_count_distinct"].to_pylist()) == {1} and len(homes) < len(dataset)
    assert {"COVID-19", "ARDS"} <= set(dataset.classes) and "todo" not in dataset.classes
