"""Label Studio's full JSON export as a table: a row for each annotation, as in its CSV and JSON-MIN exports."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from pipeline.formats.tables import Row, TableFile
from pipeline.formats.tables.base import listed

# The kinds of result that are read: the role of each, and the key that holds its values.
KINDS = {"choices": ("label", "choices"), "taxonomy": ("label", "taxonomy"), "textarea": ("text", "text")}


class LabelStudioTasks(TableFile):
    """A task's `data` and the results of its `annotations` are the columns. Skipped ones and predictions are not read.

    Attributes:
        roles: The columns of labels and of texts.
    """

    def __init__(self, tasks: TableFile) -> None:
        super().__init__(tasks.file)
        self.tasks, self.streams = tasks, tasks.streams
        kinds: dict[str, str] = {}
        keys = {"id": None}
        for task in tasks.rows(["data", "annotations"]):
            keys |= dict.fromkeys(_object(task.cells.get("data")))
            kinds |= {name: kind for results in _annotations(task) for name, kind, _ in results}
        read = {name: KINDS[kind][0] for name, kind in kinds.items() if kind in KINDS}
        self.columns = list(keys | read)
        self.roles = {role: [name for name in read if read[name] == role] for role in ("label", "text")}
        if others := sorted(set(kinds.values()) - set(KINDS)):
            self.unused = [f"The results of the types {listed(others)}: only {', '.join(KINDS)} are read."]

    @staticmethod
    def are_in(table: TableFile) -> bool:
        if not {"data", "annotations"} <= set(table.columns):
            return False
        return any(isinstance(row.cells.get("data"), dict) for row in islice(table.rows(["data"]), 10))

    def rows(self, columns: Iterable[str | None]) -> Iterator[Row]:
        wanted = set(columns)
        for task in self.tasks.rows(["id", "data", "annotations"]):
            for results in _annotations(task) or [[]]:
                found: dict[str, list] = {}
                for name, kind, value in results:
                    if kind in KINDS:
                        found.setdefault(name, []).append(_item(kind, value))
                cells = {"id": task.cells.get("id")} | _object(task.cells.get("data"))
                cells |= {name: items[0] if len(items) == 1 else items for name, items in found.items()}
                yield task._replace(cells={name: cell for name, cell in cells.items() if name in wanted})


def _annotations(task: Row) -> list[list[tuple[str, str, dict]]]:
    """The name, type and value of each result, for each annotation that was not skipped."""
    return [
        [
            (str(result["from_name"]), str(result.get("type")), _object(result.get("value")))
            for result in _objects(annotation.get("result"))
            if result.get("from_name")
        ]
        for annotation in _objects(task.cells.get("annotations"))
        if not annotation.get("was_cancelled")
    ]


def _item(kind: str, value: dict) -> Any:
    """A result as the other exports write it: a lone choice or text by itself, and any other under its key."""
    key = KINDS[kind][1]
    values = value.get(key)
    return values[0] if kind != "taxonomy" and isinstance(values, list) and len(values) == 1 else {key: values}


def _object(value: object) -> dict:
    return value if isinstance(value, dict) else {}


def _objects(value: object) -> list[dict]:
    return list(map(_object, value)) if isinstance(value, list) else []
