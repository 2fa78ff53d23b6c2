"""The handler of unireco's logger. It writes to the standard streams, whatever their encoding."""

import codecs
import io
import logging
import sys
import time
from contextlib import nullcontext
from typing import Any, TextIO

ESCAPE = "unireco.escape"
COLOURS = {logging.WARNING: "yellow", logging.ERROR: "bold red"}


class StreamsHandler(logging.Handler):
    """Sends warnings and errors to standard error, and all else to standard output.

    Unlike the standard handlers, it lets a failed write raise, so that a command ends when its pipe is closed.
    """

    wrote_at = 0.0
    _status_width = 0

    def show_status(self, text: str) -> None:
        """Write a line with no end, which the next one overwrites. An empty text erases it."""
        with self.lock or nullcontext():
            if self._status_width or text:
                sys.stdout.write(f"\r{' ' * self._status_width}\r{printable(sys.stdout, text)}")
                sys.stdout.flush()
            self._status_width = len(text)

    def emit(self, record: logging.LogRecord) -> None:
        self.wrote_at = time.monotonic()
        self.show_status("")
        is_problem = record.levelno >= logging.WARNING
        stream = sys.stderr if is_problem or getattr(record, "to_stderr", False) else sys.stdout
        label = f"{record.levelname.lower()}: " if is_problem else ""
        text = printable(stream, self.format(record))
        if label and stream.isatty():
            from rich.console import Console
            from rich.text import Text

            line = Text.assemble((label, COLOURS.get(record.levelno, "")), text)
            Console(file=stream).print(line, soft_wrap=True)
        else:
            stream.write(f"{label}{text}\n")
            stream.flush()


def escape_what_cannot_be_encoded() -> None:
    """Keep any library's printing from raising for a character that a standard stream's encoding lacks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=ESCAPE)


def printable(stream: TextIO, text: str) -> str:
    """The text, with an escape such as \\xe9 for each character that the stream's encoding lacks."""
    stream = getattr(stream, "rich_proxied_file", stream)  # while a bar is drawn
    encoding = getattr(stream, "encoding", None) or "utf-8"
    keeps_bytes = getattr(stream, "errors", None) in ("surrogateescape", ESCAPE)
    return text.encode(encoding, ESCAPE if keeps_bytes else "backslashreplace").decode(encoding, "surrogateescape")


def _escape(failure: Any) -> tuple[str | bytes, int]:
    """A file name's undecodable byte (PEP 383) goes out as it came in, so that a printed path still works."""
    one = UnicodeEncodeError(failure.encoding, failure.object, failure.start, failure.start + 1, failure.reason)
    is_byte = "\udc80" <= failure.object[failure.start] <= "\udcff"
    return codecs.lookup_error("surrogateescape" if is_byte else "backslashreplace")(one)


codecs.register_error(ESCAPE, _escape)
