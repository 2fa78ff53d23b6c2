"""CSV files that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable
from typing import TextIO

# https://owasp.org/www-community/attacks/CSV_Injection. A signed number is no formula.
FORMULA = re.compile(r"[=@\t\r\n]|[+-](?!\d+\.?\d*\Z)")


def guarded(text: str) -> str:
    """The text, with a ' in front if a spreadsheet would run it."""
    return f"'{text}" if FORMULA.match(text) else text


def write_rows(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    """Write CSV lines, with every digit of each float. A text that a spreadsheet would run gets a ' in front."""
    for row in rows:
        # csv quotes a line break only if it is part of the terminator, and readers end a row at either character.
        line = io.StringIO()
        cells = (guarded(cell) if isinstance(cell, str) else cell for cell in row)
        csv.writer(line, lineterminator="\r\n").writerow(cells)
        file.write(line.getvalue().removesuffix("\r\n") + "\n")


def csv_lines(rows: Iterable[Iterable[object]]) -> str:
    """What `write_rows` would write."""
    write_rows(text := io.StringIO(), rows)
    return text.getvalue()
