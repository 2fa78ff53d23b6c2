"""What a data set records so that its samples can be known again: their pictures' signatures, and their patients.

Each shard has a file of these. Those of a shard from before such files are worked out from it, and kept in the cache.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from infra import cache
from infra.storage import Location
from pipeline.dataset.manifest import locate_signatures, read_checked
from pipeline.dataset.reader import DataSet
from pipeline.formats.images import load_image
from pipeline.formats.signatures import SIGNATURE, digest_of_bytes, signature_of
from pipeline.formats.tables import whole_number

SAMPLE = np.dtype(
    [
        ("content", "<u8"),  # `content_of`
        ("patient", "<u8"),  # the `group_key` of the group that it had before copies joined it to others
        ("images", "<u4"),
    ]
)
HASHED_PATIENT = re.compile(r"patient-([0-9a-f]{16})")
CHECKSUM_BYTES = 32
PLACEHOLDER_SHARE = 0.01
PLACEHOLDER_GROUPS = (10, 200)  # the bounds of that share


class Signatures(NamedTuple):
    """A SAMPLE for each sample of a shard, and a SIGNATURE for each of their pictures, in order."""

    samples: np.ndarray
    pictures: np.ndarray

    @classmethod
    def from_bytes(cls, data: bytes, count: int) -> Self:
        return cls(np.frombuffer(data, SAMPLE, count), np.frombuffer(data[count * SAMPLE.itemsize :], SIGNATURE))

    def to_bytes(self) -> bytes:
        return self.samples.tobytes() + self.pictures.tobytes()

    def owners(self) -> np.ndarray:
        """For each picture, its sample's place in the shard."""
        return np.repeat(np.arange(len(self.samples)), self.samples["images"])


def plain_group(name: str) -> str:
    """A group's name without what spreadsheets add to a number or take from it: 007, 7.0 and 7 are one patient."""
    name = whole_number(name)
    return name.lstrip("0") or "0" if name.isdecimal() else name


def group_key(name: str) -> int:
    """A hash by which a group is known, however its name is written."""
    if name.startswith("patient-") and (hashed := HASHED_PATIENT.fullmatch(name)):
        return int(hashed[1], 16)
    return int.from_bytes(hashlib.blake2b(plain_group(name).encode(), digest_size=8).digest())


def hashed_patient(patient_id: str) -> str:
    """A group's name that has the `group_key` of this id, and does not show it."""
    return f"patient-{group_key(patient_id):016x}"


def content_of(signatures: Sequence[bytes], texts: Sequence[str]) -> int:
    """A digest of a sample's stored pictures and its texts, in any order."""
    digests = sorted(signature[: SIGNATURE["digest"].itemsize] for signature in signatures)
    return digest_of_bytes(b"".join(digests) + json.dumps(sorted(texts)).encode())


def most_sharing(samples: int) -> int:
    """A picture that more groups than this share is a placeholder, such as "no image available"."""
    least, most = PLACEHOLDER_GROUPS
    least = min(least, max(samples // 3, 3))  # in a tiny data set, a third of it is very many
    return min(max(int(PLACEHOLDER_SHARE * samples), least), most)


def read_signatures(dataset: DataSet, number: int) -> Signatures:
    """Those of the shard with this number. Raises Damaged if their file is not as it was written."""
    shard = dataset.manifest["shards"][number]
    if "signatures" not in shard:
        return _worked_out(dataset, number)
    data = read_checked(locate_signatures(dataset.location, shard), shard["signatures"])
    return Signatures.from_bytes(data, shard["samples"])


def _worked_out(dataset: DataSet, number: int) -> Signatures:
    shard = dataset.manifest["shards"][number]
    file = Location(cache.SIGNATURES.folder) / f"{shard['sha256']}.bin"
    data = file.read_bytes() if file.is_file() else b""
    if hashlib.sha256(data[CHECKSUM_BYTES:]).digest() == data[:CHECKSUM_BYTES]:
        return Signatures.from_bytes(data[CHECKSUM_BYTES:], shard["samples"])

    samples, pictures = [], []
    for sample in map(dataset.read, dataset.shard_rows(number)):
        own = [signature_of(load_image(jpeg), jpeg) for jpeg in sample.images]
        samples.append((content_of(own, sample.texts), group_key(sample.group), len(own)))
        pictures += own
    signatures = Signatures(np.array(samples, SAMPLE), np.frombuffer(b"".join(pictures), SIGNATURE))
    data = signatures.to_bytes()
    file.write_bytes(hashlib.sha256(data).digest() + data)
    return signatures
