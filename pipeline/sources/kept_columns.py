"""The columns that a source carries from its tables into the data set."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from infra.errors import UserError
from pipeline.formats.record import Record
from pipeline.formats.tables import Row, TableFile
from pipeline.formats.tables.base import listed

KeepOption = Annotated[list[str] | None, "COLUMN"]
# What the chest sources keep unasked, with the names that CheXpert, DICOM and MIMIC-IV give it.
PATIENT_TRAITS = {"sex": ("sex", "PatientSex", "gender"), "age": ("age", "PatientAge")}


class KeptColumns:
    """Those of the wanted columns that one table has.

    Args:
        table: The table.
        asked: The names that --keep_columns gives.
        traits: The names that each of the columns that are kept unasked may have.
    """

    def __init__(self, table: TableFile, asked: Sequence[str] | None, traits: Mapping[str, Sequence[str]] = {}) -> None:
        self.extra = {name: column for name in asked or [] if (column := table.find(name))}
        given = {name.casefold() for name in asked or []}
        unasked = {name: spellings for name, spellings in traits.items() if name not in given}
        self.traits = {name: column for name, spellings in unasked.items() if (column := table.find(*spellings))}
        self.columns = list(dict.fromkeys([*self.extra.values(), *self.traits.values()]))

    def fill(self, record: Record, row: Row) -> Record:
        """Give the record this row's cells, and return it."""
        record.extra = {name: row.text(column) for name, column in self.extra.items()}
        record.traits = {name: row.text(column) for name, column in self.traits.items()}
        return record


def require_kept(tables: Sequence[TableFile], asked: Sequence[str] | None) -> None:
    """Raise a UserError if --keep_columns names a column that none of these tables has."""
    for name in asked or []:
        if not any(table.find(name) for table in tables):
            files = " or ".join(table.file.name for table in tables[:5]) or "the input, which has no table for it"
            columns = list(dict.fromkeys(column for table in tables for column in table.columns))
            raise UserError(f"--keep_columns {name!r} is not in {files}. The columns are: {listed(columns)}.")


def fill_blanks(record: Record, other: Record) -> None:
    """Where several rows describe one sample, each kept column has the first value that is not blank."""
    for own, more in ((record.extra, other.extra), (record.traits, other.traits)):
        own.update({name: value for name, value in more.items() if not own.get(name)})
