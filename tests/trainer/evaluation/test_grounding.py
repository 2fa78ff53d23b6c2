import csv
import random

import layouts
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from infra.errors import UserError
from infra.storage import Location
from pipeline import DataSet, make_dataset
from trainer.evaluate import score
from trainer.evaluation.boxes import Box, Target, read_targets
from trainer.evaluation.task import Split
from trainer.evaluation.tasks.grounding import fixed_points

HEADER = ("id", "class", "x", "y", "w", "h")


@pytest.fixture(scope="module")
def mosaics(tmp_path_factory):
    """The folder of twelve mosaics of the four colours. `set` holds them as they are, and `shrunk` at half the size."""
    raw, boxes = tmp_path_factory.mktemp("mosaics"), []
    for number in range(12):
        mosaic = Image.new("RGB", (96, 96))
        for place, colour in enumerate(random.Random(number).sample(list(tiny.COLOURS), 4)):
            corner = 48 * (place % 2), 48 * (place // 2)
            mosaic.paste(tiny.draw(colour, "square", f"{number}{place}").resize((48, 48)), corner)
            boxes.append((f"{number}.png", colour, *corner, 48, 48))
        mosaic.save(raw / f"{number}.png")
    samples = layouts.as_csv(("image", "text", "split"), *((f"{number}.png", "four", "test") for number in range(12)))
    layouts.write(raw, {"t.csv": samples, "boxes.csv": layouts.as_csv(HEADER, *boxes)})
    for name, size in (("set", 256), ("shrunk", 48)):
        make_dataset("table", raw / "t.csv", raw / name, size=size, val=0, local=True, quiet=True)
    return raw


def targets(dataset, tmp_path, text):
    (tmp_path / "boxes.csv").write_text(text)
    split = Split.of(DataSet(dataset), "test")
    found = read_targets(Location(tmp_path / "boxes.csv"), split)
    return [(split.column("id")[target.place], target.name, target.boxes) for target in found]


def test_maps_that_find_the_colours_beat_chance_and_the_fixed_map(trained, mosaics, tmp_path, capsys):
    results = score("grounding", trained / "model", mosaics / "set", boxes=str(mosaics / "boxes.csv"), out=tmp_path)
    assert results["chance_levels"]["pointing"] == 25 and results["positives"]["pointing/red"] == 12
    assert results["metrics"]["pointing"] > 80 > 45 > results["metrics"]["fixed_map"]
    assert results["lead_over_fixed_map"]["low"] > 0 and "The heat maps beat it" in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines()))
    assert 100 * np.mean([row["hit"] == "True" for row in rows]) == pytest.approx(results["metrics"]["pointing"])


@pytest.mark.parametrize(
    ("dataset", "text"),
    [
        ("set", "id,class,x,y,w,h\n3.png,Mass,24,48,48,24\n4.png,Mass,,,,\nelse.png,Mass,1,1,1,1\n"),
        ("set", "Our boxes\n\nImage;Label;X_min;Y_min;X_max;Y_max\nfilms/3.JPG;Mass;24,0;48;72;72\n"),
        ("shrunk", "id,class,x,y,w,h\n3,Mass,0.25,0.5,0.5,0.25\n"),
        ("shrunk", "id,class,x,y,w,h,image_width,image_height\n3.png,Mass,50,50,100,25,200,100\n"),
        ("shrunk", "Image Index,Finding Label,Bbox [x,y,w,h],,,\n3.png,Mass,256,512,512,256\n"),
    ],
    ids=["plain", "from a spreadsheet", "shares", "with sizes", "NIH"],
)
def test_each_spelling_of_a_box_gives_the_same_target(mosaics, tmp_path, dataset, text):
    assert targets(mosaics / dataset, tmp_path, text) == [("3.png", "Mass", (Box(0.25, 0.5, 0.75, 0.75),))]


def test_a_class_s_boxes_in_one_picture_are_one_target(mosaics, tmp_path):
    text = layouts.as_csv(HEADER, ("3.png", "Mass", 0, 0, 24, 24), ("3.png", "mass ", 48, 48, 24, 24))
    ((_, name, boxes),) = targets(mosaics / "set", tmp_path, text)
    assert Target(0, name, boxes).covers(np.array([0.1, 0.4, 0.6]), np.array([0.1, 0.4, 0.6])).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("dataset", "row", "message"),
    [
        ("shrunk", "3.png,Mass,2,2,9,9", "Add the columns image_width and image_height"),
        ("set", "3.png,Mass,90,2,50,9", "line 2: the box is empty, or lies outside"),
        ("set", "3.png,Mass,2,2,0,9", "line 2: the box is empty"),
        ("set", "3.png,Mass,2,nan,9,9", "line 2: x, y, w, h must all be numbers"),
        ("set", "3.png,,2,2,9,9", "line 2: the box has no class"),
        ("set", "else.png,Mass,2,2,9,9", "has no box for any sample"),
    ],
)
def test_a_box_that_cannot_be_placed_is_refused(mosaics, tmp_path, dataset, row, message):
    with pytest.raises(UserError, match=message):
        targets(mosaics / dataset, tmp_path, f"{','.join(HEADER)}\n{row}\n")


@given(st.floats(0, 0.3), st.floats(0, 0.8), st.integers(1, 4))
def test_the_fixed_map_is_made_from_the_other_groups_alone(left, top, copies):
    own, other = (Target(0, "mass", (Box(x, top, x + 0.2, top + 0.2),)) for x in (left, 0.7))
    points = fixed_points([*[own] * copies, other], [*["one"] * copies, "other"])
    assert points[0] == pytest.approx((0.8, top + 0.1), abs=0.01)
    assert points[-1] == pytest.approx((left + 0.1, top + 0.1), abs=0.01)
