"""One table's rows as records."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, islice
from types import NoneType

from infra.cluster.spill import Spill, Spilled
from infra.storage import Location
from pipeline.formats.base64_text import is_base64
from pipeline.formats.limits import BadImage
from pipeline.formats.markup import plain_text
from pipeline.formats.record import Cell, Document, ImageRef, Record, Rejection
from pipeline.formats.sentences import read_prose
from pipeline.formats.tables import NotText, ParquetTable, Row, TableFile, as_text, whole_number
from pipeline.sharding.splits import SPELLINGS, split_named
from pipeline.sources.class_names import numbered_classes
from pipeline.sources.finder import ImageFinder
from pipeline.sources.kept_columns import KeptColumns
from pipeline.sources.table.columns import Roles, other_columns
from pipeline.sources.table.labels import BadLabel, LabelReader, written
from pipeline.sources.table.values import composed, paths_in, texts_in

ROWS_TO_FIND_SPLITS = 200
BASE64_ROWS_AT_ONCE = 64

Labels = tuple[list[str] | None, list[str] | None]


class RowReader:
    """Makes a record of each row of a table.

    Args:
        table: The table.
        roles: Its columns, by what they hold.
        name: What its rows are called in ids and messages, before their numbers.
        root: The folder from which the names of its images start.
        as_report: Whether the text columns are the sections of one report.
        most: The number of rows to read, or None for all.
        kept: The columns that each record carries.

    Attributes:
        classes: The names of the classes that the table's schema numbers, by id.
        html: The text columns that may hold HTML.
    """

    def __init__(
        self,
        table: TableFile,
        roles: Roles,
        name: str,
        root: Location,
        as_report: bool,
        most: int | None,
        kept: KeptColumns,
    ) -> None:
        self.table, self.roles, self.name, self.root = table, roles, name, root
        self.as_report, self.most, self.kept = as_report, most, kept
        self.classes: dict[str, list[str]] = {}
        self.html: set[str] = set()
        self.label_ids: dict[str, list[str] | None] = dict.fromkeys(roles["label"])
        self._read_labels: dict[tuple, Labels] = {}
        self.embedded: set[str] = set()
        self.embedded_lists: set[str] = set()
        self.group_starts = [0]
        if isinstance(table, ParquetTable):
            self.group_starts = list(accumulate(table.group_sizes, initial=0))
            self.embedded = set(filter(table.embeds_images, roles["image"]))
            self.embedded_lists = set(filter(table.holds_lists, self.embedded))
            for column in roles["label"]:
                classes = numbered_classes(table.class_names(column) or [])
                self.classes |= classes
                self.label_ids[column] = list(classes) or None

    def cut(self, spill: Spill, size: int) -> list[tuple[Spilled, int]]:
        """Read the table once, and spill it in pieces of `size` rows. Returns at least one, each with its length."""
        rows = self._rows([column for columns in self.roles.values() for column in columns])
        rows = self._without_base64(rows, spill)
        plain = map(tuple, map(self._without_bytes, rows) if self.embedded_lists else rows)  # which pickle faster
        pieces: list[tuple[Spilled, int]] = []
        while (piece := list(islice(plain, size))) or not pieces:
            pieces.append((spill.put(piece), len(piece)))
            piece.clear()
        return pieces

    def survey(self, piece: Spilled) -> tuple[list[str], dict[str, Counter[str]]]:
        """A first look at a piece: the paths that it names, and how often each label column has each value."""
        paths: list[str] = []
        files = [column for column in self.roles["image"] if column not in self.embedded]
        counts: dict[str, Counter[str]] = {column: Counter() for column, ids in self.label_ids.items() if not ids}
        for _, cells, fault, _ in piece.load() if files or counts else ():
            for column in counts if not fault else ():
                counts[column][written(cells.get(column))] += 1
            try:
                for column in files:
                    paths += [] if isinstance(cells.get(column), tuple) else paths_in(cells.get(column))
            except NotText:
                continue
        return paths, counts

    def unused_splits(self) -> list[str]:
        """A line for the user on each column that is not used, and whose first rows all name splits."""
        others = [] if self.roles["split"] else other_columns(self.table, self.roles)
        found: dict[str, set[str | None]] = {}
        for row in islice(self._rows(others), ROWS_TO_FIND_SPLITS) if others else ():
            for column, cell in row.cells.items():
                if cell and not row.split:
                    found.setdefault(column, set()).add(split_named(cell) if isinstance(cell, str) else None)
        columns = [column for column, splits in found.items() if None not in splits]
        return [f"The column {column!r}, which names splits: --split_column takes it." for column in columns]

    def records(
        self, piece: Spilled, finder: ImageFinder, labels: LabelReader, split: str | None, named: set[str]
    ) -> Iterator[Record | Rejection]:
        """A record or a rejection for each row of a piece. `split` is that of the rows that tell none.

        The URIs of the images that the rows name are added to `named`.
        """
        self._read_labels = {}
        for row in map(Row._make, piece.load()):
            where = f"{self.name}:{row.number}"
            if row.fault:
                yield Rejection(where, *row.fault)
                continue
            try:
                images = [image for column in self.roles["image"] for image in self._images(row, column, finder)]
                named.update(getattr(image.part, "otherwise", None) or image.uri for image in images)
                yield self._record(row, images, labels, row.split or split)
            except BadImage as fault:
                yield Rejection(where, fault.reason, fault.detail)
            except BadLabel as fault:
                yield Rejection(where, "malformed row", str(fault))
            except NotText as fault:
                yield Rejection(where, "cell holds an object", f"{fault}; choose another column, or '' for none")

    def _rows(self, columns: list[str]) -> Iterator[Row]:
        return islice(self.table.rows(columns), self.most)

    def _without_base64(self, rows: Iterator[Row], spill: Spill) -> Iterator[Row]:
        """A cell of base64 becomes a tuple of its spilled images, so that no task holds all of a piece's."""
        while some := list(islice(rows, BASE64_ROWS_AT_ONCE)):
            cells = ((row, column, row.cells.get(column)) for row in some for column in self.roles["image"])
            lists = ((row, column, cell if isinstance(cell, list) else [cell]) for row, column, cell in cells if cell)
            if found := [(row, column, texts) for row, column, texts in lists if all(map(is_base64, texts))]:
                spilled = iter(spill.scatter(dict(enumerate(text for *_, texts in found for text in texts))).values())
                for row, column, texts in found:
                    row.cells[column] = tuple(islice(spilled, len(texts)))
            yield from some

    def _without_bytes(self, row: Row) -> Row:
        """Of a list of embedded images, only the length and the paths are needed."""
        for column in self.embedded_lists:
            cells = row.cells.get(column) or []
            row.cells[column] = [{"path": cell.get("path")} if isinstance(cell, dict) else None for cell in cells]
        return row

    def _record(self, row: Row, images: list[ImageRef], labels: LabelReader, split: str | None) -> Record | Rejection:
        sample_id = whole_number(self._text(row, "id")) or (images[0].name if images else f"{self.name}:{row.number}")
        if word := self._text(row, "split"):
            split = split_named(word)
            if split is None:
                return Rejection(sample_id, "unknown split", f"row {row.number} names none of {', '.join(SPELLINGS)}")
        record = Record(sample_id, images, group=whole_number(composed(self._text(row, "group"))) or None, split=split)
        texts = [
            plain_text(text) if column in self.html else text
            for column in self.roles["text"]
            for text in texts_in(row.cells.get(column))
        ]
        if not self.as_report:
            record.texts = texts
        elif any(texts):
            record.document = Document(read_prose, text="\n\n".join(texts))
        record.classes, record.uncertain = self._labels(row, labels)
        return self.kept.fill(record, row) if self.kept.columns else record

    def _labels(self, row: Row, labels: LabelReader) -> Labels:
        """Few combinations of label cells are told apart, so each is read once."""
        cells = tuple(map(row.cells.get, self.label_ids))
        if not set(map(type, cells)) <= {str, int, NoneType}:
            return labels.read(row, self.label_ids)
        if cells not in self._read_labels:
            self._read_labels[cells] = labels.read(row, self.label_ids)
        classes, uncertain = self._read_labels[cells]
        return None if classes is None else classes.copy(), None if uncertain is None else uncertain.copy()

    def _text(self, row: Row, role: str) -> str:
        return row.text(self.roles[role][0]) if self.roles[role] else ""

    def _images(self, row: Row, column: str, finder: ImageFinder) -> list[ImageRef]:
        value = row.cells.get(column)
        if isinstance(value, tuple):
            uri = self.table.file.uri
            return [ImageRef(self._name_in(row, item), uri, part=part) for item, part in enumerate(value)]
        if column not in self.embedded:
            return [self._named_from_root(finder.find(path)) for path in paths_in(value) if path]
        group = bisect_right(self.group_starts, row.number) - 1
        images, place = [], (group, row.number - self.group_starts[group])
        for item, cell in enumerate(value or []) if column in self.embedded_lists else [(None, value)]:
            path, otherwise = as_text(cell.get("path") if isinstance(cell, dict) else None), None
            with suppress(BadImage):  # the path only matters if the cell turns out to hold no bytes
                otherwise = finder.find(path).uri
            name = path or self._name_in(row, item)
            images.append(ImageRef(name, self.table.file.uri, part=Cell(column, *place, otherwise, item)))
        return images

    def _name_in(self, row: Row, item: int | None) -> str:
        """The name of an image that a row holds itself. `item` is its place in a list."""
        return f"{self.name}:{row.number}.{item}" if item else f"{self.name}:{row.number}"

    def _named_from_root(self, image: ImageRef) -> ImageRef:
        top = f"{self.root.uri}/"
        name = image.uri.removeprefix(top) if image.uri.startswith(top) else image.name
        return image if name == image.name else image._replace(name=name)
