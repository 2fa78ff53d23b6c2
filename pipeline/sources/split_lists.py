"""Text files that list the images of each split, as NIH ChestX-ray14's do."""

import posixpath
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Annotated

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.names import name_key
from pipeline.formats.record import NO_SPLIT, Record, Rejection
from pipeline.formats.stream import RecordStream
from pipeline.formats.text import read_text
from pipeline.sharding.splits import most_held_out
from pipeline.sources.files import is_image_name
from pipeline.sources.split_names import split_of_file

SplitListsOption = Annotated[list[str] | None, "FILE"]


def in_listed_splits(
    samples: Iterable[Record | Rejection], files: Sequence[str], encoding: str
) -> Iterable[Record | Rejection]:
    """The samples, each in the split of the file that lists its id or one of its images. Any other is rejected."""
    place = partial(_place, _read_lists(map(Location, files), encoding))
    if isinstance(samples, RecordStream):
        return samples.each(place)
    return [place(sample) if isinstance(sample, Record) else sample for sample in samples]


def _place(splits: dict[str, str], sample: Record) -> Record | Rejection:
    found = [split for name in (sample.id, *(image.name for image in sample.images)) if (split := _find(name, splits))]
    sample.split = reduce(most_held_out, found) if found else None
    return sample if found else Rejection(sample.id, NO_SPLIT, "none of the --split_lists has it")


def _read_lists(files: Iterable[Location], encoding: str) -> dict[str, str]:
    """The split of each path, name or id that the files list, one a line. A file's name tells its split."""
    splits: dict[str, str] = {}
    for file in files:
        if not file.is_file():
            raise UserError(f"There is no file {file}. Check --split_lists.")
        if (split := split_of_file(file.name)) is None:
            raise UserError(f"The name of {file} tells no split. Rename it, as in train_list.txt or test_list.txt.")
        for line in read_text(file, encoding).split("\n"):
            if key := _key(line.strip(' \t\xa0",;').replace("\\", "/")):
                splits[key] = most_held_out(split, splits.get(key, split))
    return splits


def _key(name: str) -> str:
    return name_key(posixpath.splitext(name)[0] if is_image_name(name) else name).removeprefix("./")


def _find(name: str, splits: dict[str, str]) -> str | None:
    """The split that lists the longest end of this path."""
    parts = _key(name).split("/")
    return next(filter(None, (splits.get("/".join(parts[start:])) for start in range(len(parts)))), None)
