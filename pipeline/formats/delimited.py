"""Cut delimited text into rows. A cell that starts with a quote is CSV-quoted; any other quote is text."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator

from pipeline.formats.limits import MAX_ROW_BYTES

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


def is_id(cell: str) -> bool:
    """Whether a cell looks like a file's name or an id, and not like prose or a column's name."""
    cell = cell.strip()
    return bool(re.search(r"\.[A-Za-z]\w{1,4}$", cell) or (" " not in cell and re.search(r"\d", cell)))


def split_rows(lines: Iterable[str | None], delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line number and its cells, which are None if it is too long."""
    source = _Lines(lines)
    reader = csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=True)
    number = 1
    while True:
        source.begin_row()
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = None
        if not source.taken:
            return
        if cells is None or (len(source.taken) > 1 and _swallowed_rows(source.taken, cells, delimiter)):
            # The quote opens no well-formed cell, so it is text, and the lines after it are rows of their own.
            first = source.keep_first()
            cells = None if first is None else _split_line(first, delimiter)
        yield number, cells
        number += len(source.taken)


def _swallowed_rows(lines: list, cells: list[str], delimiter: str) -> bool:
    """Whether a lone quote in a TSV has met another one, some whole rows further down.

    Most TSV files know no quoting. The lines are rows of their own if each has a row's number of tabs and, where the
    first has a file name or an id, has one too.
    """
    tabs = len(cells) - 1
    if delimiter != "\t" or not tabs or any(line.count("\t") != tabs for line in lines):
        return False
    first, *others = ({at for at, cell in enumerate(line.split("\t")) if is_id(cell)} for line in lines)
    return not first or all(first & other for other in others)


def _split_line(line: str, delimiter: str) -> list[str]:
    end = re.escape(delimiter)
    cell = re.compile(rf' *"((?:[^"]|"")*+)" *{end}|([^{end}]*){end}')
    return [quoted.replace('""', '"') or plain for quoted, plain in cell.findall(line.rstrip("\n") + delimiter)]


class _Lines:
    """Lines for `csv.reader`, of which those of the current row can be put back."""

    def __init__(self, lines: Iterable[str | None]) -> None:
        self.lines = iter(lines)
        self.returned: deque[str | None] = deque()
        self.begin_row()

    def begin_row(self) -> None:
        self.taken: list[str | None] = []
        self.length = 0

    def keep_first(self) -> str | None:
        self.returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]
        return self.taken[0]

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if self.taken and self.returned:
            # An open quote has run through these lines before, and failed. Trying again for each would be quadratic.
            raise csv.Error("the quote is never closed")
        line = self.returned.popleft() if self.returned else next(self.lines)
        self.taken.append(line)
        self.length += len(line or "")
        if line is None or self.length > MAX_ROW_BYTES:
            raise csv.Error("too long")
        return line
