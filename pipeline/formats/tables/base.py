"""What all kinds of table share: rows, and columns that are found by name."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.limits import MAX_ROW_BYTES
from pipeline.formats.tables.cells import as_text, fold, whole_number

TOO_LARGE = ("row too large", f"the limit is {MAX_ROW_BYTES:,} characters")
WORDS_IN_A_NAME = 5
COLUMNS_TO_LIST = 60


class Row(NamedTuple):
    """The cells that were asked for, by column.

    A row that cannot be read has none, and a `fault`: its reason and detail. `split` is set if the row stands under a
    JSON key, or on a sheet, that is named after one.
    """

    number: int
    cells: dict[str, Any]
    fault: tuple[str, str] | None = None
    split: str | None = None

    def text(self, column: str | None) -> str:
        """A cell as written, without the space around it. No cell, and no column, give ""."""
        return as_text(self.cells.get(column or ""))

    def id(self, column: str | None) -> str:
        """As `text`, for a cell that identifies something: 102.0 gives 102."""
        return whole_number(self.text(column))


class TableFile(ABC):
    """An open table. `columns` are its columns' names, and `unused` has a line for each part that is not read."""

    columns: list[str]
    unused: Sequence[str] = ()
    streams = False  # whether `rows` reads the file as it goes, so that the table may be of any length

    def __init__(self, file: Location) -> None:
        self.file = file

    @abstractmethod
    def rows(self, columns: Iterable[str | None]) -> Iterator[Row]:
        """Every row that is not empty."""

    def find(self, *names: str) -> str | None:
        """The column called by the first of `names` that any is, ignoring letter case, spaces and punctuation."""
        folded = list(map(fold, self.columns))
        for name in names:
            wanted = fold(name)
            found = [column for column in self.columns if column == name]
            found = found or [column for column, key in zip(self.columns, folded, strict=True) if key == wanted]
            if len(found) > 1:
                raise UserError(f"{self.file} has {len(found)} columns called {name!r}. Rename all but one.")
            if found:
                return found[0]
        return None

    def require(self, *names: str, cure: str = "") -> str:
        """As `find`, but a missing column raises a UserError that lists those there are and ends with `cure`."""
        if (column := self.find(*names)) is None:
            wanted = " or ".join(map(repr, names[:3]))
            raise UserError(
                f"{self.file} has no column {wanted}. Its columns are: {listed(self.columns)}. {cure}".strip()
            )
        return column

    def sound_rows(self, columns: Iterable[str | None]) -> Iterator[Row]:
        """As `rows`, for a table in which a row that cannot be read is an error."""
        for row in self.rows(columns):
            if row.fault:
                raise UserError(f"{self.file}, line {row.number}: {': '.join(row.fault)}. Fix that line.")
            yield row


def listed(columns: Sequence[str]) -> str:
    """Names of columns, for a message. In a table with no header they are a row, whose texts no log may hold."""
    is_row = any(re.search(r"\w\.[A-Za-z]\w{1,4}$|^\d{3,}$", column) for column in columns)
    most_words = 1 if is_row else WORDS_IN_A_NAME
    shown = (column[:60] if len(column.split()) <= most_words else "(a text)" for column in columns[:COLUMNS_TO_LIST])
    names = ", ".join(filter(None, shown)) or "none"
    return f"{names}, …" if len(columns) > COLUMNS_TO_LIST else names
