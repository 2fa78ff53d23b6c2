"""Other people's WebDataset tars: img2dataset's, CLIP_benchmark's, and unireco's own."""

import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple

from infra import console
from infra.errors import StorageError, UserError
from infra.storage import Location
from pipeline.dataset.integrity import verify_own_tars
from pipeline.dataset.reader import MANIFEST, DataSet
from pipeline.formats.fetch import is_gzipped, open_unpacked, read_ahead
from pipeline.formats.json_text import parse_json
from pipeline.formats.limits import MAX_ROW_BYTES
from pipeline.formats.record import Contents, ImageRef, Record, Rejection, Span
from pipeline.formats.tables import TOO_LARGE, as_text
from pipeline.sources.base import PathOption, Source
from pipeline.sources.files import folder_of, is_image_name, list_files, matching, not_found, split_of_file

MEMBER = re.compile(r"(?P<key>(?:.*/)?[^./]+)\.(?P<field>[^/]+)")
SMALL_FIELDS = ("txt", "json", "cls")


class _Member(NamedTuple):
    key: str
    field: str
    span: Span
    content: bytes | None


@dataclass
class WebDataset(Source):
    """A folder of tars, one tar, or a quoted list such as 'data/{00000..00099}.tar', joined by :: if several.

    Args:
        class_names: A name a line, for the numbers in .cls. Default: classnames.txt in INPUT.
    """

    class_names: PathOption = None

    def inputs(self, origin: Location) -> list[Location]:
        from braceexpand import braceexpand

        try:
            patterns = [] if origin.exists() else origin.uri.split("::")
            return [Location(name) for pattern in patterns for name in braceexpand(pattern, escape=False)] or [origin]
        except ValueError:
            raise UserError(f"{origin} has a brace that is not closed. Write it as '{{00000..00099}}.tar'.") from None

    def read(self, origin: Location) -> Contents:
        given = self.inputs(origin)
        root = folder_of(given[0])
        if origin.is_dir():
            tars = {name: origin / name for name in sorted(matching(list_files(origin), r".*\.(tar|tar\.gz|tgz)"))}
            if not tars:
                raise not_found(".tar files", origin, "img2dataset writes them with --output_format webdataset.")
        else:
            tars = {tar.uri.removeprefix(f"{root.uri}/"): tar for tar in given}
        splits = {name: split_of_file("/".join(name.split("/")[-2:])) for name in tars}
        if not origin.is_dir() and len(set(splits.values())) == 1:
            splits = dict.fromkeys(tars)  # the user picked these, whatever they are called

        verify_own_tars(tars.values())
        names = self._class_names(root)
        kind = root / "dataset_type.txt"
        reader = _TarReader(names, caption_a_line=kind.is_file() and kind.read_text().strip() == "retrieval")
        found = []
        with console.progress("Listing tars", len(tars)) as report:
            for records in read_ahead(
                lambda name: reader.read(name, tars[name], splits[name]), tars, remote=root.is_remote
            ):
                found.append(records)
                report(len(found))

        counts = Counter(record.id for records in found for record in records)
        for name, records in zip(tars, found, strict=True):
            for record in records:
                if isinstance(record, Record) and counts[record.id] > 1:
                    record.id = f"{name}/{record.id}"  # keys need only be unique within a tar
        classes = DataSet(root).classes if _is_ours(root) else {name: [name.replace("_", " ")] for name in names}
        return Contents((record for records in found for record in records), classes)

    def _class_names(self, root: Location) -> list[str]:
        file = self.class_names or root / "classnames.txt"
        if self.class_names and not file.is_file():
            raise UserError(f"There is no file {file}. Check --class_names.")
        return [line.strip() for line in file.read_text().strip().splitlines()] if file.is_file() else []


def _is_ours(root: Location) -> bool:
    return (root / MANIFEST).is_file() and (root / "index.parquet").is_file()


@dataclass
class _TarReader:
    class_names: list[str]
    caption_a_line: bool

    def read(self, name: str, tar: Location, split: str | None) -> list[Record | Rejection]:
        records: list[Record | Rejection] = []
        try:
            for key, members in groupby(_members(tar), key=lambda member: member.key):
                records.append(self._record(key, list(members), tar, split))
        except StorageError:  # a refusal is also a ValueError
            raise
        except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:  # all from tarfile
            records.append(
                Rejection(name, "damaged tar", f"nothing can be read after {len(records):,} samples: {error}")
            )
            console.warn(f"{tar} is damaged or cut short: only its first {len(records) - 1:,} samples were read.")
        return records

    def _record(self, key: str, members: list[_Member], tar: Location, split: str | None) -> Record | Rejection:
        fields = {member.field: member for member in members}
        if len(fields) < len(members):
            return Rejection(key, "malformed row", "it has a field twice")
        if any(fields[name].content is None for name in SMALL_FIELDS if name in fields):
            return Rejection(key, *TOO_LARGE)
        images = [ImageRef(f"{key}.{name}", tar.uri, part=fields[name].span) for name in _image_fields(list(fields))]
        try:
            small = {name: (fields[name].content or b"").decode("utf-8-sig") for name in SMALL_FIELDS if name in fields}
            facts = parse_json(small.get("json") or "{}")
            facts = facts if isinstance(facts, dict) else {}
            if {"id", "group", "texts", "classes", "images"} <= set(facts):
                return _our_record(facts, images, split)
            classes = [self._class(small["cls"])] if small.get("cls", "").strip() not in ("", "-1") else None
        except UnicodeDecodeError:
            return Rejection(key, "unreadable text", "it is not UTF-8")
        except (ValueError, LookupError, TypeError) as error:
            return Rejection(key, "malformed row", f"its .json or .cls is unusable ({error})")
        return Record(key, images, self._texts(small.get("txt", ""), facts), classes=classes, split=split)

    def _class(self, number: str) -> str:
        return self.class_names[int(number)] if self.class_names else str(int(number))

    def _texts(self, text: str, facts: dict[str, Any]) -> list[str]:
        if text.strip():
            return text.splitlines() if self.caption_a_line else [text]
        found = facts.get("captions") or facts.get("caption") or facts.get("text") or []
        return list(map(as_text, found if isinstance(found, list) else [found]))


def _our_record(facts: dict[str, Any], images: list[ImageRef], split: str | None) -> Record:
    described = zip(images, facts["images"], strict=True)
    images = [image._replace(name=str(each["name"]), view=each["view"]) for image, each in described]
    record = Record(
        str(facts["id"]), images, list(map(as_text, facts["texts"])), group=str(facts["group"]), split=split
    )
    record.classes = None if facts["classes"] is None else list(map(as_text, facts["classes"]))
    record.uncertain = list(map(as_text, facts["uncertain"])) if "uncertain" in facts else None
    return record


def _image_fields(fields: list[str]) -> list[str]:
    """`jpg`, `1.jpg` and so on. Others, such as `mask.png`, are the picture only if nothing else is."""
    images = [name for name in fields if is_image_name(f"key.{name}")]
    plain = [name for name in images if "." not in name]
    return plain[:1] + [name for name in images if re.fullmatch(r"\d+\.\w+", name)] or images[:1]


class _Headers:
    """A stream for tarfile, which would read as many bytes as a long name or a pax header claims to have."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream, self.seek, self.tell = stream, stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_ROW_BYTES:
            raise tarfile.ReadError(f"a header has {size:,} bytes; the limit is {MAX_ROW_BYTES:,}")
        return self.stream.read(size)


def _members(tar: Location) -> Iterator[_Member]:
    gzipped = is_gzipped(tar)
    with open_unpacked(tar) as stream, tarfile.open(fileobj=_Headers(stream), mode="r:") as archive:  # type: ignore[call-overload]
        while info := archive.next():
            archive.members.clear()  # it would keep every header
            if info.size < 0 or archive.offset < info.offset_data:  # tarfile would go round for ever: CVE-2025-8194
                raise tarfile.ReadError("a member's size is negative")
            name = MEMBER.fullmatch(info.name.removeprefix("./"))
            if not info.isfile() or not name or re.match(r"__[^/]*__(/|$)", name["key"]):
                continue
            field, content = name["field"].lower(), None
            if field in SMALL_FIELDS and info.size <= MAX_ROW_BYTES:
                stream.seek(info.offset_data)
                content = stream.read(info.size)
            yield _Member(name["key"], field, Span(info.offset_data, info.size, gzipped), content)
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end
            raise tarfile.ReadError("it does not end as a tar does")
