import numpy as np
import pydicom
import pytest
from layouts import dicom

from pipeline.formats.images import BadImage, load_image

RAMP = np.tile(np.linspace(0, 1, 256), (4, 1))
STORED = (RAMP * 1000).astype(np.uint16)
RESCALE = {"RescaleSlope": 2, "RescaleIntercept": -1000}
WINDOW = {"WindowCenter": 40, "WindowWidth": 400}


def pixels(source, **options):
    return np.asarray(load_image(source, **options)).astype(int)


def distance(first, second):
    return np.abs(first - second).mean()


def item(**elements):
    """A sequence of one item."""
    dataset = pydicom.Dataset()
    dataset.update(elements)
    return [dataset]


def voi_table(descriptor, data):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", descriptor)
    table.add_new("LUTData", "OW" if isinstance(data, bytes) else "US", data)
    return [table]


def test_monochrome1_is_rescaled_then_windowed_then_inverted():
    stored = (RAMP * 1000).astype(np.uint16)
    rescale = {"RescaleSlope": 2, "RescaleIntercept": -100, "WindowWidth": 801}
    plain = pixels(dicom(stored, WindowCenter=[500.5, 0], **rescale))
    assert np.abs(plain - ((2.0 * stored - 100 - 100) / 800).clip(0, 1) * 255).max() <= 1
    for shape in ({}, {"PresentationLUTShape": "INVERSE"}):
        twin = pixels(dicom(1000 - stored, "MONOCHROME1", WindowCenter=1300.5, **rescale, **shape))
        assert np.abs(twin - plain).max() <= 1


def test_a_window_wider_than_the_pixels_is_not_stretched():
    grey = pixels(dicom((RAMP * 200 - 100).astype(np.int16), WindowCenter=0, WindowWidth=400))
    assert (grey.min(), grey.max()) == (64, 192)


@pytest.mark.parametrize(
    ("descriptor", "data", "expected"),
    [
        ([3, 10, 8], [0, 200, 255], [0, 200, 255, 255]),
        ([3, 10, 8], [50, 100, 150], [50, 100, 150, 150]),
        ([3, 10, 12], np.array([1028, 2056, 3084], "<u2").tobytes(), [64, 128, 192, 192]),
        ([4, 10, 8], bytes([50, 100, 150, 200]), [50, 100, 150, 200]),
        ([300, 0, 8], [n // 2 for n in range(300)], [0, 5, 6, 133]),
    ],
)
def test_a_voi_table_spans_its_bits_and_not_its_entries(descriptor, data, expected):
    stored = np.array([[0, 11, 12, 266]], np.uint16)
    assert pixels(dicom(stored, VOILUTSequence=voi_table(descriptor, data))).tolist() == [expected]


def test_a_voi_table_may_start_below_zero():
    table = voi_table([3, 2**16 - 1000, 8], [10, 20, 30])
    assert pixels(dicom(np.array([[0, 1]], np.uint16), VOILUTSequence=table, **RESCALE)).tolist() == [[10, 30]]


@pytest.mark.parametrize("empty", [None, "  "])
@pytest.mark.parametrize(
    "names",
    [
        ["VOILUTFunction"],
        ["RescaleSlope", "RescaleIntercept"],
        ["RescaleSlope"],
        ["WindowCenter"],
        ["WindowWidth"],
        ["NumberOfFrames", "PresentationLUTShape"],
    ],
)
def test_an_empty_element_is_an_absent_one(names, empty):
    others = {name: value for name, value in (RESCALE | WINDOW).items() if name not in names}
    with_empty = dicom(STORED, **others, **dict.fromkeys(names, empty))
    assert np.array_equal(pixels(with_empty), pixels(dicom(STORED, **others)))


def test_empty_sequences_padding_and_pixels_are_absent_too():
    empty = {"VOILUTSequence": [], "ModalityLUTSequence": [], "SharedFunctionalGroupsSequence": []}
    assert np.array_equal(pixels(dicom(STORED, PixelPaddingValue=None, **empty)), pixels(dicom(STORED)))
    with pytest.raises(BadImage, match="without pixels"):
        load_image(dicom(STORED, PixelData=b""))


@pytest.mark.parametrize(
    "window", [WINDOW | {"VOILUTFunction": "SIGMOID"}, {"VOILUTSequence": voi_table([2, 0, 8], [9, 99])}]
)
@pytest.mark.parametrize("where", ["shared", "per frame", "both"])
def test_an_enhanced_file_looks_like_its_classic_twin(where, window):
    rescaled, windowed = {"PixelValueTransformationSequence": item(**RESCALE)}, {"FrameVOILUTSequence": item(**window)}
    second = item(FrameVOILUTSequence=item(WindowCenter=0, WindowWidth=2))
    groups = {
        "shared": {"SharedFunctionalGroupsSequence": item(**rescaled, **windowed)},
        "per frame": {"PerFrameFunctionalGroupsSequence": item(**rescaled, **windowed) + second},
        "both": {
            "SharedFunctionalGroupsSequence": item(**rescaled),
            "PerFrameFunctionalGroupsSequence": item(**windowed) + second,
        },
    }
    enhanced = dicom(np.stack([STORED, STORED // 2]), **groups[where])
    assert np.array_equal(pixels(enhanced), pixels(dicom(STORED, **RESCALE, **window)))


@pytest.mark.parametrize(
    ("photometric", "border", "padding"),
    [
        ("MONOCHROME2", [-32768, -32768], {"PixelPaddingValue": -32768}),
        ("MONOCHROME2", [-2000, -1500], {"PixelPaddingValue": -2000, "PixelPaddingRangeLimit": -1200}),
        ("MONOCHROME1", [32767, 30000], {"PixelPaddingValue": 32767, "PixelPaddingRangeLimit": 30000}),
    ],
)
def test_padding_is_black_and_left_out_of_the_stretch(photometric, border, padding):
    anatomy = STORED.astype(np.int16)
    padded = dicom(np.hstack([np.tile(np.int16(border), (4, 1)), anatomy]), photometric, **padding)
    for recipe in ("window", "equalize"):
        image = pixels(padded, dicom=recipe)
        assert not image[:, :2].any()
        assert np.array_equal(image[:, 2:], pixels(dicom(anatomy, photometric), dicom=recipe))


def test_an_image_of_nothing_but_padding_is_black():
    assert not pixels(dicom(np.full((2, 2), 7, np.uint16), "MONOCHROME1", PixelPaddingValue=7)).any()


@pytest.mark.parametrize("preamble", [True, False])
def test_dicom_without_a_window_is_stretched_only_if_deep(preamble):
    assert distance(pixels(dicom((RAMP * 900 + 50).astype(np.uint16), preamble=preamble)), RAMP * 255) < 1
    assert pixels(dicom(np.array([[50, 60]], np.uint8), preamble=preamble)).tolist() == [[50, 60]]


def test_equalize_ignores_the_window_and_flattens_the_histogram():
    data = dicom(np.array([[0, 100, 200, 4000]], np.uint16), "MONOCHROME1", WindowCenter=1, WindowWidth=2)
    assert pixels(data, dicom="equalize").tolist() == [[255, 170, 85, 0]]


def test_the_first_of_three_frames_is_not_taken_for_colour():
    frames = np.stack([np.full((4, 3), value, np.uint8) for value in (9, 99, 199)])
    assert np.array_equal(pixels(dicom(frames)), frames[0])


def test_real_dicom_files(real_data):
    images, faults = {}, {}
    for file in (real_data / "dicom").glob("*.dcm"):
        try:
            images[file.stem] = pixels(file, size=128)
        except BadImage as fault:
            faults[file.stem] = fault.reason
    assert faults.pop("rtplan") == "DICOM without pixels"
    assert set(faults) <= {"JLSL_16_15_1_1F", "JPEG-LL", "JPGExtended", "JPGLosslessP14SV1_1s_1f_8b"}
    assert set(faults.values()) <= {"missing DICOM codec"}
    for twin in ("RLE", "big_endian", "jpeg_2k_lossless"):
        assert np.array_equal(images[f"emri_small_{twin}"], images["emri_small"])
    chest = images["RG1_J2KI"]
    assert chest[35:50, 30:45].mean() < chest[-25:, 55:75].mean()  # a lung is darker than the spine
