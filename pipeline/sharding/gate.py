"""Validate records. Each becomes a sample, decoded in full, or a rejection with a reason."""

from collections.abc import Iterator
from dataclasses import dataclass

from infra.storage import Location
from pipeline.formats.fetch import any_remote, fetch, read_ahead
from pipeline.formats.images import Picture, to_picture
from pipeline.formats.limits import MAX_LABELS, MAX_ROW_BYTES, MAX_TEXT_CHARACTERS, BadImage
from pipeline.formats.record import ImageRef, Reading, Record, Rejection
from pipeline.formats.text import decode, wrong_encoding
from pipeline.sharding.settings import Settings


@dataclass
class Admitted:
    """A record that passed, with its texts and each good image as it will be stored."""

    record: Record
    reading: Reading
    images: dict[ImageRef, Picture]


def screen(record: Record, settings: Settings) -> Rejection | None:
    """The record's rejection, if it has a fault that shows without opening a file."""
    if not record.images:
        return Rejection(record.id, "no image", "the source names no image for it")
    if (labels := len(record.classes or ()) + len(record.uncertain or ())) > MAX_LABELS:
        return Rejection(record.id, "too many labels", f"it has {labels:,}; the limit is {MAX_LABELS:,}")
    texts = [record.id, record.group or "", *record.texts, *(record.classes or ())]
    for cells in (record.extra, record.traits):
        texts += [*cells, *cells.values()] if cells else ()
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        return Rejection(ascii(record.id).strip("'"), "unreadable text", "it holds half of a surrogate pair")
    if record.document is None:
        return _screen_texts(record, _tidy(record.texts, settings), settings)
    return None


def admit(records: list[Record], settings: Settings) -> Iterator[Admitted | Rejection]:
    """Read and decode records, in order. A failure of the storage is raised, never made a rejection."""
    remote = any_remote(record.document.uri for record in records if record.document and record.document.uri)
    readings = list(read_ahead(lambda record: _read(record, settings), records, remote=remote))
    wanted = [record for record, reading in zip(records, readings, strict=True) if isinstance(reading, Reading)]
    images = dict.fromkeys(image for record in wanted for image in record.images)
    pictures = {image: _convert(data, settings) for image, data in fetch(images)}

    for record, reading in zip(records, readings, strict=True):
        if isinstance(reading, Rejection):
            yield reading
            continue
        good = {image: picture for image in record.images if isinstance(picture := pictures[image], Picture)}
        faults = [
            Rejection(record.id, fault.reason, f"{image.name}: {fault.detail}", image.name)
            for image in record.images
            if isinstance(fault := pictures[image], BadImage)
        ]
        if good:
            yield from faults
            yield Admitted(record, reading, good)
        else:
            yield Rejection(record.id, faults[0].reason, "; ".join(fault.detail for fault in faults))


def _convert(data: bytes | BadImage, settings: Settings) -> Picture | BadImage:
    if isinstance(data, BadImage):
        return data
    try:
        return to_picture(data, size=settings.size, dicom=settings.dicom)
    except BadImage as fault:
        return BadImage(fault.reason, fault.detail)  # without the traceback, which would keep the file in memory


def _read(record: Record, settings: Settings) -> Reading | Rejection:
    document = record.document
    if document is None:
        texts = _tidy(record.texts, settings)
        return Reading(texts[0] if texts else "", texts)

    text = document.text
    if document.uri:
        file = Location(document.uri)
        try:
            if file.size() > MAX_ROW_BYTES:
                return Rejection(record.id, "text too long", f"{file.name} has over {MAX_ROW_BYTES:,} bytes")
            text = decode(file.read_bytes(), document.encoding)
        except FileNotFoundError:
            return Rejection(record.id, "missing file", f"{file.name}: there is no such file")
        except UnicodeError:
            return Rejection(record.id, "unreadable text", f"{file.name} {wrong_encoding(document.encoding)}")
    if len(text) > MAX_TEXT_CHARACTERS:
        return _too_long(record, text)
    whole, texts = document.parse(text)
    texts = _tidy(texts, settings)
    return _screen_texts(record, texts, settings) or Reading("".join(_tidy([whole], settings)), texts)


def _tidy(texts: list[str], settings: Settings) -> list[str]:
    if settings.find_exports:  # databases pad their fields with NUL
        texts = [text.replace("\0", "") for text in texts]
    return [text.strip() for text in texts if text.strip()]


def _screen_texts(record: Record, texts: list[str], settings: Settings) -> Rejection | None:
    if not texts and record.classes is None and not settings.keep_bare:
        return Rejection(record.id, "no text or class", "--keep_bare would keep it for embed and search")
    longest = max([*texts, *(record.classes or []), *record.extra.values()], key=len, default="")
    return _too_long(record, longest) if len(longest) > MAX_TEXT_CHARACTERS else None


def _too_long(record: Record, text: str) -> Rejection:
    return Rejection(
        record.id, "text too long", f"it has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}"
    )
