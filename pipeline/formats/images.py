"""The one image decoder, for sharding and for inference."""

from __future__ import annotations

import importlib
import io
import os
import re
import struct
import warnings
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.dicom import FileFacts, decode_dicom, is_dicom
from pipeline.formats.limits import MAX_PIXELS, BadImage, check_file_size, check_pixels
from pipeline.formats.signatures import signature_of, source_crc32

__all__ = ["DICOM_RECIPES", "BadImage", "Picture", "load_image", "read_file", "to_jpeg", "to_picture"]

DICOM_RECIPES = ("window", "equalize")
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
HEIC = re.compile(rb"....ftyp(?:....){0,12}?(?:hei[cxms]|hev[cx])", re.DOTALL)  # a brand of HEVC in the first box
HEIC_PLUGINS = ("pillow_heif", "pi_heif")  # one library, with and without its GPL encoder
JPEG_QUALITY = 95
RESAMPLING = Image.Resampling.HAMMING  # shrinks as sharply as bicubic, at the cost of bilinear
STRIP_ROWS = 512
PNG_SIGNATURE_BYTES = 8
PNG_METADATA = (b"iCCP", b"zTXt", b"iTXt", b"tEXt")


class Picture(NamedTuple):
    """A picture as a data set stores it, with its SIGNATURE and what its file said."""

    jpeg: bytes
    signature: bytes
    facts: FileFacts


class _Decoded(NamedTuple):
    image: Image.Image
    facts: FileFacts = FileFacts()
    is_clean_jpeg: bool = False  # the file already is that very picture, as a JPEG without metadata


def load_image(
    source: bytes | str | os.PathLike[str] | Location | Image.Image,
    *,
    size: int | None = None,
    dicom: str = "window",
) -> Image.Image:
    """Decode a picture or a DICOM file, whatever its name, to an upright image of mode "L" or "RGB".

    Args:
        source: A file's bytes, its path or URI, or an image that is already open.
        size: The most pixels on the short side. A smaller image is never enlarged.
        dicom: How DICOM becomes pixels: "window" or "equalize".

    Raises:
        BadImage: The file is missing, damaged, too large or no image.
        StorageError: The storage failed, which says nothing of the image.
    """
    if dicom not in DICOM_RECIPES:
        raise UserError(f"Unknown DICOM choice {dicom!r}. Use one of: {', '.join(DICOM_RECIPES)}.")
    if isinstance(source, bytes | Image.Image):
        return _decode(source, size, dicom).image
    try:
        return _decode(read_file(Location(source)), size, dicom).image
    except BadImage as error:
        raise BadImage(error.reason, f"{source}: {error.detail}") from error


def to_jpeg(data: bytes | Image.Image, *, size: int, dicom: str) -> bytes:
    """Encode `load_image`'s pixels as a JPEG without metadata, which is what a data set stores."""
    return _encode(_decode(data, size, dicom), data)


def to_picture(data: bytes, *, size: int, dicom: str) -> Picture:
    """As `to_jpeg`, with all else that sharding needs from the one decoding."""
    decoded = _decode(data, size, dicom)
    jpeg = _encode(decoded, data)
    return Picture(jpeg, signature_of(decoded.image, jpeg, source_crc32(data)), decoded.facts)


def _encode(decoded: _Decoded, data: bytes | Image.Image) -> bytes:
    if decoded.is_clean_jpeg and isinstance(data, bytes):
        return data  # encoding it again would only lose detail
    image = decoded.image
    image.info = {}
    buffer = io.BytesIO()
    # Halving the colour resolution shows in a thumbnail, which training will enlarge.
    image.save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling="4:4:4" if min(image.size) < 128 else "4:2:0")
    return buffer.getvalue()


def read_file(location: Location) -> bytes:
    """An image file's bytes. Raises BadImage if it is missing or too large."""
    try:
        check_file_size(location.size())
        return location.read_bytes()
    except FileNotFoundError as error:
        raise BadImage("missing file", "there is no such file") from error


def _decode(source: bytes | Image.Image, size: int | None, dicom: str) -> _Decoded:
    try:
        with warnings.catch_warnings(action="ignore"):  # about odd EXIF and DICOM headers
            if isinstance(source, Image.Image):
                return _Decoded(_normalise(source.copy(), size))
            if not source:
                raise BadImage("empty file", "it has 0 bytes")
            if is_dicom(source):
                image, facts = decode_dicom(source, dicom)
                return _Decoded(_normalise(image, size), facts)
            try:
                return _decode_picture(source, size)
            except ValueError as error:
                if "MAX_TEXT" not in str(error):  # Pillow's limits on a PNG's colour profile and comments
                    raise
                return _decode_picture(_without_png_metadata(source), size)
    except (BadImage, MemoryError, ImportError):
        raise
    except UnidentifiedImageError as error:
        raise BadImage("not an image", "it is in no known image format") from error
    except Image.DecompressionBombError as error:
        raise BadImage("image too large", f"the limit is {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # decoders raise all kinds, and the bytes are in memory, so it is never the storage
        reason = "truncated image" if "truncated" in str(error).lower() else "damaged image"
        raise BadImage(reason, " ".join(str(error).split())[:300]) from error


def _decode_picture(data: bytes, size: int | None) -> _Decoded:
    opened = Image.open(io.BytesIO(data), formats=[_heic_format()] if HEIC.match(data) else FORMATS)
    is_clean = _fit(opened.size, size) == opened.size and _is_bare_jpeg(opened, data)
    # A camera's MPO is a JPEG whose further frames are previews.
    facts = FileFacts(lost_frames=opened.format != "MPO" and _has_more_frames(opened))
    return _Decoded(_normalise(opened, size), facts, is_clean)


@cache
def _heic_format() -> str:
    """Pillow's name for HEIC, which it reads once a plug-in is registered."""
    if not (plugin := next(filter(find_spec, HEIC_PLUGINS), None)):
        raise BadImage("missing HEIC decoder", "install it with `pip install pi-heif`")
    importlib.import_module(plugin).register_heif_opener(thumbnails=False)
    return "HEIF"


def _has_more_frames(image: Image.Image) -> bool:
    try:
        return getattr(image, "is_animated", False)
    except (OSError, ValueError, LookupError, struct.error):  # a GIF whose second frame is damaged
        image.seek(0)
        return True


def _without_png_metadata(data: bytes) -> bytes:
    """A PNG without its colour profile and comments, which no pixel here depends on."""
    kept, position = [data[:PNG_SIGNATURE_BYTES]], PNG_SIGNATURE_BYTES
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        end = position + length + 12  # with its length, kind and CRC
        if kind not in PNG_METADATA:
            kept.append(data[position:end])
        position = end
    return b"".join(kept)


def _is_bare_jpeg(image: Image.Image, data: bytes) -> bool:
    """Whether this is a grey or RGB JPEG with no metadata, and nothing after its end."""
    if image.format != "JPEG" or image.mode not in ("L", "RGB"):
        return False
    segments = getattr(image, "applist", [])
    only_jfif = all(marker == "APP0" and len(content) == 14 for marker, content in segments)
    return only_jfif and data.find(b"\xff\xd9") == len(data) - 2


def _fit(shape: tuple[int, int], size: int | None) -> tuple[int, int]:
    if size is None or min(shape) <= size:
        return shape
    scale = size / min(shape)
    return round(shape[0] * scale), round(shape[1] * scale)


def _normalise(image: Image.Image, size: int | None) -> Image.Image:
    """Load an image, and make it 8-bit, small enough and upright."""
    check_pixels(*image.size)
    target = _fit(image.size, size)
    # A JPEG decodes straight to a half, a quarter or an eighth of its size, which is most of the speed on films.
    drafted = image.draft(None, target) if target != image.size else None
    box = drafted[1] if drafted else None
    image.load()
    exif = image.getexif()  # after loading, which has turned a TIFF already
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    if not drafted:
        target = _fit(image.size, size)

    image = _to_8_bits(image)
    if image.size != target:
        image = image.resize(target, RESAMPLING, box=box, reducing_gap=3.0)
    if orientation != 1:
        image.getexif()[ExifTags.Base.Orientation] = orientation
        image = ImageOps.exif_transpose(image)
    return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Any mode to "L" or "RGB", with whatever is transparent on white."""
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        return _stretch(image)
    mode = "L" if _is_grey(image) else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode)
    layered = image if image.mode == mode + "A" else image.convert(mode + "A")
    flat = Image.new(mode, image.size, "white")
    flat.paste(layered, mask=layered)
    return flat


def _is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return image.mode in ("1", "L", "LA", "La")


def _stretch(image: Image.Image) -> Image.Image:
    """A deep image from its least value to its greatest, in strips, so that no float copy of it is held."""
    pixels = np.asarray(image)
    strips = [slice(top, top + STRIP_ROWS) for top in range(0, image.height, STRIP_ROWS)]
    least, greatest = np.inf, -np.inf
    for strip in strips:
        finite = pixels[strip][np.isfinite(pixels[strip])]
        if finite.size:
            least, greatest = min(least, float(finite.min())), max(greatest, float(finite.max()))

    levels = np.zeros(pixels.shape, np.uint8)
    if greatest > least:
        for strip in strips:
            scaled = (pixels[strip].astype(np.float64) - least) * (255 / (greatest - least))
            levels[strip] = np.rint(np.nan_to_num(scaled).clip(0, 255))
    if "transparency" in image.info:
        levels[pixels == image.info["transparency"]] = 255
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        levels = 255 - levels  # a TIFF in which zero is white; Pillow inverts only the 8-bit ones
    return Image.fromarray(levels)
