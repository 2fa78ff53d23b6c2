"""Know a picture by its content: exactly, by a digest, and after it was saved again or resized, by a thumbnail.

A perceptual hash alone would join different chest films, which all look alike. So here a hash only proposes pairs, and
their thumbnails decide. docs/results.md says how the tolerances were checked.
"""

import hashlib
import struct
import zlib
from collections.abc import Iterator

import numpy as np
from PIL import Image

GRID = 16  # a thumbnail's side
SIGNATURE = np.dtype(
    [
        ("digest", "<u8"),  # of the JPEG that a data set stores
        ("source_crc32", "<u4"),  # of the source's file, or UNKNOWN
        ("side", "<u2"),  # the short one, in pixels
        ("grey", "u1", GRID * GRID),
        ("colour", "u1", 3 * 4 * 4),  # YCbCr
    ]
)
UNKNOWN = 0

FULL_CONTRAST = 22  # grey levels. Below this standard deviation, the tolerance shrinks in proportion.
LEAST_CONTRAST = 2  # a flatter thumbnail says too little, so only the digest finds such a picture's copies
WEAK_BITS = 4
MOST_CANDIDATES = 32  # on either side. In a larger crowd of lookalikes, neighbours still link to each other.
AT_ONCE = 4096

_COSINES = np.cos(np.pi * np.outer(np.arange(GRID), np.arange(GRID) + 0.5) / GRID)
_COSINES /= np.linalg.norm(_COSINES, axis=1, keepdims=True)
# The 27 lowest frequencies of the cosine transform, without the mean, as in pHash (Zauner 2010).
_FREQUENCIES = np.array(
    [np.outer(_COSINES[u], _COSINES[v]).ravel() for u in range(7) for v in range(7 - u) if u or v], np.float32
).T
_BRIGHTNESS_BITS, _BRIGHTNESS_STEPS = 24, 256  # a key ends with the mean grey level, in such steps


def digest_of_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def source_crc32(data: bytes) -> int:
    return zlib.crc32(data) or UNKNOWN + 1


def signature_of(image: Image.Image, jpeg: bytes, crc32: int = UNKNOWN) -> bytes:
    """One SIGNATURE, of a picture that is stored as `jpeg`."""
    thumbnail = image.resize((GRID, GRID), Image.Resampling.BILINEAR).convert("YCbCr")
    head = struct.pack("<QIH", digest_of_bytes(jpeg), crc32, min(image.size))
    return head + thumbnail.tobytes()[::3] + thumbnail.reduce(GRID // 4).tobytes()


def are_copies(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each pair of signatures, whether they are of one picture."""
    greys = [each["grey"].astype(np.float32) for each in (first, second)]
    contrast = np.minimum(greys[0].std(axis=1), greys[1].std(axis=1))
    noise = _noise(np.minimum(first["side"], second["side"]))
    tolerance = noise * np.minimum(contrast / FULL_CONTRAST, 1)
    difference = greys[0] - greys[1]
    return (first["digest"] == second["digest"]) | (
        (contrast >= LEAST_CONTRAST)
        & (np.sqrt(np.square(difference).mean(axis=1)) <= tolerance)
        & (np.abs(difference).max(axis=1) <= 4.5 * tolerance)  # so a small detail tells two products apart
        & (np.abs(difference.mean(axis=1)) <= _drift(noise))
        & (np.abs(first["colour"].astype(np.int16) - second["colour"]).max(axis=1) <= 2 * noise)
    )


def search_keys(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keys under which copies meet, and the signature that each is of. A picture has up to 16, and mostly a few.

    A key has a bit for each low frequency. A bit that noise could turn is given both ways (multi-probe LSH, Lv et al.
    2007).
    """
    keys, rows = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for start in range(0, len(signatures), AT_ONCE):
        some = signatures[start : start + AT_ONCE]
        grey = some["grey"].astype(np.float32)
        contrast = grey.std(axis=1)
        # The threshold is above zero, where most frequencies of a symmetric or smooth picture lie.
        margins = grey @ _FREQUENCIES - contrast[:, None] / 4
        bits = 1 << (_BRIGHTNESS_BITS + np.arange(margins.shape[1]))
        own_rows = np.flatnonzero(contrast >= LEAST_CONTRAST)
        own_keys = ((margins > 0) @ bits + (grey.mean(axis=1) * _BRIGHTNESS_STEPS).astype(np.int64))[own_rows]
        for bit in np.argsort(np.abs(margins), axis=1, kind="stable").T[:WEAK_BITS]:
            is_weak = (np.abs(margins[np.arange(len(some)), bit]) < _noise(some["side"]))[own_rows]
            own_keys = np.concatenate([own_keys, (own_keys ^ bits[bit[own_rows]])[is_weak]])
            own_rows = np.concatenate([own_rows, own_rows[is_weak]])
        keys.append(own_keys)
        rows.append(own_rows + start)
    return np.concatenate(keys), np.concatenate(rows)


def key_buckets(keys: np.ndarray, buckets: int) -> np.ndarray:
    """A bucket for each key, such that keys that can meet share one."""
    return ((keys >> _BRIGHTNESS_BITS) * 2654435761 >> 16) % buckets  # Knuth's multiplicative hash


class CopyIndex:
    """Finds the copies of pictures among `signatures`. `keys` is their `search_keys`, or a part of them."""

    def __init__(self, signatures: np.ndarray, keys: tuple[np.ndarray, np.ndarray]) -> None:
        order = np.lexsort((signatures["digest"][keys[1]], keys[0]))
        self.signatures, self.keys, self.rows = signatures, keys[0][order], keys[1][order]

    def find(self, signatures: np.ndarray, keys: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """Pairs (a row of the index, a row of `signatures`) that are copies but have different digests."""
        pairs = [np.zeros((0, 2), np.int64)]
        for places, asking in self._candidates(keys[0]):
            ours, theirs = self.rows[places], keys[1][asking]
            differ = self.signatures["digest"][ours] != signatures["digest"][theirs]
            ours, theirs = ours[differ], theirs[differ]
            pairs.append(np.stack([ours, theirs], axis=1)[are_copies(self.signatures[ours], signatures[theirs])])
        return np.unique(np.concatenate(pairs), axis=0)

    def _candidates(self, keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Places in the index and in `keys` that have the same bits and about the same brightness, some at a time."""
        reach = int(_drift(_noise(np.array(GRID))) * _BRIGHTNESS_STEPS)
        middle = np.searchsorted(self.keys, keys)
        starts = np.maximum(np.searchsorted(self.keys, keys - reach), middle - MOST_CANDIDATES)
        ends = np.minimum(np.searchsorted(self.keys, keys + reach, side="right"), middle + MOST_CANDIDATES)
        for offset in range((ends - starts).max(initial=0)):
            asking = np.flatnonzero(starts + offset < ends)
            for some in np.split(asking, range(AT_ONCE, len(asking), AT_ONCE)):
                yield starts[some] + offset, some


def _noise(side: np.ndarray) -> np.ndarray:
    """By how many grey levels compression and resizing may change a thumbnail. Few pixels average out less."""
    return 1.0 + 165 / np.maximum(side, GRID)


def _drift(noise: np.ndarray) -> np.ndarray:
    """By how much they may change its mean."""
    return 0.8 + noise / 8
