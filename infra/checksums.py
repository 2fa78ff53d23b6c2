"""JSON files that carry their own checksum, so that a changed byte is noticed when they are read."""

import hashlib
import json
from typing import Any

from infra.errors import Damaged, check_format
from infra.nesting import parse_json
from infra.storage import Location

KEY = "checksum"


def write_sealed(file: Location, content: dict[str, Any]) -> None:
    """Write a JSON object, with the checksum of its content as one more key."""
    content = json.loads(json.dumps(content))  # as it will be read back
    file.write_json(content | {KEY: _checksum(content)})


def read_sealed(file: Location, newest: int | None = None) -> dict[str, Any]:
    """The object without its checksum. A file that has none, as in format 1's first folders, is taken as it is.

    Args:
        file: The JSON file.
        newest: The newest format that the caller reads. A later one is refused, and never taken for damage.

    Raises:
        Damaged: The file is missing, is not a JSON object, or is not as it was written.
    """
    try:
        data = file.read_bytes()
    except FileNotFoundError:
        raise Damaged(file, "it is missing") from None
    try:
        content = parse_json(data)
    except ValueError as error:
        raise Damaged(file, f"it is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise Damaged(file, "it is not a JSON object")
    if newest and isinstance(version := content.get("format"), int) and version > newest:
        check_format(content, newest, file)
    if KEY in content and content.pop(KEY) != _checksum(content):
        raise Damaged(file, f'it does not match its checksum; after an edit of your own, delete its "{KEY}" key')
    if newest and "format" in content:
        check_format(content, newest, file)
    return content


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
