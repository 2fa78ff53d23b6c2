"""Tables in Excel workbooks, read by openpyxl."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

from infra.errors import Failure, UserError, unknown
from infra.storage import Location
from pipeline.formats.fetch import open_stream
from pipeline.formats.limits import MAX_FILE_BYTES
from pipeline.formats.tables.base import Row, TableFile
from pipeline.formats.tables.cells import as_text, fold
from pipeline.formats.tables.grid import ROWS_TO_FIND_HEADER, Columns, Header, rows_below
from pipeline.sharding.splits import split_named

MAX_ROWS, MAX_COLUMNS = 2**20, 2**14  # Excel's own limits
MAX_CELLS = 50_000_000
MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]{1,3}\d+:[A-Z]{1,3}\d+)"')
ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"}

Cells = list[tuple[int, list[str]]]


class XlsxTable(TableFile):
    """The sheet that is asked for, or those named after splits, or else the one with the best header."""

    def __init__(self, file: Location, header: Header, sheet: str | None) -> None:
        super().__init__(file)
        self.sheets = _read_sheets(file, sheet)
        heads = {name: cells[:ROWS_TO_FIND_HEADER] for name, cells in self.sheets.items()}
        by_split = [name for name in heads if split_named(name)]
        chosen = by_split if len(by_split) > 1 else [header.choose(heads, "")[0]] if heads else []
        self.headers: dict[str, Columns] = {}
        self.columns = []
        for name in chosen:
            known = {fold(column): column for column in self.columns}  # each sheet may spell a column in its own way
            found = header.choose({name: heads[name]}, name)[1]
            self.headers[name] = found._replace(names=[known.get(fold(column), column) for column in found.names])
            self.columns += [column for column in found.names if fold(column) not in known]
        self.unused = [
            f"The sheet {name!r} of {file.name}, with {len(cells):,} rows: --sheet chooses one."
            for name, cells in self.sheets.items()
            if name not in chosen
        ]

    def rows(self, columns: Iterable[str | None]) -> Iterator[Row]:
        columns = list(columns)
        for name, header in self.headers.items():
            # A remark beside the table shifts no cell, as a stray comma does, so it is left aside.
            grid = ((number, cells[: len(header.names)]) for number, cells in self.sheets[name])
            for row in rows_below(header, grid, columns, ""):
                if failed := [column for column, cell in row.cells.items() if cell in ERRORS]:
                    detail = f"the formula in its column {failed[0]!r} gave {row.cells[failed[0]]}"
                    yield Row(row.number, {}, ("malformed row", detail))
                else:
                    yield row._replace(split=split_named(name) if len(self.headers) > 1 else None)


def _read_sheets(file: Location, only: str | None) -> dict[str, Cells]:
    """The rows of each visible sheet that has any, or of the sheet `only`."""
    import openpyxl

    with open_stream(file) as stream, warnings.catch_warnings(action="ignore"):  # of styles that it does not know
        try:
            if sum(member.file_size for member in zipfile.ZipFile(stream).infolist()) > MAX_FILE_BYTES:
                raise UserError(f"{file} unpacks to over {MAX_FILE_BYTES:,} bytes. Save the table as CSV.")
            sheets = {sheet.title: sheet for sheet in openpyxl.load_workbook(stream, True, data_only=True).worksheets}
            if only and only not in sheets:
                raise unknown(f"sheet of {file.name}", only, sheets)
            names = [only] if only else [name for name, sheet in sheets.items() if sheet.sheet_state == "visible"]
            return {name: cells for name in names if (cells := _read_sheet(sheets[name]))}
        except Failure:
            raise
        except Exception as error:  # openpyxl lets through whatever zipfile and the XML parser raise
            raise UserError(
                f"{file} is a zip file but no readable .xlsx workbook ({error}). Unpack it, or save it as .xlsx or CSV."
            ) from None


def _read_sheet(sheet: Any) -> Cells:
    sheet.reset_dimensions()  # some programs state a wrong size, and openpyxl would stop there
    merged = _merged_down(sheet)
    above: dict[int, tuple[int, str]] = {}  # the last row and the text of each merged cell that is open, by position
    rows, count = [], 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        count += len(row)
        if number > MAX_ROWS or len(row) > MAX_COLUMNS or count > MAX_CELLS:
            raise ValueError(f"the limits are {MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells")
        cells = list(map(_as_shown, row))
        above |= {at: (last, "".join(cells[at : at + 1])) for at, last in merged.get(number, [])}
        if any(cells):
            above = {at: (last, text) for at, (last, text) in above.items() if number <= last and text}
            cells += [""] * (max(above, default=-1) + 1 - len(cells))
            rows.append((number, [above[at][1] if at in above else cell for at, cell in enumerate(cells)]))
    return rows


def _merged_down(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """The position and the last row of each merged cell, by its first row. Such a cell's value is every row's."""
    from openpyxl.utils import range_boundaries

    # Private: a sheet that is opened read-only does not tell its merged cells, and any other is held whole in memory.
    with sheet._get_source() as source:
        ranges = [range_boundaries(found.decode()) for found in MERGED.findall(source.read())]
    merged: dict[int, list[tuple[int, int]]] = {}
    for column, first, _, last in ranges:
        merged.setdefault(first, []).append((column - 1, last))
    return merged


def _as_shown(cell: Any) -> str:
    """A cell as a person sees it: 7 in the format 000 is 007, and a day has no time."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if isinstance(value, str):
        return unescape(value)  # Excel writes a carriage return as _x000D_
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if type(value) is int and re.fullmatch("0+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))
    return as_text(value)
