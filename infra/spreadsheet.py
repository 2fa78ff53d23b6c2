"""CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable
from typing import TextIO

# https://owasp.org/www-community/attacks/CSV_Injection. A signed number is no formula.
FORMULA = re.compile(r"[=@\t\r]|[+-](?!\d+\.?\d*\Z)")


def write_rows(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    """Write CSV lines, with every digit of each float. A text that a spreadsheet would run gets a ' in front."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerows(
        [f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in row] for row in rows
    )
