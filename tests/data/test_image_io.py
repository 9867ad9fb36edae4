"""Reading image files: bands, sample types, alpha, orientation and limits."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from attnseg import AttnsegError
from attnseg.data.example_encoding import decode_example, encode_example
from attnseg.data.image_io import decode_image, open_image, read_image, read_image_shape
from tests.arrays import make_pixels
from tests.files import save_image
from tests.rasters import make_raster, save_tiff

GDAL_NODATA_TAG = 42113


def assert_reads_as(path, expected):
    np.testing.assert_array_equal(read_image(path), expected, strict=True)
    assert read_image_shape(path) == expected.shape[:2]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "int32", "f2", "f4", "f8"])
@pytest.mark.parametrize("channel_count", [2, 3, 4, 16])
def test_samples_round_trip_through_tiff_and_cache_encoding(tmp_path, channel_count, dtype):
    samples = make_raster(channel_count, dtype)
    path = save_tiff(tmp_path / "a.tif", samples)
    assert_reads_as(path, samples)
    encoded = encode_example(path.read_bytes(), samples, np.zeros((20, 24), np.uint8))
    np.testing.assert_array_equal(decode_example(encoded)[0], samples, strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {"planarconfig": "separate", "photometric": "minisblack"},
        {"planarconfig": "separate", "photometric": "rgb", "tile": (16, 16), "compression": "lzw"},
        {"planarconfig": "separate", "photometric": "rgb", "compression": "zlib", "predictor": 2},
        {"planarconfig": "separate", "photometric": "rgb", "bigtiff": True, "byteorder": ">"},
        {"imagej": True, "metadata": {"axes": "CYX"}},
        {"ome": True, "metadata": {"axes": "CYX"}},
        {"metadata": {"axes": "CYX"}},
    ],
)
def test_planes_and_channel_pages_are_bands(tmp_path, options):
    samples = make_raster(5, "uint16")
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(samples, -1, 0), **options)
    assert_reads_as(tmp_path / "a.tif", samples)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("channel_count", [2, 3, 4, 5])
def test_tifffile_defaults_lose_no_band(tmp_path, channel_count, dtype):
    samples = make_raster(channel_count, dtype)
    tifffile.imwrite(tmp_path / "a.tif", samples)
    assert_reads_as(tmp_path / "a.tif", samples)


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_16_bit_png_keeps_every_bit(tmp_path, channel_count):
    samples = make_raster(channel_count, "uint16")
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(samples))
    assert_reads_as(tmp_path / "a.png", samples)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")),
        *((mode, {"compression": "jpeg"}) for mode in ("L", "RGB", "YCbCr")),
    ],
)
def test_8_bit_tiff_photos_match_pillow(tmp_path, mode, options):
    path = save_image(
        tmp_path / "a.tif", Image.fromarray(make_pixels(24, 32)).convert(mode), **options
    )
    assert_reads_as(path, np.asarray(Image.open(path).convert("RGB")))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_transparency_is_dropped_with_a_warning(tmp_path, caplog, name):
    samples = make_raster(4, "uint8")
    samples[..., 3] = 255 * np.tri(20, 24)
    path = save_image(tmp_path / name, samples)
    assert_reads_as(path, samples[..., :3])
    assert f"alpha channel of images in {tmp_path} is ignored" in caplog.text
    np.testing.assert_array_equal(read_image(path, keep_alpha=True), samples)
    assert_reads_as(save_tiff(tmp_path / "untagged.tif", samples), samples)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(tmp_path, orientation):
    samples = make_raster(1, "uint16")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    png = save_image(tmp_path / "a.png", samples[..., 0], exif=exif)
    tiff = save_tiff(
        tmp_path / "a.tif", samples, extratags=[(ExifTags.Base.Orientation, "H", 1, orientation)]
    )
    for path in (png, tiff):
        assert_reads_as(path, np.asarray(ImageOps.exif_transpose(Image.open(png)))[..., None])


def test_16_bit_images_keep_their_samples(tmp_path):
    path = save_image(tmp_path / "a.png", np.uint16([[0, 32_768, 65_535]]))
    assert decode_image(path.read_bytes()).tolist() == [[[0], [32_768], [65_535]]]


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.jpg"), ("P", "a.png"), ("RGBA", "a.png")])
def test_cmyk_palette_and_rgba_images_become_rgb(tmp_path, mode, name):
    path = save_image(tmp_path / name, Image.new("RGB", (8, 8), (204, 102, 51)).convert(mode))
    np.testing.assert_allclose(decode_image(path.read_bytes())[4, 4], (204, 102, 51), atol=3)


def test_min_is_white_is_inverted(tmp_path):
    samples = make_raster(1, "uint16")
    path = save_tiff(tmp_path / "a.tif", samples, photometric="miniswhite")
    assert_reads_as(path, 65535 - samples)


@pytest.mark.parametrize(
    ("dtype", "nodata", "expected"),
    [
        ("float32", "-3.4028234663852886e+38", np.nan),
        ("float32", "nan", np.nan),
        ("float64", "-9999", np.nan),
        ("int16", "-100", 0),
        ("uint16", "65535", 0),
    ],
)
def test_declared_nodata_becomes_nan_or_zero(tmp_path, dtype, nodata, expected):
    samples = np.array([[[7], [float(nodata)]]]).astype(dtype)
    path = save_tiff(tmp_path / "a.tif", samples, extratags=[(GDAL_NODATA_TAG, "s", 0, nodata)])
    assert_reads_as(path, np.array([[[7], [expected]]], dtype))


def test_overviews_and_validity_masks_are_not_a_stack(tmp_path):
    samples = make_pixels(32, 48)
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(samples, metadata=None)
        tiff.write(np.ones((32, 48), bool), subfiletype=4, photometric="mask", metadata=None)
        tiff.write(samples[::2, ::2], subfiletype=1, metadata=None)
    assert_reads_as(tmp_path / "a.tif", samples)
    with open_image(tmp_path / "a.tif") as image:
        np.testing.assert_array_equal(image, samples)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5, 20, 24), {"imagej": True, "metadata": {"axes": "ZYX"}}, "stack of Z slices"),
        ((5, 2, 20, 24), {"ome": True, "metadata": {"axes": "TCYX"}}, "stack of time points"),
        ((5, 20, 24), {}, "stack of pages.*'axes': 'CYX'"),
        ((5, 20, 24, 3), {"metadata": None}, "stack of pages"),
        ((20, 24, 17), {"planarconfig": "contig"}, "17 bands, and the limit is 16"),
        ((1000, 1001), {}, "pixels, which is the limit"),
        ((400, 400, 16), {"planarconfig": "contig"}, "decodes to 5,120,000 bytes"),
    ],
)
def test_stacks_and_oversized_images_are_rejected_from_header(
    tmp_path, monkeypatch, shape, options, message
):
    monkeypatch.setattr("attnseg.data.read_errors.MAX_PIXELS", 10**6)
    monkeypatch.setattr("attnseg.data.read_errors.MAX_DECODED_BYTES", 5 * 10**6)
    tifffile.imwrite(tmp_path / "a.tif", shape=shape, dtype="uint16", **options)
    for read in (read_image_shape, read_image):
        with pytest.raises(AttnsegError, match=f"a.tif .*{message}"):
            read(tmp_path / "a.tif")


def test_appended_pages_are_rejected_as_stack(tmp_path):
    for _ in range(2):
        tifffile.imwrite(tmp_path / "a.tif", make_pixels(20, 24), append=True)
    with pytest.raises(AttnsegError, match="stack of pages"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}, {"tile": (16, 16)}])
def test_truncated_file_error_names_file(tmp_path, options):
    path = save_tiff(tmp_path / "a.tif", make_raster(4, "uint16", (32, 32)), **options)
    content = path.read_bytes()
    for length in (4, 8, 100, len(content) // 2, len(content) - 20):
        path.write_bytes(content[:length])
        with pytest.raises(AttnsegError, match=r"Cannot read .*a\.tif"):
            read_image(path)
