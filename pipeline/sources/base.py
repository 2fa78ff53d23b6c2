"""The base class of the sources."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, get_args, get_type_hints

from infra import flags
from infra.cluster.spill import Workspace
from infra.errors import unknown
from infra.storage import Location
from pipeline.formats.record import Contents
from pipeline.formats.text import UTF8, encoding_named

FILES_IN_A_DRY_RUN = 2  # of each split
SOURCE_RULES = ("find_patients", "find_attributes", "find_exports")

PathOption = Annotated[Location | None, "PATH"]


@dataclass
class Source(ABC):
    """A layout of raw data. Its fields are its flags, and its docstring's Args are their help.

    A field typed `str | list[str]` holds one name as a plain string, however it was given.

    Args:
        encoding: Of the text files, such as cp1252 or utf-16.
    """

    NAME: ClassVar[str]  # the word after `unireco shard`; a module:Class needs none
    # As in the data set's Settings. They have no type, so that they are no fields and no flags.
    find_patients = find_attributes = find_exports = True

    encoding: Annotated[str, "NAME"] = UTF8

    def __post_init__(self) -> None:
        self.encoding = encoding_named(self.encoding)
        types = get_type_hints(type(self))
        for each in fields(self):
            value, kind = getattr(self, each.name), types[each.name]
            if value is None:
                continue
            if Location in get_args(kind):
                setattr(self, each.name, Location(value))
            elif list[str] in get_args(kind):
                names = [str(value)] if isinstance(value, str | int | os.PathLike) else list(map(str, value))
                setattr(self, each.name, names[0] if len(names) == 1 and str in get_args(kind) else names)
            elif (choices := flags.choices(flags.members(kind))) and value not in choices:
                raise unknown(f"--{each.name}", value, choices)

    def follow(self, other: object) -> None:
        """Take the SOURCE_RULES of the data set's Settings, or of another source."""
        for rule in SOURCE_RULES:
            setattr(self, rule, getattr(other, rule))

    @abstractmethod
    def read(self, origin: Location) -> Contents:
        """Find the layout at `origin`, or raise a UserError that says what is there instead."""

    def stream(self, origin: Location, workspace: Workspace) -> Contents:
        """As `read`. A source that may be too large to hold reads in tasks, and gives a RecordStream as its records."""
        return self.read(origin)

    def read_part(self, origin: Location) -> Contents:
        """As `read`, for a dry run. A source whose reading takes long reads only some of each split."""
        return self.read(origin)

    def default_dicom(self, origin: Location) -> str:
        """How DICOM becomes pixels unless the user says, here and in a model that is trained on this data."""
        return "window"

    def inputs(self, origin: Location) -> list[Location]:
        """The files or folders that INPUT stands for."""
        return [origin]

    def options(self) -> dict[str, Any]:
        """The options, as JSON holds them."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value.uri if isinstance(value, Location) else value for name, value in values.items()}

    @classmethod
    def stored_options(cls, manifest: dict) -> dict[str, Any]:
        """The options that a data set of this source was made with."""
        return {each.name: manifest["settings"][each.name] for each in fields(cls) if each.name in manifest["settings"]}

    def places(self) -> list[Location]:
        """The files and folders that the options name."""
        return [value for value in vars(self).values() if isinstance(value, Location) and value.exists()]


def first_of_each_split(splits: Mapping[str, str | None]) -> list[str]:
    """The files that a dry run reads, given each file's split."""
    seen: Counter[str | None] = Counter()
    first = []
    for name, split in splits.items():
        seen[split] += 1
        if seen[split] <= FILES_IN_A_DRY_RUN:
            first.append(name)
    return first
