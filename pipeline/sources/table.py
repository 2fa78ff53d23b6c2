"""Any table that names or embeds images."""

import ast
import hashlib
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from typing import Annotated, Any

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.fetch import fetch
from pipeline.formats.limits import MAX_TEXT_CHARACTERS, BadImage
from pipeline.formats.record import Cell, Contents, ImageRef, Record, Rejection
from pipeline.formats.tables import ParquetTable, Row, TableFile, as_text, open_table
from pipeline.sharding.splits import SPELLINGS, most_held_out, split_named
from pipeline.sources.base import PathOption, Source
from pipeline.sources.files import image_at, list_files, matching, not_found, split_of_file

# In order of preference. An id column is never guessed: a row number would cut one image into several samples.
USUAL_NAMES = {
    "image": ["image", "images", "image_path", "img_path", "filepath", "filename", "image_name", "img", "path", "file"],
    "text": ["caption", "captions", "text", "texts", "report", "clinical_notes", "description", "title", "sentence"],
    "label": ["label", "labels", "class", "classes", "category", "finding", "finding_labels", "diagnosis"],
    "group": ["patient_id", "patient", "subject_id", "group", "group_id"],
    "split": ["split"],
    "id": [],
}


@dataclass
class Table(Source):
    """A CSV, TSV, JSON Lines or Parquet file, or a folder of them. The usual column names are found unasked.

    Args:
        images: The folder that image paths start from. Default: the table's.
        image_column: An image's path or URI, a list of them, or Parquet's embedded bytes.
        text_column: A text, or a list of texts; '' for none.
        label_column: A label, or several; '' for none.
        group_column: The patient, or whatever must stay in one split; '' for none.
        split_column: train, val or test; '' for none.
        id_column: Rows with the same id become one sample. Default: the image.
        label_separators: The characters that separate the labels in a cell; '' for none.
        ignore_labels: Labels that mean nothing, such as todo.
    """

    images: PathOption = None
    image_column: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    split_column: str | None = None
    id_column: str | None = None
    label_separators: str = "|;,"
    ignore_labels: Annotated[list[str] | None, "LABEL"] = None

    def read(self, origin: Location) -> Contents:
        if origin.is_file():
            return self.read_files({origin: None}, origin.parent)
        names = list_files(origin)
        tables = matching(names, r".*\.parquet") or matching(names, r".*\.(csv|tsv|jsonl|ndjson)(\.gz)?")
        if not tables:
            raise not_found("CSV, TSV, JSON Lines or Parquet file", origin, "Give the table as INPUT.")
        return self.read_files({origin / name: split_of_file(name) for name in sorted(tables)}, origin)

    def read_files(self, splits: dict[Location, str | None], root: Location) -> Contents:
        """Read tables below `root`, each with the split that its name tells."""
        given = {role: getattr(self, f"{role}_column") for role in USUAL_NAMES}
        expected = [*filter(None, given.values()), *(name for names in USUAL_NAMES.values() for name in names)]
        rows: list[Record | Rejection] = []
        classes: dict[str, list[str]] = {}
        notes: dict[str, None] = {}
        for file, split in splits.items():
            reader = _RowReader(self, open_table(file, expected), given, root, split)
            rows += reader.records()
            classes |= {name: [name.replace("_", " ")] for name in reader.without_ignored(reader.class_names or [])}
            used = ", ".join(f"{role} from {column!r}" for role, column in reader.columns.items() if column)
            notes[f"Columns: {used}."] = None
            if not reader.columns["text"] and not reader.columns["label"]:
                found = ", ".join(filter(None, reader.table.columns))
                notes[f"No text or label column among: {found}. Name one with --text_column or --label_column."] = None
        if not self.id_column:
            _name_embedded([row for row in rows if isinstance(row, Record) and row.images and row.images[0].part])
        return Contents(_merge(rows), classes, notes=list(notes))


class _RowReader:
    """One table's rows as records, one for each row."""

    def __init__(self, source: Table, table: TableFile, given: dict, root: Location, split: str | None) -> None:
        self.table, self.split = table, split
        self.name = table.file.uri.removeprefix(f"{root.uri}/")
        self.root, self.folder = source.images or root, source.images or table.file.parent
        self.ignored = {_composed(label.strip()).casefold() for label in source.ignore_labels or []}
        self.separators = source.label_separators
        self.columns: dict[str, Any] = {role: self._find(role, given[role]) for role in USUAL_NAMES}
        self.class_names = None
        self.cells: Iterator[tuple[int, int] | None] = repeat(None)
        if isinstance(table, ParquetTable):
            self.class_names = table.class_names(self.columns["label"])
            if table.embeds_images(self.columns["image"]):
                self.cells = ((group, row) for group, size in enumerate(table.group_sizes) for row in range(size))

    def _find(self, role: str, given: str | None) -> str | None:
        cure = f"Name the right one with --{role}_column."
        if given:
            return self.table.require(given, cure=cure)
        if role == "image":
            return self.table.require(*USUAL_NAMES[role], cure=cure)
        return None if given == "" else self.table.find(*USUAL_NAMES[role])

    def records(self) -> Iterator[Record | Rejection]:
        for row, cell in zip(self.table.rows(self.columns.values()), self.cells, strict=False):
            where = f"{self.name}:{row.number}"
            try:
                yield Rejection(where, *row.fault) if row.fault else self._record(row, cell, where)
            except BadImage as fault:
                yield Rejection(where, fault.reason, fault.detail)

    def without_ignored(self, labels: list[str]) -> list[str]:
        return [label for label in labels if label and label.casefold() not in self.ignored]

    def _record(self, row: Row, cell: tuple[int, int] | None, where: str) -> Record | Rejection:
        paths = [path for path in _items(row.cells.get(self.columns["image"])) if path]
        if cell:
            otherwise = None
            with suppress(IndexError, BadImage):  # the path only matters if the cell turns out to hold no bytes
                otherwise = self._image(paths[0]).uri
            part = Cell(self.columns["image"], *cell, otherwise)
            images = [ImageRef(paths[0] if paths else where, self.table.file.uri, part=part)]
        else:
            images = [self._image(path) for path in paths]
        sample_id = row.text(self.columns["id"]) or (images[0].name if images else where)

        split = self.split
        if word := row.text(self.columns["split"]):
            split = split_named(word)
            if split is None:
                return Rejection(sample_id, "unknown split", f"{word!r} is none of {', '.join(SPELLINGS)}")
        texts = _items(row.cells.get(self.columns["text"]))
        group = _composed(row.text(self.columns["group"])) or None
        return Record(sample_id, images, texts, classes=self._classes(row), group=group, split=split)

    def _image(self, path: str) -> ImageRef:
        image = image_at(self.folder, path)
        inside = image.uri.startswith(f"{self.root.uri}/")
        return image._replace(name=image.uri.removeprefix(f"{self.root.uri}/")) if inside else image

    def _classes(self, row: Row) -> list[str] | None:
        value = row.cells.get(self.columns["label"])
        listed = _as_list(value)
        if listed == []:
            return []
        labels = [_composed(as_text(label)) for label in listed or [value]]
        if self.class_names:
            numbers = [int(label) for label in labels if label.isdigit()]  # -1 means unlabelled
            if any(number >= len(self.class_names) for number in numbers):
                raise UserError(f"{self.table.file}, row {row.number}: the label {value} has no name in the schema.")
            labels = [self.class_names[number] for number in numbers]
        elif listed is None and self.separators:
            labels = [label.strip() for label in re.split(f"[{re.escape(self.separators)}]", labels[0])]
        return self.without_ignored(labels) or None


def _composed(name: str) -> str:
    """An accent is typed as part of its letter or after it, and that must not make two classes or two patients."""
    return unicodedata.normalize("NFC", name)


def _as_list(value: object) -> list | None:
    """A cell that is a list, or a list of strings or numbers as JSON or pandas writes one."""
    if isinstance(value, list):
        return value
    text = value.strip() if isinstance(value, str) else ""
    if not (text.startswith("[") and text.endswith("]")) or len(text) > MAX_TEXT_CHARACTERS:
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                items = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(items, list) and all(isinstance(item, str | int | float) for item in items):
            return items
    return None


def _items(value: object) -> list[str]:
    listed = _as_list(value)
    if listed is None or (isinstance(value, str) and not all(isinstance(item, str) for item in listed)):
        listed = [value]  # a caption such as "[1]" is no list
    return [as_text(item.get("path") if isinstance(item, dict) and "path" in item else item) for item in listed]


def _name_embedded(records: list[Record]) -> None:
    """Embedded images often share a path without being the same. Where they do, their bytes decide."""
    counts = Counter(record.id for record in records)
    doubtful = {record.images[0]: record for record in records if counts[record.id] > 1}
    digests = {
        image: hashlib.sha256(data if isinstance(data, bytes) else b"").digest() for image, data in fetch(doubtful)
    }
    variants: dict[str, dict[bytes, ImageRef]] = {}
    for image, record in doubtful.items():
        seen = variants.setdefault(record.id, {})
        record.images = [seen.setdefault(digests[image], image)]
        if digests[image] != next(iter(seen)):
            record.id += f"#{digests[image].hex()[:12]}"


def _merge(rows: list[Record | Rejection]) -> Iterator[Record | Rejection]:
    """Make one sample of the rows with the same id."""
    samples: dict[str, list[Record]] = {}
    for row in rows:
        if isinstance(row, Rejection):
            yield row
        else:
            samples.setdefault(row.id, []).append(row)
    rows.clear()
    for sample_id in list(samples):
        parts = samples.pop(sample_id)
        yield parts[0] if len(parts) == 1 else _join(parts)


def _join(parts: list[Record]) -> Record | Rejection:
    sample = Record(parts[0].id, list(dict.fromkeys(image for part in parts for image in part.images)))
    sample.texts = [text for part in parts for text in part.texts]
    if len(sample.images) > 1:
        sample.texts = list(dict.fromkeys(sample.texts))  # a study's report stands beside each of its images
    if any(part.classes is not None for part in parts):
        sample.classes = [name for part in parts for name in part.classes or []]
    groups = list(dict.fromkeys(part.group for part in parts if part.group))
    if len(groups) > 1:
        return Rejection(sample.id, "in two groups", f"its rows name the groups {groups[0]!r} and {groups[1]!r}")
    sample.group = groups[0] if groups else None
    for part in parts:
        sample.split = most_held_out(sample.split or "train", part.split or "train")
    return sample
