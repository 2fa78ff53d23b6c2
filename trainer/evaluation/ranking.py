"""Ranks by cosine, in bounded memory, with ties counted against the model.

A matrix product rounds differently at different places in the matrix, which would break ties by row order. So unit
vectors are rounded to multiples of 2**-24, which is about float32's own precision, and multiplied in float64. Every
product and partial sum is then a multiple of 2**-48 below 2, which float64 holds exactly, in any order of summing.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from trainer.model.classifier import require_finite

GRID = 2.0**24
NUDGE = 2.0**-50  # less than the gap between two cosines, and still exact
TILE_ENTRIES = 2**23  # of the cosine matrix at a time: 64 MiB


def exact(vectors: Tensor) -> Tensor:
    """Normalise vectors [N, D] and round them to the grid, in float64, so that their products are exact."""
    require_finite(vectors)
    rows = vectors.to(torch.float64, copy=True)
    return rows.div_(rows.norm(dim=1, keepdim=True).clamp_(min=1e-30)).mul_(GRID).round_().div_(GRID)


def tiles(queries: Tensor, gallery: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield some rows of `exact` queries, with their cosines [rows, gallery]. The next tile overwrites them."""
    height = max(TILE_ENTRIES // len(gallery), 1)
    space = queries.new_empty(min(height, len(queries)), len(gallery))
    for top in range(0, len(queries), height):
        some = queries[top : top + height]
        yield slice(top, top + len(some)), torch.mm(some, gallery.T, out=space[: len(some)])


def ranks(
    left: Tensor, right: Tensor, pairs: np.ndarray, biases: tuple[Tensor, Tensor] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each left vector, how many wrong right ones come before its best match; and the same from the right.

    `pairs` [P, 2] lists the matches, each once. Every vector must have one. `biases`, for the left and for the right
    vectors, are taken from a vector's cosines when it is the one looked for.
    """
    left, right = exact(left), exact(right)
    parts = torch.from_numpy(pairs).split(max(TILE_ENTRIES // left.shape[1], 1))
    matches = torch.cat([(left[part[:, 0]] * right[part[:, 1]]).sum(1) for part in parts]).numpy()

    left_bias, right_bias = (bias.numpy() for bias in biases) if biases else (np.zeros(len(left)), np.zeros(len(right)))

    def best_matches(owners: np.ndarray, scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        best = np.full(count, -np.inf)
        np.maximum.at(best, owners, scores)
        return best, np.bincount(owners[scores == best[owners]], minlength=count)

    left_best, left_right = best_matches(pairs[:, 0], matches - right_bias[pairs[:, 1]], len(left))
    right_best, right_right = best_matches(pairs[:, 1], matches - left_bias[pairs[:, 0]], len(right))
    left_ranks, right_ranks = -left_right, -right_right  # the best matches are about to be counted too
    for rows, tile in tiles(left, right):
        cosines = tile.numpy()
        left_ranks[rows] += ((cosines - right_bias if biases else cosines) >= left_best[rows, None]).sum(1, np.int32)
        right_ranks += ((cosines - left_bias[rows, None] if biases else cosines) >= right_best).sum(0, np.int32)
    return left_ranks, right_ranks


def nearest_wrong(queries: Tensor, gallery: Tensor, pairs: np.ndarray, bias: Tensor | None, count: int) -> np.ndarray:
    """For each query, the `count` nearest items that it does not match, the nearest first.

    `pairs` and the gallery's `bias` are as in `ranks`. Where there are too few such items, matches fill the row.
    """
    nearest = []
    for rows, cosines in tiles(exact(queries), exact(gallery)):
        own = pairs[(pairs[:, 0] >= rows.start) & (pairs[:, 0] < rows.stop)]
        cosines[own[:, 0] - rows.start, own[:, 1]] = -torch.inf
        if bias is not None:
            cosines -= bias
        nearest.append(cosines.topk(min(count, len(gallery))).indices)
    return torch.cat(nearest).numpy()


def top_hits(cosines: Tensor, relevant: Tensor, count: int) -> Tensor:
    """Whether each of a row's `count` nearest items is relevant. Among equals, the irrelevant come first."""
    return relevant.gather(1, top_items(cosines, relevant, count))


def top_items(cosines: Tensor, relevant: Tensor, count: int) -> Tensor:
    """The columns of each row's `count` nearest items, in the order of `top_hits`."""
    return (cosines - NUDGE * relevant.double()).topk(min(count, cosines.shape[1])).indices
