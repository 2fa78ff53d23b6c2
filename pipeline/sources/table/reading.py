"""Read the tables of one data set into samples."""

import posixpath
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.record import Contents, Record, Rejection
from pipeline.formats.tables import open_table
from pipeline.sources.class_names import own_name
from pipeline.sources.files import split_of_file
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
    """Reads the tables of one data set.

    Args:
        source: The user's options.
        root: The folder that holds the tables.
        most: The number of rows to read of each, or None for all.

    Attributes:
        counts: The number of rows that were read of each table.
    """

    def __init__(self, source: "Table", root: Location, most: int | None = None) -> None:
        self.source, self.root, self.most = source, root, most
        self.given = {role: _as_names(getattr(source, f"{role}_column")) for role in columns.USUAL_NAMES}
        self.counts: list[int] = []
        self.used: set[str] = set()
        self.finders: dict[Location, ImageFinder] = {}

    def read(self, tables: Mapping[str, str | None]) -> Contents:
        """The samples of the tables of these relative names. Each has the split of its rows that tell none."""
        source = self.source
        readers = [self._open(name) for name in tables]
        require_kept([reader.table for reader in readers], source.keep_columns)

        # What a label column means is decided once, so that it cannot differ between train.csv and test.csv.
        labels = LabelReader(source.label_separators, source.ignore_labels or [], len(self.given["label"] or []) > 1)
        finders = [self._locate(reader.survey(labels), reader.name) for reader in readers]
        notes = [note for reader in readers for note in columns.describe(reader.table, reader.roles)]
        notes += ["The texts are the sentences of one report."] * any(reader.as_report for reader in readers)
        notes += [*labels.decide(), *self._describe_search()]

        rows: list[Record | Rejection] = []
        unused: list[str] = []
        for reader, finder, split in zip(readers, finders, tables.values(), strict=True):
            own = list(reader.records(finder, labels, split))
            rows += own
            self.counts.append(len(own))
            has_splits = split or source.split_lists or source.split_column == ""
            unused += [*reader.table.unused, *([] if has_splits else reader.unused_splits())]
        records = [row for row in rows if isinstance(row, Record)]
        self.used.update(image.uri for record in records for image in record.images)
        if not source.id_column:
            name_embedded([record for record in records if record.images and record.images[0].part])

        classes = {class_id: names for reader in readers for class_id, names in reader.classes.items()}
        classes |= {class_id: own_name(class_id) for class_id in labels.findings.values()}
        return Contents(
            merge(rows),
            {class_id: names for class_id, names in classes.items() if labels.keeps(class_id)},
            notes=list(dict.fromkeys(notes)),
            unused=list(dict.fromkeys(unused)),
            written_groups={group: text for reader in readers for group, text in reader.spellings.items()},
        )

    def unused_files(self, read: set[str], cures: Mapping[str, str | None]) -> list[str]:
        """Lines for the user on the files beside the tables and the images, other than those at the URIs `read`."""
        uris = {f"{folder.uri}/{name}" for folder, finder in self.finders.items() for name in finder.seen()}
        uris.update(f"{self.root.uri}/{name}" for name in self._beside_tables())
        top = f"{self.root.uri}/"
        used = {uri.removeprefix(top) for uri in self.used | read}
        return unused_files(sorted(uri.removeprefix(top) for uri in uris), used, cures)

    def _open(self, name: str) -> RowReader:
        source = self.source
        expected, numbers = columns.expected_names(self.given), columns.numbers_given(self.given)
        table = open_table(self.root / name, expected, source.encoding, numbers=numbers, sheet=source.sheet)
        kept = KeptColumns(table, source.keep_columns)
        roles = columns.choose_columns(table, self.given) | {"extra": kept.columns}
        as_report = columns.is_report(roles["text"], were_given=bool(self.given["text"]))
        return RowReader(table, roles, name, source.images or self.root, as_report, self.most, kept)

    def _describe_search(self) -> list[str]:
        searched = [pair for finder in self.finders.values() for pair in finder.searched.items()]
        return [f"Found by name or id: {len(searched):,}, such as {name} for {path}." for path, name in searched[:1]]

    def _beside_tables(self) -> Iterable[str]:
        try:
            return self.root.files(recursive=False)
        except (UserError, UnicodeDecodeError):  # a folder that may be read but not listed
            return []

    def _locate(self, paths: set[str], table: str) -> ImageFinder:
        """The finder that has looked for a table's images: below --images, the table's folder, or else the root."""
        own = self._finder(self.source.images or (self.root / table).parent)
        # The 1.jpg of train/metadata.csv is not test/1.jpg.
        if own.locate(paths) or not paths or self.source.images or split_of_file(posixpath.dirname(table)):
            return own
        return self._finder(self.root) if self._finder(self.root).locate(paths) else own

    def _finder(self, folder: Location) -> ImageFinder:
        return self.finders.setdefault(folder, ImageFinder(folder))


def _as_names(given: str | list[str] | None) -> list[str] | None:
    """The columns that an option names: None if it is not set, and none for ''."""
    if given is None:
        return None
    return [str(name) for name in (given if isinstance(given, list) else [given]) if name != ""]
