"""Captions in a file beside each image."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice

from infra.errors import UserError
from infra.nesting import parse_json
from infra.storage import Location
from pipeline.formats.names import name_key
from pipeline.formats.record import Document, Reading
from pipeline.formats.tables import fold
from pipeline.formats.text import read_text
from pipeline.sources.files import extension
from pipeline.sources.folder.layout import IMAGE_FOLDERS
from pipeline.sources.table.values import captions_of

USUAL_EXTENSIONS = ("txt", "caption", "json")
CAPTION_FOLDERS = {"captions", "caption", "texts", "text", "txt", "reports"}
FILES_TO_LOOK_AT = 5
BOXES = re.compile(r"(?:\s*+\d++(?:[ \t]++-?[\d.]++(?:e-?\d++)?){4,}+)++\s*+")  # YOLO: a class and four numbers a line


def find_sidecars(
    root: Location, names: Sequence[str], images: Sequence[str], wanted: str | None, encoding: str
) -> dict[str, str]:
    """The caption file of each image that has one: NAME.txt, NAME.jpg.txt, or captions/NAME.txt beside images/NAME.jpg.

    Args:
        root: The folder.
        names: The relative names of all its files.
        images: Those of its images.
        wanted: The caption files' extension, '' for none, or None for the first of the usual ones that holds captions.
        encoding: Of the caption files.
    """
    found: dict[str, str] = {}
    for suffix in USUAL_EXTENSIONS if wanted is None else filter(None, [wanted.lstrip(".").lower()]):
        if suffix == "json" and found:
            break  # beside text files, JSON holds facts about the download
        files = {posixpath.splitext(name)[0]: name for name in names if extension(name) == suffix}
        files = {_in_any_folder(stem, CAPTION_FOLDERS): name for stem, name in files.items()} | files
        own = _paired([image for image in images if image not in found], files)
        if wanted and not own:
            raise UserError(f"No image in {root} has a .{suffix} file of its name beside it. Check --sidecars.")
        if wanted or _hold_captions((root / name for name in islice(own.values(), FILES_TO_LOOK_AT)), suffix, encoding):
            found |= own
    return found


def sidecar_document(file: Location, encoding: str) -> Document:
    return Document(json_captions if extension(file.name) == "json" else caption_lines, file.uri, encoding=encoding)


def caption_lines(text: str) -> Reading:
    """A text file's captions, one a line."""
    return _reading(re.split(r"[\r\n]+", text))


def json_captions(text: str) -> Reading:
    """The captions in a JSON object. A file that is no such object has none."""
    try:
        return _reading(captions_of(parse_json(text)))
    except ValueError:
        return Reading("", [])


def _reading(captions: list[str]) -> Reading:
    captions = [caption for caption in captions if caption.strip()]
    return Reading(captions[0] if captions else "", captions)


def _paired(images: Sequence[str], files: dict[str, str]) -> dict[str, str]:
    """Each image's file among `files`, which are by stem: that of its exact name, or else one that looks the same."""
    pairs: dict[str, str] = {}
    for key in (str, name_key):
        taken = set(pairs.values())
        free = {key(stem): name for stem, name in files.items() if name not in taken}
        for image in images if free else ():
            stem = posixpath.splitext(image)[0]
            forms = (image, stem, _in_any_folder(stem, IMAGE_FOLDERS))
            if name := next((free[form] for form in map(key, forms) if form in free), None):
                pairs.setdefault(image, name)
    return pairs


def _in_any_folder(name: str, folders: set[str]) -> str:
    """A name with a mark in place of each of `folders`, so that images/1 and captions/1 are the same."""
    *above, base = name.split("/")
    return "/".join([*("/" if fold(folder) in folders else folder for folder in above), base])


def _hold_captions(files: Iterable[Location], suffix: str, encoding: str) -> bool:
    texts = []
    for file in files:
        with suppress(UserError):  # the gate will reject its sample, with the cause
            texts.append(read_text(file, encoding))
    if suffix == "json":
        return any(json_captions(text).texts for text in texts)
    written = [text for text in texts if text.strip()]
    return not written or not all(map(BOXES.fullmatch, written))
