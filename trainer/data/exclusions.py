"""`exclude`: from a table of ids to the rows of the data sets that a run leaves out."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infra.checksums import sha256_of
from infra.errors import UserError
from infra.spreadsheet import guarded
from infra.storage import Location
from infra.wording import first_few
from pipeline.dataset.reader import DataSet
from pipeline.formats.tables import read_rows


class Exclusion(TypedDict):
    """What a file of ids named when it was read. A run or a sweep stores this, and does not read the file again."""

    file: str
    sha256: str | None
    rows: dict[str, list[int]]  # ascending, by the data set's fingerprint
    unmatched: int  # how many of its ids no sample has


class _Match(NamedTuple):
    id: str
    fingerprint: str
    row: int


def read_exclusion(file: str, datasets: Mapping[str, DataSet]) -> Exclusion:
    """Find the samples that a table names in its column `id`.

    Args:
        file: The table. Its column `data`, if it has one, names each id's data set.
        datasets: The run's, by name.

    Raises:
        UserError: The table cannot be read, an id could be of several data sets, or no sample has any of the ids.
    """
    lines = read_rows(file, ["id"], ["data"])
    listed = list(dict.fromkeys((line["id"], line["data"]) for line in lines if line["id"]))
    keys = _plain(pa.array([name for name, _ in listed], pa.large_string()))
    distinct = {dataset.fingerprint: dataset for dataset in datasets.values()}
    candidates: dict[str, list[_Match]] = defaultdict(list)
    for fingerprint, dataset in distinct.items():
        ids = dataset.index["id"]
        own_keys = _plain(ids)
        found = np.flatnonzero(pc.is_in(own_keys, keys))
        for key, name, row in zip(own_keys.take(found).to_pylist(), ids.take(found).to_pylist(), found, strict=True):
            candidates[key].append(_Match(name, fingerprint, int(row)))

    rows: dict[str, set[int]] = {fingerprint: set() for fingerprint in distinct}
    unmatched = []
    for (name, data), key in zip(listed, keys.to_pylist(), strict=True):
        meant = {each.fingerprint for own, each in datasets.items() if data in ("", own, each.name)}
        similar = [match for match in candidates[key] if match.fingerprint in meant]
        matches = [match for match in similar if name in (match.id, guarded(match.id))] or similar
        if len({match.fingerprint for match in matches}) > 1:
            raise UserError(
                f"Several data sets have the id {name!r}. Give {file} a column data that names the one that is meant: "
                f"{' or '.join(datasets)}."
            )
        if len(matches) == 1:
            rows[matches[0].fingerprint].add(matches[0].row)
        else:
            unmatched.append(name)
    if listed and len(unmatched) == len(listed):
        raise UserError(
            f"No sample of {' or '.join(datasets)} has any of the ids in {file}, such as {first_few(unmatched, 2)}. "
            "Give the ids that `unireco check` lists for this data, and in any column data the data set's name."
        )
    by_set = {fingerprint: sorted(own) for fingerprint, own in rows.items()}
    return Exclusion(file=file, sha256=sha256_of(Location(file)), rows=by_set, unmatched=len(unmatched))


def _plain(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Ids without what a spreadsheet adds or takes away: space, a ' before a formula, and a number's outer zeros."""
    trimmed = pc.replace_substring_regex(pc.utf8_trim_whitespace(pc.utf8_ltrim(ids, "'")), r"\s+", " ")
    return pc.replace_substring_regex(trimmed, r"^0*(\d+)(\.0)?$", r"\1")
