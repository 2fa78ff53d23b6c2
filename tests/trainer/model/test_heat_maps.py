import io

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

from infra.errors import UserError
from infra.storage import Location
from trainer import load_model, search
from trainer.model import heat_maps
from trainer.model.build import build_model
from trainer.model.folder import save_model
from trainer.model.outliers import OutlierDetector
from trainer.model.overlays import overlay
from trainer.model.predictor import Predictor


@pytest.fixture(scope="module")
def model(trained):
    return load_model(trained / "model")


def test_each_colour_s_quarter_is_its_hottest(model):
    mosaic = Image.new("RGB", (96, 96))
    for place, colour in enumerate(tiny.COLOURS):
        mosaic.paste(tiny.draw(colour, "square", place).resize((48, 48)), (48 * (place % 2), 48 * (place // 2)))
    maps = torch.stack([model.heat_map(mosaic, f"a photo of {colour}") for colour in tiny.COLOURS])
    assert maps.view(4, 2, 48, 2, 48).mean((2, 4)).flatten(1).argmax(1).tolist() == [0, 1, 2, 3]


def test_the_map_covers_the_upright_image_with_the_edge_that_the_model_would_crop(model):
    wide = Image.new("RGB", (240, 80), (120, 120, 120))
    wide.paste(tiny.draw("red", "square", 0).resize((44, 44)), (196, 0))
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6  # Orientation: stored turned to the left
    wide.rotate(90, expand=True).save(file, "PNG", exif=exif)
    heat = model.heat_map(file.getvalue(), "a photo of red")
    assert (heat.shape, heat.dtype, heat.min(), heat.max()) == ((80, 240), torch.float32, 0, 1)
    row, column = divmod(int(heat.argmax()), 240)
    assert row < 44 and column >= 196


@pytest.mark.parametrize("size", [(1, 1), (50, 40), (3000, 2)])
def test_a_blank_image_has_a_flat_map(model, size):
    assert model.heat_map(Image.new("L", size, 99), "red").equal(torch.zeros(size[::-1]))


@pytest.mark.parametrize("phrase", ["", " ", ["red"]])
def test_a_phrase_is_one_text_with_words(model, phrase):
    with pytest.raises(ValueError, match="Give the words"):
        model.heat_map(Image.new("L", (8, 8)), phrase)


@given(st.integers(1, 20_000), st.integers(1, 20_000))
def test_windows_cover_any_picture_at_a_bounded_cost(width, height):
    rows, columns = heat_maps.window_grid((width, height))
    assert len(rows) * len(columns) <= 48
    for spans, length in ((rows, height), (columns, width)):
        starts, ends = zip(*spans, strict=True)
        assert (starts[0], ends[-1]) == (0, length) and all(start < end <= length for start, end in spans)
        assert all(start <= end for start, end in zip(starts[1:], ends, strict=False))


def test_an_overlay_is_lightest_where_it_is_hottest():
    heat = torch.linspace(0, 1, 200).expand(100, 200)
    drawn = Image.open(io.BytesIO(overlay(Image.new("L", (200, 100), 128), heat, 50))).convert("L")
    lightness = [drawn.getpixel((x, 25)) for x in range(5, 100, 10)]
    assert drawn.size == (100, 50) and lightness == sorted(set(lightness))


@pytest.mark.parametrize(("resize", "size", "centre"), [("squash", (90, 60), (15, 67)), ("crop", (120, 60), (15, 75))])
def test_a_model_with_a_grid_maps_what_each_cell_adds_to_the_usual_picture(tiny_config, dinov2, resize, size, centre):
    config = tiny_config({"model.image": str(dinov2), "model.image_grid": 2, "inputs.resize": resize})
    model, picture = build_model(config.model, config.inputs), tiny.draw("red", "square", 0).resize(size)
    phrase, usual = model.embed_texts("red"), F.normalize(model.features_of_images([picture]))
    slope = torch.autograd.functional.jacobian(model.image_head, model.features_of_images([picture])[0]).T @ phrase[0]
    usual.view(-1, 2, 2)[:, 0, 1] -= slope.view(-1, 2, 2)[:, 0, 1]  # so only the top right cell is unusual
    model.predictor = Predictor(None, OutlierDetector(usual[0], None, None, 0))
    hottest = divmod(int(model.heat_map(picture, "red").argmax()), size[0])
    assert hottest == pytest.approx(centre, abs=8)


def test_a_model_with_a_grid_draws_no_maps_unless_asked(tiny_config, dinov2, labelled, tmp_path):
    config = tiny_config({"model.image": str(dinov2), "model.image_grid": 2})
    save_model(build_model(config.model, config.inputs), Location(tmp_path / "model"))
    words = [str(tmp_path / "model"), str(labelled), "--text", "red", "--out", str(tmp_path / "hits.html")]
    search.main(words)
    assert "heat map" not in (tmp_path / "hits.html").read_text()
    with pytest.raises(UserError, match="has no heat maps"):  # since no run has summarised its pictures
        search.main([*words, "--top_maps", "1"])
