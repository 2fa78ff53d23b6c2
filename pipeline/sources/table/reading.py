"""Read the tables of one data set into samples."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from infra.cluster.spill import Scattered, Spill, Spilled, Workspace, gather
from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.record import Contents
from pipeline.formats.stream import Placed, RecordStream, scatter_by_id
from pipeline.formats.tables import open_table
from pipeline.sources.files import Select
from pipeline.sources.finder import ImageFinder, PathCheck, names_in, relative_paths
from pipeline.sources.kept_columns import KeptColumns, require_kept
from pipeline.sources.split_names import split_of_file
from pipeline.sources.table import columns
from pipeline.sources.table.exports import LABEL_STUDIO, Export, recognise
from pipeline.sources.table.labels import LabelReader
from pipeline.sources.table.merge import merge, name_embedded
from pipeline.sources.table.options import TableOptions
from pipeline.sources.table.rows import RowReader
from pipeline.sources.unused import hashes_of, unused_among

LARGE_TABLES = 2 * 2**20  # bytes in all. Smaller ones are planned in less time than Ray takes to start.


class Piece(NamedTuple):
    """Some rows of one table, spilled. `table` is its number, and `start` counts the rows before them."""

    table: int
    reader: RowReader
    rows: Spilled
    size: int
    start: int


class TableReading:
    """Reads the tables of one data set.

    Args:
        source: The user's options.
        root: The folder that holds the tables.
        most: The number of rows to read of each, or None for all.
        workspace: Where the tasks run. Default: here, in memory.

    Attributes:
        counts: The number of rows that were read of each table.
    """

    def __init__(
        self, source: TableOptions, root: Location, most: int | None = None, workspace: Workspace | None = None
    ) -> None:
        self.source, self.root, self.most = source, root, most
        self.given = {role: _as_names(getattr(source, f"{role}_column")) for role in columns.USUAL_NAMES}
        self.counts: list[int] = []
        self.tools: set[str | None] = set()  # that wrote the tables
        self.workspace = workspace or Workspace()
        self.used: list[Spilled] = []  # hashes of the names of the images
        self.finders: dict[Location, ImageFinder] = {}

    def read(self, tables: Mapping[str, str | None]) -> Contents:
        """The samples of the tables of these relative names. Each has the split of its rows that tell none."""
        source = self.source
        readers = [self._open(name) for name in tables]
        require_kept([reader.table for reader in readers], source.keep_columns)

        workspace, sizes = self.workspace, (reader.table.file.size() for reader in readers)
        if all(reader.table.streams for reader in readers) and sum(sizes) > LARGE_TABLES:
            workspace.spread()
        pieces = self._cut(readers)

        # What a label column means is decided once, so that it cannot differ between train.csv and test.csv.
        several = any(len(own or []) > 1 for own in (self.given["label"], *(each.roles["label"] for each in readers)))
        # Label Studio writes several choices as JSON, so a comma is part of a name.
        are_whole = self.tools == {LABEL_STUDIO} and source.label_separators == TableOptions.label_separators
        labels = LabelReader("" if are_whole else source.label_separators, source.ignore_labels or [], several)
        finders = [self._finder(source.images or (self.root / name).parent) for name in tables]
        finders = self._locate(list(tables), finders, self._survey(pieces, finders, labels))
        notes = [f"Read as an export of {tool}." for tool in sorted(filter(None, self.tools))]
        notes += [note for reader in readers for note in columns.describe(reader.table, reader.roles)]
        if any(reader.as_report for reader in readers):
            notes.append("The texts are the sentences of one report.")
        decided, names = labels.decide(), [name for reader in readers for name in reader.roles["label"]]
        found = labels.find_attributes(names) if source.find_attributes and labels.several else []
        notes += [*([] if labels.attributes else decided), *found, *self._describe_search()]

        count = sum(self.counts)
        buckets = workspace.buckets(count)
        make = partial(_make_records, workspace.spill, self.root, finders, labels, list(tables.values()), buckets)
        scattered, used = zip(*workspace.map(make, self._batches(pieces)), strict=True)
        self.used += used
        records = RecordStream(workspace, count, gather(scattered, buckets))
        records = records if source.id_column else records.then(name_embedded)

        unused: list[str] = []
        for reader, split in zip(readers, tables.values(), strict=True):
            has_splits = split or source.split_lists or source.split_column == ""
            unused += [*reader.table.unused, *([] if has_splits else reader.unused_splits())]
        classes = {class_id: names for reader in readers for class_id, names in reader.classes.items()}
        classes |= {class_id: [] for class_id in labels.findings.values()}
        return Contents(
            records.then(partial(merge, count)),
            {
                class_id: names
                for class_id, names in classes.items()
                if labels.keeps(class_id) and not labels.attributes
            },
            notes=list(dict.fromkeys(notes)),
            unused=list(dict.fromkeys(unused)),
            meanings=labels.meanings(),
            attributes=list(labels.attributes.values()),
            infer_groups=source.group_column != "",
        )

    def unused_files(self, read: set[str], cures: Mapping[str, str | None]) -> list[str]:
        """Lines for the user on the files beside the tables and the images, other than those at the URIs `read`."""
        read = read | {(finder.folder / name).uri for finder in self.finders.values() for name in finder.doubted}
        used = [*self.used, self.workspace.spill.put(_hashes(self.root, read))]
        (lines,) = self.workspace.map(partial(_unused_files, self.root, list(self.finders.values()), cures), [used])
        return lines

    def _cut(self, readers: Sequence[RowReader]) -> list[Piece]:
        pieces: list[Piece] = []
        start, cut = 0, partial(RowReader.cut, spill=self.workspace.spill, size=self.workspace.rows_a_task(0))
        for table, own in enumerate(self.workspace.map(cut, readers)):
            self.counts.append(sum(size for _, size in own))
            for rows, size in own:
                pieces.append(Piece(table, readers[table], rows, size, start))
                start += size
        return pieces

    def _batches(self, pieces: Sequence[Piece]) -> list[list[Piece]]:
        return self.workspace.batches(pieces, [piece.size for piece in pieces])

    def _survey(
        self, pieces: Sequence[Piece], finders: Sequence[ImageFinder], labels: LabelReader
    ) -> dict[int, list[PathCheck]]:
        """Show `labels` each label cell. Returns what was seen of each table's images, by the table's number."""
        survey = partial(_survey, self.workspace.spill, finders)
        checks = defaultdict(list)
        results = chain.from_iterable(self.workspace.map(survey, self._batches(pieces)))
        for piece, (check, counts) in zip(pieces, results, strict=True):
            checks[piece.table].append(check)
            for column, own in counts.items():
                labels.count(column, own)
        return checks

    def _open(self, name: str) -> RowReader:
        source = self.source
        expected, numbers = columns.expected_names(self.given), columns.numbers_given(self.given)
        table = open_table(self.root / name, expected, source.encoding, numbers=numbers, sheet=source.sheet)
        export = recognise(table) if source.find_exports else Export(table, None, {})
        self.tools.add(export.tool)
        table, given = export.table, export.columns(self.given)
        kept = KeptColumns(table, source.keep_columns)
        roles = columns.choose_columns(table, given, source.find_patients) | {"extra": kept.columns}
        as_report = columns.is_report(roles["text"], were_given=bool(given["text"]))
        reader = RowReader(table, roles, name, source.images or self.root, as_report, self.most, kept)
        if source.find_exports:
            reader.html.update(filter(columns.may_hold_html, roles["text"]))
        return reader

    def _describe_search(self) -> list[str]:
        searched = [pair for finder in self.finders.values() for pair in finder.searched.items()]
        return [f"Found by name or id: {len(searched):,}, such as {name} for {path}." for path, name in searched[:1]]

    def _locate(
        self, names: Sequence[str], own: Sequence[ImageFinder], checks: dict[int, list[PathCheck]]
    ) -> list[ImageFinder]:
        """The finder that has looked for each table's images: below --images, the table's folder, or else the root."""
        finders, tables_of = list(own), defaultdict(list)
        for table, finder in enumerate(finders):
            tables_of[finder].append(table)
        lost = []
        for finder, tables in tables_of.items():
            for table, is_there in zip(tables, finder.locate([checks[table] for table in tables]), strict=True):
                # The 1.jpg of train/metadata.csv is not test/1.jpg.
                is_bound = (
                    self.source.images or finder.folder == self.root or split_of_file(posixpath.dirname(names[table]))
                )
                if not is_there and not is_bound and any(each.missing for each in checks[table]):
                    lost.append(table)
        if lost:
            paths = [each.paths for table in lost for each in checks[table]]
            again = self.workspace.map(self._finder(self.root).look_for, paths)
            found = self._finder(self.root).locate([[next(again) for _ in checks[table]] for table in lost])
            for table in compress(lost, found):
                finders[table] = self._finder(self.root)
        return finders

    def _finder(self, folder: Location) -> ImageFinder:
        return self.finders.setdefault(folder, ImageFinder(folder, keeps_listing=not self.workspace.is_spread))


def _survey(
    spill: Spill, finders: Sequence[ImageFinder], pieces: list[Piece]
) -> list[tuple[PathCheck, dict[str, Counter[str]]]]:
    results = []
    for piece in pieces:
        paths, counts = piece.reader.survey(piece.rows)
        results.append((finders[piece.table].look_for(spill.put(relative_paths(paths))), counts))
    return results


def _make_records(
    spill: Spill,
    root: Location,
    finders: Sequence[ImageFinder],
    labels: LabelReader,
    splits: Sequence[str | None],
    buckets: int,
    pieces: list[Piece],
) -> tuple[Scattered, Spilled]:
    """Returns the pieces' records by id, and the hashes of their images' names."""
    placed: list[Placed] = []
    used: set[str] = set()
    for table, reader, rows, _, start in pieces:
        placed += enumerate(reader.records(rows, finders[table], labels, splits[table], used), start)
    return scatter_by_id(spill, placed, buckets), spill.put(_hashes(root, used))


def _hashes(root: Location, uris: Iterable[str]) -> np.ndarray:
    top = f"{root.uri}/"
    return hashes_of(uri.removeprefix(top) for uri in uris)


def _unused_files(
    root: Location, finders: Sequence[ImageFinder], cures: Mapping[str, str | None], used: list[Spilled]
) -> list[str]:
    def list_names(select: Select) -> Iterator[str]:
        """Files are named from the root, or by their URIs if they lie outside it."""
        for finder in finders:
            top, folder = f"{root.uri}/", f"{finder.folder.uri}/"
            yield from _renamed(finder.seen(partial(_select_from, select, folder, top)), folder, top)
        with suppress(UserError, UnicodeDecodeError):  # a folder that may be read but not listed
            yield from select(root.files(recursive=False) if root.is_remote else names_in(root.uri))

    hashes = np.concatenate([part.load() for part in used])
    hashes.sort()
    return unused_among(list_names, hashes, cures)


def _select_from(select: Select, folder: str, top: str, names: Iterable[str]) -> Iterator[str]:
    """`select` for names that start at `folder`, if it takes those that start at `top`."""
    return _renamed(select(_renamed(names, folder, top)), top, folder)


def _renamed(names: Iterable[str], old: str, new: str) -> Iterator[str]:
    """Names that start at the folder `old`, as they are from `new`. A file outside its folder goes by its URI."""
    return ((name if name.startswith("/") or "://" in name else old + name).removeprefix(new) for name in names)


def _as_names(given: str | list[str] | None) -> list[str] | None:
    """The columns that an option names: None if it is not set, and none for ''."""
    if given is None:
        return None
    return [str(name) for name in (given if isinstance(given, list) else [given]) if name != ""]
