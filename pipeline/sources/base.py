"""The base class of the sources."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin, get_type_hints

from infra.errors import unknown
from infra.settings import as_stored
from infra.storage import Location
from pipeline.formats.record import Contents

PathOption = Annotated[Location | None, "PATH"]


@dataclass
class Source(ABC):
    """A layout of raw data. Its fields are its flags, and its docstring's Args are their help.

    A field typed `str | list[str]` holds one name as a plain string, however it was given.
    """

    DICOM: ClassVar[str] = "window"

    def __post_init__(self) -> None:
        types = get_type_hints(type(self))
        for each in fields(self):
            value, kind = getattr(self, each.name), types[each.name]
            if value is None:
                continue
            if Location in get_args(kind):
                setattr(self, each.name, Location(value))
            elif list[str] in get_args(kind):
                names = [value] if isinstance(value, str) else list(value)
                setattr(self, each.name, names[0] if len(names) == 1 and str in get_args(kind) else names)
            elif get_origin(kind) is Literal and value not in get_args(kind):
                raise unknown(f"--{each.name}", value, get_args(kind))

    @abstractmethod
    def read(self, origin: Location) -> Contents:
        """Find the layout at `origin`, or raise a UserError that says what is there instead."""

    def inputs(self, origin: Location) -> list[Location]:
        """The files or folders that INPUT stands for."""
        return [origin]

    def options(self) -> dict[str, Any]:
        """The options, as JSON holds them."""
        values = as_stored(self)
        return {name: value.uri if isinstance(value, Location) else value for name, value in values.items()}

    def places(self) -> list[Location]:
        """The files and folders that the options name."""
        return [value for value in vars(self).values() if isinstance(value, Location) and value.exists()]
