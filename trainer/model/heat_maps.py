"""Where in a picture a phrase applies: its regions are scored, and the scores are spread over its pixels.

The regions are overlapping windows, each embedded on its own. That asks nothing of a tower but its output, so it serves
convolutional towers, transformers and plug-ins alike. A model with an `image_grid` reads each part of a picture by its
place, which a window does not keep. Its regions are its cells, and one pass gives each cell's part in the score.
"""

import math
from itertools import product
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.losses import normalize
from trainer.model.encoder import Encoder
from trainer.model.preprocess import stack

WINDOW = 1 / 3  # a window's side, as a share of the side of a square with the picture's area
MOST_WINDOWS = 15  # along one side, which only a thin strip reaches
FLAT = 1e-5  # scores that differ by less say nothing of where

Spans = list[tuple[int, int]]


class Regions(NamedTuple):
    """`scores` [Q, rows, columns] of a picture whose `size` is a width and a height. A span is in its pixels."""

    scores: Tensor
    rows: Spans
    columns: Spans
    size: tuple[int, int]

    def heat_map(self, query: int) -> Tensor:
        """[height, width], from 0 to 1."""
        scores, (width, height) = self.scores[query], self.size
        heat = _bells(self.rows, height) @ (scores - scores.mean()) @ _bells(self.columns, width).T
        heat -= heat.min()
        return heat / heat.max() if heat.max() > FLAT else torch.zeros_like(heat)


def score_windows(encoder: Encoder, picture: Image.Image, head: nn.Module | None, weights: Tensor) -> Regions:
    """The product of each of `weights` with each window's unit embedding or, with no `head`, its features."""
    rows, columns = window_grid(picture.size)
    square = encoder.model.architecture.preprocess.square
    boxes = [(left, top, right, bottom) for (top, bottom), (left, right) in product(rows, columns)]
    features = encoder.pixels(stack([square(picture, box) for box in boxes]))
    vectors = normalize(head(features.to(encoder.model.device))).cpu() if head else features
    return Regions((weights @ vectors.T).unflatten(1, (len(rows), len(columns))), rows, columns, picture.size)


def score_cells(
    encoder: Encoder, picture: Image.Image, head: nn.Module | None, weights: Tensor, usual: Tensor
) -> Regions:
    """As `score_windows`, for what each cell adds to the score of the `usual` picture, given as unit features."""
    architecture, device = encoder.model.architecture, encoder.model.device
    preprocess, grid, margin = architecture.preprocess, architecture.image.grid or 1, architecture.image.margin
    features = encoder.pixels(stack([preprocess.square(picture)]))
    slopes = weights @ torch.func.jacrev(head)(features[0].to(device)).cpu() if head else weights
    parts = (slopes * (F.normalize(features) - usual)).unflatten(1, (-1, grid, grid)).sum(1)

    def spans(length: int, resized: int, offset: int) -> Spans:
        """Each is twice as wide as its cell, so that they overlap as windows do."""
        shares = [margin + (1 - 2 * margin) * (cell - 0.5) / grid for cell in range(grid + 2)]
        edges = [length / resized * (share * preprocess.size - offset) for share in shares]
        return [(math.floor(start), math.ceil(end)) for start, end in zip(edges, edges[2:], strict=False)]

    columns, rows = map(spans, picture.size, *preprocess.place(picture.size))
    return Regions(parts, rows, columns, picture.size)


def window_grid(size: tuple[int, int]) -> tuple[Spans, Spans]:
    """The (start, end) of each row and of each column of windows, for a width and height. They overlap by half."""
    side = WINDOW * math.sqrt(size[0] * size[1])

    def spans(length: int) -> Spans:
        extent = min(max(side, 2 * length / (MOST_WINDOWS + 1), 1), length)
        gaps = math.ceil(round(2 * (length - extent) / extent, 1))
        starts = [(length - extent) * number / max(gaps, 1) for number in range(gaps + 1)]
        ends = [*(math.ceil(start + extent) for start in starts[:-1]), length]
        return [(math.floor(start), min(end, length)) for start, end in zip(starts, ends, strict=True)]

    return spans(size[1]), spans(size[0])


def _bells(spans: Spans, length: int) -> Tensor:
    """[pixels, regions]: a Gaussian about each region's centre, which leaves no edges in the map."""
    starts, ends = torch.tensor(spans, dtype=torch.float32).T
    pixels = torch.arange(length)[:, None] + 0.5
    return (-0.5 * ((pixels - (starts + ends) / 2) / ((ends - starts) / 4)) ** 2).exp()
