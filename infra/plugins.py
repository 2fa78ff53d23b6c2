"""Users' own losses and towers, named as `module:Class`."""

import inspect
import pkgutil
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from infra.errors import UserError


def is_plugin(name: str) -> bool:
    """Whether a name has the form `module:Class`."""
    return re.fullmatch(r"[\w.]+:[\w.]+", name) is not None


def load(name: str) -> type[nn.Module]:
    """Import the class. Raises UserError if that fails, or if it is no `torch.nn.Module`."""
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import {name} ({error}). Install its module, or put it on PYTHONPATH.") from error
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UserError(f"{name} is not a subclass of torch.nn.Module.")
    return found


def find(name: str, options: Mapping[str, Any]) -> type[nn.Module]:
    """Import the class, and check that it takes these options."""
    found = load(name)
    try:
        inspect.signature(found).bind(**options)
    except TypeError as error:
        raise UserError(f"{name}{inspect.signature(found)} does not fit its options: {error}.") from None
    return found
