"""In an append: whether a record is the stored sample of its id, or only has its name, as when numbering restarts."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

import numpy as np

from pipeline.formats.signatures import SIGNATURE, UNKNOWN, are_copies
from pipeline.formats.stream import plain_id
from pipeline.formats.tables import whole_number

NO_DIGEST = 0  # of a stored sample whose data set recorded none


class Namesake(NamedTuple):
    """A stored sample that a record may be. The fields are columns of SAMPLES."""

    id: str
    digest: int
    content: int
    patient: int
    classes: list[str] | None
    extra: str
    signatures: bytes
    uncertain: list[str] | None
    split: int

    @property
    def pictures(self) -> np.ndarray:
        return np.frombuffer(self.signatures, SIGNATURE)

    @property
    def knows_its_files(self) -> bool:
        """An early data set did not record the checksums of its source's files."""
        return UNKNOWN not in self.pictures["source_crc32"]

    def was_made_from(self, crc32s: Set[int]) -> bool:
        return crc32s.issuperset(self.pictures["source_crc32"].tolist())  # type: ignore[attr-defined]

    def shares_a_picture(self, signatures: bytes) -> bool:
        ours, theirs = self.pictures, np.frombuffer(signatures, SIGNATURE)
        ours, theirs = np.repeat(ours, len(theirs)), np.tile(theirs, len(ours))
        if not self.knows_its_files:  # and another version of Pillow may have encoded its pictures
            return bool(are_copies(ours, theirs).any())
        return bool(((ours["digest"] == theirs["digest"]) | (ours["source_crc32"] == theirs["source_crc32"])).any())

    def is_same(self, row: dict) -> bool:
        """Whether a row of SAMPLES that shares a picture with this one says nothing new."""
        if not self.knows_its_files and self.digest in (row["digest"], NO_DIGEST):
            return True
        return (
            self.content == row["content"]
            and set(self.classes or ()) == set(row["classes"] or ())
            and (self.patient == row["patient"] or row["group"] == row["id"])
            and _cells(self.extra) == _cells(row["extra"])
        )

    def is_corrected_by(self, row: dict) -> bool:
        """Whether a row of SAMPLES that has this one's id differs from it in anything but the split."""
        return (
            (self.content, self.patient) != (row["content"], row["patient"])
            or (self.classes and set(self.classes)) != (row["classes"] and set(row["classes"]))
            or set(self.uncertain or ()) != set(row["uncertain"])
            or _cells(self.extra) != _cells(row["extra"])
        )

    def has_id(self, sample_id: str) -> bool:
        """Whether it has this id, or had it until `new_id` gave it another."""
        return whole_number(self.id) == whole_number(sample_id) or self.id.rpartition("#")[0] == sample_id


class Namesakes:
    """One bucket of the stored samples, by id."""

    def __init__(self, samples: Iterable[tuple]) -> None:
        self._samples: dict[str, dict[str, tuple]] = defaultdict(dict)
        for sample in samples:
            self._samples[plain_id(sample[0])][whole_number(sample[0])] = sample

    def exactly(self, sample_id: str) -> Sequence[tuple]:
        """As `of`, for an update, in which an id means one sample."""
        found = self._samples.get(plain_id(sample_id), {}).get(whole_number(sample_id))
        return [found] if found else []

    def other_than(self, ids: Iterable[str], doubtful: Iterable[str]) -> list[str]:
        """The ids of the samples that have none of `ids`, and are no namesakes of the `doubtful` ones."""
        present, spared = set(map(whole_number, ids)), set(map(plain_id, doubtful))
        others = (own for plain, own in self._samples.items() if plain not in spared)
        return [sample[0] for own in others for name, sample in own.items() if name not in present]

    def of(self, sample_id: str) -> Sequence[tuple]:
        """The fields of each Namesake of this id."""
        plain, own = plain_id(sample_id), whole_number(sample_id)
        samples = self._samples.get(plain, {})
        # When a namesake joins the source, the stored `1` may come to be called `a.tar/1`, and the reverse.
        return list(samples.values()) if own == plain else [samples[name] for name in (own, plain) if name in samples]


def new_id(sample_id: str, content: int) -> str:
    """An id for a new sample whose own is taken. `plain_id` takes the suffix off again."""
    return f"{sample_id}#{content >> 16:012x}"


def _cells(extra: str) -> dict[str, str]:
    return {name: whole_number(value) for name, value in json.loads(extra).items() if value}
