"""Assign groups, such as patients, to splits. A group is never in two."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from pipeline.dataset.manifest import SPLITS

DEFAULT_SHARE = 0.1
DEFAULT_MOST = 5000
SPELLINGS = {
    "train": ("train", "training", "restval"),
    "val": ("val", "valid", "validate", "validation", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_BY_SPELLING = {spelling: split for split, spellings in SPELLINGS.items() for spelling in spellings}

Spot = tuple[float, str]  # a group's place on the line from 0 to 1, and its name, which breaks ties


def split_named(word: str) -> str | None:
    """The split that a folder, a file or a cell means by this word, if any."""
    return _SPLIT_BY_SPELLING.get(word.strip().casefold())


def most_held_out(first: str, second: str) -> str:
    """Of two splits, the one that wins a group that is in both: test, then val, then train."""
    return max(first, second, key=SPLITS.index)


def spot_of(group: str) -> Spot:
    return int.from_bytes(hashlib.blake2b(group.encode(), digest_size=6, person=b"split").digest()) / 2**48, group


def from_end(groups: Iterable[tuple[Spot, int]], backwards: bool) -> list[tuple[Spot, int]]:
    """Groups with their sizes, the nearest to one end of the line first."""
    return sorted(groups, key=lambda group: _distance(group[0], backwards))


@dataclass
class Draw:
    """How far from its end of the line each drawn split reaches. The group at that limit is not in it."""

    limits: dict[str, Spot]

    def split_at(self, spot: Spot) -> str:
        for split, limit in self.limits.items():
            if _distance(spot, split == "val") < limit:
                return split
        return "train"


def draw(
    line: Callable[[bool], Iterable[tuple[Spot, int]]], amounts: Mapping[str, float | None], held: Mapping[str, int]
) -> Draw:
    """Decide which of the train groups move to each split in `amounts`.

    A group's hash puts it on a line from 0 to 1. Test takes from one end and val from the other, so neither depends
    on the other's size, and with a share a group stays in its split whatever else is added to the data.

    Args:
        line: Gives the train groups as `from_end` does. They are read only until a count is filled.
        amounts: A share, a count, or None for the default.
        held: The number of samples that each split already has. They count towards its count.
    """
    drawn = Draw({})
    for split in ("test", "val"):
        if split not in amounts:
            continue
        amount, backwards = amounts[split], split == "val"
        if amount is not None and amount < 1:
            drawn.limits[split] = amount, ""
            continue
        reach, most = (DEFAULT_SHARE, DEFAULT_MOST) if amount is None else (1.0, amount)
        limit, samples = (reach, ""), held.get(split, 0)
        for spot, size in line(backwards):
            if drawn.split_at(spot) != "train":
                continue
            if _distance(spot, backwards) >= limit or (samples and samples + size > most):
                limit = min(limit, _distance(spot, backwards))
                break
            samples += size
        drawn.limits[split] = limit
    return drawn


def _distance(spot: Spot, backwards: bool) -> Spot:
    return (1 - spot[0], spot[1]) if backwards else spot
