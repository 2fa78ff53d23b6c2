"""What is known of a sample besides its picture and texts: its classes, attributes and kept columns."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infra.errors import UserError
from pipeline.dataset.reader import EXTRA, DataSet
from pipeline.formats.attributes import value_of
from pipeline.formats.tables import as_text
from trainer.evaluation.task import Split

CLASS = "class"

Where = Mapping[str, Any]  # for each column, a value or several


def sample_columns(dataset: DataSet, rows: np.ndarray, taken: Collection[str]) -> dict[str, list[str | None]]:
    """The samples' attributes or else their classes, joined by |, and then their kept columns.

    A column whose name is among those `taken` gets the suffix " (column)".
    """
    columns: dict[str, list[str | None]] = {}
    classes = [own or [] for own in dataset.take("classes", rows).to_pylist()]
    for name, ids in dataset.attributes.items():
        known = set(ids)
        columns[name] = [next((value_of(each) for each in own if each in known), None) for own in classes]
    if dataset.classes and not dataset.attributes:
        columns[CLASS] = ["|".join(own) or None for own in classes]
    kept = dataset.take(EXTRA, rows).to_pylist() if dataset.kept_columns else []
    for name in dataset.kept_columns:
        columns.setdefault(name, [cells[name] for cells in kept])
    return {f"{name} (column)" if name in taken else name: values for name, values in columns.items()}


class SampleFilter:
    """Finds the samples that have given values. A column is read once, when it is first asked for."""

    def __init__(self, samples: Split) -> None:
        self.samples, dataset = samples, samples.dataset
        self.names = list(
            dict.fromkeys([*dataset.attributes, *([CLASS] if dataset.classes else []), *dataset.kept_columns])
        )
        self._places: dict[str, dict[str, np.ndarray]] = {}

    def passing(self, where: Where) -> np.ndarray:
        """Whether each sample has, in each of these columns, one of its values.

        A column or a value that is not found as it is written is looked for in any letter case.
        """
        passes = np.ones(len(self.samples.rows), bool)
        for name, wanted in where.items():
            places, matches = self._places_by_value(name), np.zeros_like(passes)
            is_one = isinstance(wanted, str | bytes) or not isinstance(wanted, Iterable)
            for value in [wanted] if is_one else wanted:
                for spelling in _spellings(as_text(value), places):
                    matches[places[spelling]] = True
            passes &= matches
        return passes

    def _places_by_value(self, name: str) -> dict[str, np.ndarray]:
        if not (found := _spellings(name, self.names)):
            raise UserError(
                f"{self.samples.dataset.name} has no column {name!r} to filter by. It has: "
                f"{', '.join(self.names) or 'none'}. Shard it with --keep_columns to keep others."
            )
        if found[0] not in self._places:
            self._places[found[0]] = self._read(found[0])
        return self._places[found[0]]

    def _read(self, name: str) -> dict[str, np.ndarray]:
        dataset, rows = self.samples.dataset, self.samples.rows
        if name not in dataset.attributes and not (name == CLASS and dataset.classes):
            cells = pc.struct_field(dataset.take(EXTRA, rows), [dataset.kept_columns.index(name)])
            return _grouped(cells.fill_null(""), np.arange(len(rows)))
        lists = dataset.take("classes", rows)
        by_id = _grouped(pc.list_flatten(lists), pc.list_parent_indices(lists).to_numpy())
        if name in dataset.attributes:
            return {value_of(each): by_id[each] for each in dataset.attributes[name] if each in by_id}
        by_name: dict[str, list[np.ndarray]] = {}
        for class_id, places in by_id.items():
            for class_name in dataset.classes[class_id]:
                by_name.setdefault(class_name, []).append(places)
        return {class_name: np.concatenate(parts) for class_name, parts in by_name.items()} | by_id


def _grouped(values: pa.ChunkedArray, places: np.ndarray) -> dict[str, np.ndarray]:
    """The `places` that go with each distinct value."""
    encoded = values.combine_chunks().dictionary_encode()
    codes = encoded.indices.to_numpy()
    groups = np.split(places[np.argsort(codes, kind="stable")], np.cumsum(np.bincount(codes)))[:-1]
    return dict(zip(encoded.dictionary.to_pylist(), groups, strict=True))


def _spellings(word: str, known: Collection[str]) -> list[str]:
    return [word] if word in known else [each for each in known if each.casefold() == word.casefold()]
