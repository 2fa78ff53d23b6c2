"""JSON with a stated limit on its depth, so that nothing which walks it later runs out of stack."""

import json
from typing import Any

MAX_DEPTH = 100


class TooDeep(ValueError):
    """Lists and mappings are nested more than MAX_DEPTH deep."""

    def __str__(self) -> str:
        return f"it is nested too deep: the limit is {MAX_DEPTH} levels"


def parse_json(text: str | bytes, **options: Any) -> Any:
    """`json.loads` with these options. Raises ValueError for whatever is not JSON or is nested too deep."""
    try:
        value = json.loads(text, **options)
    except RecursionError:
        raise TooDeep from None
    level = [[value]]
    for _ in range(MAX_DEPTH + 1):
        level = [
            inner.values() if isinstance(inner, dict) else inner  # type: ignore[misc]
            for outer in level
            for inner in outer
            if isinstance(inner, (dict, list))
        ]
        if not level:
            return value
    raise TooDeep
