"""Tables in delimited text: CSV, TSV and their kin."""

from collections.abc import Iterable, Iterator

from infra.storage import Location
from pipeline.formats.delimited import split_rows
from pipeline.formats.tables.base import Row, TableFile
from pipeline.formats.tables.grid import ROWS_TO_FIND_HEADER, Header, rows_below
from pipeline.formats.text import first_lines, read_lines

DELIMITERS = "\t,;|"
LONGEST_HEADER = 65536


class CsvTable(TableFile):
    """Delimited text. The delimiter is the one that gives the best header. Rows are numbered by their first line."""

    streams = True

    def __init__(self, file: Location, header: Header, encoding: str) -> None:
        super().__init__(file)
        self.encoding = encoding
        head = first_lines(file, encoding, ROWS_TO_FIND_HEADER, LONGEST_HEADER)
        delimiters = _likely_delimiters(head) if header.numbers else DELIMITERS
        self.delimiter, self.header = header.choose({each: split_rows(head, each) for each in delimiters}, ",")
        self.columns = self.header.names
        if self.header.line and header.numbers and all(map(str.isdecimal, self.columns)):
            self.unused = [f"The first row of {file.name}: taken as its header. If it is data, put a header above it."]

    def rows(self, columns: Iterable[str | None]) -> Iterator[Row]:
        grid = split_rows(read_lines(self.file, self.encoding), self.delimiter)
        return rows_below(self.header, grid, columns, f"quote a cell that holds {self.delimiter!r}")


def _likely_delimiters(lines: list[str]) -> list[str]:
    """The delimiters of a table with no header, the likeliest first: a tab, then that which comes first on a line."""

    def median_place(delimiter: str) -> int:
        places = sorted(line.find(delimiter) % LONGEST_HEADER for line in lines if line.strip())
        return places[len(places) // 2] if places else 0

    return ["\t", *sorted(",;|", key=median_place), " "]  # lists such as `a.jpg 3` have only a space
