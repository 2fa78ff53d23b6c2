"""COCO's caption files, and Karpathy's for COCO and Flickr."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.json_text import parse_json
from pipeline.formats.record import NO_SPLIT, Contents, Record, Rejection
from pipeline.formats.tables import as_text
from pipeline.sharding.splits import split_named
from pipeline.sources.base import PathOption, Source
from pipeline.sources.files import ImageTree, list_files, matching, not_found, split_of_file

KARPATHY = r"dataset(_\w+)?\.json"


@dataclass
class Coco(Source):
    """A folder with annotations/captions_*.json or Karpathy's dataset_coco.json, or one such file.

    Args:
        images: The folder below which the photos are. Default: INPUT, or the JSON file's.
    """

    images: PathOption = None

    def read(self, origin: Location) -> Contents:
        if origin.is_file():
            root = origin.parent.parent if origin.parent.name == "annotations" else origin.parent
            files, names = [origin], None
        else:
            root, names = origin, list_files(origin)
            found = matching(names, r"dataset_coco\.json") or matching(names, KARPATHY)
            files = [root / name for name in found[:1] or matching(names, r"captions.*\.json")]
        if not files:
            raise not_found("captions_*.json or dataset_coco.json", root, "Give the JSON file as INPUT.")
        if len({year for file in files for year in re.findall(r"20\d\d", file.name)}) > 1:
            raise UserError(
                f"{root} holds the captions of several years, which split the same photos differently. "
                "Give a folder with one year's files as INPUT, and the photos as --images."
            )
        photos = ImageTree(self.images) if self.images else ImageTree(root, names)
        records = [record for file in files for record in read_json(file, photos, named_split=len(files) > 1)]
        return Contents(records, notes=[f"Captions: {', '.join(file.name for file in files)}."])


def read_json(file: Location, photos: ImageTree, named_split: bool = False) -> Iterator[Record | Rejection]:
    """The records of a COCO or Karpathy file. With `named_split`, a COCO file's name tells its split."""
    text = file.read_text()
    try:
        data = parse_json(text)
    except ValueError as error:
        raise UserError(f"{file} cannot be read as JSON ({error}). Download it again.") from None
    if not isinstance(data, dict) or not isinstance(data.get("images"), list):
        found = ", ".join(list(data)[:20]) if isinstance(data, dict) else "none"
        raise UserError(f"{file} has no list `images` (its keys: {found}). For a JSON table, use the source `table`.")
    captions = defaultdict(list)
    for annotation in data.get("annotations") or []:
        if isinstance(annotation, dict):
            captions[as_text(annotation.get("image_id"))].append(as_text(annotation.get("caption")))

    split = split_of_file(file.name) if named_split else None
    for number, entry in enumerate(data["images"]):
        try:
            yield _record(entry, captions, photos, split)
        except (KeyError, TypeError, AttributeError, UserError) as error:
            yield Rejection(f"{file.name}:{number}", "malformed row", f"its entry in `images` is unusable ({error!r})")


def _record(entry: Any, captions: dict[str, list[str]], photos: ImageTree, split: str | None) -> Record | Rejection:
    if "sentences" not in entry:
        image = photos.find(entry["file_name"])
        return Record(image.name, [image], captions[as_text(entry["id"])], split=split)
    image = photos.find(entry["filename"])
    if (split := split_named(entry["split"])) is None:
        return Rejection(image.name, NO_SPLIT, f"its split is {entry['split']!r}")
    return Record(image.name, [image], [as_text(sentence["raw"]) for sentence in entry["sentences"]], split=split)
