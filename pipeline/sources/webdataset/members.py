"""The members of other people's tars, gathered into samples."""

import re
import tarfile
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import BinaryIO, NamedTuple

from infra.errors import StorageError
from infra.storage import Location
from pipeline.formats.fetch import is_gzipped, open_unpacked
from pipeline.formats.limits import MAX_ROW_BYTES
from pipeline.formats.record import Span
from pipeline.sources.files import is_image_name

# WebDataset's rule: the key runs to the first dot of the base name, and the rest is the field.
MEMBER = re.compile(r"(?P<key>(?:.*/)?[^./]+)\.(?P<field>[^/]+)")
OTHER_PACKINGS = {
    b"BZh9": "packed with bzip2",
    b"\xfd7zX": "packed with xz",
    b"(\xb5/\xfd": "packed with zstd",
    b"PK\x03\x04": "a zip file",
}


class TarMember(NamedTuple):
    """A file in a tar. `content` is None if it was not asked for, or is larger than MAX_ROW_BYTES."""

    key: str
    field: str
    span: Span
    content: bytes | None


class TarListing(NamedTuple):
    """The members of each sample of a tar and, if it could not be read to its end, why not."""

    samples: list[list[TarMember]]
    damage: str | None


def is_image_field(field: str) -> bool:
    return is_image_name(f"key.{field}")


def list_tar(tar: Location, wanted: Callable[[str, int], bool]) -> TarListing:
    """Gather the members that share a key, wherever they stand: `tar` does not sort a folder's files.

    Args:
        tar: The tar, which may be gzipped.
        wanted: Whether to read the content of a member, given its field and its size.
    """
    samples: list[list[TarMember]] = []
    latest: dict[str, tuple[list[TarMember], set[str]]] = {}
    damage = None
    try:
        for key, run in groupby(_members(tar, wanted), key=lambda member: member.key):
            members = list(run)
            fields = {member.field for member in members}
            if key not in latest or not fields.isdisjoint(latest[key][1]):  # a key may come again, for another sample
                latest[key] = ([], set())
                samples.append(latest[key][0])
            latest[key][0].extend(members)
            latest[key][1].update(fields)
    except StorageError:  # a refusal is also a ValueError
        raise
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:  # all from tarfile
        damage = str(error)
    return TarListing([part for members in samples for part in _by_last_dot(members)], damage)


def _by_last_dot(members: list[TarMember]) -> list[list[TarMember]]:
    """The samples in these members: several, if their names have dots of their own, as in a.1.jpg and a.1.txt."""
    if not all("." in member.field for member in members):
        return [members]
    parts: dict[str, list[TarMember]] = {}
    for member in members:
        middle, _, field = member.field.rpartition(".")
        parts.setdefault(middle, []).append(member._replace(key=f"{member.key}.{middle}", field=field))
    # In 0.input.jpg, 0.input.json and 0.output.txt, the dots belong to the fields.
    kinds = [{is_image_field(member.field) for member in part} for part in parts.values()]
    return list(parts.values()) if kinds.count({True, False}) > kinds.count({False}) else [members]


class _Headers:
    """A stream for tarfile, which would read as many bytes as a long name or a pax header claims to have."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream, self.seek, self.tell = stream, stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_ROW_BYTES:
            raise tarfile.ReadError(f"a header has {size:,} bytes; the limit is {MAX_ROW_BYTES:,}")
        return self.stream.read(size)


def _members(tar: Location, wanted: Callable[[str, int], bool]) -> Iterator[TarMember]:
    gzipped = is_gzipped(tar)
    with open_unpacked(tar) as stream:
        if packing := OTHER_PACKINGS.get(stream.read(4)):
            raise tarfile.ReadError(f"it is {packing}, and only a plain or gzipped tar can be read; unpack it")
        stream.seek(0)
        with tarfile.open(fileobj=_Headers(stream), mode="r:") as archive:  # type: ignore[call-overload]
            while info := archive.next():
                archive.members.clear()  # it would keep every header
                if info.size < 0 or archive.offset < info.offset_data:  # tarfile would loop for ever: CVE-2025-8194
                    raise tarfile.ReadError("a member's size is negative")
                name = MEMBER.fullmatch(info.name.removeprefix("./"))
                if not info.isfile() or not name or re.match(r"__[^/]*__(/|$)", name["key"]):
                    continue
                field, content = name["field"].lower(), None
                if info.size <= MAX_ROW_BYTES and wanted(field, info.size):
                    stream.seek(info.offset_data)
                    content = stream.read(info.size)
                yield TarMember(name["key"], field, Span(info.offset_data, info.size, gzipped), content)
            stream.seek(archive.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end
                raise tarfile.ReadError("it does not end as a tar does")
