"""A heat map, drawn over its picture."""

import io

from PIL import Image, ImageOps
from torch import Tensor

from pipeline.formats.images import load_image

COLD, WARM, HOT = "#10104a", "#d8324a", "#fff028"  # each lighter than the last, so the order needs no colour vision
OPACITY = 0.5


def overlay(picture: Image.Image, heat: Tensor, size: int) -> bytes:
    """A JPEG of the picture in grey under `heat` [height, width], with at most `size` pixels on its short side."""
    grey = load_image(picture, size=size).convert("L").convert("RGB")
    levels = Image.fromarray((255 * heat).round().byte().numpy()).resize(grey.size)
    jpeg = io.BytesIO()
    Image.blend(grey, ImageOps.colorize(levels, COLD, HOT, WARM), OPACITY).save(jpeg, "JPEG", quality=90)
    return jpeg.getvalue()
