"""Users' text files. Their encoding is the one that the user names, and is never guessed."""

import codecs
import io
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any, TextIO

from infra.errors import UserError
from infra.nesting import parse_json
from infra.storage import Location
from pipeline.formats.fetch import open_unpacked
from pipeline.formats.limits import MAX_FILE_BYTES, MAX_LINE_TO_PASS_OVER, MAX_ROW_BYTES

UTF8 = "utf-8"


def encoding_named(name: str) -> str:
    """Python's own name for an encoding, such as cp1252 for windows-1252. Raises UserError if it has none."""
    try:
        "".encode(name)  # also refuses codecs that are not for text, such as base64
        return codecs.lookup(name).name.removesuffix("-sig")
    except (LookupError, ValueError):
        raise UserError(f"Unknown --encoding {name!r}. Give one such as utf-8, cp1252, utf-16 or gb18030.") from None


def wrong_encoding(encoding: str) -> str:
    """The end of a sentence about a file that could not be decoded."""
    cure = "Save it as UTF-8, or give `unireco shard` its --encoding (Excel saves cp1252, or utf-16)."
    return f"is not {encoding.upper()} text. {cure}"


def decode(data: bytes, encoding: str = UTF8) -> str:
    """Bytes as text, without a byte-order mark. Raises UnicodeError."""
    return data.decode(codec(encoding))


@contextmanager
def open_text(file: Location, encoding: str = UTF8) -> Iterator[TextIO]:
    """A text file, which may be gzipped, with every line end as \\n. Bytes that do not decode raise UserError."""
    with open_unpacked(file) as stream:
        try:
            yield io.TextIOWrapper(stream, encoding=codec(encoding))
        except UnicodeDecodeError as error:
            raise UserError(
                f"{file}, with its byte {error.object[error.start]:#04x}, {wrong_encoding(encoding)}"
            ) from None
        except UnicodeError:
            raise UserError(f"{file} {wrong_encoding(encoding)}") from None


def read_text(file: Location, encoding: str = UTF8) -> str:
    """The whole of a text file of at most MAX_FILE_BYTES characters."""
    pieces, length = [], 0
    with open_text(file, encoding) as text:
        while piece := text.read(MAX_ROW_BYTES):
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_FILE_BYTES:
                raise UserError(f"{file} has over {MAX_FILE_BYTES:,} characters. Cut it up, or save it as JSON Lines.")
    return "".join(pieces)


def read_json(file: Location, encoding: str = UTF8, **options: Any) -> Any:
    """The value that a JSON file holds. `options` are those of `json.loads`."""
    text = read_text(file, encoding)
    try:
        return parse_json(text, **options)
    except ValueError as error:
        raise UserError(f"{file} cannot be read as JSON ({error}). Fix it, or download it again.") from None


def read_lines(file: Location, encoding: str = UTF8) -> Iterator[str | None]:
    """A text file's lines, with None in place of one of MAX_ROW_BYTES characters or more."""
    with open_text(file, encoding) as text:
        while line := text.readline(MAX_ROW_BYTES):
            if len(line) < MAX_ROW_BYTES:
                yield line
                continue
            length = len(line)
            while line and not line.endswith("\n"):
                line = text.readline(MAX_ROW_BYTES)
                length += len(line)
                if length > MAX_LINE_TO_PASS_OVER:
                    raise UserError(
                        f"{file} has a line of over {MAX_LINE_TO_PASS_OVER:,} characters, and a row may have "
                        f"{MAX_ROW_BYTES:,}. Check that it is the right file, or take that line out."
                    )
            yield None


def first_lines(file: Location, encoding: str, count: int, length: int) -> list[str]:
    """Up to `count` lines from the start of a file, each cut to `length` characters."""
    with closing(read_lines(file, encoding)) as lines:  # type: ignore[type-var]
        return [(line or "")[:length] for line in islice(lines, count)]


def codec(encoding: str) -> str:
    """The codec that reads an encoding, passing over the byte-order mark that Windows puts before UTF-8."""
    return "utf-8-sig" if encoding == UTF8 else encoding
