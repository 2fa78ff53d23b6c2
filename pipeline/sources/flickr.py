"""Flickr8k and Flickr30K, in each of the forms in which they go around."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from infra.nesting import parse_json
from infra.storage import Location
from pipeline.formats.limits import BadImage
from pipeline.formats.record import NO_SPLIT, Contents, Record, Rejection
from pipeline.formats.tables import TOO_LARGE, as_text, open_table
from pipeline.formats.text import read_lines, read_text
from pipeline.sharding.splits import most_held_out, split_named
from pipeline.sources import coco
from pipeline.sources.base import PathOption, Source
from pipeline.sources.files import extension, folder_of, list_files, matching, not_found
from pipeline.sources.image_tree import ImageTree
from pipeline.sources.split_names import split_of_file

# Those with the published splits come first.
CAPTION_FILES = (
    r"dataset_flickr\w*\.json",
    r"flickr_annotations\w*\.csv",
    r"flickr\w*\.token\.txt|.*\.token",
    r"results\.csv|captions\.(txt|csv)",
)
SPLIT_LISTS = r"(flickr\w*\.)?(train|dev|val|test)(images)?\.txt"
TOKEN_LINE = re.compile(r"(?P<name>[^\t]+?)#\d+(?:[\t ](?P<caption>.*))?")
# One line of Kaggle's results.csv lacks its second bar.
BARRED_LINE = re.compile(r"(?P<name>[^|]+)\|\s*\d+\s*\|?(?P<caption>.*)")

Line = tuple[str, list[str], str | None]  # a photo, its captions and its split


@dataclass
class Flickr(Source):
    """A folder with the photos and a caption file (token, Kaggle, Hugging Face or Karpathy), or that file.

    Args:
        images: The folder below which the photos are. Default: INPUT, or the caption file's.
    """

    NAME = "flickr"

    images: PathOption = None

    def read(self, origin: Location) -> Contents:
        root = folder_of(origin)
        names = list_files(root)
        found = [name for pattern in CAPTION_FILES for name in matching(names, pattern)]
        if not found and not origin.is_file():
            what = "Flickr8k.token.txt, *.token, results.csv, captions.txt or dataset_flickr*.json"
            raise not_found(what, root, "Give the caption file as INPUT.")
        file = origin if origin.is_file() else root / found[0]
        photos = ImageTree(self.images) if self.images else ImageTree(root, names)
        if extension(file.name) == "json":
            records = list(coco.read_captions(file, photos, self.encoding))
        else:
            records = list(_records(_read_captions(file, self.encoding), photos, self._listed_splits(root, names)))
        return Contents(records, notes=[f"Captions: {file.name}."], unused=photos.unused(file.name))

    def _listed_splits(self, root: Location, names: list[str]) -> dict[str, str]:
        splits: dict[str, str] = {}
        for name in matching(names, SPLIT_LISTS):
            split = split_of_file(name) or "train"
            for photo in read_text(root / name, self.encoding).split():
                photo = photo if extension(photo) else f"{photo}.jpg"
                splits[photo] = most_held_out(split, splits.get(photo, split))
        return splits


def _records(
    lines: Iterator[Line | Rejection], photos: ImageTree, splits: dict[str, str]
) -> Iterator[Record | Rejection]:
    captions: dict[str, list[str]] = {}
    for line in lines:
        if isinstance(line, Rejection):
            yield line
            continue
        name, texts, split = line
        captions.setdefault(name, []).extend(texts)
        if split:
            splits[name] = split
    for name, texts in captions.items():
        try:
            image = photos.find(name)
        except BadImage as fault:
            yield Rejection(name[:200], fault.reason, fault.detail)
            continue
        if not splits or name in splits:
            yield Record(name, [image], texts, split=splits.get(name))
        elif name in photos:
            yield Rejection(name, NO_SPLIT, "no split lists it")
        else:
            yield Rejection(name, "missing file", f"{name}: there is no such file")


def _read_captions(file: Location, encoding: str) -> Iterator[Line | Rejection]:
    """The lines of a caption file, in whichever layout its first lines have."""
    head = [line.strip() for line in islice(read_lines(file, encoding), 20) if line]
    for layout in (TOKEN_LINE, BARRED_LINE):
        if 2 * sum(bool(layout.fullmatch(line)) for line in head) >= max(sum(map(bool, head)), 1):
            return _read_plain_lines(file, layout, encoding)
    return _read_table(file, encoding)


def _read_plain_lines(file: Location, layout: re.Pattern, encoding: str) -> Iterator[Line | Rejection]:
    """These files know no quoting."""
    for number, line in enumerate(read_lines(file, encoding), 1):
        if line is None:
            yield Rejection(f"{file.name}:{number}", *TOO_LARGE)
        elif match := layout.fullmatch(line.strip()):
            yield match["name"].strip(), [match["caption"] or ""], None
        elif line.strip() and not line.lower().startswith("image_name"):
            yield Rejection(f"{file.name}:{number}", "malformed row", "it does not start with an image's name")


def _read_table(file: Location, encoding: str) -> Iterator[Line | Rejection]:
    image_names, text_names = ("image", "filename", "image_name"), ("caption", "raw", "comment")
    table = open_table(file, [*image_names, *text_names, "split"], encoding)
    image, text, split = table.require(*image_names), table.require(*text_names), table.find("split")
    for row in table.rows([image, text, split]):
        where = f"{file.name}:{row.number}"
        if row.fault:
            yield Rejection(where, *row.fault)
            continue
        try:
            texts = list(map(as_text, parse_json(row.text(text)))) if text.lower() == "raw" else [row.text(text)]
        except (ValueError, TypeError):
            yield Rejection(where, "malformed row", "`raw` is not a JSON list")
            continue
        yield row.text(image), texts, split_named(row.text(split))
