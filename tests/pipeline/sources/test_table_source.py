"""Tables in the shapes that public data sets and people's spreadsheets have."""

import io
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import as_csv, classes, dicom, picture, pictures, reasons, rejections, samples, splits, texts, write

from infra.errors import UserError
from pipeline import DataSet
from pipeline.shard import main
from pipeline.sources import finder
from pipeline.sources.class_names import numbered_classes
from pipeline.sources.table.values import as_list

PHOTOS = pictures("a.jpg", "b.jpg", "c.jpg")


def table(raw, *rows, name="t.csv", photos=PHOTOS):
    return write(raw, photos | {name: as_csv(*rows)}) / name


def as_xlsx(sheets, change=None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    if change:
        change(book.worksheets[-1])
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def test_a_whole_number_is_one_id_with_or_without_a_point(raw, shard):
    header = ("image", "label", "patient_id")
    table(raw, header, ("a.jpg", "1.0", "102.0"), ("b.jpg", "0.0", "007"), ("c.jpg", "1.0", "7"), name="train.csv")
    table(raw, header, ("d.jpg", "1", "102"), name="test.csv", photos=pictures("d.jpg"))
    dataset = shard("table", raw)
    assert (list(dataset.classes), dataset.groups()) == (["0", "1"], {"102", "007", "7"})
    assert reasons(dataset) == {"a.jpg": "group in two splits"}


def test_ids_that_all_have_a_point_are_drawn_as_without_it_and_can_be_excluded(raw, shard):
    def made(form, **options):
        rows = [(f"{n}.jpg", "x", form.format(n)) for n in range(8)]
        return shard("table", table(raw, ("image", "text", "patient"), *rows, photos=photos), **options)

    photos = pictures(*(f"{n}.jpg" for n in range(8)))
    first = made("{}.0", test=0.5)
    assert splits(first) == splits(made("{}", test=0.5))
    with pytest.raises(UserError, match="excluded patient: 8"):
        made("{}", exclude_patients=[first.location])


def test_a_decimal_comma_makes_no_second_label(raw, shard):
    write(raw, PHOTOS | {"t.csv": "image;label\na.jpg;2,0\nb.jpg;1,0\n"})
    assert classes(shard("table", raw / "t.csv")) == {"a.jpg": ["2"], "b.jpg": ["1"]}


@pytest.mark.parametrize(
    "cell",
    [
        [{"from": "human", "value": "<image>\nDescribe it."}, {"from": "gpt", "value": "a boat"}],
        [{"role": "user", "content": "What?"}, {"role": "assistant", "content": [{"type": "text", "text": "a boat"}]}],
        [{"raw": "a boat", "tokens": ["a", "boat"]}],
        {"text": "a boat", "language": "en"},
    ],
)
def test_the_text_in_an_object(raw, shard, cell):
    write(raw, {"chat.json": json.dumps([{"image": "a.jpg", "conversations": cell}])})
    table(raw, ("image", "conversations"), ("a.jpg", repr(cell)))
    for name in ("chat.json", "t.csv"):
        assert texts(shard("table", raw / name, text_column="conversations")) == {"a.jpg": ["a boat"]}


@pytest.mark.parametrize("column", ["image", "text", "label", "patient", "split"])
def test_any_other_object_is_refused(raw, shard, column):
    row = {"image": "a.jpg", "text": "x"} | {column: {"en": "a boat"}}
    with pytest.raises(UserError, match=r"cell holds an object.*keys en"):
        shard("table", write(raw, PHOTOS | {"t.jsonl": json.dumps(row)}) / "t.jsonl")


@given(st.lists(st.text("ab '\",\n[]", min_size=1), min_size=1, max_size=4))
def test_a_list_however_it_is_printed(items):
    for printed in (json.dumps(items), repr(items), repr(tuple(items)), str(np.array(items))):
        assert as_list(printed) == items


@given(st.lists(st.sampled_from(["", "0", "1", "crane", "Crane", "crane (0)", "crane (1)"]), max_size=6))
def test_numbered_classes_stay_apart_and_in_place(names):
    found = numbered_classes(names)
    assert len({class_id.casefold() for class_id in found}) == len(names)
    assert [own or [class_id] for class_id, own in found.items()] == [
        [name or str(number)] for number, name in enumerate(names)
    ]


def test_parquet_with_lists_of_images_and_classes_of_one_name(raw, shard):
    features = {"info": {"features": {"label": {"names": ["crane", "crane"]}}}}
    cells = [[{"bytes": picture(n), "path": f"{n}.jpg"} for n in numbers] for numbers in ([0, 1], [2])]
    data = pa.table({"images": cells, "label": [1, 0]}, metadata={"huggingface": json.dumps(features)})
    pq.write_table(data, raw / "t.parquet")
    dataset = shard("table", raw)
    assert classes(dataset) == {"0.jpg": ["crane (1)"], "2.jpg": ["crane (0)"]}
    assert samples(dataset)["0.jpg"].images == [picture(0), picture(1)]


def test_a_quoted_cell_of_a_tsv_may_hold_a_tab_and_a_line_break(raw, shard):
    write(raw, PHOTOS | {"t.tsv": 'filepath\ttitle\na.jpg\t"Chest film\nHeart:\tenlarged"\nb.jpg\tNormal.\n'})
    assert texts(shard("table", raw / "t.tsv")) == {"a.jpg": ["Chest film\nHeart:\tenlarged"], "b.jpg": ["Normal."]}


def test_vindr_names_its_films_without_an_extension(raw, shard):
    films = dict.fromkeys(["train/aa01.dicom", "train/bb02.dicom"], dicom(np.arange(64, dtype=np.uint16).reshape(8, 8)))
    rows = [("aa01", "No finding"), ("aa01", "No finding"), ("bb02", "Nodule/Mass"), ("bb02", "Cardiomegaly")]
    file = table(raw, ("image_id", "class_name"), *rows, photos=films)
    dataset = shard("table", file, images=raw / "train", image_column="image_id", label_column="class_name")
    assert classes(dataset) == {"aa01.dicom": ["No finding"], "bb02.dicom": ["Nodule/Mass", "Cardiomegaly"]}


def test_nih_is_found_in_one_listing_and_split_by_its_lists(raw, shard, monkeypatch):
    listings, list_files = [], finder.list_files
    monkeypatch.setattr(finder, "list_files", lambda *given, **more: listings.append(1) or list_files(*given, **more))
    names = [f"images_00{n // 2}/images/{n}_000.png" for n in range(4)]
    rows = [(f"{n}_000.png", "Mass|Edema", n) for n in range(4)]
    file = table(raw, ("Image Index", "Finding Labels", "Patient ID"), *rows, photos=pictures(*names))
    write(raw, {"train_val_list.txt": "0_000.png\r\n1_000.png", "test_list.txt": "2_000.png\n"})
    dataset = shard("table", file, image_column="Image Index")
    assert (sorted(samples(dataset)), len(listings)) == (names, 1)
    assert "--split_lists" in dataset.manifest["unused"][0]
    dataset = shard("table", file, split_lists=[raw / "train_val_list.txt", raw / "test_list.txt"])
    assert splits(dataset) == dict(zip(names, ["train", "train", "test"], strict=False))
    assert (reasons(dataset), dataset.manifest.get("unused")) == ({names[3]: "in no split"}, None)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("IMG_1.JPG", "x/img_1.jpg"),
        ("9.0", "x/000009.jpg"),
        ("1.2.840.5", "x/1.2.840.5.png"),
        ("cat/1", "x/cat/1.jpg"),
        ("cafe\u0301.jpg", "café.jpg"),
        (r"C:\Users\me\cat\1.jpg", "x/cat/1.jpg"),
        ("/kaggle/input/set/1.jpg", "1.jpg"),
    ],
)
def test_an_image_is_found_as_a_person_would(raw, shard, written, name):
    file = table(raw, ("image", "text"), (written, "x"), photos=pictures(name, "x/dog/1.jpg"))
    assert [sample.images for sample in samples(shard("table", file)).values()] == [[picture(name)]]


@pytest.mark.parametrize(
    ("written", "names"),
    [
        (["cat/1.jpg"], ["dog/1.jpg"]),
        (["cat/1.jpg", "dog/1.jpg"], ["1.jpg"]),
        (["test/cat/1.jpg"], ["train/cat/1.jpg"]),
    ],
)
def test_another_image_of_the_same_name_is_not_taken(raw, shard, written, names):
    with pytest.raises(UserError, match="missing file"):
        shard("table", table(raw, ("image", "text"), *((path, "x") for path in written), photos=pictures(*names)))


def test_a_table_may_lie_beside_its_images_folder_but_takes_none_from_another_split(raw, shard):
    files = {"tables/t.csv": "image,text\n1,x", "train/t.csv": "image,text\n2.jpg,y"} | pictures(
        "x/1.jpg", "test/2.jpg"
    )
    dataset = shard("table", write(raw, files))
    assert (texts(dataset), reasons(dataset)) == ({"x/1.jpg": ["x"]}, {"train/2.jpg": "missing file"})


def test_two_candidates_are_a_rejection_that_names_both(raw, shard):
    photos = pictures("a.jpg", "x/b.jpg", "y/b.jpg", "c.jpg", "c.png", "x/a.jpg", "x/unnamed.jpg")
    file = table(raw, ("image", "text"), ("a.jpg", "1"), ("b.jpg", "2"), ("c", "3"), photos=photos)
    dataset = shard("table", file, max_rejected=1)
    assert list(samples(dataset)) == ["a.jpg"]
    first, second = (line["detail"] for line in rejections(dataset))
    assert "x/b.jpg or y/b.jpg" in first and "c.jpg or c.png" in second
    assert dataset.manifest["unused"][0].startswith("2 images")


@pytest.mark.parametrize("cell", ["a.jpg;b.jpg", "a.jpg, b.jpg", "a.jpg b.jpg", "['a.jpg' 'b.jpg']", '["a", "b"]'])
def test_several_images_in_a_cell(raw, shard, cell):
    dataset = shard("table", table(raw, ("image", "text"), (cell, "x")))
    assert samples(dataset)["a.jpg"].images == [picture("a.jpg"), picture("b.jpg")]


def test_several_text_columns(raw, shard):
    file = table(raw, ("image", "Caption 1", "Caption 2", "alt"), ("a.jpg", "One", "", "Two"), ("b.jpg", "1", "2", ""))
    assert texts(shard("table", file)) == {"a.jpg": ["One"], "b.jpg": ["1", "2"]}
    assert texts(shard("table", file, text_column=["alt", "caption_1"])) == {"a.jpg": ["Two", "One"], "b.jpg": ["1"]}


def test_findings_and_impression_are_one_report(raw, shard):
    rows = [("a.jpg", "Lungs are clear. No edema.", "No acute disease."), ("b.jpg", "", "Small effusion.")]
    file = table(raw, ("filename", "findings", "impression"), *rows, rows[0])
    sentences = {"a.jpg": ["Lungs are clear.", "No edema.", "No acute disease."], "b.jpg": ["Small effusion."]}
    assert texts(shard("table", file)) == sentences
    assert texts(shard("table", file, text_column="findings"))["a.jpg"][0] == rows[0][1]
    assert texts(shard("table", file, label_column="findings"))["a.jpg"] == ["No acute disease."]


@pytest.mark.parametrize(
    ("yes", "no"), [("YES", "NO"), ("1", "0"), ("1.0", ""), ("TRUE", "false"), ("1.000e+00", "0E+00"), ("x", "")]
)
def test_columns_of_yes_and_no_are_classes(raw, tmp_path, yes, no):
    rows = [("a.jpg", no, yes, "test"), ("b.jpg", yes, "-1", "val"), ("c.jpg", no, no, "val")]
    file = table(raw, ("Image Index", "Fracture", "Pneumothorax", "Set Id"), *rows)
    out = str(tmp_path / "out")
    main(["table", str(file), "--text_column", "", "--label_column", "Fracture", "Pneumothorax", out, "--local"])
    found = {name: (sample.classes, sample.uncertain) for name, sample in samples(DataSet(out)).items()}
    assert found == {"a.jpg": (["Pneumothorax"], []), "b.jpg": (["Fracture"], ["Pneumothorax"]), "c.jpg": ([], [])}
    assert DataSet(out).manifest["unused"] == ["The column 'Set Id', which names splits: --split_column takes it."]


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        (["Fracture"], [["YES"], ["NO"]], [["Fracture"], []]),
        (["Fracture"], [["1"], ["0"]], [["1"], ["0"]]),
        (["label"], [["['a', nan, ' b']"], ["[nan, 'c']"]], [["a", "b"], ["c"]]),
        (["label"], [["yes"], ["no"]], [["yes"], ["no"]]),
        (["Bald", "Young"], [["1", "-1"], ["-1", "-1"]], [["Bald"], []]),
        (["tags", "grade"], [["a|b", "2"], ["b", "0"]], [["a", "b", "grade 2"], ["b", "grade 0"]]),
    ],
)
def test_what_label_columns_mean(raw, shard, header, cells, expected):
    file = table(raw, ["image", *header], ["a.jpg", *cells[0]], ["b.jpg", *cells[1]])
    found = samples(shard("table", file, label_column=header))
    assert [found[name].classes + found[name].uncertain for name in ("a.jpg", "b.jpg")] == expected


def test_a_label_column_means_the_same_in_every_table(raw, shard):
    table(raw, ("image", "Edema"), ("a.jpg", "-1.0"), ("b.jpg", ""), name="train.csv")
    table(raw, ("image", "edema"), ("c.jpg", 1), ("d.jpg", 0), name="valid.csv", photos=pictures("d.jpg"))
    assert classes(shard("table", raw, label_column="Edema")) == {
        "a.jpg": [],
        "b.jpg": [],
        "c.jpg": ["Edema"],
        "d.jpg": [],
    }


def test_a_row_of_totals_does_not_change_what_the_columns_mean(raw, shard):
    file = table(raw, ("image", "Mass", "Edema"), ("a.jpg", 1, 0), ("b.jpg", 1, 1), ("Total", 2, 1))
    dataset = shard("table", file, label_column=["Mass", "Edema"])
    assert (list(dataset.classes), reasons(dataset)) == (["Mass", "Edema"], {"t.csv:4": "malformed row"})


def test_one_column_may_stand_before_input_and_is_stored_as_a_string(raw, tmp_path):
    file, out = table(raw, ("image", "alt"), ("a.jpg", "x")), str(tmp_path / "out")
    main(["table", "--text_column", "alt", str(file), out, "--local"])
    settings = DataSet(out).manifest["settings"]
    assert settings["text_column"] == "alt"


@pytest.mark.parametrize(
    "text",
    [
        'a.jpg\t CT, with a cyst.\nb.jpg\t "Halo" sign\n',
        'a,"CT, with a cyst."\nb,"""Halo"" sign"\n',
        'a.jpg|CT, with a cyst.\nb.jpg|"Halo" sign\n',
        '0\t1\na.jpg\tCT, with a cyst.\nb.jpg\t"Halo" sign\n',
        'file\twords\na.jpg\tCT, with a cyst.\nb.jpg\t"Halo" sign\n',
    ],
)
def test_columns_by_number(raw, shard, text):
    dataset = shard("table", write(raw, PHOTOS | {"t.txt": text}) / "t.txt", image_column=0, text_column="1")
    assert (texts(dataset), reasons(dataset)) == ({"a.jpg": ["CT, with a cyst."], "b.jpg": ['"Halo" sign']}, {})


def test_rocos_captions_of_each_split(raw, shard):
    for number, split in enumerate(["train", "validation"]):
        files = {"captions.txt": f"ROCO_{number}\t A film.\n", "cuis.txt": "x", f"images/ROCO_{number}.jpg": None}
        write(raw / split / "radiology", files)
    dataset = shard("table", raw, tables="*/radiology/captions.txt", image_column=0, text_column=1)
    assert splits(dataset) == {
        "train/radiology/images/ROCO_0.jpg": "train",
        "validation/radiology/images/ROCO_1.jpg": "val",
    }


def test_a_table_with_no_header_is_refused_with_that_cause(raw, shard):
    write(raw, PHOTOS | {"t.txt": "a.jpg 1\nb.jpg 0\n", "t.tsv": "a.jpg\tOne\nb.jpg\tTwo\n"})
    with pytest.raises(UserError, match=r"no header.*--image_column 0"):
        shard("table", raw / "t.tsv")
    assert classes(shard("table", raw / "t.txt", image_column="0", label_column="1")) == {
        "a.jpg": ["1"],
        "b.jpg": ["0"],
    }


def test_r2gens_json_is_keyed_by_split(raw, shard):
    studies = {split: [f"{split}/0.png", f"{split}/1.png"] for split in ("train", "val", "test")}
    data = {split: [{"id": split, "report": "Clear.", "image_path": paths}] for split, paths in studies.items()}
    write(raw / "images", pictures(*(path for paths in studies.values() for path in paths)))
    for indent in (None, 1):
        file = write(raw, {"annotation.json": json.dumps(data, indent=indent)}) / "annotation.json"
        dataset = shard("table", file, images=raw / "images")
        assert splits(dataset) == {paths[0]: split for split, paths in studies.items()}
        assert dataset.column("images").tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "data",
    [
        {"version": 1, "annotations": [{"image": "a.jpg", "caption": "One"}, {"image": "b.jpg", "caption": "Two"}]},
        {"image": ["a.jpg", "b.jpg"], "caption": ["One", "Two"]},
        {"image": {"0": "a.jpg", "1": "b.jpg"}, "caption": {"0": "One", "1": "Two"}},
        {"0": {"image": "a.jpg", "caption": "One"}, "1": {"image": "b.jpg", "caption": "Two"}},
        {"a": {"caption": "One"}, "b": {"caption": "Two"}},
        {"train": {"a.jpg": {"caption": "One"}, "b.jpg": {"caption": "Two"}}},
    ],
)
def test_json_of_other_shapes(raw, shard, data):
    file = write(raw, PHOTOS | {"t.json": json.dumps(data)}) / "t.json"
    assert texts(shard("table", file)) == {"a.jpg": ["One"], "b.jpg": ["Two"]}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_never_guessed(raw, shard, encoding):
    text = "filename;report\r\na.jpg;Épanchement, 5 µm.\r\nb.jpg;Patient’s film\r\n"
    file = write(raw, PHOTOS | {"t.csv": text.encode(encoding)}) / "t.csv"
    with pytest.raises(UserError, match=r"not UTF-8.*--encoding"):
        shard("table", file)
    assert texts(shard("table", file, encoding=encoding)) == {
        "a.jpg": ["Épanchement, 5 µm."],
        "b.jpg": ["Patient’s film"],
    }
    with pytest.raises(UserError, match="Unknown --encoding"):
        shard("table", file, encoding="base64")


def test_a_workbook_as_a_person_sees_it(raw, shard):
    def change(sheet):
        sheet.merge_cells("B1:D1")
        sheet.merge_cells("D4:D5")
        sheet["D4"].number_format = "000"

    rows = [
        [None, "My films"],
        [],
        [None, "Image", "Label", "Patient ID"],
        [None, "a.jpg", 1.0, 7, None, "a remark"],
        [None, "b.jpg", 2],
        [None, "c.jpg", "#N/A", 8],
    ]
    file = write(raw, PHOTOS | {"t.xlsx": as_xlsx({"About": [["Made by", "me"]], "Films": rows}, change)}) / "t.xlsx"
    dataset = shard("table", file)
    assert (classes(dataset), dataset.groups()) == ({"a.jpg": ["1"], "b.jpg": ["2"]}, {"007"})
    assert reasons(dataset) == {"t.xlsx:6": "malformed row"}
    assert "'About'" in dataset.manifest["unused"][0]


def test_a_workbooks_sheets(raw, shard):
    sheets = {"Train": [["image", "text"], ["a.jpg", "One"]], "Test": [["Text", "Image"], ["Two", "b.jpg"]]}
    write(raw, PHOTOS | {"t.xlsx": as_xlsx(sheets), "~$t.xlsx": b"a lock"})
    assert splits(shard("table", raw)) == {"a.jpg": "train", "b.jpg": "test"}
    assert texts(shard("table", raw, sheet="Test")) == {"b.jpg": ["Two"]}
    with pytest.raises(UserError, match=r"Unknown sheet.*Test"):
        shard("table", raw, sheet="Tests")


@pytest.mark.parametrize(
    "cell",
    [
        str(np.array([{"from": "human", "value": "q" * 80}, {"from": "gpt", "value": "a boat"}])),
        str(np.array([{"role": "assistant", "content": np.array([{"text": "a boat"}]), "score": np.nan}])),
        str([np.str_("a boat")]),
        repr(np.array(["a boat"])),
        "[['a boat'], [nan]]",
    ],
)
def test_texts_as_pandas_prints_them(raw, shard, cell):
    assert texts(shard("table", table(raw, ("image", "text"), ("a.jpg", cell)))) == {"a.jpg": ["a boat"]}


def test_a_repr_that_cannot_be_read_is_rejected_and_a_caption_in_brackets_stays(raw, shard):
    captions = ["[1]", "[1 2]", "[Untitled]", "[nan bread]", "['Tis the season]", '["Yes", "No"] on a sign', "{sic}"]
    reprs = ["[{'from': 'gpt', 'value': 'a bo", "['a' 'b' ... 'y' 'z']", "{'text': 'a', 'on': Timestamp('2020')}"]
    rows = [(f"{n}.jpg", cell) for n, cell in enumerate(captions + reprs)]
    dataset = shard("table", table(raw, ("image", "text"), *rows, photos=pictures(*dict(rows))))
    assert texts(dataset) == {name: [cell] for name, cell in rows[: len(captions)]}
    assert list(reasons(dataset).values()) == ["cell holds an object"] * len(reprs)


def labelled(raw, header, *cells):
    rows = [(f"{n}.jpg", *own) for n, own in enumerate(cells)]
    return table(raw, ("image", *header), *rows, photos=pictures(*(own[0] for own in rows)))


@pytest.mark.parametrize("form", ["[{}, {}]", "{},{}", "0,{},{},0", "{}|{}|0", "[{}. {}.]", "({}, {})", "{}.0;{}.0"])
def test_one_hot_cells_are_refused(raw, shard, form):
    with pytest.raises(UserError, match=r"'label' are a vector.*--label_column"):
        shard("table", labelled(raw, ["label"], [form.format(1, 0)], [form.format(0, 1)], [""]))


def test_one_hot_lists_are_refused(raw, shard):
    pq.write_table(pa.table({"image": ["a.jpg", "b.jpg"], "label": [[1.0, 0.0], [0.0, 1.0]]}), raw / "t.parquet")
    with pytest.raises(UserError, match="are a vector"):
        shard("table", write(raw, PHOTOS))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["[0, 1]", "0|1", "1"], [["0", "1"], ["0", "1"], ["1"]]),
        (["[np.int64(1), np.int64(3)]", "tensor([2])"], [["1", "3"], ["2"]]),
        (["[cat, dog]", "[cat]", "{cat,sea lion}"], [["cat", "dog"], ["cat"], ["cat", "sea lion"]]),
        (["[unknown]", "(a)|(b)"], [["[unknown]"], ["(a)", "(b)"]]),
    ],
)
def test_lists_of_labels(raw, shard, cells, expected):
    found = classes(shard("table", labelled(raw, ["label"], *zip(cells))))
    assert [own for _, own in sorted(found.items())] == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [("F F M", "F F M"), ("F F F", "F F F"), ("no no no mild severe", "no no no mild severe"), ("F F T", "no no yes")],
)
def test_classes_that_are_spelt_as_no_is(raw, shard, cells, expected):
    file = labelled(raw, ["a", "diagnosis"], *((cell, "cyst") for cell in cells.split()))
    dataset = shard("table", file, label_column=["a", "diagnosis"])
    found = [own[0].removeprefix("a=") for _, own in sorted(classes(dataset).items())]
    assert (found, reasons(dataset)) == (expected.split(), {})
