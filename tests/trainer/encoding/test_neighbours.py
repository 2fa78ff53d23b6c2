import pytest
import torch
from torch.nn import functional as F

from trainer.encoding import neighbours


@pytest.mark.parametrize(("most_exact", "agreement"), [(3000, 1.0), (0, 0.95)])
def test_the_neighbours_are_those_of_exact_search_and_never_the_vector_itself(monkeypatch, most_exact, agreement):
    monkeypatch.setattr(neighbours, "MOST_FOR_ALL_PAIRS", most_exact)
    monkeypatch.setattr(neighbours, "CELL_SIZE", 20)  # so that there are more cells than are searched
    monkeypatch.setattr(neighbours, "AT_ONCE", 500)
    torch.manual_seed(0)
    vectors = F.normalize(torch.randn(60, 33).repeat(40, 1) + torch.randn(2400, 33))
    vectors[1:3] = vectors[0]
    cosines = (vectors @ vectors.T).fill_diagonal_(-2)

    scores, places = neighbours.nearest_others(vectors, 5)
    torch.testing.assert_close(scores, cosines.gather(1, places))
    assert (scores >= cosines.topk(5).values[:, -1:] - 1e-5).float().mean() >= agreement
    assert [set(own) for own in places[:3, :2].tolist()] == [{1, 2}, {0, 2}, {0, 1}]
