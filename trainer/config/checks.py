"""The base class of Config and its groups."""

import math
from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import MISSING, fields
from types import NoneType
from typing import Any, Literal, Self, get_args, get_origin

from infra.errors import UserError, unknown


class ConfigGroup:
    """A dataclass of keys that can be made from a mapping, and checks its values. `prefix` is its dotted name."""

    prefix = ""
    _defaulted: dict[str, Any] | None = None  # the keys that the user did not set, and the values that they took

    @classmethod
    def of(cls, given: Any) -> Self:
        """Make the group from a mapping of its keys. An instance is returned as it is.

        Raises:
            UserError: A key is unknown, or its value is missing or impossible.
        """
        if isinstance(given, cls):
            return given
        if not isinstance(given, Mapping):
            raise UserError(f"{cls.prefix.rstrip('.')} must be a mapping of keys to values, not {given!r}.")
        types = {cls.prefix + key.name: key.type for key in fields(cls)}  # type: ignore[arg-type]
        for name, value in given.items():
            if (key := f"{cls.prefix}{name}") not in types:
                raise unknown("key", key, types)
            if value is None and NoneType not in get_args(types[key]):
                raise UserError(f"{key} is empty. Give it a value, or leave it out.")
        return ConfigGroup.given_only(cls(**given), [cls.prefix + name for name in given])

    @property
    def given(self) -> set[str]:
        """The dotted keys that the user set. In a group that was made directly, those that are not at their default."""
        keys = fields(self)  # type: ignore[arg-type]
        defaults = {key.name: key.default if key.default_factory is MISSING else key.default_factory() for key in keys}
        unset = defaults if self._defaulted is None else self._defaulted
        return {self.prefix + name for name in defaults if getattr(self, name) != unset.get(name, MISSING)}

    def given_only(self, keys: Collection[str]) -> Self:
        """Count only these dotted keys as set by the user, and any that is changed later. Returns the group."""
        named = {key.removeprefix(self.prefix).partition(".")[0] for key in keys if key.startswith(self.prefix)}
        names = [key.name for key in fields(self)]  # type: ignore[arg-type]
        self._defaulted = {name: copy(getattr(self, name)) for name in names if name not in named}
        return self

    def _check_choices(self) -> None:
        for key in fields(self):  # type: ignore[arg-type]
            if get_origin(key.type) is Literal and getattr(self, key.name) not in get_args(key.type):
                raise unknown(self.prefix + key.name, getattr(self, key.name), get_args(key.type))

    def _check_range(self, low: float, high: float, *names: str, above: bool = False) -> None:
        for name in names:
            value = getattr(self, name)
            if value is None:
                continue
            if not (isinstance(value, int | float) and low <= value <= high and value < math.inf) or (
                above and value == low
            ):
                bounds = f"{'above' if above else 'at least'} {low}" + (f" and at most {high}" * (high < math.inf))
                raise UserError(f"{self.prefix}{name} must be {bounds}, not {value!r}.")
