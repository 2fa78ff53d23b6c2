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
    """The tables that were read, their classes, and those of each image that they list, or None if it has no label."""

    files: list[str]
    ids: list[str]
    of_image: dict[str, list[str] | None]


def read_classes(root: Location, names: Sequence[str], encoding: str) -> ListedClasses:
    """What the files called _classes.csv among `names` say. They may list images that are not there."""
    listed = ListedClasses([], [], {})
    tables = matching(names, r"_classes\.csv")
    spellings = {name_key(name): name for name in names} | {name: name for name in names} if tables else {}
    for name in tables:
        table = open_table(root / name, ["filename"], encoding)
        if not (column := table.find("filename")):  # a segmentation export's lists the values in its masks
            continue
        classes = [each for each in table.columns if each != column and name_key(each) not in ("", "unnamed: 0")]
        listed.files.append(name)
        listed.ids.extend(each for each in classes if name_key(each) not in NOT_LABELLED and each not in listed.ids)
        for row in table.sound_rows(table.columns):
            path = posixpath.join(posixpath.dirname(name), row.text(column))
            image = spellings.get(path) or spellings.get(name_key(path), path)
            marked = [each for each in classes if _is_marked(row, each, table.file)]
            own = [*(listed.of_image.get(image) or []), *(each for each in marked if each in listed.ids)]
            listed.of_image[image] = None if marked and not own else own
    return listed


def _is_marked(row: Row, column: str, file: Location) -> bool:
    answer = ANSWERS.get(whole_number(written(row.cells.get(column))))
    if answer not in (YES, NO):
        raise UserError(
            f"{file}, line {row.number}: its column {column!r} is not 0 or 1, as in Roboflow's export. "
            "Mend that line or, if the file has another layout, read it with the source `table`."
        )
    return answer == YES
