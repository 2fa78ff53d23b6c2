"""The nearest neighbours of vectors by their inner product: exactly among few, and through a faiss index among many.

The index sorts the vectors into cells, and holds 4 bits for every two dimensions (IVF with PQ fast scan, André et al.
2015). It only proposes candidates, which are then scored exactly.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from infra import console

MOST_FOR_ALL_PAIRS = 20_000  # up to which comparing all pairs takes seconds
CELL_SIZE = 256  # the number of cells grows with the vectors, so that a query's work hardly does
CELLS_SEARCHED = 64
CANDIDATES = 8  # for each neighbour that is asked for. With 4, a tenth are missed in dense clusters.
TRAINING_VECTORS, TRAINING_ROUNDS = 40, 5  # of k-means, for each cell
AT_ONCE = 2**14
SCORES_AT_ONCE = 2**21


class Neighbours(NamedTuple):
    """For each query, the inner products and the places of its neighbours, the nearest first."""

    scores: Tensor
    places: Tensor


class NeighbourIndex:
    """An approximate search of `vectors` [n, dim], which are float32 and on the CPU. It keeps them, and no copy."""

    def __init__(self, vectors: Tensor) -> None:
        import faiss

        self.vectors, self.cells = vectors, max(len(vectors) // CELL_SIZE, 1)
        width = _even(vectors[:1]).shape[1]
        # A graph finds a vector's cells. Comparing it with every cell would grow with the square of their number.
        self._graph = faiss.IndexHNSWFlat(width, 32, faiss.METRIC_INNER_PRODUCT)
        self._index = faiss.IndexIVFPQFastScan(
            self._graph, width, self.cells, width // 2, 4, faiss.METRIC_INNER_PRODUCT
        )
        self._index.cp.niter = TRAINING_ROUNDS
        order = torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))
        with console.progress("Indexing", len(vectors)) as report:
            self._index.train(_even(vectors[order[: max(TRAINING_VECTORS * self.cells, 1024)]]).numpy())
            for part in vectors.split(4 * AT_ONCE):
                self._index.add(_even(part).numpy())
                report(self._index.ntotal)

    def search(self, queries: Tensor, count: int, cells: int = CELLS_SEARCHED) -> Neighbours:
        """The `count` nearest in the nearest `cells`. If those hold too few, the last scores are minus infinity."""
        self._index.nprobe = self._graph.hnsw.efSearch = cells
        places = torch.from_numpy(self._index.search(_even(queries).numpy(), CANDIDATES * count)[1])
        size = max(SCORES_AT_ONCE // (places.shape[1] * queries.shape[1]), 1)
        parts = zip(places.split(size), queries.split(size), strict=True)
        scores = torch.cat(
            [(F.embedding(some.clamp(min=0), self.vectors) @ own[:, :, None])[..., 0] for some, own in parts]
        )
        best = scores.masked_fill(places < 0, -torch.inf).topk(count)
        return Neighbours(best.values, places.gather(1, best.indices))


def nearest_others(vectors: Tensor, count: int) -> Neighbours:
    """For each of these unit vectors, the `count` nearest of the others. There must be that many."""
    index = NeighbourIndex(vectors) if len(vectors) > MOST_FOR_ALL_PAIRS else None
    scores, places = torch.empty(len(vectors), count), torch.empty(len(vectors), count, dtype=torch.int64)
    with console.progress("Finding neighbours", len(vectors)) as report:
        for own in torch.arange(len(vectors)).split(AT_ONCE if index else 1024):
            queries = vectors[own]
            found = index.search(queries, count + 1) if index else Neighbours(*(queries @ vectors.T).topk(count + 1))
            # Among equal vectors, a query itself need not come first.
            best = found.scores.masked_fill(found.places == own[:, None], -torch.inf).topk(count)
            scores[own], places[own] = best.values, found.places.gather(1, best.indices)
            report(int(own[-1]) + 1)
    return Neighbours(scores, places)


def _even(vectors: Tensor) -> Tensor:
    return F.pad(vectors, (0, vectors.shape[1] % 2))
