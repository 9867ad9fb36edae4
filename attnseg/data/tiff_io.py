"""Decodes the bands of a TIFF or GeoTIFF with tifffile."""

import math

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

from attnseg.data.read_errors import UnreadableFileError, check_image_size
from attnseg.image_format import MAX_CHANNEL_COUNT

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # Classic and BigTIFF.

_BAND_PHOTOMETRICS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
_AXIS_NAMES = {"Z": "Z slices", "T": "time points"}


def read_tiff_shape(tiff: TiffFile) -> tuple[int, int, int]:
    """Read the shape from the header. Reject stacks, oversized images and complex samples.

    Args:
        tiff: an open TIFF file.

    Returns:
        The height, width and band count, before the orientation is applied.
    """
    if not tiff.series:
        raise ValueError("it has no pages")
    series = tiff.series[0]
    axes = _get_axes(tiff)
    sizes = dict(zip(axes, series.shape, strict=True))
    height = sizes.get("Y", 1)
    width = sizes.get("X", 1)
    other_axes = [axis for axis, size in zip(axes, series.shape, strict=True) if size > 1]
    other_axes = [axis for axis in other_axes if axis not in "YX"]
    has_second_image = any(
        other.keyframe.shape[:2] == series.keyframe.shape[:2] and not other.keyframe.subfiletype & 5
        for other in tiff.series[1:]  # Subfile types 1 and 4 are overviews and validity masks.
    )
    if has_second_image or other_axes not in ([], ["S"], ["C"]):
        kind = next((_AXIS_NAMES[axis] for axis in other_axes if axis in _AXIS_NAMES), "pages")
        raise UnreadableFileError(
            f"it is a stack of {kind}",
            "Save each page as a separate file or, if the pages are bands, label the axes: "
            "tifffile.imwrite(path, bands, metadata={'axes': 'CYX'})",
        )
    band_count = sizes[other_axes[0]] if other_axes else 1
    if band_count > MAX_CHANNEL_COUNT:
        raise UnreadableFileError(
            f"it has {band_count} bands, and the limit is {MAX_CHANNEL_COUNT}",
            "Save it with only the bands that you need",
        )
    if series.dtype.kind not in "buif":
        raise UnreadableFileError(
            f"its samples are {series.dtype}", "Save it with integers or floats"
        )
    if not series.size:
        raise ValueError("it has no pixels")
    check_image_size(height * width, math.prod(series.shape) * series.dtype.itemsize)
    return height, width, band_count


def needs_colour_conversion(tiff: TiffFile) -> bool:
    """Test whether the samples must be converted to RGB to be intensities.

    Args:
        tiff: an open TIFF file.

    Returns:
        True for palette, CMYK, YCbCr, bilevel and premultiplied images, among others.
    """
    page = tiff.pages.first
    is_premultiplied = page.bitspersample == 8 and page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,)
    is_packed = not isinstance(page.bitspersample, int) or page.bitspersample < 8
    return page.photometric not in _BAND_PHOTOMETRICS or is_packed or is_premultiplied


def has_alpha_tag(tiff: TiffFile) -> bool:
    """Test whether the last band is tagged as alpha.

    Args:
        tiff: an open TIFF file.

    Returns:
        True if the only extra sample is unassociated (not premultiplied) alpha.
    """
    return tiff.pages.first.extrasamples == (EXTRASAMPLE.UNASSALPHA,)


def get_orientation(tiff: TiffFile) -> int:
    """Read the orientation tag.

    Args:
        tiff: an open TIFF file.

    Returns:
        The EXIF orientation, from 1 to 8; 1 if there is no tag.
    """
    return int(tiff.pages.first.tags.valueof("Orientation", 1))


def decode_tiff_bands(tiff: TiffFile) -> np.ndarray:
    """Decode all bands, without applying the orientation.

    Args:
        tiff: an open TIFF file.

    Returns:
        `[H, W, C]` samples. Min-is-white samples are inverted. Except in uint8, the declared nodata
        value becomes NaN in floats and 0 in integers.
    """
    shape = read_tiff_shape(tiff)
    series = tiff.series[0]
    if series.dataoffset is None and any(page is None for page in series.pages):
        raise UnreadableFileError(
            "some of its bands are in other files", "Save all bands in one file"
        )
    samples = series.asarray(maxworkers=1)
    axes = _get_axes(tiff)
    spatial_axes = [axes.index(axis) for axis in "YX" if axis in axes]
    samples = np.moveaxis(samples, spatial_axes, range(len(spatial_axes))).reshape(shape)
    page = tiff.pages.first
    nodata = page.tags.valueof("GDAL_NODATA")
    is_nodata = None
    if nodata and samples.dtype != np.uint8:  # In 8 bits, a nodata value is an ordinary level too.
        with np.errstate(over="ignore"):
            is_nodata = samples == float(nodata.replace(",", "."))
    if page.photometric == PHOTOMETRIC.MINISWHITE and samples.dtype.kind == "u":
        samples = 2**page.bitspersample - 1 - samples
    if is_nodata is not None:
        samples = np.where(is_nodata, np.nan if samples.dtype.kind == "f" else 0, samples)
    return samples


def _get_axes(tiff: TiffFile) -> str:
    """Return tifffile's axis codes. It stores an unlabelled `[H, W, C]` array as H narrow pages."""
    series = tiff.series[0]
    is_channels_last = (
        series.axes == "QYX" and series.shape[2] <= MAX_CHANNEL_COUNT < series.shape[0]
    )
    return "YXC" if is_channels_last else series.axes
