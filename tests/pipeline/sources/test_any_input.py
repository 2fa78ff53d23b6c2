"""Whatever a reader is given, it gives a result or a UserError."""

import json
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st
from layouts import write

from infra.errors import UserError
from infra.storage import Location
from pipeline.sources import make_source
from pipeline.sources.class_names import names_by_id, names_by_number
from pipeline.sources.folder.layout import read_layout, shared_subfolders

KEYS = st.sampled_from(["image", "images", "text", "label", "train", "a.jpg", "0", "from", "gpt", "value", "[1 2]", ""])
DOCUMENTS = st.recursive(
    st.none() | st.integers(-1, 2) | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=12,
)
FOLDERS = st.sampled_from(["train", "test", "seg_train", "seg_test", "images", "data", "part1", "part2", "cat", "dog"])


@given(DOCUMENTS)
def test_json_of_any_shape_as_a_table_or_as_class_names(tmp_path_factory, document):
    file = Location(write(tmp_path_factory.mktemp("t"), {"t.json": json.dumps(document)}) / "t.json")
    with suppress(UserError):
        for record in make_source("table", {}).read(file).records:
            assert all(isinstance(text, str) and "{" not in text for text in getattr(record, "texts", []))
    with suppress(UserError):
        assert all(names_by_id(file, "utf-8", ["0", "1"]).classes.values())
    with suppress(UserError):
        assert all(isinstance(name, str) for name in names_by_number(file, "utf-8"))


@given(st.lists(st.sampled_from([*'01,;\t \n\n"a²', "id", "name", "{"]), max_size=14).map("".join))
def test_any_text_names_every_class_or_is_refused(tmp_path_factory, text):
    file = Location(write(tmp_path_factory.mktemp("n"), {"n.txt": text}) / "n.txt")
    with suppress(UserError):
        classes = names_by_id(file, "utf-8", ["0", "1"]).classes
        assert list(classes) == ["0", "1"] and all(names and all(names) for names in classes.values())


@given(st.dictionaries(st.lists(FOLDERS, max_size=4).map("/".join), st.integers(1, 9), min_size=1, max_size=5))
def test_a_class_is_a_folder_in_the_path_and_never_images(folders):
    layout = read_layout(folders)
    assert set(layout.labels) == set(folders) and set(layout.splits) in (set(), set(folders))
    assert all(label is None or label in folder.split("/") for folder, label in layout.labels.items())
    assert "images" not in [*layout.labels.values(), *shared_subfolders(layout)]
