"""The time to find each vector's ten nearest neighbours, as `check --model` does, and how many exact search agrees on.

    python -m benchmarks.neighbours MODEL SET [--sizes 100000 1000000]

The vectors are made from the features of SET's photos, in the space in which near copies are sought. Each is a photo,
plus a random part of one of its 50 nearest, plus Gaussian noise with the photos' covariance and 0.7 of their length.
Exact search is run for 1,000 of them, and its time is scaled to all. Times are CPU seconds, summed over threads.
"""

import argparse
import time

import torch
from torch import Tensor
from torch.nn import functional as F

from infra import console, env
from pipeline import DataSet
from trainer import load_model
from trainer.checking.components import principal_components
from trainer.checking.near_copies import NEIGHBOURS, search_space
from trainer.encoding.features import FeatureCache
from trainer.encoding.neighbours import nearest_others

NOISE, QUERIES = 0.7, 1000


def vectors_like(photos: Tensor, count: int) -> Tensor:
    near, parts = nearest_others(photos, 50).places, []
    for some in torch.randint(len(photos), (count,)).split(2**14):
        others = near[some, torch.randint(50, some.shape)]
        noise = NOISE * photos.std(0) * torch.randn(len(some), photos.shape[1])  # the components are uncorrelated
        parts.append(F.normalize(photos[some] + torch.rand(len(some), 1) * photos[others] + noise))
    return torch.cat(parts)


def measure(vectors: Tensor) -> tuple[float, float, float]:
    """The seconds of the index and of exact search, and the percentage of exact neighbours that the index found."""
    began = time.process_time()
    found = nearest_others(vectors, NEIGHBOURS).places[:QUERIES]
    between = time.process_time()
    exact = torch.cat([(some @ vectors.T).topk(NEIGHBOURS + 1).indices[:, 1:] for some in vectors[:QUERIES].split(250)])
    ended = time.process_time()
    agreement = (found[:, :, None] == exact[:, None]).any(1).float().mean()
    return between - began, (ended - between) * len(vectors) / QUERIES, 100 * float(agreement)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("set")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    args = parser.parse_args()

    env.apply()
    torch.manual_seed(0)
    dataset = DataSet(args.set)
    features = FeatureCache(load_model(args.model), keep=True).images(dataset, dataset.rows("all"))
    photos = search_space(principal_components(len(features), lambda part: features[part]))
    rows = [(f"{size:,}", *measure(vectors_like(photos, size))) for size in args.sizes]
    console.table(["vectors", "index, s", "exact, s", "agreement, %"], rows)


if __name__ == "__main__":
    main()
