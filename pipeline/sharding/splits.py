"""Assign groups, such as patients, to splits. A group is never in two."""

import hashlib
from collections import Counter
from collections.abc import Collection

from pipeline.dataset.manifest import SPLITS

DEFAULT_SHARE = 0.1
DEFAULT_MOST = 5000
SPELLINGS = {
    "train": ("train", "training", "restval"),
    "val": ("val", "valid", "validate", "validation", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_BY_SPELLING = {spelling: split for split, spellings in SPELLINGS.items() for spelling in spellings}


def split_named(word: str) -> str | None:
    """The split that a folder, a file or a cell means by this word, if any."""
    return _SPLIT_BY_SPELLING.get(word.strip().casefold())


def most_held_out(first: str, second: str) -> str:
    """Of two splits, the one that wins a group that is in both: test, then val, then train."""
    return max(first, second, key=SPLITS.index)


def draw(train: Counter[str], amounts: dict[str, float | None]) -> dict[str, str]:
    """Move some of the train groups, given with their numbers of samples, to each split in `amounts`.

    A group's hash puts it on a line from 0 to 1. Test takes from one end and val from the other, so neither depends
    on the other's size, and with a share a group stays in its split whatever else is added to the data.
    """
    places = {group: _place(group) for group in train} if amounts else {}
    drawn: dict[str, str] = {}
    for split in ("test", "val"):
        if split in amounts:
            distances = {group: place if split == "test" else 1 - place for group, place in places.items()}
            drawn |= dict.fromkeys(_nearest(distances, train, amounts[split], taken=drawn), split)
    return drawn


def _place(group: str) -> float:
    return int.from_bytes(hashlib.blake2b(group.encode(), digest_size=6, person=b"split").digest()) / 2**48


def _nearest(distances: dict[str, float], sizes: Counter[str], amount: float | None, taken: Collection) -> list[str]:
    reach, most = 1.0, float("inf")
    if amount is None:
        reach, most = DEFAULT_SHARE, DEFAULT_MOST
    elif amount < 1:
        reach = amount
    else:
        most = amount

    groups: list[str] = []
    samples = 0
    near = ((distance, group) for group, distance in distances.items() if distance < reach and group not in taken)
    for _, group in sorted(near):
        samples += sizes[group]
        if samples > most and groups:
            break
        groups.append(group)
    return groups
