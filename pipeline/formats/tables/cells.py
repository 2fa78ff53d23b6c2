"""The value of a cell as text."""

import math
import re

from infra.errors import UserError
from pipeline.formats.names import name_key

WHOLE_NUMBER = re.compile(r"(-?\d+)[.,](?:0{1,2}|0{4,})")  # 1,000 and 1.000 may be a thousand
SCIENTIFIC = re.compile(r"(-?\d)(?:\.(\d+))?[eE]\+(\d\d)")  # as numpy.savetxt writes every number


class NotText(UserError):
    """A cell holds an object or a list where a text or a number is needed."""


def as_text(value: object) -> str:
    """A text or a number, without the space around it. A missing value gives "", and an object raises NotText."""
    if isinstance(value, str):
        return value.strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # pandas turns whole numbers into floats if one is missing
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    if isinstance(value, dict):
        raise NotText(f"an object (with the keys {', '.join(map(str, value))[:200]}) stands where text is needed")
    if isinstance(value, list | tuple):
        raise NotText("a list stands where one value is needed")
    return str(value).strip()


def whole_number(text: str) -> str:
    """An id or a label without the `.0` that pandas and spreadsheets add. Leading zeros stay."""
    if not text[-1:].isdigit() or text.isdigit():  # as with most, which spares the patterns
        return text
    if number := WHOLE_NUMBER.fullmatch(text):
        return number[1]
    if number := SCIENTIFIC.fullmatch(text):
        digits, places = number[2] or "", int(number[3])
        if len(digits) >= places and not digits[places:].strip("0"):  # in 1.23457E+11, digits are lost
            return number[1] + digits[:places]
    return text


def fold(name: str) -> str:
    """A name without letter case, spaces and punctuation, for comparing."""
    return re.sub(r"[\W_]+", "", name_key(name))
