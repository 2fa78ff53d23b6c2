"""Tables in JSON Lines, or in one JSON document."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from infra.errors import UserError
from infra.nesting import parse_json
from infra.storage import Location
from pipeline.formats.delimited import is_id
from pipeline.formats.limits import MAX_ROW_BYTES
from pipeline.formats.tables.base import TOO_LARGE, Row, TableFile
from pipeline.formats.tables.cells import fold
from pipeline.formats.text import first_lines, read_json, read_lines
from pipeline.sharding.splits import split_named

NUMBERS_AS_WRITTEN: dict[str, Any] = {"parse_int": str, "parse_float": str, "parse_constant": lambda _: None}


def has_json_lines_name(file: Location) -> bool:
    return bool(re.search(r"\.(jsonl|ndjson)(\.gz)?$", file.name))


class JsonTable(TableFile):
    """JSON objects: one a line, or in a document of any shape that `_document_rows` knows.

    Numbers are kept as written. Keys that differ only in letter case or punctuation are one column.
    """

    def __init__(self, file: Location, encoding: str, is_list: bool) -> None:
        super().__init__(file)
        self.encoding = encoding
        self.document: list[Row] | None = None
        if is_list or not (has_json_lines_name(file) or self._has_several_objects()):
            self.document = self._document_rows(read_json(file, encoding, **NUMBERS_AS_WRITTEN))
        self.streams = self.document is None
        first: dict[str, str] = {}
        keys = dict.fromkeys(key for row in self._objects() for key in row.cells)
        self.column_of = {key: first.setdefault(fold(key), key) for key in keys}
        self.columns = list(first.values())

    def rows(self, columns: Iterable[str | None]) -> Iterator[Row]:
        wanted = set(columns)
        for row in self._objects():
            cells = ((self.column_of[key], value) for key, value in row.cells.items())
            yield row._replace(cells={column: value for column, value in cells if column in wanted})

    def _objects(self) -> Iterator[Row]:
        rows = self._line_rows() if self.document is None else self.document
        return (row for row in rows if row.cells or row.fault)

    def _has_several_objects(self) -> bool:
        lines = [line.strip() for line in first_lines(self.file, self.encoding, 4, MAX_ROW_BYTES) if line.strip()]
        return len(lines) > 1 and (lines[0].endswith("}") or (lines[1].startswith("{") and lines[1].endswith("}")))

    def _line_rows(self) -> Iterator[Row]:
        for number, line in enumerate(read_lines(self.file, self.encoding), 1):
            if line is None:
                yield Row(number, {}, TOO_LARGE)
                continue
            try:
                yield _row(number, parse_json(line.strip("\ufeff \t\n") or "{}", **NUMBERS_AS_WRITTEN))
            except ValueError as error:
                yield Row(number, {}, ("malformed row", f"it is not JSON ({error})"))

    def _document_rows(self, document: Any) -> list[Row]:
        """The rows of a list of objects, of such lists under the names of splits, or of one under any other key."""
        parts = {"": document} if isinstance(document, list) else _lists_of_objects(document)
        if {"images", "annotations"} <= set(parts) or "sentences" in next(iter(parts.get("images", [])), {}):
            raise UserError(f"{self.file} is in COCO's or Karpathy's layout. Read it with the source `coco`.")
        if by_split := [key for key in parts if split_named(key)]:
            left = [key for key in parts if key not in by_split]
            self.unused = [
                f"{len(parts[key]):,} rows under {key!r} in {self.file.name}: it is no split." for key in left
            ]
            parts = {key: parts[key] for key in by_split}
        elif len(parts) > 1:
            raise UserError(f"{self.file} holds several tables ({', '.join(parts)[:200]}). Save each by itself.")
        parts = parts or {"": _rows_of_mapping(document)}
        items = chain.from_iterable(((item, split_named(key)) for item in part) for key, part in parts.items())
        return [_row(number, item, split) for number, (item, split) in enumerate(items, 1)]


def _row(number: int, item: object, split: str | None = None) -> Row:
    if not isinstance(item, dict):
        return Row(number, {}, ("malformed row", "it is not a JSON object"))
    return Row(number, item, split=split)


def _lists_of_objects(document: dict) -> dict[str, list]:
    """The values that are tables. A split's may also be a mapping from each image to its row."""
    if document and all(re.search(r"\.\w{2,5}$", key) for key in document):
        return {}  # the keys are files' names
    mappings = {key: value for key, value in document.items() if split_named(key) and isinstance(value, dict)}
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    tables = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    return tables | {key: _rows_of_mapping(value) for key, value in mappings.items()}


def _rows_of_mapping(mapping: dict) -> list[dict]:
    """The rows of an object whose keys are columns, as pandas writes it, or whose keys are images.

    In the second, the key is the column `key`, and a value that is no object is the column `value`.
    """
    values = list(mapping.values())
    has_id_keys = all(is_id(key) for key in mapping)
    if not has_id_keys and all(isinstance(value, list) for value in values) and len(set(map(len, values))) == 1:
        return [dict(zip(mapping, cells, strict=True)) for cells in zip(*values, strict=True)]
    if not has_id_keys and all(isinstance(value, dict) and all(map(str.isdigit, value)) for value in values):
        rows: dict[str, dict] = {}
        for column, cells in mapping.items():
            for index, cell in cells.items():
                rows.setdefault(index, {})[column] = cell
        return list(rows.values())
    if has_id_keys or all(isinstance(value, dict) for value in values):
        return [
            {"key": key} | (value if isinstance(value, dict) else {"value": value}) for key, value in mapping.items()
        ]
    return [mapping]  # a table of one row
