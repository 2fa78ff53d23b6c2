import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from infra.errors import UserError
from pipeline import DataSet
from trainer import evaluate, predict
from trainer.inference import map_folder
from trainer.model.overlays import SCALE_HEIGHT


@pytest.fixture
def draw(trained, tmp_path):
    def call(source, *flags, maps=tmp_path / "maps"):
        (tmp_path / "out.csv").unlink(missing_ok=True)
        predict.main([*map(str, (trained / "model", source, tmp_path / "out.csv", "--maps", maps, "--local", *flags))])
        return sorted(str(file.relative_to(maps)) for file in maps.rglob("*.jpg"))

    return call


@pytest.fixture
def pictures(tmp_path):
    """One picture with red on the left and blue on the right, and a file that is no picture."""
    (tmp_path / "in" / "deep").mkdir(parents=True)
    pair = Image.new("RGB", (96, 48))
    for place, colour in enumerate(("red", "blue")):
        pair.paste(tiny.draw(colour, "square", place).resize((48, 48)), (48 * place, 0))
    pair.save(tmp_path / "in" / "deep" / "pair.png")
    (tmp_path / "in" / "broken.png").write_text("no picture")
    return tmp_path / "in"


def hotter_side(file):
    left, right = np.split(np.asarray(Image.open(file))[:-SCALE_HEIGHT, :, 0].astype(float), 2, axis=1)
    return "left" if left.mean() > right.mean() else "right"


@pytest.mark.parametrize("by", ["prompts", "a probe"])
def test_each_class_s_map_is_hot_on_its_own_side(draw, pictures, trained, labelled, tmp_path, monkeypatch, by):
    flags = ["--classes", *tiny.COLOURS]
    if by == "a probe":
        monkeypatch.setattr("infra.tracking.mirror.add_to_run", lambda *arguments: None)
        evaluate.main([*map(str, ("probe", trained / "model", labelled, "--fractions", 100, "--out", tmp_path / "p"))])
        flags = ["--classifier", tmp_path / "p"]
    assert draw(pictures, *flags) == [f"{colour}/deep%2Fpair.png.jpg" for colour in sorted(tiny.COLOURS)]
    sides = [hotter_side(tmp_path / "maps" / colour / "deep%2Fpair.png.jpg") for colour in ("red", "blue")]
    assert sides == ["left", "right"]
    scale = np.asarray(Image.open(tmp_path / "maps/red/deep%2Fpair.png.jpg").convert("L"))[48:].mean(0)
    assert (np.diff(scale[::12]) > 0).all()  # it lies below the whole picture, and grows lighter to the right


def test_of_many_classes_a_sample_gets_its_likeliest(draw, labelled, monkeypatch):
    monkeypatch.setattr(map_folder, "MOST_CLASSES", 1)
    dataset = DataSet(labelled)
    own = {f"{s.classes[0]}/{map_folder.file_name(s.id)}.jpg" for s in map(dataset.read, dataset.rows("val"))}
    drawn = draw(labelled, "--split", "val")
    assert len(drawn) == 12 and len(own.intersection(drawn)) >= 10


def test_maps_are_mixed_neither_with_the_input_nor_with_other_maps(draw, pictures):
    with pytest.raises(UserError, match="lies inside"):
        draw(pictures, "--classes", "red", maps=pictures / "maps")
    draw(pictures, "--classes", "red")
    with pytest.raises(UserError, match="prompts was unset and is now 'chest'"):
        draw(pictures, "--classes", "red", "--prompts", "chest")


def test_after_a_rerun_only_its_own_maps_are_there(draw, pictures, tmp_path):
    draw(pictures, "--classes", "red")
    (tmp_path / "maps" / "red" / "mine.jpg").write_text("mine")
    (pictures / "deep" / "pair.png").rename(pictures / "new.png")
    assert draw(pictures, "--classes", "red") == ["red/mine.jpg", "red/new.png.jpg"]


def test_a_class_may_be_named_as_the_folder_s_record_is(draw, pictures):
    assert draw(pictures, "--classes", "maps.json") == ["maps%2Ejson/deep%2Fpair.png.jpg"]


@given(
    st.lists(st.text("./\\%2Eé\0a", min_size=1), min_size=2, max_size=2, unique=True), st.sampled_from(["", "é" * 150])
)
def test_any_id_is_one_visible_file_name_of_its_own(ids, start):
    one, other = (map_folder.file_name(start + each) for each in ids)
    assert one != other and len(one.encode()) <= 200 and not one.startswith(".") and not set("/\\\0") & set(one)
