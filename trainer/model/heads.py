"""The heads, which project a tower's features into the shared space."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SHARPNESS = 4.0  # stored weights depend on it, and so does the copy in exports/transformers_modeling.py
MOST_NEIGHBOURS, TEXTS_A_NEIGHBOUR = 8, 4


class Landmarks(nn.Module):
    """Gives a text's likeness to each of some typical texts, by a Gaussian kernel on unit vectors.

    A sentence encoder puts "effusion" near "no effusion", and a linear head can only shift all negated sentences
    alike. After this layer it can tell each finding from its own negation.
    """

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, width))
        nn.init.normal_(self.weight, std=width**-0.5)

    def forward(self, features: Tensor) -> Tensor:
        return (SHARPNESS * (F.linear(F.normalize(features, dim=1), self.weight) - 1)).exp()

    @torch.no_grad()
    def place(self, features: Tensor) -> None:
        """Spread the landmarks evenly over these texts' features.

        Each is the mean of some neighbours, so that a model does not hold the vector of one patient's sentence.
        """
        texts = F.normalize(features, dim=1)
        seeds = texts[torch.arange(len(self.weight)) * len(texts) // len(self.weight)]
        count = min(math.ceil(len(texts) / TEXTS_A_NEIGHBOUR), MOST_NEIGHBOURS)
        neighbours = torch.cat([(some @ texts.T).topk(count).indices for some in seeds.split(64)])
        self.weight.copy_(F.normalize(texts[neighbours].mean(1), dim=1))


def new_head(kind: str, width: int, dim: int, hidden: int | None, landmarks: int | None = None) -> nn.Module:
    """A head with random weights. The arguments mean what the fields of `Architecture` do."""
    if landmarks:
        return nn.Sequential(Landmarks(width, landmarks), nn.Linear(landmarks, dim))
    if hidden:
        return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, dim))
    if kind == "linear":
        return nn.Linear(width, dim)
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, dim))


def without_landmarks(head: nn.Module) -> tuple[Landmarks | None, nn.Module]:
    """A head's landmarks, if it has any, and the rest of it."""
    if isinstance(head, nn.Sequential) and isinstance(head[0], Landmarks):
        return head[0], head[1]
    return None, head
