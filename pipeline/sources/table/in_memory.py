"""A pandas DataFrame, an Arrow table or a Hugging Face Dataset, put aside as Parquet for the source `table` to read."""

import hashlib
import io
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from infra.errors import UserError
from infra.lease import lease
from infra.storage import Location
from infra.stored_folder import remove_own
from pipeline.formats.given_pictures import PATHS, as_picture
from pipeline.formats.images import load_image
from pipeline.formats.tables import fold
from pipeline.sharding.splits import SPELLINGS, split_named
from pipeline.sources.table.columns import USUAL_NAMES

OWN_FILES = r"(rows|train|val|test)\.parquet"
PICTURE = pa.struct({"bytes": pa.binary(), "path": pa.string()})  # as Hugging Face embeds one
ROWS_WITH_PICTURES = 100  # in a row group, which a worker reads from its start


@contextmanager
def put_aside(given: Any, out: Location, image_column: str | list[str] | None) -> Iterator[Location]:
    """Yield a folder that holds `given`: a table, or a mapping of splits to tables, such as a DatasetDict.

    It lies beside the data set `out`, where every worker can read it, and has the same name each time, so that the
    same call carries on.
    """
    names = [image_column] if isinstance(image_column, str) else image_column or USUAL_NAMES["image"]
    tables: dict[str | None, Any] = {"rows": given}
    if isinstance(given, Mapping):
        tables = {split_named(str(name)): table for name, table in given.items()}
        if None in tables or not 0 < len(tables) == len(given):
            raise UserError(f"Give one table, or a table for each split under its name: {', '.join(SPELLINGS)}.")
    folder = out.parent / f".{out.name}.rows"
    with lease(folder):
        remove_own(folder, OWN_FILES)  # of a killed call
        try:
            for name, table in tables.items():
                _write(table, folder / f"{name}.parquet", set(map(fold, names)))
            yield folder
        finally:
            remove_own(folder, OWN_FILES)


def _write(given: Any, file: Location, picture_names: Collection[str]) -> None:
    """Pictures are encoded a row group at a time, so that they are never all in memory twice."""
    table, pictures = (
        _from_pandas(given, picture_names) if hasattr(given, "iloc") else _from_arrow(given, picture_names)
    )
    cells = {name: _embedded_column(name, own) for name, own in pictures.items()}
    schema = table.schema
    for name in pictures:
        schema = schema.set(schema.get_field_index(name), pa.field(name, pa.list_(PICTURE)))
    size = ROWS_WITH_PICTURES if pictures else max(len(table), 1)
    with file.writing() as partial, pq.ParquetWriter(partial, schema) as writer:
        for start in range(0, len(table), size):
            part = zip(table.column_names, table.slice(start, size).columns, strict=True)
            columns = [list(islice(cells[name], size)) if name in cells else own for name, own in part]
            writer.write_table(pa.table(columns, schema=schema))


def _from_pandas(frame: Any, picture_names: Collection[str]) -> tuple[pa.Table, dict[str, Iterator]]:
    """The table, and the cells of each column that holds pictures themselves. In the table, such a column is blank."""
    if frame.ndim != 2:
        raise UserError("A Series is one column. Give the whole DataFrame.")
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    names, columns = [], []
    pictures: dict[str, Iterator] = {}
    for label, series in (frame.reset_index(levels) if levels else frame).items():
        names.append(name := str(label))
        cells = (None if is_blank else cell for cell, is_blank in zip(series, series.isna(), strict=True))
        if fold(name) in picture_names and series.dtype == object and not all(map(_is_text, series.dropna())):
            pictures[name] = cells
            columns.append(pa.nulls(len(series)))
            continue
        try:
            columns.append(pa.array(series, from_pandas=True))
        except (pa.ArrowException, OverflowError):  # such as sizes, some of which are numbers and some letters
            columns.append(pa.array([None if cell is None else str(cell) for cell in cells], pa.large_string()))
    return pa.table(columns, names), pictures


def _from_arrow(given: Any, picture_names: Collection[str]) -> tuple[pa.Table, dict[str, Iterator]]:
    """As `_from_pandas`."""
    if hasattr(given, "with_format") and hasattr(given, "__len__"):  # a Dataset, whose features name its classes
        table = given.with_format("arrow")[:].replace_schema_metadata(given.features.arrow_schema.metadata)
    elif hasattr(given, "__arrow_c_stream__"):
        table = pa.table(given)
    else:
        raise UserError(
            f"The input is a {type(given).__name__}. Give a path, a URI, a pandas DataFrame, an Arrow table or a "
            "Hugging Face Dataset."
        )
    embedded = [each.name for each in table.schema if fold(each.name) in picture_names and "binary" in str(each.type)]
    return table, {name: (cell.as_py() for cell in table[name]) for name in embedded}


def _is_text(cell: Any) -> bool:
    """Whether a cell names pictures, by their paths or ids."""
    if isinstance(cell, list) or getattr(cell, "ndim", None) == 1:
        return all(isinstance(each, str) for each in cell)
    return isinstance(cell, PATHS | int)


def _embedded_column(name: str, cells: Iterator) -> Iterator[list[dict]]:
    for number, cell in enumerate(cells):
        try:
            yield [_embedded(each) for each in (cell if isinstance(cell, list) else [cell]) if each is not None]
        except UserError as error:
            raise UserError(f"Row {number} of the column {name!r} cannot be used. {error}") from None


def _embedded(cell: Any) -> dict:
    """A PICTURE. One with no path is named by its content, so that it keeps its id when other rows come and go."""
    if isinstance(cell, dict) and cell.get("path"):
        return {"bytes": cell.get("bytes"), "path": cell["path"]}
    picture = as_picture(cell.get("bytes") or b"" if isinstance(cell, dict) else cell)
    if isinstance(picture, Image.Image):
        image, buffer = load_image(picture), io.BytesIO()
        image.save(buffer, "PNG", compress_level=1)
        return {"bytes": buffer.getvalue(), "path": _name_of(f"{image.size}".encode() + image.tobytes())}
    if isinstance(picture, bytes):
        return {"bytes": picture, "path": _name_of(picture)}
    return {"bytes": None, "path": str(picture)}


def _name_of(content: bytes) -> str:
    return f"picture-{hashlib.sha256(content).hexdigest()[:20]}"
