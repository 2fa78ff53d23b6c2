"""Losses that a user might write."""

import os

from torch import nn

from trainer.losses import ReCo


class Moody(ReCo):
    """ReCo, or one of the ways in which a trial goes wrong."""

    def __init__(self, mood):
        super().__init__()
        self.mood = mood

    def terms(self, *args):
        if self.mood == "raises":
            raise RuntimeError("not today")
        if self.mood == "dies":
            os._exit(1)
        factor = {"fine": 1, "backwards": -1, "diverges": float("nan")}[self.mood]
        return {name: factor * term for name, term in super().terms(*args).items()}


class Hinge(nn.Module):
    def __init__(self, lam=1.0, margin=0.2):
        super().__init__()
        self.lam, self.margin = lam, margin

    def forward(self, image, text, labels=None):
        cosines = nn.functional.normalize(image) @ nn.functional.normalize(text).T
        return self.lam * (cosines - cosines.diagonal()[:, None] + self.margin).relu().mean()
