"""Whether one picture shows within another. Features alone cannot tell a crop from a like thing on the same floor."""

import numpy as np
from PIL import Image, ImageFilter
from scipy import fft

from pipeline.formats.images import load_image

SIDE = 48  # the short one, at which pictures are compared
MOST_SIDE = 3 * SIDE
SCALES = np.geomspace(1, 0.6, 10)
MARGIN = 2  # pixels, by which two whole pictures may be shifted


def overlap(first: bytes, second: bytes) -> float:
    """The best correlation of two JPEGs' fine detail, over crops and mirroring. It is near 1 for an edited copy."""
    one, other = (load_image(jpeg, size=2 * SIDE).convert("L") for jpeg in (first, second))
    return max(_within(one, other), _within(other, one))


def _within(part: Image.Image, whole: Image.Image) -> float:
    outer, inner = np.array(whole.size), np.array(part.size)
    size = (SIDE * outer / outer.min()).clip(max=MOST_SIDE)
    largest = size * (inner / outer) / (inner / outer).max()  # at which the part just fits
    detail, best = _detail(whole, size), 0.0
    spectra = fft.rfft2(np.stack([detail, detail, detail**2]))
    for scale in SCALES:
        pattern = _detail(part, scale * largest)[MARGIN:-MARGIN, MARGIN:-MARGIN]
        if pattern.size:
            # Normalised cross-correlation at every offset at once (Lewis 1995).
            kernels = fft.rfft2(np.stack([pattern, pattern[:, ::-1], np.ones_like(pattern)]), detail.shape)
            down, across = np.subtract(detail.shape, pattern.shape) + 1
            sums = fft.irfft2(spectra * kernels.conj(), detail.shape)[:, :down, :across]
            norms = np.sqrt(sums[2].clip(min=0)) * np.linalg.norm(pattern)
            best = max(best, float((sums[:2] / (norms + 1)).max()))
    return best


def _detail(picture: Image.Image, size: np.ndarray) -> np.ndarray:
    """The picture less its blur, with strong edges softened so that an outline is not enough."""
    small = picture.resize(tuple(size.round().astype(int).clip(min=1).tolist()), Image.Resampling.BILINEAR)
    detail = np.asarray(small, np.float32) - np.asarray(small.filter(ImageFilter.GaussianBlur(2)))
    return np.tanh(detail / 8)
