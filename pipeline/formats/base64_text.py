"""A picture that a table holds as base64 text."""

import base64
import re

from pipeline.formats.limits import BadImage

# A data URI; or how JPEG, PNG, GIF and WebP begin, also as Python prints bytes; or more than any path's length.
BASE64 = re.compile(
    r"\s*(?:data:[^,]{0,200};base64,|(?:b')?(?=[/_]9j[/_]|iVBORw0KGgo|R0lGOD|UklGR|[\w+/-]{1024})(?=[\w+/-]{40}))",
    re.ASCII,
)


def is_base64(cell: object) -> bool:
    return isinstance(cell, str) and len(cell) > 40 and bool(BASE64.match(cell))


def from_base64(text: str) -> bytes:
    """The bytes of a text that `is_base64`, in either alphabet, with or without its padding."""
    try:
        return base64.urlsafe_b64decode(BASE64.split(text, maxsplit=1)[1] + "==")
    except ValueError:
        raise BadImage("damaged image", "its base64 text is cut short or holds other characters") from None
