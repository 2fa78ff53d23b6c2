"""The source `table`: any table that names or embeds images."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

from infra.cluster.spill import Workspace
from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.record import Contents
from pipeline.sources.base import first_of_each_split
from pipeline.sources.files import base_name, folder_of, list_files, matching, not_found
from pipeline.sources.split_lists import in_listed_splits
from pipeline.sources.split_names import describe_splits, splits_of_files
from pipeline.sources.table.options import TableOptions
from pipeline.sources.table.reading import TableReading

# The tables of a folder are those of the first of these kinds that it has. Excel keeps ~$NAME beside an open file.
TABLE_FILES = (r".*\.parquet", r".*\.(csv|tsv|jsonl|ndjson)(\.gz)?", r"(?!~\$).*\.xlsx", r".*\.json(\.gz)?")
ANY_TABLE = re.compile("|".join(TABLE_FILES), re.IGNORECASE)
ROWS_IN_A_DRY_RUN = 20_000  # of each table
CURES = {
    "image": "named by no row",
    "table": "give one as INPUT, or several as --tables",
    "list of class names": "--class_map renames classes",
    **dict.fromkeys(("tar", "archive", "other file")),
}


@dataclass
class Table(TableOptions):
    """A CSV, TSV, JSON, JSON Lines, Parquet or .xlsx file, or a folder of them. Usual column names are found unasked.

    Give a column by its name, or by its number from 0. If the table has no header, give them all by number.
    """

    NAME = "table"

    def read(self, origin: Location) -> Contents:
        return self.stream(origin, Workspace())

    def stream(self, origin: Location, workspace: Workspace) -> Contents:
        return self._read(origin, None, workspace)

    def read_part(self, origin: Location) -> Contents:
        return self._read(origin, ROWS_IN_A_DRY_RUN, Workspace())

    def _read(self, origin: Location, most: int | None, workspace: Workspace) -> Contents:
        root = folder_of(origin)
        tables = self._tables(origin)
        reading = TableReading(self, root, most, workspace)
        contents = reading.read({name: tables[name] for name in first_of_each_split(tables)} if most else tables)
        contents.notes = [*contents.notes, *describe_splits(tables)]
        is_part = most in reading.counts or len(reading.counts) < len(tables)
        if self.split_lists:
            contents.records = in_listed_splits(contents.records, self.split_lists, self.encoding)
        if is_part:
            contents.notes = [
                *contents.notes,
                f"Read only the first {sum(reading.counts):,} rows, so the counts are theirs.",
            ]
        read = {*((root / name).uri for name in tables), *(self.split_lists or [])}
        contents.unused = [*contents.unused, *reading.unused_files(read, CURES | {"image": None} if is_part else CURES)]
        return contents

    def _tables(self, origin: Location) -> dict[str, str | None]:
        """The relative names of the tables, each with the split that its name tells."""
        if origin.is_file():
            if self.tables:
                raise UserError(f"--tables chooses among a folder's files, and {origin} is a file. Drop it.")
            return {origin.name: None}
        if patterns := self.tables:
            found = list_files(
                origin, False, partial(filter, lambda name: any(fnmatchcase(name, each) for each in patterns))
            )
        else:
            names = list_files(origin, False, partial(filter, lambda name: ANY_TABLE.fullmatch(base_name(name))))
            found = next(filter(None, (matching(names, pattern) for pattern in TABLE_FILES)), [])
        if not found:
            what = " or ".join(self.tables or ["CSV, TSV, JSON, Parquet or .xlsx file"])
            raise not_found(what, origin, "Give the table as INPUT, or its path below INPUT as --tables.")
        return splits_of_files(sorted(found))
