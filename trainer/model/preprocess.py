"""From pictures of any shape to the square batch of bytes that a model takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Preprocess:
    size: int
    resize: str
    mean: list[float]
    std: list[float]
    interpolation: str = "bicubic"
    dicom: str = "window"
    crop_rounding: str = "even"  # of a margin that ends in half a pixel: "even" as torchvision, "down" as transformers

    def square(self, picture: Image.Image, box: Box | None = None) -> Image.Image:
        """The picture, or the part of it in `box`, at the model's size."""
        shape, method = (self.size, self.size), Image.Resampling[self.interpolation.upper()]
        if box:
            picture = picture.crop(box)
        if self.resize == "pad":
            return ImageOps.pad(picture, shape, method)
        if self.resize == "squash" or box:
            return picture.resize(shape, method)
        # Resize and then crop, rounding as their libraries do, so that imported models see their own pixels.
        width, height = (self.size * side // min(picture.size) for side in picture.size)
        if max(width, height) > 16 * self.size:  # a thin strip, nearly all of which would be resized in vain
            return ImageOps.fit(picture, shape, method)
        whole = math.floor if self.crop_rounding == "down" else round
        left, top = whole((width - self.size) / 2), whole((height - self.size) / 2)
        return picture.resize((width, height), method).crop((left, top, left + self.size, top + self.size))


def stack(squares: Sequence[Image.Image]) -> Tensor:
    """A uint8 tensor [N, C, H, W]. If all the pictures are grey it has one channel, and a third of the bytes."""
    grey = all(square.mode == "L" for square in squares)
    alike = [square if grey or square.mode == "RGB" else square.convert("RGB") for square in squares]
    return torch.from_numpy(np.stack([np.atleast_3d(np.asarray(square)) for square in alike])).permute(0, 3, 1, 2)
