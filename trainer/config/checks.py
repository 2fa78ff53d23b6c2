"""How a group of keys is made from a mapping, and checked."""

import math
from collections.abc import Mapping
from dataclasses import fields
from types import NoneType
from typing import Any, Literal, Self, get_args, get_origin

from infra.errors import UserError, unknown


class ConfigGroup:
    prefix = ""

    @classmethod
    def of(cls, given: Any) -> Self:
        """The group itself, or one made from a mapping of its keys."""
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
        return cls(**given)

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
