"""Tables in Parquet, with Hugging Face's embedded images and names of classes."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from infra.errors import UserError
from infra.nesting import parse_json
from infra.storage import Location
from pipeline.formats.fetch import open_parquet
from pipeline.formats.tables.base import Row, TableFile
from pipeline.formats.tables.cells import as_text


class ParquetTable(TableFile):
    """Rows are numbered from 0. A column of embedded images gives only their paths: the bytes are for the workers."""

    streams = True

    def __init__(self, file: Location) -> None:
        super().__init__(file)
        with open_parquet(file) as parquet:
            self.schema = parquet.schema_arrow
            self.leaves = [parquet.schema.column(n).path for n in range(len(parquet.schema))]
            self.group_sizes = [parquet.metadata.row_group(n).num_rows for n in range(parquet.num_row_groups)]
        self.columns = self.schema.names

    def embeds_images(self, column: str) -> bool:
        """Whether each cell of a column holds an image's bytes, or a list of images."""
        kind = self._item_type(column)
        if pa.types.is_struct(kind):
            return "bytes" in kind.names
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    def holds_lists(self, column: str) -> bool:
        return self._item_type(column) != self.schema.field(column).type

    def class_names(self, column: str) -> list[str] | None:
        """The names that Hugging Face gives the integers of this column."""
        try:
            described = parse_json((self.schema.metadata or {}).get(b"huggingface", b"{}"))
            feature = described.get("info", {}).get("features", {}).get(column, {})
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            names = feature.get("names")
            return [as_text(name) for name in names] if isinstance(names, list) and names else None
        except (ValueError, AttributeError, LookupError, TypeError) as error:
            raise UserError(f"{self.file} has unusable Hugging Face metadata ({error}). Write it again.") from None

    def rows(self, columns: Iterable[str | None]) -> Iterator[Row]:
        leaves = [leaf for column in filter(None, dict.fromkeys(columns)) for leaf in self._leaves_to_read(column)]
        with open_parquet(self.file) as parquet:
            batches = parquet.iter_batches(1024, columns=leaves, use_threads=False)
            for number, cells in enumerate(cells for batch in batches for cells in batch.to_pylist()):
                yield Row(number, cells)

    def _item_type(self, column: str) -> Any:
        kind = self.schema.field(column).type
        is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
        return kind.value_type if is_list else kind

    def _leaves_to_read(self, column: str) -> list[str]:
        if not self.embeds_images(column):
            return [column]
        paths = [leaf for leaf in self.leaves if leaf.startswith(f"{column}.") and leaf.endswith(".path")]
        return paths or ([column] if self.holds_lists(column) else [])  # only the bytes tell a list's length
