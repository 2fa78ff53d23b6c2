"""Parse users' JSON, with a limit on how deeply it may nest."""

import json
from typing import Any

from pipeline.formats.limits import MAX_JSON_DEPTH

PLAIN = json.JSONDecoder()


def parse_json(text: str, decoder: json.JSONDecoder = PLAIN) -> Any:
    """The value of a JSON text. Raises ValueError if it is not JSON, or nests deeper than MAX_JSON_DEPTH."""
    too_deep = ValueError(f"it nests deeper than the limit of {MAX_JSON_DEPTH} levels")
    try:
        value = decoder.decode(text)
    except RecursionError:
        raise too_deep from None
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH and _depth(value) > MAX_JSON_DEPTH:
        raise too_deep
    return value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, (dict, list))]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth
