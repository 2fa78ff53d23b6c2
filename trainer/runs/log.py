"""metrics.jsonl: a line for each logged step. It is the truth, which progress and MLflow only follow."""

import json
import math
import os
from bisect import bisect_right
from contextlib import suppress
from typing import Any

from infra.errors import Damaged, StorageError
from infra.storage import Location

Line = dict[str, Any]


class LogReader:
    """Reads a log that may be growing. Each call reads and parses only what is new."""

    def __init__(self, file: Location) -> None:
        self.file = file
        self._lines: list[Line] = []
        self._last, self._offset = b"", 0  # the last line that was read, and where it begins

    def lines(self) -> list[Line]:
        tail = _whole_lines(self.file, self._offset)
        if not tail.startswith(self._last):  # a resumed run has taken lines back
            self._lines, self._last, self._offset = [], b"", 0
            tail = _whole_lines(self.file)
        if new := tail[len(self._last) :].splitlines(keepends=True):
            self._lines = self._lines + [_decode(line, self.file) for line in new]
            self._last, self._offset = new[-1], self._offset + len(tail) - len(new[-1])
        return self._lines


class LogWriter:
    """Carries on after `step`. An object store cannot append, so there lines wait in memory for `upload`."""

    def __init__(self, file: Location, step: int) -> None:
        self.file = file
        lines = _whole_lines(file).splitlines(keepends=True) if step else []
        self._encoded = lines[: bisect_right(lines, step, key=lambda line: _decode(line, file)["step"])]
        if self._encoded and not file.is_remote:
            os.truncate(file.path, sum(map(len, self._encoded)))
        else:
            file.write_bytes(b"".join(self._encoded))

    def __len__(self) -> int:
        """The lines that an upload would send."""
        return len(self._encoded)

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


def _whole_lines(file: Location, offset: int = 0) -> bytes:
    try:
        size = file.size() - offset
        text = file.read_range(offset, size) if size > 0 else b""
    except FileNotFoundError:
        return b""
    return text[: text.rfind(b"\n") + 1]  # the last line may be half written


def _decode(encoded: bytes, file: Location) -> Line:
    with suppress(ValueError, RecursionError):
        if isinstance(line := json.loads(encoded), dict) and isinstance(line.get("step"), int):
            return line
    raise Damaged(file, f"the line {encoded[:40]!r}… is not a logged step", "Delete that line.")


def _encode(line: Line) -> bytes:
    """JSON has no NaN, so a value that is not finite is left out."""
    return json.dumps({key: value for key, value in line.items() if math.isfinite(value)}).encode() + b"\n"
