"""What labelling tools, shops and file servers export, as it comes."""

import base64
import json
import zipfile
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from layouts import as_csv, classes, groups, picture, pictures, reasons, samples, splits, texts, write

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.markup import plain_text
from pipeline.sharding import request
from pipeline.sources.table import reading
from trainer.inference.picture_files import picture_names


def labelled(raw, *images):
    return write(raw, {"export.csv": as_csv(("image", "label"), *((image, "x") for image in images))}) / "export.csv"


@pytest.mark.parametrize(
    ("address", "file"),
    [
        ("/data/upload/3/a442b546-mug.jpg", "photos/mug.jpg"),
        ("/data/upload/3/a442b546-mug.jpg", "media/a442b546-mug.jpg"),
        ("upload/3/a442b546-My_mug_2.jpg", "photos/My mug (2).jpg"),
        ("/data/upload/3/a442b546-20240311-th%C3%A9.jpg", "20240311-the\u0301.jpg"),
        ("http://localhost:8080/data/upload/3/a442b546-mug.jpg", "mug.jpg"),
        ("/storage-data/uploaded/?filepath=upload/3/a442b546-mug.jpg", "mug.jpg"),
        ("/data/local-files/?d=home/me/mugs/a%20b.jpg", "mugs/a b.jpg"),
        ("/data/local-files/?d=Users%5Cme%5Cmugs%5C1.jpg", "mugs/1.jpg"),
        ("/data/local-files?d=mug.jpg", "photos/mug.jpg"),
        ("https://cdn.example.invalid/files/mug.jpg?v=17", "images/mug.jpg"),
    ],
)
def test_an_address_finds_its_file(raw, shard, address, file):
    write(raw, pictures(file, "jugs/1.jpg"))
    assert list(classes(shard("table", labelled(raw, address)))) == [file]


def test_uploads_of_one_name_are_not_guessed(raw, shard):
    write(raw, pictures("cat/1.jpg", "dog/1.jpg", "2.jpg", "3.jpg"))
    uploads = [f"/data/upload/1/0000000{n}-{name}.jpg" for n, name in enumerate("1223")]
    dataset = shard("table", labelled(raw, *uploads), max_rejected=1)
    assert list(classes(dataset)) == ["3.jpg"]
    assert list(reasons(dataset).values()) == ["ambiguous name"] * 3


@pytest.mark.parametrize("folder", ["cat/@eaDir/1.jpg", "#recycle/cat", "@Recycle", "$RECYCLE.BIN/S-1", "__MACOSX/cat"])
def test_a_file_servers_own_folders_hold_no_samples(raw, shard, folder):
    write(raw, pictures("cat/1.jpg", "dog/1.jpg", f"{folder}/thumbnail.jpg"))
    assert classes(shard("folder", raw)) == {"cat/1.jpg": ["cat"], "dog/1.jpg": ["dog"]}
    assert list(picture_names(Location(raw))) == ["cat/1.jpg", "dog/1.jpg"]


@pytest.mark.parametrize("source", ["folder", "table"])
def test_a_zip_is_to_be_unpacked(raw, shard, source):
    with zipfile.ZipFile(raw / "photos.zip", "w") as archive:
        archive.writestr("cat/1.jpg", picture())
    with pytest.raises(UserError, match=r"(?i)photos\.zip.*unpack it"):
        shard(source, raw / "photos.zip")


def label_studio(form, key, name, kind, answers):
    """The export of a project whose image is `key` and whose answers are `name`. None is a task that was skipped."""
    field, tasks, rows = {"textarea": "text"}.get(kind, kind), [], []
    for number, (image, values) in enumerate(answers.items()):
        data = {key: f"/data/upload/1/0badcaf{number}-{image}"}
        result = [{"from_name": name, "to_name": "image", "type": kind, "value": {field: values or ["guess"]}}]
        annotations = [{"result": result, "was_cancelled": not values}]
        tasks.append({"id": number, "data": data, "annotations": annotations, "predictions": [{"result": result}]})
        facts = {"id": number, "annotator": 1, "annotation_id": number, "created_at": "2025-03-01", "lead_time": 2.5}
        if values:
            is_lone = len(values) == 1 and kind != "taxonomy"
            rows.append(data | {name: values[0] if is_lone else {field: values}} | facts)
    if form != "csv":
        return {"export.json": json.dumps(tasks if form == "json" else rows)}
    cells = ([json.dumps(cell) if isinstance(cell, dict) else cell for cell in row.values()] for row in rows)
    return {"export.csv": as_csv(rows[0], *cells)}


@pytest.mark.parametrize("form", ["csv", "min", "json"])
@pytest.mark.parametrize(
    ("key", "name", "kind", "values", "expected"),
    [
        ("image", "choice", "choices", [["Yes"], ["No"]], None),
        ("photo", "damage", "choices", [["chipped, badly"], ["chipped", "stained"]], None),
        ("image", "kind", "taxonomy", [[["cup", "mug"]], [["jug"]]], [["cup / mug"], ["jug"]]),
        ("captioning", "caption", "textarea", [["A mug"], ["A jug", "Glass"]], None),
        ("image", "answer", "textarea", [["A mug on a shelf"], ["A jug on a table"]], None),
    ],
)
def test_label_studio(raw, shard, form, key, name, kind, values, expected):
    answers = {"a.jpg": values[0], "b.jpg": values[1], "c.jpg": None}
    write(raw, pictures(*answers) | label_studio(form, key, name, kind, answers))
    found = (texts if kind == "textarea" else classes)(shard("table", raw))
    assert found == dict(zip(["a.jpg", "b.jpg"], expected or values, strict=True))


def test_label_studios_boxes_are_named_as_not_read(raw, shard):
    write(raw, pictures("a.jpg") | label_studio("json", "image", "label", "rectanglelabels", {"a.jpg": ["mug"]}))
    with pytest.raises(UserError, match="rectanglelabels: only choices"):
        shard("table", raw)


@pytest.mark.parametrize(
    "header",
    [("Handle", "Title", "Body (HTML)", "Image Src"), ("URL handle", "Title", "Description", "Product image URL")],
)
def test_shopify(raw, shard, header):
    rows = [
        ("mug", "<Big> mug", "<p>Tea &amp; <b>cof</b>fee</p><ul><li>Tall</li></ul>", "https://cdn.invalid/1.jpg?v=1"),
        ("mug", "", "", "https://cdn.invalid/2.jpg?v=2"),
        ("mug", "", "", ""),
    ]
    dataset = shard("table", write(raw, pictures("images/1.jpg", "images/2.jpg") | {"p.csv": as_csv(header, *rows)}))
    assert texts(dataset) == {"mug": ["<Big> mug", "Tea & coffee Tall"]}
    assert len(samples(dataset)["mug"].images) == 2


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<style>p {color: red}</style>One<br>two&nbsp;cups<!-- x -->", "One two cups"),
        ("<![odd]><p>Under 2 < 3</p>", "Under 2 < 3"),
        ("For <cats and dogs>\nAT&T", "For <cats and dogs>\nAT&T"),
    ],
)
def test_html_gives_what_a_browser_shows(html, text):
    assert plain_text(html) == text


def test_a_set_of_an_earlier_release_still_knows_its_html(raw, shard, tmp_path, monkeypatch):
    rows = [("image", "description", "choice"), ("a.jpg", "<p>A</p>", "x"), ("b_jpg.rf.0a.jpg", "B\0", "y")]
    write(raw, pictures("a.jpg", "b_jpg.rf.0a.jpg", "c.jpg") | {"t.csv": as_csv(*rows)})
    with monkeypatch.context() as earlier:
        old_rules = partial(request.Settings, find_exports=False, find_patients=False)
        earlier.setattr(request, "Settings", old_rules)
        shard("table", raw, tmp_path / "set")
    write(raw, {"t.csv": as_csv(*rows, ("c.jpg", "C", "z"))})
    dataset = shard("table", raw, tmp_path / "set", append=True)
    assert (texts(dataset), reasons(dataset)) == (
        {"a.jpg": ["<p>A</p>"], "b_jpg.rf.0a.jpg": ["B\0"], "c.jpg": ["C"]},
        {},
    )


def test_roboflows_multi_label_tables(raw, shard):
    train = "filename, Unlabeled, label, ripe\na.jpg, 0, 1, 1\nb.jpg, 0, 0, 0\nc.jpg, 1, 0, 0\ngone.jpg, 0, 0, 1\n"
    write(raw, pictures("train/a.jpg", "train/b.jpg", "train/c.jpg", "valid/a.jpg"))
    write(raw, {"train/_classes.csv": train, "valid/_classes.csv": "filename;ripe\r\nA.jpg;TRUE\r\n"})
    dataset = shard("folder", raw)
    assert classes(dataset) == {"train/a.jpg": ["label", "ripe"], "train/b.jpg": [], "valid/a.jpg": ["ripe"]}
    assert reasons(dataset) == {"train/c.jpg": "no text or class", "train/gone.jpg": "missing file"}
    assert (splits(dataset)["valid/a.jpg"], "unused" in dataset.manifest) == ("val", False)
    dataset = shard("folder", write(raw, {"valid/_classes.csv": "filename,ripe,remarks\na.jpg,1,checked"}))
    assert list(dataset.classes) == ["label", "ripe"] and "'remarks'" in dataset.manifest["unused"][0]
    for content, cause in (("a.jpg,ripe", "no column of 0 and 1"), ("a.jpg,1\nb.jpg,2", "line 3: its column 'label'")):
        with pytest.raises(UserError, match=cause):
            shard("folder", write(raw, {"valid/_classes.csv": f"filename,label\n{content}"}))


def test_a_comment_above_json_is_not_a_header(raw, shard):
    with pytest.raises(UserError, match="cannot be read as JSON"):
        shard("table", write(raw, {"t.json": '// export\n[{"image": "a.jpg", "text": "x"}]'}))


def test_roboflows_copies_share_a_split(raw, shard, tmp_path):
    copies = {f"train/{kind}/{n}_jpg.rf.{copy}.jpg": (kind, n) for kind in "ab" for n in range(4) for copy in "xyz"}
    write(raw, pictures(*copies, "test/c/0_jpg.rf.x.jpg", "test/a/3_jpg.rf.w.jpg"))
    dataset = shard("folder", raw, tmp_path / "set", val=0.4)
    assert reasons(dataset) == {name: "group in two splits" for name, own in copies.items() if own == ("a", 3)}
    homes = {(copies[name], split) for name, split in splits(dataset).items() if name in copies}
    assert len(homes) == 7 and {split for _, split in homes} == {"train", "val"}
    more = write(tmp_path / "more", pictures("a/phone.jpg", "b/phone.jpg"))
    assert groups(shard("folder", more, tmp_path / "set", append=True, val=0.4))["a/phone.jpg"] == "a/phone.jpg"


def test_cvats_imagenet_folders(raw, shard):
    files = pictures("cat/1.jpg", "dog/1.jpg", "no_label/3.jpg") | dict.fromkeys(["cat/2.jpg", "dog/2.jpg"], picture())
    dataset = shard("folder", write(raw, files))
    assert classes(dataset) == {"cat/1.jpg": ["cat"], "dog/1.jpg": ["dog"], "cat/2.jpg": ["cat", "dog"]}
    assert list(dataset.classes) == ["cat", "dog"]


@pytest.mark.parametrize("large", [0, 2**30])
def test_base64_is_read_as_the_file_is(raw, shard, monkeypatch, large):
    monkeypatch.setattr(reading, "LARGE_TABLES", large)
    jpeg, png = picture(1), picture(2, kind="PNG")
    cells = [
        base64.b64encode(jpeg).decode(),
        base64.urlsafe_b64encode(jpeg).decode().rstrip("="),
        str(base64.b64encode(jpeg)),
        ["data:image/png;base64," + base64.b64encode(png).decode(), base64.encodebytes(jpeg).decode()],
        base64.b64encode(jpeg).decode()[:401],
    ]
    write(raw, {"t.jsonl": "\n".join(json.dumps({"image": cell, "text": "x"}) for cell in cells)})
    dataset = shard("table", raw)
    assert [samples(dataset)[f"t.jsonl:{row}"].images[-1] for row in (1, 2, 3, 4)] == [jpeg] * 4
    assert reasons(dataset) == {"t.jsonl:5": "damaged image"}


def test_nul_is_neither_text_nor_label(raw, shard):
    rows = [
        ("image", "caption", "label"),
        ("a.jpg", "A mug\0\0", "mug\0"),
        ("b.jpg", "\0", "mug"),
        ("c.jpg", "C", "\0"),
    ]
    dataset = shard("table", write(raw, pictures("a.jpg", "b.jpg", "c.jpg") | {"t.csv": as_csv(*rows)}))
    assert texts(dataset) == {"a.jpg": ["A mug"], "b.jpg": [], "c.jpg": ["C"]}
    assert classes(dataset) == {"a.jpg": ["mug"], "b.jpg": ["mug"], "c.jpg": None}


@pytest.mark.parametrize(
    ("name", "content"), [("t.csv", ""), ("t.csv", "\ufeff,,\r\n"), ("t.json", "[]"), ("t.jsonl", "\n")]
)
def test_an_empty_table_is_called_empty(raw, shard, name, content):
    with pytest.raises(UserError, match="is empty"):
        shard("table", write(raw, {name: content}) / name)


def test_only_files_that_no_row_names_are_passed_over(raw, shard):
    write(raw, pictures("tables/a.jpg", "b.jpg", "x/c.jpg", "y/c.jpg", "spare.jpg"))
    rows = [("image", "text", "split"), ("tables/a.jpg", "A", "train"), ("b.jpg", "B", "odd"), ("c.jpg", "C", "train")]
    dataset = shard("table", write(raw, {"tables/t.csv": as_csv(*rows)}) / "tables/t.csv", images=raw, max_rejected=1)
    (line,) = dataset.manifest["unused"]
    assert line.startswith("1 image") and "spare.jpg" in line

    pq.write_table(
        pa.table({"image": [{"bytes": b"", "path": "e.jpg"}, {"bytes": None, "path": "a.jpg"}], "text": ["E", "A"]}),
        raw / "tables/t.parquet",
    )
    assert "a.jpg" not in str(shard("table", raw / "tables/t.parquet").manifest["unused"])
