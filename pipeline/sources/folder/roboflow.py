"""Roboflow's multi-label export: a _classes.csv in each split's folder, with a column of 0 and 1 for each class."""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.names import name_key
from pipeline.formats.tables import Row, open_table, whole_number
from pipeline.sources.files import matching
from pipeline.sources.table.labels import ANSWERS, NO, YES, written

# Where CVAT and Roboflow put the pictures that nobody has labelled: a folder, or a column.
NOT_LABELLED = {"no_label", "unlabeled"}


class ListedClasses(NamedTuple):
    """What the tables say.

    Attributes:
        files: The tables' names.
        ids: Their classes.
        of_image: The classes of each image that they list, or None if it has no label.
        unused: Lines for the user on the other columns.
    """

    files: list[str]
    ids: list[str]
    of_image: dict[str, list[str] | None]
    unused: list[str]


def read_classes(root: Location, names: Sequence[str], encoding: str) -> ListedClasses:
    """What the files called _classes.csv among `names` say. They may list images that are not there."""
    listed = ListedClasses([], [], {}, [])
    tables = matching(names, r"_classes\.csv")
    spellings = {name_key(name): name for name in names} | {name: name for name in names} if tables else {}
    for name in tables:
        table = open_table(root / name, ["filename"], encoding)
        if not (column := table.find("filename")):  # a segmentation export's lists the values in its masks
            continue
        rows = list(table.sound_rows(table.columns))
        others = [each for each in table.columns if each != column and name_key(each) not in ("", "unnamed: 0")]
        classes = [each for each in others if any(row.text(each) and _answer(row, each) in (YES, NO) for row in rows)]
        if rows and not classes:
            raise UserError(f"{table.file} has no column of 0 and 1, as Roboflow's has. Use the source `table`.")
        listed.unused.extend(
            f"The column {each!r} of {name}: no cell is 0 or 1." for each in others if each not in classes
        )
        listed.files.append(name)
        listed.ids.extend(each for each in classes if name_key(each) not in NOT_LABELLED and each not in listed.ids)
        for row in rows:
            path = posixpath.join(posixpath.dirname(name), row.text(column))
            image = spellings.get(path) or spellings.get(name_key(path), path)
            marked = [each for each in classes if _is_marked(row, each, table.file)]
            own = [*(listed.of_image.get(image) or []), *(each for each in marked if each in listed.ids)]
            listed.of_image[image] = None if marked and not own else own
    return listed


def _answer(row: Row, column: str) -> int | None:
    return ANSWERS.get(whole_number(written(row.cells.get(column))))


def _is_marked(row: Row, column: str, file: Location) -> bool:
    if (answer := _answer(row, column)) not in (YES, NO):
        raise UserError(f"{file}, line {row.number}: its column {column!r} is not 0 or 1. Fix that line.")
    return answer == YES
