"""metrics.jsonl: a line for each logged step. It is the truth, which progress and MLflow only follow."""

import json
import math
import os
from bisect import bisect_right
from typing import Any

from infra.errors import StorageError
from infra.storage import Location

Line = dict[str, Any]


class LogReader:
    """Reads a log that may be growing, and parses each line once."""

    def __init__(self, file: Location) -> None:
        self.file, self._text = file, b""
        self._lines: list[Line] = []

    def lines(self) -> list[Line]:
        text = _whole_lines(self.file)
        if not text.startswith(self._text):  # a resumed run has taken lines back
            self._text, self._lines = b"", []
        self._lines = self._lines + [json.loads(line) for line in text[len(self._text) :].splitlines()]
        self._text = text
        return self._lines


class LogWriter:
    """Carries on after `step`. An object store cannot append, so there lines wait in memory for `upload`."""

    def __init__(self, file: Location, step: int) -> None:
        self.file = file
        lines = _whole_lines(file).splitlines(keepends=True) if step else []
        self._encoded = lines[: bisect_right(lines, step, key=lambda line: json.loads(line)["step"])]
        if self._encoded and not file.is_remote:
            os.truncate(file.path, sum(map(len, self._encoded)))
        else:
            file.write_bytes(b"".join(self._encoded))

    def earlier(self, key: str) -> list[Line]:
        """The kept lines that have this key. Parsing them all would make a late resume slower than an early one."""
        quoted = json.dumps(key).encode()
        return [json.loads(line) for line in self._encoded if quoted in line]

    def append(self, line: Line) -> None:
        if self.file.is_remote:
            self._encoded.append(_encode(line))
            return
        try:
            with self.file.path.open("ab") as file:
                file.write(_encode(line))
        except OSError as error:
            raise StorageError(f"Could not write {self.file}: {error.strerror}.") from error

    def upload(self) -> None:
        if self.file.is_remote:
            self.file.write_bytes(b"".join(self._encoded))


def _whole_lines(file: Location) -> bytes:
    try:
        text = file.read_bytes()
    except FileNotFoundError:
        return b""
    return text[: text.rfind(b"\n") + 1]  # the last line may be half written


def _encode(line: Line) -> bytes:
    """JSON has no NaN, so a value that is not finite is left out."""
    return json.dumps({key: value for key, value in line.items() if math.isfinite(value)}).encode() + b"\n"
