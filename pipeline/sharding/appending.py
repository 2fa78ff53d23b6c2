"""Keep an append from spoiling the data set, by reading its input otherwise than the stored samples were read."""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from infra.cluster.spill import Workspace
from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.attributes import by_attribute
from pipeline.formats.record import Contents, Record
from pipeline.formats.stream import RecordStream
from pipeline.sharding.decoding import Decoded
from pipeline.sharding.stored import Stored
from pipeline.sources.split_names import split_of_file

WHOLE_INPUT = "Give the whole grown input as INPUT, or shard it into a new folder."


def in_named_split(
    contents: Contents, inputs: Sequence[Location], first: Sequence[Location], stored: Stored, workspace: Workspace
) -> Contents:
    """The contents, with the split that INPUT's own name tells, such as test/5.tar, for the samples that have none.

    A source does not read that name, since a new data set needs samples to train on.

    Args:
        inputs, first: The files or folders of this INPUT, and of the one that the data set was made from.
    """
    shared = len(posixpath.commonprefix([each.uri.split("/") for each in (*inputs, *first)]))

    def told(place: Location) -> str | None:
        """A folder that holds both inputs, such as ~/dev, tells nothing. Nor does one far above an input."""
        parts, is_inside = place.uri.split("/")[shared:], shared == len(first[0].uri.split("/"))
        return split_of_file("/".join(parts if is_inside else parts[-1 if place.is_dir() else -2 :]))

    split, *others = set(map(told, inputs))
    if others or split in (None, "train"):
        return contents
    if set(map(told, first)) == {split} and split not in stored.own_splits():
        return contents  # the first input had such a name too, and was drawn from
    note = f"Samples that name no split go to {split}, as INPUT's name says. To have them drawn, rename it."
    records = RecordStream.of(contents.records, workspace).each(partial(_with_split, split))
    return replace(contents, records=records, notes=[*contents.notes, note])


def _with_split(split: str | None, record: Record) -> Record:
    record.split = record.split or split
    return record


def require_same_meanings(contents: Contents, stored: Stored) -> None:
    """A source decides some things from its rows, and a few rows may mislead it."""
    for subject, meaning in contents.meanings.items():
        if (before := stored.meanings.get(subject, meaning)) != meaning:
            raise UserError(
                f"In this input, {subject} would be read as {meaning}, but the data set has it as {before}. "
                + WHOLE_INPUT
            )


def attributes_of(contents: Contents, classes: Collection[str], stored: Stored) -> list[str]:
    """The names of the data set's attributes, once it has these classes. Either all belong to one, or none does."""
    attributes = by_attribute([*stored.manifest.get("attributes", []), *contents.attributes], classes)
    if attributes and (others := set(classes).difference(*attributes.values())):
        raise UserError(
            f"The data set would have the attributes {', '.join(attributes)}, and also classes that belong to none, "
            f"such as {min(others)!r}. Give the label columns that it was made with, or shard into a new folder."
        )
    return list(attributes)


def require_groups(decoded: Decoded, stored: Stored) -> None:
    if decoded.count and not decoded.has_groups and stored.has_groups():
        raise UserError(
            "The data set's samples have patients or other groups, and this input names none, so one patient could "
            "land in two splits. Give it the column or field that the data set was made with."
        )
