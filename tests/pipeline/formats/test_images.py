import base64
import io
import pickle
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import dicom, encode, picture
from PIL import Image, PngImagePlugin

from pipeline.formats import images
from pipeline.formats.images import BadImage, load_image, to_jpeg

RAMP = np.tile(np.linspace(0, 1, 256), (4, 1))
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8))
# 64×32, red on the left and blue on the right, and to be turned clockwise, as a phone stores a portrait.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAchtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAADRpbG9jAAAA"
    "AERAAAIAAQAAAAAB7AABAAAAAAAAAHUAAgAAAAACYQABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZl"
    "AgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAABB2lwcnAAAADmaXBjbwAAAHZodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH/"
    "/wNwAAADAJAAAAMAAAMAHroCQGEAAQAqQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbq5Ka5uAhoMCAAAAMDIAAAAwAhYgABAAZEAcFzwIkAAAATY29s"
    "cm5jbHgAAQANAAaAAAAAFGlzcGUAAAAAAAAAQAAAAEAAAAAoY2xhcAAAAEAAAAABAAAAIAAAAAEAAAAAAAAAAv///+AAAAACAAAAEHBpeGkAAAAA"
    "AwgICAAAAAlpcm90AwAAABlpcG1hAAAAAAAAAAEAAQaBAgMFhIYAAAAaaXJlZgAAAAAAAAAOY2RzYwACAAEAAQAAAKFtZGF0AAAAcSgBrwngOSMk"
    "v//6Mb//+EaeQ/a5hcF//g8Wff4V/n/+ze9RXZWFbILbD0Opm8R2/qm/EqRhs0lk1uPxAzLY2gjY37MO7eK5BhNXY9wvM5r6IBgHij0hse84jiQ9"
    "+d7o0P4za2n34T+L/A4yy2T7lHcCAAAABkV4aWYAAE1NACoAAAAIAAEBEgADAAAAAQAGAAAAAAAA"
)


def pixels(source, **options):
    return np.asarray(load_image(source, **options)).astype(int)


def distance(first, second):
    return np.abs(first - second).mean()


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ((RAMP * 65535).astype(np.uint16), "PNG"),
        ((RAMP * 4095).astype(np.uint16), "PNG"),
        ((RAMP * 4095).astype(">u2"), "TIFF"),
        ((RAMP * 9000 - 4000).astype(np.int32), "TIFF"),
        ((RAMP * 0.5 - 3).astype(np.float32), "TIFF"),
    ],
)
def test_a_deep_ramp_runs_from_black_to_white(values, kind):
    assert np.abs(pixels(encode(Image.fromarray(values), kind)) - RAMP * 255).max() <= 1


def test_a_constant_or_partly_undefined_deep_image_decodes():
    assert pixels(encode(Image.fromarray(np.full((2, 2), 7, np.uint16)), "PNG")).tolist() == [[0, 0], [0, 0]]
    values = np.array([[np.nan, 1, 3, np.inf]], np.float32)
    assert pixels(encode(Image.fromarray(values), "TIFF")).tolist() == [[0, 0, 255, 255]]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("size", [None, 20])
def test_exif_orientation_6_is_made_upright(kind, size):
    upright = Image.new("L", (80, 160))
    upright.paste(255, (0, 0, 80, 40))
    exif = Image.Exif()
    exif[274] = 6
    data = encode(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)
    for source in (data, Image.open(io.BytesIO(data)), to_jpeg(data, size=256, dicom="window")):
        image = pixels(source, size=size)
        assert image.shape[:2] == ((40, 20) if size else (160, 80))
        assert image[:8].mean() > 240 and image[-8:].mean() < 15


def test_transparency_is_blended_onto_white():
    assert pixels(encode(Image.new("RGBA", (2, 2), (255, 0, 0, 128)), "PNG"))[0, 0].tolist() == [255, 127, 127]
    assert pixels(encode(Image.new("LA", (2, 2), (0, 0)), "PNG"))[0, 0] == 255
    assert pixels(encode(Image.new("RGB", (2, 2), "red").quantize(), "GIF", transparency=0)).min() == 255


def test_cmyk_keeps_its_colours_and_grey_stays_grey():
    assert distance(pixels(encode(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")), [255, 0, 0]) < 2
    assert load_image(picture(mode="L", kind="GIF")).mode == load_image(picture(mode="1", kind="PNG")).mode == "L"


def test_a_file_is_read_by_its_content(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode(NOISE, "PNG"))
    assert np.array_equal(pixels(tmp_path / "a.jpg"), NOISE)
    with pytest.raises(BadImage, match=r"missing file: .*b\.jpg") as caught:
        load_image(tmp_path / "b.jpg")
    assert pickle.loads(pickle.dumps(caught.value)).reason == "missing file"


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 100), st.sampled_from(["JPEG", "PNG"]))
def test_the_short_side_is_at_most_size_and_never_enlarged(width, height, size, kind):
    image = load_image(to_jpeg(picture(size=(width, height), kind=kind), size=size, dicom="window"))
    scale = min(1, size / min(width, height))
    assert min(image.size) == min(width, height, size)
    assert image.size == pytest.approx((width * scale, height * scale), abs=0.51)


def test_quick_decoding_of_a_large_jpeg_matches_full_decoding():
    data = encode(NOISE.convert("L").resize((1001, 803), Image.Resampling.BICUBIC, (0, 0, 24, 16)), "JPEG", quality=95)
    quick, full = pixels(data, size=100), pixels(Image.open(io.BytesIO(data)), size=100)
    assert distance(quick, full) < 0.2 * distance(np.roll(full, 1, axis=1), full)  # a fifth of a pixel


def test_a_clean_small_jpeg_is_stored_as_it_is_and_metadata_never_is():
    assert to_jpeg(picture(), size=256, dicom="window") == picture()
    exif = Image.Exif()
    exif[315] = "Secret"
    for data in (picture(exif=exif), picture(comment="Secret"), picture() + b"Secret\xff\xd9"):
        assert b"Secret" in data and b"Secret" not in to_jpeg(data, size=256, dicom="window")


@pytest.mark.parametrize("kind", ["profile", "comment"])
def test_a_png_is_kept_however_large_its_metadata(kind):
    comments = PngImagePlugin.PngInfo()
    comments.add_text("workflow", "x" * 2**21, zip=True)
    options = {"icc_profile": bytes(2**21)} if kind == "profile" else {"pnginfo": comments}
    assert np.array_equal(pixels(encode(NOISE, "PNG", **options)), NOISE)


def png_header(width, height):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize(
    "data",
    [
        png_header(11_000, 11_000),
        png_header(60_000, 60_000),
        png_header(70_000, 1),
        dicom(np.zeros((2, 2), np.uint16), Rows=60_000, Columns=60_000),
    ],
)
def test_too_many_pixels_are_refused_from_the_header(data):
    with pytest.raises(BadImage, match="image too large"):
        load_image(data)


@given(st.sampled_from(["JPEG", "PNG", "TIFF", "GIF", "DICOM"]), st.integers(0, 700), st.binary(max_size=6))
def test_damage_gives_a_picture_or_a_bad_image(kind, position, junk):
    data = dicom((RAMP * 99).astype(np.uint16)) if kind == "DICOM" else encode(NOISE, kind)
    try:
        assert load_image(data[:position] + junk + data[position + 3 :], size=16).mode in ("L", "RGB")
    except BadImage as fault:
        assert fault.reason and fault.detail


def test_real_odd_images(real_data):
    images = {file.name: pixels(file) for file in (real_data / "odd-images").glob("*") if "LICENSE" not in file.name}
    for name, image in images.items():
        assert image.std() > 5, name
        if name.startswith("hopper") and "gray" not in name:
            assert distance(image, images["hopper.jpg"]) < 12, name
    assert np.array_equal(images["16bit.MM.cropped.tif"], images["16bit.cropped.jp2"])
    assert distance(images["i_trns.png"], images["l_trns.png"]) < 15


def test_a_heic_photo_is_upright():
    pytest.importorskip("pi_heif")
    found = pixels(HEIC, size=16)
    assert found.shape == (32, 16, 3)
    assert np.allclose([found[2, 8], found[-2, 8]], [(200, 30, 30), (30, 30, 200)], atol=12)
    with pytest.raises(BadImage):
        load_image(HEIC[:-40])


def test_without_a_heic_decoder_its_package_is_named(monkeypatch):
    monkeypatch.setattr(images, "HEIC_PLUGINS", ["no_such_package"])
    images._heic_format.cache_clear()
    with pytest.raises(BadImage, match=r"missing HEIC decoder.*pip install pi-heif"):
        load_image(HEIC)
