"""Roboflow's names for the augmented copies of a picture: `pear_jpg.rf.HASH.jpg`, each with its own hash."""

import re
from collections.abc import Iterable

from pipeline.formats.names import name_key

SUFFIX = ".rf"
COPY = re.compile(r"([^/]+?)\.rf\.[0-9A-Za-z]+\.\w+")


def group_of_copies(image: str, classes: Iterable[str]) -> str | None:
    """The group that an image shares with the other copies of its original. None if it has no such name.

    The classes are part of it, since Roboflow gives cat/1.jpg and dog/1.jpg one name, and may split them apart.
    """
    found = COPY.fullmatch(image.rpartition("/")[2]) if SUFFIX in image else None
    return "/".join([*sorted(map(name_key, classes)), found[1] + SUFFIX]) if found else None
