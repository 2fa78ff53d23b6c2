"""The pictures that a Python caller gives: paths, bytes, Pillow images or arrays, one or many."""

import os
from typing import Any

import numpy as np
from PIL import Image

from infra.errors import UserError
from infra.storage import Location

PATHS = str | os.PathLike | Location


def list_of_pictures(given: Any) -> list[Any]:
    """Any number of pictures, or just one, as a list."""
    refuse_table(given)
    is_one_array = isinstance(given, np.ndarray) and given.dtype.kind in "uif" and _is_one_picture(given)
    return [given] if is_one_array or isinstance(given, PATHS | bytes | Image.Image) else list(given)


def as_picture(picture: Any) -> Any:
    """A picture in a form that `load_image` takes. Raises UserError if it is none."""
    if isinstance(picture, np.ndarray):
        if picture.dtype != np.uint8 or picture.shape[2:] not in ((), (3,), (4,)) or picture.ndim < 2:
            raise UserError(
                f"An array of {picture.dtype} {list(picture.shape)} is no picture. "
                "Give uint8 [height, width] or [height, width, 3]."
            )
        return Image.fromarray(picture)
    if not isinstance(picture, PATHS | bytes | Image.Image):
        raise UserError(f"A {type(picture).__name__} is no picture. Give a path, bytes, a Pillow image or an array.")
    return picture


def refuse_table(given: object) -> None:
    """Iterating over a DataFrame gives its column names, which would be taken for paths or embedded as texts."""
    if hasattr(given, "columns") or hasattr(given, "column_names"):
        raise UserError(f"A {type(given).__name__} is a whole table. Give one of its columns, as in frame['image'].")


def _is_one_picture(array: np.ndarray) -> bool:
    """As against a stack of them: [N, height, width] of grey ones, or [N, height, width, 3]."""
    return array.ndim < 3 or (array.ndim == 3 and array.shape[2] in (3, 4))
