"""The parsers that we wrote, on any input: each gives a result or a UserError, in bounded time.

CI draws the same few examples each time. `make fuzz` draws thousands of new ones.
"""

import gzip
import io
import json
import re
import signal
import tarfile
import zipfile
from contextlib import contextmanager, suppress

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import assume, example, given
from hypothesis import strategies as st
from layouts import as_csv, as_tar

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats import tars
from pipeline.formats.reports import parse_report, read_report
from pipeline.formats.tables import read_rows
from pipeline.sharding.plan import make_plan
from pipeline.sharding.settings import Settings
from pipeline.sources import make_source
from trainer import Config
from trainer.config import flatten
from trainer.config.flags import config_from
from trainer.config.yaml_text import parse_yaml

CPU_SECONDS = 10  # far above what any linear parser needs for these inputs, and far below a quadratic one
LONGEST = 100_000


@contextmanager
def result_or_user_error():
    def too_slow(*_):
        pytest.fail(f"over {CPU_SECONDS} s of CPU", pytrace=True)

    before = signal.signal(signal.SIGPROF, too_slow)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        with suppress(UserError):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def texts_of(words, longest=LONGEST):
    """Texts of a format's own words and of any others. Some repeat a phrase, which shows cost that is not linear."""
    phrases = st.lists(st.sampled_from(words) | st.text(max_size=3), max_size=12).map("".join)
    repeats = st.sampled_from([1] * 12 + [2, 200, longest])
    return st.builds(
        lambda a, b, n, c: a + b * min(n, longest // max(len(b), 1)) + c, phrases, phrases, repeats, phrases
    )


@st.composite
def mutated(draw, files):
    """A file with up to three stretches replaced by other bytes."""
    data = bytearray(draw(files))
    for _ in range(draw(st.integers(0, 3))):
        start, new = draw(st.integers(0, len(data))), draw(st.binary(max_size=4))
        data[start : start + draw(st.sampled_from([len(new), len(new), 0, len(data)]))] = new
    return bytes(data)


def values_of(words):
    """Any JSON value, with a format's own words among its keys and strings."""
    strings = st.sampled_from(words) | st.text(max_size=5)
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | strings
    return st.recursive(
        scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3), max_leaves=6
    )


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")

    def write(name, data):
        assume(b"://" not in data)  # a URI would be looked up
        (folder / name).write_bytes(data)
        return Location(folder / name)

    return write


def plan(source, file):
    """All that sharding does before it opens an image."""
    return make_plan(make_source(source, {}).read(file), Settings(256, None, None, None, False, "window"))


COLUMNS = ["image", "caption", "label", "split", "patient"]
CELLS = [*COLUMNS, "a.jpg", "../b.png", "//", "train", "cat", "['a', 'b']", "path", "bytes", "names", "\0"]
TABLE_WORDS = [
    *CELLS,
    *",;\t|\"'\n\r []{}:\\",
    '""',
    '","',
    "\ufeff",
    "sep=",
    "a.jpg,a dog,cat\n",
    '{"image": ',
    "null",
]
HEADERS = ["", *(mark.join(COLUMNS[:n]) + "\n" for mark in ",\t;" for n in (2, 3, 5))]
ROWS = st.lists(st.dictionaries(st.sampled_from(COLUMNS), values_of(CELLS)), max_size=4)
TEXT_TABLES = st.one_of(
    st.tuples(st.sampled_from(HEADERS), texts_of(TABLE_WORDS)).map("".join),
    ROWS.map(json.dumps),
    st.dictionaries(st.sampled_from([*CELLS, "images", "0"]), ROWS | values_of([*CELLS, "0"]), max_size=3).map(
        json.dumps
    ),
    ROWS.map(lambda rows: "\n".join(json.dumps({"image": "a.jpg"} | row) for row in rows)),
).map(str.encode)


@st.composite
def parquet_tables(draw):
    cells = st.sampled_from([None, "a.jpg", b"x", 0, 7, -1, 1.5, True, ["cat"], [0], {"bytes": b"x", "path": "a.jpg"}])
    row = {"image": "a.jpg"} | draw(st.dictionaries(st.sampled_from(COLUMNS), cells))
    feature = values_of(CELLS) | st.fixed_dictionaries({"names": values_of(CELLS)})
    described = draw(values_of(CELLS) | feature.map(lambda each: {"info": {"features": {"label": each}}}))
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([row, row], metadata={"huggingface": json.dumps(described)}), file)
    return file.getvalue()


@given(TEXT_TABLES | mutated(TEXT_TABLES) | mutated(TEXT_TABLES.map(lambda data: gzip.compress(data, 1, mtime=0))))
def test_any_text_table(save, data):
    with result_or_user_error():
        plan("table", save("t.csv", data))


@given(mutated(parquet_tables()))
def test_any_parquet_table(save, data):
    with result_or_user_error():
        plan("table", save("t.parquet", data))


@st.composite
def workbooks(draw):
    """A workbook in which one part's XML is mutated, inside a sound zip."""
    cells = st.none() | st.sampled_from([*CELLS[:-1], "#N/A", "=A1", "_x000D_"]) | st.integers(-9, 9) | st.dates()
    book, sound, file = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in [COLUMNS[:3], *draw(st.lists(st.lists(cells, max_size=4), max_size=4))]:
        book.active.append(row)
    book.active.merge_cells(draw(st.sampled_from(["A1:C1", "B2:B4", "A2:B9", "F3:F4"])))
    book.save(sound)
    victim = draw(st.sampled_from(["xl/worksheets/sheet1.xml", "xl/workbook.xml", "xl/styles.xml"]))
    with zipfile.ZipFile(sound) as source, zipfile.ZipFile(file, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            target.writestr(
                zipfile.ZipInfo(name),
                draw(mutated(st.just(content))) if name == victim else content,
                zipfile.ZIP_DEFLATED,
            )
    return file.getvalue()


@given(workbooks())
def test_any_workbook(save, data):
    with result_or_user_error():
        plan("table", save("t.xlsx", data))


CAPTIONS = st.text(st.characters(codec="utf-8", exclude_characters="\r\0") | st.sampled_from('",;\n'), max_size=12)


@given(st.lists(CAPTIONS.map(str.strip), min_size=1, max_size=5), st.sampled_from([",", ";", "|", "jsonl"]))
def test_a_table_comes_back(save, captions, form):
    rows = [{"image": f"{number}.jpg", "caption": caption} for number, caption in enumerate(captions)]
    if form == "jsonl":
        text = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    else:
        text = as_csv(rows[0], *map(dict.values, rows), delimiter=form)
    assert read_rows(save("t.csv", text.encode()), ["image", "caption"]) == rows


def as_npy(values, kind):
    file = io.BytesIO()
    np.save(file, np.array(values).astype(kind))
    return file.getvalue()


ARRAYS = st.builds(as_npy, st.lists(st.integers(-2, 3) | st.just(2**40), max_size=3), st.sampled_from("?bqfUO"))
FACTS = [
    "label",
    "id",
    "group",
    "texts",
    "classes",
    "images",
    "uncertain",
    "extra",
    "name",
    "view",
    "caption",
    "captions",
]
OUR_FACTS = {"id": "a", "group": "a", "texts": ["x"], "classes": None, "images": [{"name": "a", "view": None}]}
JSON_MEMBERS = values_of(FACTS) | st.dictionaries(st.sampled_from(FACTS), values_of(FACTS)).map(OUR_FACTS.__or__)
MEMBERS = st.dictionaries(
    st.sampled_from(["a.json", "a.txt", "a.cls", "a.labels.npy", "a.1.jpg", "b.png"])
    | texts_of([*"./_a", "jpg", "txt"], 5000),
    st.binary(max_size=4) | texts_of([*"0123 ,-.[]", "9" * 12], 5000) | mutated(ARRAYS) | JSON_MEMBERS.map(json.dumps),
    max_size=4,
)
TARS = MEMBERS.map(lambda members: as_tar({"a.jpg": b"x"} | members).rstrip(b"\0") + bytes(1536))


def header_of(name, kind, size):
    header = tarfile.TarInfo(name)
    header.type, header.size = kind, size
    return header.tobuf(tarfile.GNU_FORMAT)


@st.composite
def odd_headers(draw):
    """A tar whose first header has any type and size, under a right checksum."""
    name, kind = draw(st.sampled_from(["a.txt", "a.jpg"])), draw(st.sampled_from("0125LKSxg")).encode()
    header = header_of(name, kind, draw(st.integers(-2000, 2000) | st.integers(-(2**80), 2**80)))
    content = draw(texts_of(["12 size=99\n", "14 size=-1536\n", "12 path=a.b\n", "9", " ", "=", "\n"], 500)).encode()
    return header + content + bytes(-len(content) % 512) + draw(TARS)


@given(TARS | mutated(TARS) | odd_headers() | mutated(TARS.map(lambda data: gzip.compress(data, 1, mtime=0))))
@example(as_tar({"a.jpg": b""})[:512] + header_of("b.jpg", b"0", -512) + bytes(1024))
@example(header_of("a.txt", b"L", 2**45) + bytes(1024))
@example(header_of("a.txt", b"L", 0) * 2000)
def test_any_tar(save, data):
    with result_or_user_error():
        plan("webdataset", save("t.tar", data))


@given(st.lists(st.binary(max_size=1100), min_size=1, max_size=3), st.lists(st.text()), st.none() | st.lists(st.text()))
def test_a_sample_comes_back_from_our_reader_and_from_tarfile(images, texts, classes):
    facts = OUR_FACTS | {"texts": texts, "classes": classes, "images": OUR_FACTS["images"] * len(images)}
    data = tars.pack("key", images, "".join(texts), None, facts)
    assert tars.unpack(data) == tars.Sample("a", "a", texts, classes, [], images)
    with tarfile.open(fileobj=io.BytesIO(data + tars.END_OF_TAR)) as tar:
        assert [tar.extractfile(member).read() for member in tar][:-1] == [*images, "".join(texts).encode()]


HEADINGS = ["FINDINGS:", "IMPRESSION:", "HISTORY:", "COMPARISON:", "CHEST:", "LUNGS:", "Findings:", "WET READ", "NOTE:"]
REPORT_WORDS = [*HEADINGS, *" \n.:()[]\"'-?!*", "\n \n", "FINAL REPORT", "_" * 30, "1. ", "2) ", "a) ", "Dr. ", "Clear"]


def letters(text):
    return re.findall("[A-Za-z]", text)


@given(texts_of(REPORT_WORDS))
def test_any_report_s_sections_hold_only_its_own_words(text):
    with result_or_user_error():
        assert set(letters("".join(parse_report(text)))) <= set(text)


@given(texts_of(REPORT_WORDS, 5000))
def test_any_report_s_sentences_lose_no_letter(text):
    with result_or_user_error():
        reading = read_report(f"FINDINGS: {text}")
        assert letters("".join(reading.texts)) == letters(reading.whole)


KEYS = [*flatten(Config().to_dict()), "model", "loss", "val", "loss.tau", "model.text_options.a", "model.image_options"]
SETTINGS = ["path", "name", "share", "prompts", "queries", "default", "auto", "all", "reco", "unicl", "1e-4", "\0", "["]
TAGS = [f"!!{tag} " for tag in ("int", "float", "bool", "set", "omap", "binary", "timestamp", "map", "python/none")]
YAML_WORDS = [*TAGS, *"[]{},\n #'\"|>\\", ": ", "- ", "? ", "&a ", "*a", "<<: ", "---", "1", "1:", "data: ", "steps: "]


@given(mutated(texts_of(YAML_WORDS).map(str.encode)))
def test_any_config_file(save, data):
    with result_or_user_error():
        config_from(str(save("run.yaml", data)), {})


@given(st.dictionaries(st.sampled_from(KEYS) | st.just("data"), values_of(SETTINGS), min_size=1, max_size=2))
@example({"model.image": "\0"})
def test_any_values_are_refused_or_make_a_config_that_can_be_stored(save, settings):
    with result_or_user_error():
        config = config_from(str(save("run.yaml", yaml.safe_dump(settings).encode())), {})
        assert isinstance(parse_yaml(yaml.safe_dump(config.to_dict()), "config.yaml"), dict)
