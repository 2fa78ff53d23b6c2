"""Tables that are rows of cells, as in a CSV file or on a sheet: finding the header, and reading below it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pipeline.formats.delimited import is_id
from pipeline.formats.tables.base import TOO_LARGE, Row
from pipeline.formats.tables.cells import fold

ROWS_TO_FIND_HEADER = 60

# Each row's number, from 1, and its cells, which are None if it is too long.
Grid = Iterable[tuple[int, list[str] | None]]


class Columns(NamedTuple):
    """The names of a grid's columns, and the number of the row that holds them: 0 if there is no header."""

    names: list[str]
    line: int


class Header:
    """Finds the header among a table's first rows.

    Args:
        expected: Likely names of columns.
        numbers: The columns that the user has asked for, if all are numbers. The table may then have no header.
    """

    def __init__(self, expected: Iterable[str], numbers: Sequence[str] = ()) -> None:
        self.numbers = set(numbers)
        self.expected = set(map(fold, expected)) - {"", *numbers}

    def choose(self, grids: Mapping[str, Grid], default: str) -> tuple[str, Columns]:
        """The best of several grids (a file cut at each delimiter, or a workbook's sheets), and its columns."""
        choose = self._by_width if self.numbers else self._by_names
        return choose(grids) or (default, Columns([], 0))

    def _by_names(self, grids: Mapping[str, Grid]) -> tuple[str, Columns] | None:
        best, chosen, columns = (0, 0), None, Columns([], 0)
        for key, grid in grids.items():
            for number, cells in grid:
                names = [cell.strip() for cell in cells or []]
                hits = len(self.expected.intersection(map(fold, names)))
                score = (hits, sum(map(bool, names)))
                # A later row must beat an earlier one by its names, unless the earlier is a title of one cell.
                same_grid = key == chosen and best[1] > 1
                if hits > best[0] or (score > best and not same_grid and (number <= columns.line or best[1] <= 1)):
                    best, chosen, columns = score, key, Columns(names, number)
        return None if chosen is None else (chosen, columns)

    def _by_width(self, grids: Mapping[str, Grid]) -> tuple[str, Columns] | None:
        """The first grid in which most rows have several cells. Columns with no header are named 0, 1 and so on."""
        filled = {
            key: [(number, [cell.strip() for cell in cells]) for number, cells in grid if cells and any(cells)]
            for key, grid in grids.items()
        }
        for least in (2, 1):
            for key, rows in filled.items():
                wide = [(number, cells) for number, cells in rows if len(cells) >= least]
                if not wide or 2 * len(wide) < len(rows):
                    continue
                number, first = wide[0]
                if self._is_header(first):
                    return key, Columns(first, number)
                # The narrowest of the commonest widths: a wider row may hold a delimiter that is not quoted.
                widths = Counter(sorted(len(cells) for _, cells in wide))
                return key, Columns(list(map(str, range(widths.most_common(1)[0][0]))), 0)
        return None

    def _is_header(self, cells: list[str]) -> bool:
        """pandas writes 0,1,2 above columns that have no names."""
        if any(is_id(cell) and not cell.isdigit() for cell in cells):
            return False
        has_names = not self.expected.isdisjoint(map(fold, cells)) and not any(map(str.isdigit, cells))
        return has_names or self.numbers <= set(cells)


def rows_below(header: Columns, grid: Grid, columns: Iterable[str | None], cure: str) -> Iterator[Row]:
    """The rows below the header, with the cells of `columns`. `cure` is for a row with more cells than the header."""
    wanted, width = set(filter(None, columns)), len(header.names)
    positions = {name: at for at, name in reversed(list(enumerate(header.names))) if name in wanted}
    for number, cells in grid:
        if number <= header.line:
            continue
        if cells is None:
            yield Row(number, {}, TOO_LARGE)
        elif len(cells) > width and "".join(cells[width:]).strip():
            yield Row(number, {}, ("malformed row", f"it has {len(cells)} cells and the table {width}; {cure}"))
        elif "".join(cells).strip() and not _repeats(header.names, cells):
            yield Row(number, {column: cells[at] for column, at in positions.items() if at < len(cells)})


def _repeats(names: list[str], cells: list[str]) -> bool:
    """Files that were joined end to end repeat their header."""
    if not names or names[0] not in cells[0]:
        return False
    same = (cell.strip("\ufeff ") == name for cell, name in zip(cells, names, strict=False))
    return len(cells) == len(names) > 1 and all(same)
