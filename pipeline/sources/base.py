"""A source is a dataclass whose fields are its flags."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from infra.errors import unknown
from infra.settings import as_stored
from infra.storage import Location
from pipeline.formats.record import Contents


def option(help: str, default: Any = None, **flag: Any) -> Any:
    """A field of a source. `flag` is more for `add_argument`."""
    return field(default=default, metadata={"flag": {"help": help, **flag}})


def place(help: str) -> Any:
    """A field that names a file or folder, and becomes a Location."""
    return field(default=None, metadata={"flag": {"help": help, "metavar": "PATH"}, "place": True})


@dataclass
class Source(ABC):
    DICOM: ClassVar[str] = "window"

    def __post_init__(self) -> None:
        for each in fields(self):
            value, flag = getattr(self, each.name), each.metadata["flag"]
            if value is None:
                continue
            if "place" in each.metadata:
                setattr(self, each.name, Location(value))
            elif "nargs" in flag:
                setattr(self, each.name, [value] if isinstance(value, str) else list(value))
            elif value not in flag.get("choices", [value]):
                raise unknown(f"--{each.name}", value, flag["choices"])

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
