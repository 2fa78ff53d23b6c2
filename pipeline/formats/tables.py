"""The one table reader: CSV, TSV, JSON Lines and Parquet, told apart by content, with columns found by name."""

import io
import json
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.delimited import bounded_lines, split_rows
from pipeline.formats.fetch import open_parquet, open_unpacked
from pipeline.formats.json_text import parse_json
from pipeline.formats.limits import MAX_FILE_BYTES, MAX_ROW_BYTES

DELIMITERS = "\t,;|"
LINES_TO_FIND_HEADER = 60
JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
TOO_LARGE = ("row too large", f"the limit is {MAX_ROW_BYTES:,} characters")


class Row(NamedTuple):
    """The cells that were asked for. A row that cannot be read has none, and a `fault`: its reason and detail."""

    number: int
    cells: dict[str, Any]
    fault: tuple[str, str] | None = None

    def text(self, column: str | None) -> str:
        """A cell as written, without the space around it. No cell, and no column, give ""."""
        return as_text(self.cells.get(column or ""))


class TableFile(ABC):
    columns: list[str]

    def __init__(self, file: Location) -> None:
        self.file = file

    @abstractmethod
    def rows(self, columns: Iterable[str | None]) -> Iterator[Row]:
        """Every row that is not empty."""

    def find(self, *names: str) -> str | None:
        """The column called by the first of `names` that any is, ignoring letter case, spaces and punctuation."""
        for name in names:
            found = [column for column in self.columns if column == name]
            found = found or [column for column in self.columns if fold(column) == fold(name)]
            if len(found) > 1:
                raise UserError(f"{self.file} has {len(found)} columns called {name!r}. Rename all but one.")
            if found:
                return found[0]
        return None

    def require(self, *names: str, cure: str = "") -> str:
        if (column := self.find(*names)) is None:
            found = ", ".join(column[:60] for column in self.columns[:60] if column) or "none"
            wanted = " or ".join(map(repr, names[:3]))
            raise UserError(f"{self.file} has no column {wanted}. Its columns are: {found}. {cure}".strip())
        return column

    def sound_rows(self, columns: Iterable[str | None]) -> Iterator[Row]:
        """As `rows`, for a table in which a row that cannot be read is an error."""
        for row in self.rows(columns):
            if row.fault:
                raise UserError(f"{self.file}, line {row.number}: {': '.join(row.fault)}. Mend that line.")
            yield row


def open_table(file: Location, expected: Iterable[str]) -> TableFile:
    """Open a table. Its header is the row that holds the most of the `expected` names, so a title may stand above."""
    if not file.is_file():
        raise UserError(f"There is no file {file}. Check its name.")
    with open_unpacked(file) as stream:
        head = stream.read(4096)
    if head.startswith(b"PAR1"):
        return ParquetTable(file)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{file} is a workbook or a zip file. Save or unpack the table as CSV (UTF-8).")
    if re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*["}]', head) or re.search(r"\.(jsonl|ndjson)(\.gz)?$", file.name):
        return JsonTable(file)
    return DelimitedTable(file, expected)


def read_rows(
    path: str | os.PathLike[str] | Location, required: Sequence[str], optional: Sequence[str] = ()
) -> list[dict[str, str]]:
    """A small table's rows as text, under the names asked for. An optional column that is absent gives ""."""
    table = open_table(Location(path), [*required, *optional])
    columns = {name: table.require(name) for name in required} | {name: table.find(name) for name in optional}
    return [{name: row.text(column) for name, column in columns.items()} for row in table.sound_rows(columns.values())]


def read_lines(file: Location) -> Iterator[str | None]:
    """A text file's lines, with None in place of one that is too long."""
    with open_unpacked(file) as stream:
        try:
            yield from bounded_lines(io.TextIOWrapper(stream, encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise UserError(f"{file} is not UTF-8 text (near {near!r}). Save it as UTF-8.") from None


def fold(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def as_text(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # pandas turns whole numbers into floats if one is missing
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    return str(value).strip()


class DelimitedTable(TableFile):
    def __init__(self, file: Location, expected: Iterable[str]) -> None:
        super().__init__(file)
        with closing(read_lines(file)) as lines:  # type: ignore[type-var]
            head = [(line or "")[:65536] for line in islice(lines, LINES_TO_FIND_HEADER)]
        if any("\0" in line for line in head[:1]):
            raise UserError(f"{file} is not UTF-8 text. Save it as CSV (UTF-8).")
        wanted = set(map(fold, expected)) - {""}
        best = (0, 0)
        self.delimiter, self.header_line, self.columns = ",", 0, []
        for delimiter in DELIMITERS:
            for number, cells in split_rows(head, delimiter):
                names = [cell.strip() for cell in cells or []]
                hits = len(wanted.intersection(map(fold, names)))
                score = (hits, sum(map(bool, names)))
                # A later row must beat an earlier one by its names, unless the earlier is a title of one cell.
                same_cut = delimiter == self.delimiter and best[1] > 1
                if hits > best[0] or (score > best and not same_cut and (number <= self.header_line or best[1] <= 1)):
                    best, self.delimiter, self.header_line, self.columns = score, delimiter, number, names

    def rows(self, columns: Iterable[str | None]) -> Iterator[Row]:
        positions = {column: self.columns.index(column) for column in columns if column}
        width = max((position + 1 for position, name in enumerate(self.columns) if name), default=0)
        width = len(self.columns) if self.columns[width:] else width
        for number, cells in split_rows(read_lines(self.file), self.delimiter):
            if number <= self.header_line:
                continue
            if cells is None:
                yield Row(number, {}, TOO_LARGE)
            elif any(cell.strip() for cell in cells[width:]):
                detail = f"it has {len(cells)} cells and the header {width}; quote a cell that holds {self.delimiter!r}"
                yield Row(number, {}, ("malformed row", detail))
            elif "".join(cells).strip() and not self._is_header(cells):
                yield Row(number, {column: cells[at] for column, at in positions.items() if at < len(cells)})

    def _is_header(self, cells: list[str]) -> bool:
        """Files that were joined end to end repeat it."""
        same = (cell.strip("\ufeff ") == name for cell, name in zip(cells, self.columns, strict=False))
        return len(cells) == len(self.columns) > 1 and all(same)


class JsonTable(TableFile):
    """JSON Lines, or one JSON list of objects. Numbers are kept as written."""

    def __init__(self, file: Location) -> None:
        super().__init__(file)
        keys = dict.fromkeys(key for row in self._objects() for key in row.cells)
        self.columns = list({fold(key): key for key in reversed(keys)}.values())[::-1]
        first = {fold(column): column for column in self.columns}
        self.column_of = {key: first[fold(key)] for key in keys}

    def rows(self, columns: Iterable[str | None]) -> Iterator[Row]:
        wanted = set(columns)
        for row in self._objects():
            cells = ((self.column_of[key], value) for key, value in row.cells.items())
            yield row._replace(cells={column: value for column, value in cells if column in wanted})

    def _objects(self) -> Iterator[Row]:
        with open_unpacked(self.file) as stream:
            is_list = re.match(rb"(\xef\xbb\xbf)?\s*\[\s*\{", stream.read(4096))
        for number, item in enumerate(self._list() if is_list else self._lines(), 1):
            if isinstance(item, Row):
                yield item
            elif not isinstance(item, dict):
                yield Row(number, {}, ("malformed row", "it is not a JSON object"))
            elif item:
                yield Row(number, item)

    def _lines(self) -> Iterator[object]:
        """Each line's value, or a Row with its fault."""
        for number, line in enumerate(read_lines(self.file), 1):
            try:
                yield (
                    Row(number, {}, TOO_LARGE) if line is None else parse_json(line.strip("\ufeff \t\n") or "{}", JSON)
                )
            except ValueError as error:
                yield Row(number, {}, ("malformed row", f"it is not JSON ({error})"))

    def _list(self) -> list:
        with open_unpacked(self.file) as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UserError(f"{self.file} is one JSON list of over {MAX_FILE_BYTES:,} bytes. Save it as JSON Lines.")
        try:
            return parse_json(data.decode("utf-8-sig"), JSON)
        except ValueError as error:
            raise UserError(f"{self.file} is not a JSON list in UTF-8 ({error}). Mend it.") from None


class ParquetTable(TableFile):
    """Rows are numbered from 0. A column of embedded images gives only their paths: the bytes are for the workers."""

    def __init__(self, file: Location) -> None:
        super().__init__(file)
        with open_parquet(file) as parquet:
            self.schema = parquet.schema_arrow
            self.group_sizes = [parquet.metadata.row_group(n).num_rows for n in range(parquet.num_row_groups)]
        self.columns = self.schema.names

    def embeds_images(self, column: str) -> bool:
        kind = self.schema.field(column).type
        if pa.types.is_struct(kind):
            return "bytes" in kind.names
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    def class_names(self, column: str) -> list[str] | None:
        """The names that Hugging Face gives the integers of this column."""
        try:
            described = parse_json((self.schema.metadata or {}).get(b"huggingface", b"{}").decode())
            feature = described.get("info", {}).get("features", {}).get(column, {})
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return [as_text(name) for name in feature.get("names") or []] or None
        except (ValueError, AttributeError, LookupError, TypeError) as error:
            raise UserError(f"{self.file} has unusable Hugging Face metadata ({error}). Write it again.") from None

    def rows(self, columns: Iterable[str | None]) -> Iterator[Row]:
        leaves = []
        for column in filter(None, dict.fromkeys(columns)):
            kind = self.schema.field(column).type
            if pa.types.is_struct(kind) and "path" in kind.names:
                leaves.append(f"{column}.path")
            elif not self.embeds_images(column):
                leaves.append(column)
        with open_parquet(self.file) as parquet:
            batches = parquet.iter_batches(1024, columns=leaves, use_threads=False)
            for number, cells in enumerate(cells for batch in batches for cells in batch.to_pylist()):
                paths = {
                    name: cell["path"] for name, cell in cells.items() if isinstance(cell, dict) and "path" in cell
                }
                yield Row(number, cells | paths)
