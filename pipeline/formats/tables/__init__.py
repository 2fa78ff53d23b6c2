"""The one table reader: CSV, TSV, JSON, JSON Lines, Parquet and Excel, told apart by content."""

import os
import re
from collections.abc import Iterable, Sequence

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.fetch import open_unpacked
from pipeline.formats.tables.base import TOO_LARGE, Row, TableFile
from pipeline.formats.tables.cells import NotText, as_text, fold, whole_number
from pipeline.formats.tables.csv_table import CsvTable
from pipeline.formats.tables.grid import Header
from pipeline.formats.tables.json_table import JsonTable, has_json_lines_name
from pipeline.formats.tables.parquet_table import ParquetTable
from pipeline.formats.tables.xlsx_table import XlsxTable
from pipeline.formats.text import UTF8, open_text, wrong_encoding

__all__ = [
    "TOO_LARGE",
    "NotText",
    "ParquetTable",
    "Row",
    "TableFile",
    "as_text",
    "fold",
    "open_table",
    "read_rows",
    "whole_number",
]

JSON_START = re.compile(r'^\s*+(\[\s*+)?\{\s*+["}]', re.MULTILINE)


def open_table(
    file: Location,
    expected: Iterable[str],
    encoding: str = UTF8,
    *,
    numbers: Sequence[str] = (),
    sheet: str | None = None,
) -> TableFile:
    """Open a table, whatever its file is called.

    Args:
        file: The table, which may be gzipped.
        expected: Likely names of columns. The header is the row that holds the most, so a title may stand above it.
        encoding: Of a text file.
        numbers: The columns that the user has asked for, if all are numbers. The table then needs no header.
        sheet: The sheet of a workbook. Default: those named after splits, or else the one with the best header.
    """
    if not file.is_file():
        raise UserError(f"There is no file {file}. Check its name.")
    with open_unpacked(file) as stream:
        magic = stream.read(4)
    header = Header(expected, numbers)
    if file.name.lower().endswith((".zip", ".7z", ".rar")):
        raise UserError(f"{file} is an archive. Unpack it, and give the table or its folder.")
    if magic == b"PK\x03\x04":
        return XlsxTable(file, header, sheet)
    if magic == b"\xd0\xcf\x11\xe0":
        raise UserError(f"{file} is an old .xls workbook, or one with a password. Save it as .xlsx or CSV.")
    if sheet:
        raise UserError(f"{file} is no workbook, so it has no sheet {sheet!r}. Drop --sheet.")
    if magic == b"PAR1":
        return ParquetTable(file)
    with open_text(file, encoding) as text:
        head = text.read(4096)
    if "\0" in head.partition("\n")[0]:
        raise UserError(f"{file} is no table, or {wrong_encoding(encoding)}")
    # A comment or a code fence above JSON is then reported as such, and is not taken for a header.
    if (JSON_START.search if file.name.endswith(".json") else JSON_START.match)(head) or has_json_lines_name(file):
        return JsonTable(file, encoding, is_list=bool(re.match(r"\s*\[\s*\{", head)))
    return CsvTable(file, header, encoding)


def read_rows(
    path: str | os.PathLike[str] | Location, required: Sequence[str], optional: Sequence[str] = (), encoding: str = UTF8
) -> list[dict[str, str]]:
    """A small table's rows as text, under the names asked for. An optional column that is absent gives ""."""
    table = open_table(Location(path), [*required, *optional], encoding)
    columns = {name: table.require(name) for name in required} | {name: table.find(name) for name in optional}
    return [{name: row.text(column) for name, column in columns.items()} for row in table.sound_rows(columns.values())]
