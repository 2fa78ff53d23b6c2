"""A heat map, drawn over its picture, and its colour scale."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from infra import page
from pipeline.formats.images import load_image

COLD, WARM, HOT = "#10104a", "#d8324a", "#fff028"  # each lighter than the last, so the order needs no colour vision
OPACITY = 0.5
BOX = "#40f0ff"
ENDS = ("weakest", "strongest")  # each map is stretched to the whole scale, so its ends have no fixed values
SCALE_HEIGHT = 16
SCALE_WORDS_WIDTH = 100  # a narrower scale has no room for the words


def overlay(
    picture: Image.Image, heat: Tensor, size: int, *, with_scale: bool = False, boxes: Sequence[Sequence[float]] = ()
) -> bytes:
    """A JPEG of the picture in grey under `heat` [height, width], with at most `size` pixels on its short side.

    `with_scale` adds the colour scale below it. `boxes` are outlined, and give their edges as shares of the sides.
    """
    grey = load_image(picture, size=size).convert("L")
    drawn = _coloured(grey, Image.fromarray((255 * heat).round().byte().numpy()))
    for box in boxes:
        edges = [share * side for share, side in zip(box, 2 * drawn.size, strict=True)]
        ImageDraw.Draw(drawn).rectangle(edges, outline=BOX, width=2)
    if with_scale:
        drawn = ImageOps.expand(drawn, (0, 0, 0, SCALE_HEIGHT))
        drawn.paste(_scale(grey.width), (0, grey.height))
    return _jpeg(drawn)


def scale_for_page() -> page.Html:
    return page.picture(
        _jpeg(_scale(240)), "The colour scale, from dark blue for the weakest to yellow for the strongest"
    )


def _scale(width: int) -> Image.Image:
    """The colours as they look over a middle grey."""
    levels = Image.linear_gradient("L").transpose(Image.Transpose.TRANSPOSE)
    scale = _coloured(Image.new("L", (width, SCALE_HEIGHT), 128), levels)
    if width >= SCALE_WORDS_WIDTH:
        draw = ImageDraw.Draw(scale)
        draw.text((3, SCALE_HEIGHT / 2), ENDS[0], "white", anchor="lm", font_size=11)
        draw.text((width - 3, SCALE_HEIGHT / 2), ENDS[1], "black", anchor="rm", font_size=11)
    return scale


def _coloured(grey: Image.Image, levels: Image.Image) -> Image.Image:
    return Image.blend(grey.convert("RGB"), ImageOps.colorize(levels.resize(grey.size), COLD, HOT, WARM), OPACITY)


def _jpeg(picture: Image.Image) -> bytes:
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=90)
    return jpeg.getvalue()
