"""Settings as folders store them. A key that a folder lacks means what the first release did."""

from collections.abc import Mapping
from dataclasses import field, fields, is_dataclass
from typing import Any

ADDED = "added"
DIFFERENCES_SHOWN = 5
CHARACTERS_SHOWN = 200


def added(default: Any, **metadata: Any) -> Any:
    """A dataclass field that format 1's first folders lack. Its default must be what was done without it."""
    return field(default=default, metadata={ADDED: True, **metadata})


def as_stored(value: Any) -> Any:
    """As `dataclasses.asdict`, without the `added` fields that have their default.

    So the same settings compare equal, and have the same digest, whichever release stored them.
    """
    if is_dataclass(value):
        values = ((each, getattr(value, each.name)) for each in fields(value))
        return {each.name: as_stored(own) for each, own in values if ADDED not in each.metadata or own != each.default}
    if isinstance(value, dict):
        return {key: as_stored(own) for key, own in value.items()}
    return [as_stored(own) for own in value] if isinstance(value, list | tuple) else value


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """How two sets of stored settings differ, in words. Empty if they do not."""

    def shown(settings: Mapping[str, Any], key: str) -> str:
        text = "unset" if settings.get(key) is None else repr(settings[key])
        return text if len(text) <= CHARACTERS_SHOWN else f"{text[:CHARACTERS_SHOWN]}..."

    changed = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    return "; ".join(
        f"{key} was {shown(before, key)} and is now {shown(now, key)}" for key in changed[:DIFFERENCES_SHOWN]
    )
