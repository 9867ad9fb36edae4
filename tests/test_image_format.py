"""Inferring an image format, and converting images to it."""

import json
from pathlib import Path

import numpy as np
import pytest

from attnseg import AttnsegError, ImageFormat
from attnseg.image_format import (
    IntensityStatistics,
    check_image_compatible,
    convert_to_format,
    convert_to_levels,
    convert_to_rgb,
    infer_image_format,
    measure_intensity,
    reset_warnings,
    warn_once,
)
from tests.arrays import make_pixels
from tests.rasters import make_raster

PHOTO = make_pixels(40, 56)
OPAQUE = np.full((40, 56, 1), 65535, np.uint16)


def shift_bits(image, bit_depth):
    return image.astype(np.uint16) << bit_depth - 8


def infer_format(*images):
    serialized = [json.dumps(measure_intensity(image), allow_nan=False) for image in images]
    statistics = [IntensityStatistics(*json.loads(text)) for text in serialized]
    return infer_image_format(
        {Path(f"{index}.tif"): image for index, image in enumerate(statistics)}
    )


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_inferred_range_ignores_hot_pixels_and_keeps_dark_images_dark(bit_depth):
    photos = [PHOTO, PHOTO // 8, PHOTO * 0, PHOTO // np.uint8([1, 2, 3])]
    images = [shift_bits(photo, bit_depth) for photo in photos]
    for image in images:
        image[0, :2] = 65535
    image_format = infer_format(*images)
    for image, photo in zip(images, photos, strict=True):
        np.testing.assert_array_equal(convert_to_rgb(image, image_format)[1:], photo[1:])


@pytest.mark.parametrize(
    ("dtype", "low", "high", "fill"),
    [
        ("uint16", 29_000, 31_000, 0),
        ("uint16", 0, 4000, 65_535),
        ("float32", 0, 1, -999),
        ("int16", -1024, 3000, -32768),
        ("int16", -900, -100, -900),
        ("int32", 0, 10**6, 0),
        ("float32", 0, 1e-3, np.nan),
        ("float32", -25, 5, np.inf),
        ("float64", 200, 3000, -9999),
        ("float64", 0, 1, -1.7e308),
    ],
)
def test_each_band_gets_contrast_despite_fill_values(dtype, low, high, fill):
    image = (make_raster(2, "f8", (40, 56)) * [high - low, 100] + [low, 0]).astype(dtype)
    image[:10, :, 0] = fill
    image_format = infer_format(image)
    levels = convert_to_levels(convert_to_format(image, image_format, ""), image_format)
    assert np.isfinite(levels).all()
    assert (np.ptp(levels[10:], (0, 1)) > 110).all()
    assert -5 < levels[10:].min() < levels[10:].max() < 260


@pytest.mark.parametrize("value", [0, 7, -7, np.nan])
def test_constant_images_have_a_valid_range(value):
    assert infer_format(np.full((3, 3, 1), value, np.float32)).channel_count == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (PHOTO, shift_bits(PHOTO, 16)),
        (PHOTO, np.dstack([PHOTO, PHOTO[..., :1] * 0])),
        (shift_bits(PHOTO, 12), np.dstack([shift_bits(PHOTO, 12), OPAQUE])),
        (shift_bits(PHOTO[..., [0, 0, 0]], 12), shift_bits(PHOTO[..., :1], 12)),
        (np.float32(PHOTO / 255), PHOTO / 255),
    ],
)
def test_unambiguous_format_mixtures_are_converted(first, second):
    for images in ((first, second), (second, first)):
        image_format = infer_format(*images)
        assert image_format == infer_format(first)
        np.testing.assert_array_equal(convert_to_format(second, image_format, ""), first)


@pytest.mark.parametrize(
    "other_image",
    [shift_bits(PHOTO, 12), shift_bits(PHOTO[..., :1], 12), PHOTO / 255, PHOTO[..., [0, 1, 2, 0]]],
)
def test_ambiguous_format_mixture_error_names_both_files(other_image):
    with pytest.raises(AttnsegError, match=r"(?=.*0\.tif has)(?=.*1\.tif has)"):
        infer_format(PHOTO, other_image)


@pytest.mark.parametrize("bit_depth", [8, 12, 16])
def test_rgb_model_accepts_16_bit_grey_with_warning(tmp_path, caplog, bit_depth):
    image = shift_bits(PHOTO[..., :1], bit_depth)
    image[0, 0] = 65535
    converted = convert_to_format(image, ImageFormat(), tmp_path / "a.png")
    np.testing.assert_array_equal(converted[1:], PHOTO[1:, :, [0, 0, 0]], strict=True)
    assert f"assumed to hold {bit_depth} bits" in caplog.text


@pytest.mark.parametrize(
    ("image", "training_image"),
    [
        (shift_bits(PHOTO, 12), PHOTO),
        (PHOTO / 255, PHOTO),
        (make_raster(1, "int16"), PHOTO),
        (make_raster(4, "uint16"), PHOTO),
        (PHOTO, shift_bits(PHOTO, 12)),
        (make_raster(3, "uint16"), make_raster(4, "uint16")),
        (make_raster(3, "uint16"), make_raster(1, "uint16")),
    ],
)
def test_incompatible_image_error_names_file_and_format(image, training_image):
    with pytest.raises(AttnsegError, match=rf"a.tif has .*{image.dtype}|a.tif has 8-bit"):
        check_image_compatible("a.tif", measure_intensity(image), infer_format(training_image))


def test_values_far_above_intensity_range_log_warning(tmp_path, caplog):
    image_format = infer_format(PHOTO / 255)
    check_image_compatible(tmp_path / "a", measure_intensity(PHOTO / 200), image_format)
    assert not caplog.text
    check_image_compatible(tmp_path / "a", measure_intensity(PHOTO / 1), image_format)
    assert "Check their units" in caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        (17,),
        (3, "float64"),
        (1, "uint16"),
        (1, "uint8", [(0, 9)]),
        (1, "uint16", [(9, 9)]),
        (1, "float32", [(0, np.inf)]),
    ],
)
def test_invalid_formats_are_rejected(fields):
    with pytest.raises(AttnsegError):
        ImageFormat(*fields)


@pytest.mark.parametrize("sign", [1, -1])
def test_outlier_images_with_bright_objects_are_not_clipped(sign):
    images = [
        sign * np.int16(100 + make_pixels(40, 56, seed=seed)[..., :1] // 16) for seed in range(30)
    ]
    images[7][:10, 0:10] = sign * 2000
    images[7][:10, 10:20] = sign * 20_000
    levels = convert_to_levels(images[7], infer_format(*images))[5, [30, 5, 15], 0]
    np.testing.assert_allclose((levels[2] - levels[0]) / (levels[1] - levels[0]), 10.5, rtol=0.02)


def test_values_far_below_intensity_range_log_warning(tmp_path, caplog):
    check_image_compatible(
        tmp_path / "a", measure_intensity(PHOTO / 255), infer_format(PHOTO * 64.0)
    )
    assert "Check their units" in caplog.text


def test_warn_once_logs_again_after_reset(caplog):
    for _ in range(2):
        reset_warnings()
        warn_once("repeated")
        warn_once("repeated")
    assert caplog.messages == ["repeated", "repeated"]
