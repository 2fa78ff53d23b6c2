"""Pictures that are much nearer to each other than to their other neighbours, as in Lowe's ratio test (2004).

A fixed cosine would suit only one model and one kind of picture: any two chest films are nearer than a photo and its
crop. A crop is less near than other edits, so where the features leave doubt, the pixels decide.
"""

import numpy as np
from torch import Tensor

from infra import console
from pipeline.checking.problems import Problem, split_numbers
from pipeline.dataset.reader import DataSet
from trainer.checking.components import whitened
from trainer.checking.overlap import overlap
from trainer.encoding.neighbours import Neighbours

NEIGHBOURS = 10
# A pair's score is 1 less the ratio of its distance to that of the last neighbours, or its overlap if that is higher.
WORTH_COMPARING, LEAST_SCORE, SURE = 0.3, 0.6, 0.85
LEAST_OVERLAP = 0.75
COMPONENTS, RIDGE = 256, 0.3
LEAST_REACH = 0.3  # of the typical distance to the last neighbour. In a crowd of copies, that one is a copy too.


def search_space(components: Tensor) -> Tensor:
    """Whitening (Jégou and Chum 2012) brings out what sets one picture apart from the others of its kind."""
    return whitened(components[:, :COMPONENTS], RIDGE)


def find_near_copies(dataset: DataSet, rows: np.ndarray, neighbours: Neighbours) -> list[Problem]:
    """Each of these samples that has a twin before it. A twin in another split is named before a surer one.

    Args:
        dataset: The data set.
        rows: Samples with distinct pictures, in the order in which twins are kept.
        neighbours: Theirs, in the `search_space`.
    """
    places, scores = _candidates(neighbours)
    pairs, unsure = rows[places], np.flatnonzero(scores < SURE)
    with console.progress("Comparing pixels", len(unsure)) as report:
        for done, at in enumerate(unsure, 1):
            if (shared := overlap(*(dataset.read(row).images[0] for row in pairs[at]))) >= LEAST_OVERLAP:
                scores[at] = max(scores[at], shared)
            report(done)

    (kept, dropped), scores = pairs[scores >= LEAST_SCORE].T, scores[scores >= LEAST_SCORE]
    splits = split_numbers(dataset)
    order = np.lexsort((-scores, splits[kept] == splits[dropped]))
    best = order[np.unique(dropped[order], return_index=True)[1]]
    return list(map(Problem, dropped[best].tolist(), scores[best].tolist(), kept[best].tolist()))


def _candidates(neighbours: Neighbours) -> tuple[np.ndarray, np.ndarray]:
    """Distinct pairs of places, the lower first, and their scores."""
    distances, places = (1 - neighbours.scores.numpy()).clip(0, 2), neighbours.places.numpy()
    reach = distances[:, -1].clip(min=max(LEAST_REACH * np.median(distances[:, -1]), 1e-6))
    scores = 1 - 2 * distances / (reach[:, None] + reach[places])
    own, nearest = np.nonzero(scores >= WORTH_COMPARING)
    pairs, first = np.unique(np.sort(np.stack([own, places[own, nearest]], axis=1)), axis=0, return_index=True)
    return pairs, scores[own, nearest][first]
