"""DICOM to display pixels. Only pixels leave this module, never a header."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from pipeline.formats.limits import BadImage, check_pixels

if TYPE_CHECKING:
    from pydicom import Dataset

HEAD_BYTES = 132
PIXEL_ELEMENTS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# What to install, by the end of the transfer syntax. Only pylibjpeg-libjpeg (GPL) reads 12-bit JPEG.
CODECS = {
    ".4.51": "pylibjpeg pylibjpeg-libjpeg",
    ".4.57": "python-gdcm",
    ".4.70": "python-gdcm",
    ".4.80": "pyjpegls",
    ".4.81": "pyjpegls",
    ".4.90": "pylibjpeg pylibjpeg-openjpeg",
    ".4.91": "pylibjpeg pylibjpeg-openjpeg",
    ".4.201": "pylibjpeg pylibjpeg-openjpeg",
    ".4.202": "pylibjpeg pylibjpeg-openjpeg",
    ".4.203": "pylibjpeg pylibjpeg-openjpeg",
}


def is_dicom(head: bytes) -> bool:
    """Whether a file starts as DICOM does: with the preamble or, in old archives, with a first element."""
    if head[128:HEAD_BYTES] == b"DICM":
        return True
    return head[:2] in (b"\x02\x00", b"\x08\x00") and head[3:4] == b"\x00"


def decode_dicom(data: bytes, recipe: str) -> Image.Image:
    """The first frame as a viewer shows it ("window"), or as MIMIC-CXR-JPG was made ("equalize")."""
    import pydicom
    from pydicom.pixels import apply_color_lut

    header = pydicom.dcmread(io.BytesIO(data), force=True)
    if not any(element in header for element in PIXEL_ELEMENTS):
        raise BadImage("DICOM without pixels", f"it has no pixel data (modality {header.get('Modality')})")
    check_pixels(header.Columns, header.Rows)
    pixels = _first_frame(header)

    if header.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(pixels, header)[..., :3]
        return Image.fromarray((colours >> 8 if colours.max() > 255 else colours).astype(np.uint8))
    if header.SamplesPerPixel > 1:
        return Image.fromarray((pixels >> max(header.BitsStored - 8, 0)).astype(np.uint8))

    if pixels.dtype.kind in "iu" and pixels.itemsize <= 2:
        # Work on the few thousand possible values and look the pixels up: far quicker, and no float copies.
        values = np.arange(int(pixels.min()), int(pixels.max()) + 1)
        table = np.zeros(2**16, np.uint8)
        table[values] = _grey_levels(values, header, recipe)
        image = Image.fromarray(table[pixels])
    else:
        image = Image.fromarray(_grey_levels(np.nan_to_num(pixels), header, recipe))
    return _equalize(image) if recipe == "equalize" else image


def _first_frame(header: Dataset) -> np.ndarray:
    from pydicom.pixels import get_decoder, pixel_array
    from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

    if "TransferSyntaxUID" not in header.file_meta:
        implicit = header.original_encoding[0]
        header.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
    syntax = header.file_meta.TransferSyntaxUID
    try:
        return pixel_array(header, index=0)
    except NotImplementedError as error:
        raise BadImage("unsupported DICOM", f"no decoder reads {syntax.name}") from error
    except RuntimeError as error:
        # Pillow offers to decode these syntaxes, but not at every depth.
        plugins = set(get_decoder(syntax).available_plugins)
        deep = header.BitsStored > 8 and (syntax.endswith(".4.51") or header.SamplesPerPixel > 1)
        package = CODECS.get(syntax.removeprefix(ImplicitVRLittleEndian))
        if package and (not plugins or (deep and "pylibjpeg" not in plugins)):
            raise BadImage("missing DICOM codec", f"{syntax.name} needs: pip install {package}") from error
        raise


def _grey_levels(stored: np.ndarray, header: Dataset, recipe: str) -> np.ndarray:
    """Stored values to 0-255: rescale, then window, then invert."""
    from pydicom.pixels import apply_modality_lut

    values = apply_modality_lut(stored, header)
    window = _window(values, header) if recipe == "window" else None
    if window is not None:
        values, black, white = window
    elif recipe == "window" and values is stored and header.BitsAllocated == 8 and stored.min() >= 0:
        black, white = 0, 2**header.BitsStored - 1
    else:
        black, white = float(values.min()), float(values.max())
    levels = np.rint((values.astype(np.float32) - black) * (255 / ((white - black) or 1))).clip(0, 255)
    inverted = header.PhotometricInterpretation == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
    return (255 - levels if inverted else levels).astype(np.uint8)


def _window(values: np.ndarray, header: Dataset) -> tuple[np.ndarray, float, float] | None:
    """The values after the file's own table or window, with the outputs that mean black and white."""
    from pydicom.pixels import apply_voi, apply_windowing

    tables = header.get("VOILUTSequence")
    if tables and tables[0].get("LUTData") is not None:
        entries, first = tables[0].LUTDescriptor[0] or 2**16, tables[0].LUTDescriptor[1]
        table = apply_voi(np.arange(first, first + entries), header)
        positions = np.rint(values.astype(np.float32) - first).clip(0, entries - 1).astype(np.int32)
        return table[positions], float(table.min()), float(table.max())
    if header.get("WindowCenter") is None or not header.get("WindowWidth") or "BitsStored" not in header:
        return None
    black, white = apply_windowing(np.array([-np.inf, np.inf]), header)
    return apply_windowing(values, header), black, white


def _equalize(image: Image.Image) -> Image.Image:
    """Histogram equalisation, by OpenCV's formula, which made MIMIC-CXR-JPG."""
    below = np.cumsum(image.histogram())
    darkest = below[below > 0][0]
    levels = (below - darkest) * (255 / max(below[-1] - darkest, 1))
    return image.point(np.rint(levels).clip(0, 255).astype(int).tolist())
