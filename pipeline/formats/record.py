"""What a source yields: records that refer to images and hold no pixels."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from infra.cluster.spill import Spilled

# Reasons that are the user's or the source's choice and no fault of the data. --max_rejected does not count them.
NOT_DOWNLOADED = "not in this partial copy"
OTHER_VIEW = "no image of the chosen views"
EXCLUDED_PATIENT = "excluded patient"
NO_SPLIT = "in no split"
DROPPED_CLASS = "dropped class"
MERGED = "same file in another class"
BY_CHOICE = frozenset({DROPPED_CLASS, MERGED, NOT_DOWNLOADED, OTHER_VIEW, EXCLUDED_PATIENT, NO_SPLIT})


class Span(NamedTuple):
    """A member of a tar. In a gzipped one, the offset counts unpacked bytes."""

    offset: int
    size: int
    gzipped: bool


class Cell(NamedTuple):
    """An image inside a Parquet file. If the cell holds no bytes, the image is the file `otherwise`.

    `item` is the image's place in a cell that holds a list.
    """

    column: str
    row_group: int
    row: int
    otherwise: str | None
    item: int | None = None


class ImageRef(NamedTuple):
    """An image: the file at `uri`, or a part of it. A table's base64 text is Spilled."""

    name: str
    uri: str
    view: str | None = None
    part: Span | Cell | Spilled | None = None


class Reading(NamedTuple):
    """The texts of a sample, and the one text that stands for them all."""

    whole: str
    texts: list[str]


class Document(NamedTuple):
    """Text that is costly to fetch or to parse, and so is left to the workers: in the file at `uri`, or at hand."""

    parse: Callable[[str], Reading]
    uri: str | None = None
    text: str = ""
    encoding: str = "utf-8"  # of the file


@dataclass
class Record:
    """A sample before the gate. `classes` is None if it was not labelled; `split` and `group`, if not known."""

    id: str
    images: list[ImageRef]
    texts: list[str] = field(default_factory=list)
    document: Document | None = None
    classes: list[str] | None = None
    uncertain: list[str] | None = None
    group: str | None = None
    split: str | None = None
    extra: dict[str, str] = field(default_factory=dict)  # the cells of --keep_columns
    # What a source keeps unasked, such as sex and age. It goes in the index alone, so it changes no fingerprint.
    traits: dict[str, str] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Callable[..., "Record"], tuple]:
        return record_of, self.plain()

    def plain(self) -> tuple:
        """The arguments of `record_of`. Plain tuples pickle several times faster than instances of classes."""
        labels, columns = (self.classes, self.uncertain), (self.extra, self.traits)
        return (
            list(map(tuple, self.images)),
            self.id,
            self.texts,
            self.document,
            *labels,
            self.group,
            self.split,
            *columns,
        )


def record_of(images: list[tuple], sample_id: str, *others: Any) -> Record:
    return Record(sample_id, list(map(ImageRef._make, images)), *others)


class Rejection(NamedTuple):
    """A sample that is left out or, if `image` is set, only that image of a sample that is kept."""

    id: str
    reason: str
    detail: str
    image: str | None = None

    def __str__(self) -> str:
        """Its id and detail, for a message."""
        if is_prose(self.id):
            return "a row that has a text in place of its image"
        return f"{self.id[:200]} ({self.detail[:300]})"


def is_prose(name: str) -> bool:
    """Whether a name is rather a text, as after a stray line break in a table. No message may show such a name."""
    return " " in name.rpartition("/")[2] and not re.search(r"\.[A-Za-z]\w{1,4}(#\w+)?$|:\d+$", name)


class QueryRecord(NamedTuple):
    class_id: str
    text: str | None = None
    image: ImageRef | None = None
    group: str | None = None


@dataclass
class Contents:
    """What a source found.

    `classes` gives ids their order and their names. Other ids follow, sorted. An id with no names is named by itself.
    """

    records: Iterable[Record | Rejection]  # a RecordStream, if there may be too many to hold
    classes: dict[str, list[str]] = field(default_factory=dict)
    queries: Sequence[QueryRecord] = ()
    notes: Sequence[str] = ()  # what the source decided by itself, for the user to see
    unused: Sequence[str] = ()  # what it passed over, each with what would use it
    # How it read what can be read in several ways, by subject. An append must read it in the same way.
    meanings: dict[str, str] = field(default_factory=dict)
    attributes: Sequence[str] = ()  # if there are any, every class's id is ATTRIBUTE=VALUE
    filed_by_class: bool = False  # each record's class is its folder, so a file in two folders has both
    infer_groups: bool = True  # whether a record with no group takes its DICOM patient or Roboflow original
