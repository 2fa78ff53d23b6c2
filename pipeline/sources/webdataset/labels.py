"""From the labels as tars write them to the ids of classes."""

from typing import NamedTuple

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.record import Record
from pipeline.sources.unused import counted
from pipeline.sources.webdataset.fields import are_vectors

NOT_LABELLED = "-1"


class Naming(NamedTuple):
    """Why some records' labels cannot be used, by the records' `id()`, and lines for the user."""

    faults: dict[int, str]
    notes: list[str]
    unused: list[str]


def name_labels(records: list[Record], ids: list[str], file: Location, whole: bool) -> Naming:
    """Replace each record's labels, which are names, numbers or a vector of 0 and 1, by the ids of its classes.

    Args:
        records: The labelled records of all the tars.
        ids: The id of each numbered class, from 0. If empty, a number is its own id.
        file: Where the ids come from.
        whole: Whether the records are all that the data set has.

    Raises:
        UserError: The file's names cannot be those of these labels.
    """
    notes = []
    if are_vectors([record.classes or [] for record in records]):
        if ids and len(ids) != (length := len(records[0].classes or [])):
            raise UserError(
                f"A sample has {length} labels of 0 or 1, and {file} has {len(ids)} names. Make them agree."
            )
        notes.append("The labels are a 0 or a 1 for each class.")
        has_doubts = any(NOT_LABELLED in (record.classes or []) for record in records)
        for record in records:
            vector = list(enumerate(record.classes or []))
            record.classes = [str(number) for number, value in vector if value == "1"]
            doubted = [ids[number] if ids else str(number) for number, value in vector if value == "-1"]
            record.uncertain = doubted if has_doubts else None

    labels = {label for record in records for label in record.classes or []}
    numbers = {int(label) for label in labels if _is_number(label)}
    if ids and numbers and (min(numbers), max(numbers)) == (1, len(ids)):
        raise UserError(
            f"The classes are numbered from 1 to {len(ids)}, and the first line of {file} names class 0. "
            "If it is the name of class 1, put an empty line above it."
        )
    faults = {}
    for record in records:
        own = [label for label in record.classes or [] if label != NOT_LABELLED]
        if beyond := [label for label in own if ids and _is_number(label) and int(label) >= len(ids)]:
            faults[id(record)] = f"its class {beyond[0]} has no name in {file.name}, which has {len(ids):,}"
        elif own or not record.classes:
            record.classes = [_class_id(label, ids) for label in own]
        else:
            record.classes = None

    if numbers and not ids:
        notes.append("Prompts will have numbers for the classes: give --class_names.")
    idle = [name for number, name in enumerate(ids) if number not in numbers and name not in labels] if whole else []
    return Naming(faults, notes, [f"{counted(idle, 'name')} in {file.name}: no sample has that class."] * bool(idle))


def _is_number(label: str) -> bool:
    return label.isdecimal() and len(label) < 19


def _class_id(label: str, ids: list[str]) -> str:
    if not _is_number(label):
        return label
    return ids[int(label)] if ids else str(int(label))
