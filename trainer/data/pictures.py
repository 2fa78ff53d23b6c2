"""From stored JPEGs to a batch of squares on the device.

Resizing costs a core more than decoding does. So for a GPU a loader only decodes and cuts, and the card resizes, with
the weights that Pillow would use. For a CPU, Pillow is the faster.
"""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from infra.devices import to_device
from pipeline.dataset.reader import DataSet
from trainer.model.devices import autocast
from trainer.model.preprocess import Box, Placement, Preprocess, stack

VALUES_AT_ONCE = 2**26  # of the canvas on the card, whose float copies then take about 1 GB
SIDE_MULTIPLE = 32  # so that the matrix products have few shapes

# Pillow's filters, of the distance from a pixel's centre. The cubic is Keys's (1981), with a = -0.5.
FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "bilinear": lambda x: (1 - x).clamp_(min=0),
    "bicubic": lambda x: torch.where(
        x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (2 - x).clamp_(min=0).square()
    ),
}

Cropper = Callable[[tuple[int, int]], Box | None]  # from a picture's width and height to the part that is wanted


@dataclass(frozen=True)
class Unresized:
    """Pictures of any shapes in one buffer. `to` gives them as squares, as a tensor's `to` gives the tensor."""

    buffer: Tensor  # uint8: row after row, and a row of padding at the end
    layout: Tensor  # [N, 7]: a picture's start in `buffer`, and its size, resized size and offset, each as x and y
    channels: int
    side: int  # no picture is wider or taller
    preprocess: Preprocess

    def pin_memory(self) -> "Unresized":
        return replace(self, buffer=self.buffer.pin_memory(), layout=self.layout.pin_memory())

    def to(self, device: torch.device) -> Tensor:
        """uint8 [N, C, size, size], within a level or two of `Preprocess.square`."""
        buffer, layout = to_device(self.buffer, device), to_device(self.layout, device)
        count = max(VALUES_AT_ONCE // (self.channels * max(self.side, self.preprocess.size) ** 2), 1)
        with autocast(device, torch.float32):
            squares = [self._resize(buffer, some) for some in layout.split(count)]
        return squares[0] if len(squares) == 1 else torch.cat(squares)

    def _resize(self, buffer: Tensor, layout: Tensor) -> Tensor:
        count, side, channels, size = len(layout), self.side, self.channels, self.preprocess.size
        places = torch.arange(max(side, size), device=buffer.device)
        # Each picture fills the corner of a canvas. The rest of it holds other bytes, whose weights are zero.
        rows = layout[:, :1] + places[:side].minimum(layout[:, 2:3] - 1) * (layout[:, 1:2] * channels)
        canvas = buffer.unfold(0, side * channels, 1)[rows].view(count, side, side, channels)
        across, down = self._weights(layout, places).unbind(1)
        # Across and then down, rounding to bytes after each, as Pillow does.
        planes = canvas.transpose(2, 3).to(torch.float32, memory_format=torch.contiguous_format)
        narrow = (planes.view(count, -1, side) @ across.mT).round_().clamp_(0, 255)
        squares = (down @ narrow.view(count, side, -1)).round_().clamp_(0, 255).view(count, size, channels, size)
        return squares.transpose(1, 2).to(torch.uint8, memory_format=torch.channels_last)

    def _weights(self, layout: Tensor, places: Tensor) -> Tensor:
        """[N, 2, size, side]: along x and y, the share of each source pixel in each pixel of the square."""
        length, resized, offset = layout[:, 1:].float().view(-1, 3, 2, 1, 1).unbind(1)
        centres = places + 0.5
        source, target = centres[: self.side], centres[: self.preprocess.size, None] - offset
        scale = length / resized
        # The filter widens when a picture shrinks, which is the antialiasing.
        weights = FILTERS[self.preprocess.interpolation]((source - target * scale).abs_().div_(scale.clamp(min=1)))
        weights = weights.mul_(source < length).mul_((target > 0) & (target < resized))  # padding stays black
        return weights.div_(weights.sum(3, keepdim=True).clamp_(min=1e-6))


Pictures = Tensor | Unresized


def decode(
    jpegs: Sequence[bytes],
    preprocess: Preprocess,
    device: torch.device,
    croppers: Sequence[Cropper] | None = None,
    map: Callable = map,
) -> Pictures:
    """The host's share of the work. `.to(device)` of the result is uint8 [N, 1 or 3, size, size].

    Args:
        jpegs: Pictures as a data set stores them.
        preprocess: How the model wants them.
        device: Where they will go.
        croppers: For each picture, what chooses its part. Default: `preprocess` does.
        map: A thread pool's, to decode on several cores.
    """
    croppers = croppers or [lambda size: None] * len(jpegs)
    if device.type != "cuda" or preprocess.interpolation not in FILTERS:
        return stack(list(map(partial(_square, preprocess), jpegs, croppers)))
    return _join(list(map(partial(_cut, preprocess), jpegs, croppers)), preprocess)


def picture_name(dataset: DataSet, row: int, image: int) -> str:
    """What tells a stored picture from all others of a run, without reading it."""
    return f"{dataset.fingerprint}/{row}/{image}"


def _open(jpeg: bytes) -> Image.Image:
    return Image.open(io.BytesIO(jpeg), formats=["JPEG"])


def _square(preprocess: Preprocess, jpeg: bytes, cropper: Cropper) -> Image.Image:
    picture = _open(jpeg)
    return preprocess.square(picture, cropper(picture.size))


def _cut(preprocess: Preprocess, jpeg: bytes, cropper: Cropper) -> tuple[np.ndarray, Placement]:
    picture = _open(jpeg)
    box = cropper(picture.size)
    part = picture.crop(box) if box else picture
    if is_large := max(part.size) > max(3 * preprocess.size, 512):  # it would enlarge the canvas of the whole batch
        part = preprocess.square(picture, box)
    pixels = np.frombuffer(part.tobytes(), np.uint8).reshape(part.height, part.width, -1)
    return pixels, preprocess.place(part.size, is_box=bool(box) or is_large)


def _join(parts: list[tuple[np.ndarray, Placement]], preprocess: Preprocess) -> Unresized:
    channels = max(pixels.shape[2] for pixels, _ in parts)
    side = max(max(pixels.shape[:2]) for pixels, _ in parts)
    side += -side % SIDE_MULTIPLE
    layout, flat, start = [], [], 0
    for pixels, placement in parts:
        flat.append((pixels if pixels.shape[2] == channels else pixels.repeat(channels, 2)).ravel())
        layout.append((start, pixels.shape[1], pixels.shape[0], *placement.resized, *placement.offset))
        start += len(flat[-1])
    buffer = np.concatenate([*flat, np.zeros(side * channels, np.uint8)])
    return Unresized(torch.from_numpy(buffer), torch.tensor(layout), channels, side, preprocess)
