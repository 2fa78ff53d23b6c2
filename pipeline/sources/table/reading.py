"""Read the tables of one data set into samples."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from infra.errors import Failure
from infra.storage import Location
from pipeline.formats.record import Contents, Record, Rejection
from pipeline.formats.tables import TableFile, open_table
from pipeline.sources.class_names import own_name
from pipeline.sources.finder import ImageFinder
from pipeline.sources.kept_columns import KeptColumns, require_kept
from pipeline.sources.table import columns
from pipeline.sources.table.labels import LabelReader
from pipeline.sources.table.merge import merge, name_embedded
from pipeline.sources.table.rows import RowReader
from pipeline.sources.unused import unused_files

if TYPE_CHECKING:
    from pipeline.sources.table import Table


class TableReading:
    """The tables of one data set, while they are read.

    Args:
        source: The user's options.
        root: The folder that holds the tables.
        most: The number of rows to read of each, or None for all.
    """

    def __init__(self, source: "Table", root: Location, most: int | None = None) -> None:
        self.source, self.root, self.most = source, root, most
        given = {role: getattr(source, f"{role}_column") for role in columns.USUAL_NAMES}
        self.given = {role: _as_names(names) for role, names in given.items()}
        self.rows: list[Record | Rejection] = []
        self.tables: list[TableFile] = []
        self.used: set[str] = set()
        self.finders: dict[Location, ImageFinder] = {}
        self.found = Contents([])

    def add(self, name: str, split: str | None) -> int:
        """Read the table of this relative name, and return its number of rows. `split` is for rows that tell none."""
        source, file = self.source, self.root / name
        expected, numbers = columns.expected_names(self.given), columns.numbers_given(self.given)
        table = open_table(file, expected, source.encoding, numbers=numbers, sheet=source.sheet)
        roles = columns.choose_columns(table, self.given)
        kept = KeptColumns(table, source.keep_columns)
        roles["extra"] = kept.columns
        self.tables.append(table)
        as_report = columns.is_report(roles["text"], were_given=bool(self.given["text"]))
        reader = RowReader(table, roles, name, source.images or self.root, as_report, self.most, kept)
        labels = LabelReader(source.label_separators, source.ignore_labels or [])

        paths, label_counts = reader.survey()
        notes = columns.describe(table, roles)
        notes += ["The texts are the sentences of one report."] * as_report
        notes += labels.survey(label_counts)
        finder = self._finder(source.images or file.parent)
        if not finder.locate(paths) and paths and not source.images and self._finder(self.root).locate(paths):
            finder = self._finder(self.root)

        rows = list(reader.records(finder, labels, split))
        self.rows += rows
        self.used.update(image.uri for row in rows if isinstance(row, Record) for image in row.images)
        classes = reader.classes | {class_id: own_name(class_id) for class_id in labels.findings.values()}
        self.found.classes |= {class_id: names for class_id, names in classes.items() if labels.keeps(class_id)}
        self.found.written_groups |= reader.spellings
        self.found.notes = [*self.found.notes, *notes]
        unused_splits = [] if split or source.split_lists or source.split_column == "" else reader.unused_splits()
        self.found.unused = [*self.found.unused, *table.unused, *unused_splits]
        return len(rows)

    def contents(self) -> Contents:
        """The samples of all the tables."""
        require_kept(self.tables, self.source.keep_columns)
        if not self.source.id_column:
            name_embedded([row for row in self.rows if isinstance(row, Record) and row.images and row.images[0].part])
        notes = list(dict.fromkeys(self.found.notes))
        if searched := {path: name for finder in self.finders.values() for path, name in finder.searched.items()}:
            path, name = next(iter(searched.items()))
            notes.append(f"{len(searched):,} images were found by name or id, such as {name} for {path}.")
        unused = list(dict.fromkeys(self.found.unused))
        return replace(self.found, records=merge(self.rows), notes=notes, unused=unused)

    def unused_files(self, read: set[str], cures: Mapping[str, str | None]) -> list[str]:
        """Lines for the user on the files beside the tables and the images, other than those at the URIs `read`."""
        uris = {f"{folder.uri}/{name}" for folder, finder in self.finders.items() for name in finder.seen()}
        uris.update(f"{self.root.uri}/{name}" for name in self._beside_tables())
        top = f"{self.root.uri}/"
        used = {uri.removeprefix(top) for uri in self.used | read}
        return unused_files(sorted(uri.removeprefix(top) for uri in uris), used, cures)

    def _beside_tables(self) -> Iterable[str]:
        try:
            return self.root.files(recursive=False)
        except (Failure, UnicodeDecodeError):  # a folder that may be read but not listed
            return []

    def _finder(self, folder: Location) -> ImageFinder:
        return self.finders.setdefault(folder, ImageFinder(folder))


def _as_names(given: str | list[str] | None) -> list[str] | None:
    """The columns that an option names: None if it is not set, and none for ''."""
    if given is None:
        return None
    return [str(name) for name in (given if isinstance(given, list) else [given]) if name != ""]
