"""Get the bytes that records refer to: from files, tars and Parquet, many objects at once."""

import gzip
import io
import os
import stat
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from infra.cluster.spill import Spilled
from infra.errors import STORAGE_FAULTS, StorageError, UserError
from infra.storage import Location
from pipeline.formats.base64_text import from_base64
from pipeline.formats.images import read_file
from pipeline.formats.limits import BadImage, check_file_size
from pipeline.formats.record import Cell, ImageRef, Span

OBJECTS_AT_ONCE = 16
BUFFER_BYTES = 2**20
GZIP_MAGIC = b"\x1f\x8b"

Item = TypeVar("Item")
Result = TypeVar("Result")


def read_ahead(read: Callable[[Item], Result], items: Iterable[Item], *, remote: bool) -> Iterator[Result]:
    """`map`, but if the items are remote a bounded number of reads is under way at once."""
    if not remote:
        yield from map(read, items)
        return
    with ThreadPoolExecutor(OBJECTS_AT_ONCE) as threads:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(threads.submit(read, item))
            if len(pending) == OBJECTS_AT_ONCE:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def any_remote(uris: Iterable[str]) -> bool:
    return any(not uri.startswith("/") for uri in uris)


def local_size(uri: str) -> int | None:
    """The size of a file on a disk, at a tenth of the cost of `Location.size`. None for anything else."""
    facts = _stat(uri) if uri.startswith("/") else None
    return facts and facts.st_size


def version_of(uri: str) -> object:
    """As `Location.version`, and as quick on a disk as `local_size`."""
    if not uri.startswith("/"):
        return Location(uri).version()
    facts = _stat(uri)
    return facts and (facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)


def read_span(uri: str, offset: int, size: int) -> bytes:
    """As `Location.read_range`, and several times as quick on a disk."""
    if uri.startswith("/"):
        with suppress(OSError, ValueError), open(uri.encode(), "rb", buffering=0) as file:  # noqa: PTH123
            return os.pread(file.fileno(), size, offset)
    return Location(uri).read_range(offset, size)  # which also words any failure


def _stat(path: str) -> os.stat_result | None:
    """None if there is no such file."""
    try:
        facts = os.stat(path.encode())  # noqa: PTH116 (as bytes, so that the locale plays no part)
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno in STORAGE_FAULTS:
            raise StorageError(f"The storage failed at {path}: {error.strerror}.") from error
        return None
    return None if stat.S_ISDIR(facts.st_mode) else facts


@contextmanager
def open_stream(file: Location) -> Iterator[BinaryIO]:
    """A seekable file for other libraries to read, whose every failure is a StorageError, raised after retries."""
    with io.BufferedReader(_Ranges(file), BUFFER_BYTES) as stream:
        yield stream


def is_gzipped(file: Location) -> bool:
    return file.size() > len(GZIP_MAGIC) and file.read_range(0, len(GZIP_MAGIC)) == GZIP_MAGIC


@contextmanager
def open_unpacked(file: Location) -> Iterator[BinaryIO]:
    """As `open_stream`, and unpacked if it is gzipped."""
    gzipped = is_gzipped(file)
    with open_stream(file) as stream:
        try:
            yield gzip.GzipFile(fileobj=stream) if gzipped else stream  # type: ignore[misc]
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{file} is a damaged gzip file ({error}). Download it again.") from None


@contextmanager
def open_parquet(file: Location) -> Iterator[pq.ParquetFile]:
    with open_stream(file) as stream:
        try:
            yield pq.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{file} is a damaged Parquet file ({error}). Download it again.") from None


def fetch(images: Iterable[ImageRef]) -> Iterator[tuple[ImageRef, bytes | BadImage]]:
    """Each image's bytes, or why there are none, in the order that is quickest to read."""
    direct = []
    packed = defaultdict(list)
    for image in images:
        if isinstance(image.part, Cell):
            packed[image.uri, image.part.column, image.part.row_group].append(image)
        elif isinstance(image.part, Span) and image.part.gzipped:
            packed[image.uri, "", 0].append(image)
        else:
            direct.append(image)

    remote = any_remote(image.uri for image in direct)
    yield from zip(direct, read_ahead(_read_directly, direct, remote=remote), strict=True)
    for (uri, column, row_group), members in packed.items():
        if column:
            yield from _read_cells(Location(uri), column, row_group, members)
        else:
            yield from _read_gzipped(Location(uri), members)


def _read_directly(image: ImageRef) -> bytes | BadImage:
    try:
        if isinstance(image.part, Spilled):
            return from_base64(image.part.load())
        if isinstance(image.part, Span):
            check_file_size(image.part.size)
            return read_span(image.uri, image.part.offset, image.part.size)
        if size := local_size(image.uri):
            check_file_size(size)
            return read_span(image.uri, 0, size)
        return read_file(Location(image.uri))
    except BadImage as fault:
        return fault


def _read_gzipped(tar: Location, members: list[Any]) -> Iterator[tuple[ImageRef, bytes | BadImage]]:
    with open_unpacked(tar) as stream:
        for image in sorted(members, key=lambda image: image.part.offset):
            try:
                check_file_size(image.part.size)
            except BadImage as fault:
                yield image, fault
                continue
            stream.seek(image.part.offset)
            yield image, stream.read(image.part.size)


def _read_cells(
    file: Location, column: str, row_group: int, members: list[Any]
) -> Iterator[tuple[ImageRef, bytes | BadImage]]:
    wanted = defaultdict(list)
    for image in members:
        wanted[image.part.row].append(image)
    with open_parquet(file) as parquet:
        batches = parquet.iter_batches(16, row_groups=[row_group], columns=[column], use_threads=False)
        for row, cell in enumerate(cell for batch in batches for cell in batch[0]):
            for image in wanted.pop(row, ()):
                value = (cell if image.part.item is None else cell[image.part.item]).as_py()
                data = value.get("bytes") if isinstance(value, dict) else value
                if data is None and image.part.otherwise:
                    data = _read_directly(ImageRef(image.name, image.part.otherwise))
                yield image, BadImage("missing file", "its cell is empty") if data is None else data
            if not wanted:
                return


class _Ranges(io.RawIOBase):
    def __init__(self, file: Location) -> None:
        self.file, self.length, self.position = file, file.size(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.length}[whence]
        return self.position

    def readall(self) -> bytes:
        return self._take(self.length)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, most: int) -> bytes:
        size = min(most, self.length - self.position)
        try:
            data = self.file.read_range(self.position, size) if size > 0 else b""
        except FileNotFoundError:
            raise StorageError(f"{self.file} went away while it was being read.") from None
        self.position += len(data)
        return data
