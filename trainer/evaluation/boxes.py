"""The boxes of the task `grounding`: where in a sample's first image each of its classes is."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.images import load_image
from pipeline.formats.tables import Row, fold, open_table
from trainer.evaluation.queries import CLASS_COLUMNS
from trainer.evaluation.task import Split

ID_COLUMNS = ("id", "image", "image_index", "image_id", "filename", "file", "path")
NAME_COLUMNS = (*CLASS_COLUMNS, "finding_label", "class_name")
# NIH ChestX-ray14's header is "Bbox [x,y,w,h]" without quotes, and its boxes are on pictures of this size.
NIH_X, NIH_SIZE = "Bbox [x", (1024, 1024)
LEFT, TOP = ("x", "x_min", "left", "x1", NIH_X), ("y", "y_min", "top", "y1")
EXTENTS, FAR_EDGES = (("w", "width"), ("h", "height")), (("x_max", "right", "x2"), ("y_max", "bottom", "y2"))
PICTURE_SIZE = ("image_width", "image_height")
CURE = "A table of boxes has the columns id, class, x, y, w and h."
OVERHANG = 0.05  # of a picture's side, by which a box may pass its edge


class Box(NamedTuple):
    """Its edges, as shares of the picture's width and height."""

    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True)
class Target:
    """The boxes of one class in the sample at `place` in the split."""

    place: int
    name: str
    boxes: tuple[Box, ...]

    def covers(self, x: np.ndarray | float, y: np.ndarray | float) -> np.ndarray:
        """Whether each point lies in any of the boxes."""
        left, top, right, bottom = np.array(self.boxes).T
        x, y = np.asarray(x)[..., None], np.asarray(y)[..., None]
        return ((left <= x) & (x <= right) & (top <= y) & (y <= bottom)).any(-1)


def read_targets(file: Location, split: Split) -> list[Target]:
    """Those of the split's samples. A row names one by its id, or by its file's name in any folder and format."""
    table = open_table(file, [*ID_COLUMNS, *NAME_COLUMNS, *LEFT, *TOP])
    wanted = (ID_COLUMNS, NAME_COLUMNS, LEFT, TOP)
    id_column, name_column, *corner = (table.require(*names, cure=CURE) for names in wanted)
    has_far_edges = bool(table.find(*FAR_EDGES[0]))
    edges = [*corner, *(table.require(*names, cure=CURE) for names in (FAR_EDGES if has_far_edges else EXTENTS))]
    size_columns = [table.require(name) for name in PICTURE_SIZE] if table.find(*PICTURE_SIZE) else []

    places, rows = _places(split), table.sound_rows([id_column, name_column, *edges, *size_columns])
    found: list[tuple[int, Row, np.ndarray]] = []
    for row in rows:
        place = places.get(row.id(id_column), places.get(_stem(row.id(id_column))))
        if place is not None and any(map(row.text, edges)):  # a picture with no finding has a row with no box
            found.append((place, row, _numbers(file, row, edges).reshape(2, 2)))
    if not found:
        raise UserError(f"{file} has no box for any sample of {split}. Check its ids, or choose another --split.")

    are_shares = all(numbers.max() <= 1 for *_, numbers in found)
    names: dict[str, str] = {}
    boxes = defaultdict(set)
    for place, row, numbers in found:
        corners = numbers if has_far_edges else numbers.cumsum(0)
        if size_columns and not are_shares:
            corners = corners / _numbers(file, row, size_columns).clip(min=1)
        elif not are_shares:
            corners = corners / (NIH_SIZE if fold(corner[0]) == fold(NIH_X) else _own_size(file, split, place))
        if not (corners[0] < corners[1]).all() or corners.min() < -OVERHANG or corners.max() > 1 + OVERHANG:
            raise UserError(f"{file}, line {row.number}: the box is empty, or lies outside its picture. Correct it.")
        if not (name := row.text(name_column)):
            raise UserError(f"{file}, line {row.number}: the box has no class. Give it one.")
        boxes[place, names.setdefault(fold(name), name)].add(Box(*corners.clip(0, 1).ravel().tolist()))
    return [Target(place, name, tuple(sorted(own))) for (place, name), own in sorted(boxes.items())]


def _places(split: Split) -> dict[str, int]:
    """Each sample's place by its id, and by its stem unless another of the data set's samples has that too."""
    ids = split.column("id")
    stems = Counter(_stem(name) for block in split.dataset.scan("id") for name in block["id"].to_pylist())
    by_stem = {_stem(name): place for place, name in enumerate(ids) if stems[_stem(name)] == 1}
    return by_stem | {name: place for place, name in enumerate(ids)}


def _stem(name: str) -> str:
    path = PurePosixPath(name.replace("\\", "/").casefold())
    return path.stem if path.suffix[1:2].isalpha() else path.name  # a DICOM UID ends in a dot and digits


def _numbers(file: Location, row: Row, columns: list[str]) -> np.ndarray:
    try:
        numbers = [float(row.text(column).replace(",", ".")) for column in columns]
    except ValueError:
        numbers = [math.nan]
    if not np.isfinite(numbers).all():
        raise UserError(f"{file}, line {row.number}: {', '.join(columns)} must all be numbers. Correct that line.")
    return np.array(numbers)


def _own_size(file: Location, split: Split, place: int) -> tuple[int, int]:
    """The width and height of a picture that sharding did not shrink."""
    dataset = split.dataset
    size, limit = load_image(dataset.read(split.rows[place]).images[0]).size, dataset.manifest["settings"]["size"]
    if min(size) >= limit:
        raise UserError(
            f"{dataset.name} holds its pictures at {limit} px, and not the size at which the boxes were drawn. Add the "
            f"columns {' and '.join(PICTURE_SIZE)} to {file}, or give the boxes as shares from 0 to 1."
        )
    return size
