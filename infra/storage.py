"""Files and folders, on a disk or in an object store. Nothing half-written gets its final name."""

from __future__ import annotations

import json
import os
import posixpath
import re
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import fs

from infra import file_systems
from infra.errors import StorageError, UserError
from infra.nesting import parse_json

SCHEMES = ("s3", "gs")
PARTIAL = ".partial"  # ends the name of a local file that is still being written

T = TypeVar("T")


def temporary_name(target: str = "") -> str:
    """A new name for a local file that is still being written. Its first digits tell the name that it will get."""
    return f"{_temporary_prefix(target)}{uuid.uuid4().hex[8:]}{PARTIAL}"


def _temporary_prefix(target: str) -> str:
    return f".{zlib.crc32(os.fsencode(target)):08x}"


def is_temporary(name: str) -> bool:
    """Whether `temporary_name` made the last part of this name: a dot, a version 4 UUID, and PARTIAL."""
    return bool(re.search(rf"(^|/)\.[0-9a-f]{{12}}4[0-9a-f]{{3}}[89ab][0-9a-f]{{15}}{re.escape(PARTIAL)}\Z", name))


class Location:
    """An absolute path, or an s3:// or gs:// URI.

    A missing file raises FileNotFoundError. Any other failure of the storage raises StorageError, and in an object
    store only after it has been retried for two minutes.
    """

    __slots__ = ("uri",)
    uri: str

    def __init__(self, place: str | os.PathLike[str] | Location) -> None:
        if isinstance(place, os.PathLike):
            place = os.fspath(place)
        if isinstance(place, Sized) and not isinstance(place, str):  # such as a DataFrame, whose text would be its rows
            raise UserError(f"Give a path or a URI, not a {type(place).__name__}. Save a table to a file first.")
        text = str(place)
        scheme, found, rest = text.partition("://")
        if not found or "/" in scheme:
            self.uri = os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111 (keeps symbolic links)
            return
        bucket, _, key = rest.partition("/")
        if scheme.lower() not in SCHEMES:
            raise UserError(f"{scheme}:// is not supported. Give a path, or an s3:// or gs:// URI.")
        if ":" in bucket or "@" in bucket:
            raise UserError(
                "A URI must begin with its bucket. It is logged, so credentials and the endpoint go in the environment."
            )
        if not bucket:
            raise UserError(f"{text} names no bucket. Write it as {scheme}://BUCKET/FOLDER.")
        self.uri = f"{scheme.lower()}://{bucket}{posixpath.normpath('/' + key.lstrip('/'))}".rstrip("/")

    def __str__(self) -> str:
        return self.uri

    def __repr__(self) -> str:
        return f"Location({self.uri!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self.uri == other.uri

    def __lt__(self, other: Location) -> bool:
        return self.uri < other.uri

    def __hash__(self) -> int:
        return hash(self.uri)

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self.uri.rstrip('/')}/{name}")

    @property
    def is_remote(self) -> bool:
        return not self.uri.startswith("/")

    @property
    def path(self) -> Path:
        """The path of a location that is not remote."""
        assert not self.is_remote, self.uri
        return Path(self.uri)

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return self / ".."

    def exists(self) -> bool:
        return self._info().type != fs.FileType.NotFound

    def is_file(self) -> bool:
        return self._info().type == fs.FileType.File

    def is_dir(self) -> bool:
        return self._info().type == fs.FileType.Directory

    def size(self) -> int:
        """The file's length in bytes."""
        if (size := self._info().size) is None:
            raise FileNotFoundError(self.uri)
        return size

    def version(self) -> str | None:
        """A token that changes whenever this file is written, even to the same size. None if there is no such file."""

        def read(system: fs.FileSystem) -> str | None:
            if isinstance(system, fs.S3FileSystem):  # whose times are whole seconds
                with system.open_input_file(self._key) as file:
                    return repr([file.size(), *map(file.metadata().get, ("ETag", "Last-Modified"))])
            if not (info := system.get_file_info(self._key)).is_file:
                return None
            # `cp -p` and exiftool put the modification time back, but nothing can put back the change time.
            return repr([info.size, info.mtime_ns, None if self.is_remote else self.path.stat().st_ctime_ns])

        try:
            return self._try(read)
        except FileNotFoundError:
            return None

    def children(self) -> list[Location]:
        """The files and folders directly inside, sorted. A missing folder has none."""
        # On GCS, Arrow lists a sub-folder only if it has a marker object, and most have none (apache/arrow issue
        # 35993). So there we list all that lies below.
        below = self._list(recursive=self.uri.startswith("gs://"))
        return sorted({self / self._relative(info).partition("/")[0] for info in below})

    def files(self, recursive: bool = True) -> dict[str, int]:
        """The size of each file below, by its relative name, sorted."""
        return dict(sorted((self._relative(info), info.size) for info in self._list(recursive) if info.is_file))

    def open(self) -> pa.NativeFile:
        """Open for random access. Reads from the open file are not retried."""
        return self._try(lambda system: system.open_input_file(self._key))

    def read_bytes(self) -> bytes:
        def read(system: fs.FileSystem) -> bytes:
            with file_systems.open_stream(system, self._key) as file:
                return file.read()

        return self._try(read)

    def read_range(self, offset: int, size: int) -> bytes:
        def read(system: fs.FileSystem) -> bytes:
            with system.open_input_file(self._key) as file:
                return file.read_at(size, offset)

        return self._try(read)

    def read_text(self) -> str:
        """The file as UTF-8, without any byte order mark. Raises UserError if it is not UTF-8."""
        try:
            return self.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise UserError(f"{self} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None

    def read_json(self) -> Any:
        """The file's JSON value. Raises UserError if it holds none."""
        text = self.read_text()
        try:
            return parse_json(text)
        except ValueError as error:
            raise UserError(f"{self} is not valid JSON ({error}). Restore it, or write it again.") from None

    @contextmanager
    def local_file(self) -> Iterator[Path]:
        """This file on the local disk: itself, or a copy that lasts as long as the block."""
        if not self.is_remote:
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="unireco-") as folder:
            self.copy_to(Location(folder) / self.name)
            yield Path(folder, self.name)

    @contextmanager
    def local_folder(self) -> Iterator[Path]:
        """This folder on the local disk: itself, or a copy that lasts as long as the block."""
        if not self.is_remote:
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="unireco-") as copy:
            for name in self.files():
                (self / name).copy_to(Location(copy) / name)
            yield Path(copy)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a local path to write to. It becomes this file, whole, only if the block ends well."""
        folder = Path(tempfile.gettempdir()) if self.is_remote else self.path.parent
        partial = folder / temporary_name(self.name)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            yield partial
            if self.is_remote:
                self._try(lambda system: file_systems.upload(partial, system, self._key))
            else:
                with partial.open("rb") as file:
                    os.fsync(file.fileno())
                partial.replace(self.path)
        except OSError as error:
            raise StorageError(f"Could not write {self}: {error.strerror or error}.") from error
        finally:
            if partial.exists():
                partial.unlink()

    def remove_temporary(self) -> None:
        """Delete what killed commands left of their writing of this file. The caller holds its lease."""
        if not self.is_remote:
            for leftover in self.path.parent.glob(f"{_temporary_prefix(self.name)}*{PARTIAL}"):
                if is_temporary(leftover.name) and leftover.is_file():
                    leftover.unlink(missing_ok=True)

    def copy_to(self, target: Location) -> None:
        """Replace `target` with a copy of this file, in one step."""
        with target.writing() as partial:
            self._try(lambda system: file_systems.download(system, self._key, partial))

    def move_to(self, target: Location) -> None:
        """Replace `target` with this file, in one step. On a disk, both must lie in the same file system."""
        if self.is_remote or target.is_remote:
            self.copy_to(target)
            self.remove()
            return
        with target.writing() as partial:
            self.path.replace(partial)

    def write_bytes(self, data: bytes) -> None:
        """Replace the file in one step, making its folders if they are missing."""
        with self.writing() as partial:
            partial.write_bytes(data)

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def write_json(self, value: object) -> None:
        self.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n")

    def remove(self) -> None:
        """Delete this file, or this folder with all that is in it, if it is there."""
        with suppress(FileNotFoundError):  # also when a request is repeated because its answer was lost
            if self.is_file():
                self._try(lambda system: system.delete_file(self._key))
            elif self.is_dir():
                self._try(lambda system: system.delete_dir(self._key))

    def arrow(self) -> tuple[fs.FileSystem, str]:
        """The file system and the path within it, for libraries that take those."""
        scheme = self.uri.partition("://")[0] if self.is_remote else "file"
        return file_systems.file_system(scheme, os.getpid()), self._key

    @property
    def _key(self) -> str:
        return self.uri.partition("://")[2] if self.is_remote else self.uri

    def _info(self) -> fs.FileInfo:
        return self._try(lambda system: system.get_file_info(self._key))

    def _list(self, recursive: bool) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self._key, allow_not_found=True, recursive=recursive)
        return self._try(lambda system: system.get_file_info(selector))

    def _relative(self, info: fs.FileInfo) -> str:
        return info.path[len(self._key.rstrip("/")) + 1 :]

    def _try(self, action: Callable[[fs.FileSystem], T]) -> T:
        if "\0" in self.uri:
            raise UserError(f"{self.uri!r} is no path: it holds a NUL character. Take that out.")
        return file_systems.retried(lambda: action(self.arrow()[0]), self.uri, self._key)
