"""The band count, sample type and intensity scale that a dataset and its model have in common.

A *level* is a sample on the scale of an 8-bit image: a band's intensity range maps to 0 to 255.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from attnseg.errors import AttnsegError, require, require_choice

_logger = logging.getLogger(__name__)

MAX_CHANNEL_COUNT = 16
LEVEL_LIMITS = (-255.0, 1020.0)  # Outliers are clipped to these, well outside 0 to 255.

_SAMPLE_TYPES = ("uint8", "uint16", "int16", "float32")
_MAX_MEASURED_PIXELS = 2**18
_OUTLIER_FRACTION = 1e-4  # The fraction of an image's pixels trimmed at each end of its range.
_OUTLIER_IMAGE_FRACTION = 0.1  # The fraction of images that may exceed the inferred range.
_UNDECLARED_NODATA = (-99, -999, -9999, -99999, -32767, -32768)
_SATURATED_VALUES = (32767, 65535)  # Also common as nodata.
_MIN_RANGE_FRACTION = 1 / 200  # An image that fills less of a range probably has other units.
_MAX_MAGNITUDE = 1e30  # Larger floats are nodata markers.

IntensityRange = tuple[float, float]


def _describe_samples(channel_count: int, dtype: str) -> str:
    if (channel_count, dtype) == (3, "uint8"):
        return "8-bit RGB"
    return f"{channel_count} band{'s' * (channel_count > 1)} of {dtype}"


@dataclass(frozen=True)
class ImageFormat:
    """Describes the images that a model takes. The default is 8-bit RGB.

    Attributes:
        channel_count: the number of bands, from 1 to 16.
        dtype: the sample type: uint8, uint16, int16 or float32.
        intensity_ranges: for each band, the samples that map to levels 0 and 255. Empty for uint8.
    """

    channel_count: int = 3
    dtype: str = "uint8"
    intensity_ranges: tuple[IntensityRange, ...] = ()

    def __post_init__(self) -> None:
        require(
            type(self.channel_count) is int and 1 <= self.channel_count <= MAX_CHANNEL_COUNT,
            f"channel_count is {self.channel_count!r}; expected 1 to {MAX_CHANNEL_COUNT}.",
        )
        require_choice("The image format's dtype", self.dtype, _SAMPLE_TYPES)
        ranges = tuple((float(low), float(high)) for low, high in self.intensity_ranges)
        expected_count = 0 if self.dtype == "uint8" else self.channel_count
        require(
            len(ranges) == expected_count
            and all(-1e37 < low < high - 1e-35 < 1e37 for low, high in ranges),
            f"intensity_ranges is {ranges}; {self.describe()} needs {expected_count} finite "
            "(low, high) pairs with low < high.",
        )
        object.__setattr__(self, "intensity_ranges", ranges)  # JSON's lists are not hashable.

    @classmethod
    def from_json(cls, fields: "ImageFormat | Mapping[str, Any] | None") -> "ImageFormat":
        """Create a format from its JSON representation.

        Args:
            fields: the result of `dataclasses.asdict`, a format, or None for 8-bit RGB.

        Returns:
            The format.
        """
        return fields if isinstance(fields, ImageFormat) else cls(**fields or {})

    def describe(self) -> str:
        """Describe the format, for messages.

        Returns:
            Text such as "8-bit RGB" or "4 bands of uint16".
        """
        return _describe_samples(self.channel_count, self.dtype)

    @property
    def keeps_alpha(self) -> bool:
        """Whether a channel that a file tags as alpha is one of the bands."""
        return self.channel_count not in (1, 3)

    @property
    def level_format(self) -> "ImageFormat":
        """The format of the images that `convert_to_levels` returns."""
        if self.dtype == "uint8":
            return self
        return ImageFormat(self.channel_count, "float32", ((0, 255),) * self.channel_count)


RGB_FORMAT = ImageFormat()


class IntensityStatistics(NamedTuple):
    """The format and value range of one image, in JSON-serializable values."""

    channel_count: int
    dtype: str
    lows: Sequence[float] = ()  # Each band's minimum, without outliers and zeros. Empty for uint8.
    highs: Sequence[float] = ()  # Each band's maximum, without outliers. Empty for uint8.
    has_blank_alpha: bool = False  # The last of 2 or 4 bands is all 0, or all the type's maximum.


def measure_intensity(image: np.ndarray) -> IntensityStatistics:
    """Measure the value range of each band. Large images are subsampled.

    Args:
        image: `[H, W, C]` samples.

    Returns:
        The statistics.
    """
    height, width, channel_count = image.shape
    has_blank_alpha = channel_count in (2, 4) and _is_blank(image[..., -1])
    if image.dtype == np.uint8:
        return IntensityStatistics(channel_count, "uint8", [], [], has_blank_alpha)
    stride = math.ceil(math.sqrt(height * width / _MAX_MEASURED_PIXELS))
    bands = np.moveaxis(image[::stride, ::stride], -1, 0)
    lows, highs = map(list, zip(*map(_measure_band, bands), strict=True))
    return IntensityStatistics(channel_count, image.dtype.name, lows, highs, has_blank_alpha)


def infer_image_format(statistics: Mapping[Path, IntensityStatistics]) -> ImageFormat:
    """Infer the common format of a dataset's images, or raise `AttnsegError` if there is none.

    Unambiguous mixtures are accepted: greyscale with RGB, images with and without a blank alpha
    band, and 8-bit photos with 16-bit ones that use their full range.

    Args:
        statistics: the result of `measure_intensity` for each image file.

    Returns:
        The format; 8-bit RGB if there are no images.
    """
    if not statistics:
        return RGB_FORMAT
    reference_path = max(statistics, key=lambda path: _rank_as_reference(statistics[path]))
    reference = statistics[reference_path]
    sample_type = _get_sample_type(reference.dtype)
    for path, image in statistics.items():
        is_convertible = _get_sample_type(image.dtype) == sample_type or (
            (reference.channel_count, sample_type) == (3, "uint8") and _uses_16_bit_range(image)
        )
        if not (is_convertible and _has_convertible_bands(image, reference.channel_count)):
            raise AttnsegError(
                f"The images cannot share one intensity scale: {reference_path} has "
                f"{_describe_samples(*reference[:2])}, but {path} has "
                f"{_describe_samples(*image[:2])}. Save all images with the same bands and sample "
                "type."
            )
    if sample_type == "uint8":
        return ImageFormat(reference.channel_count)
    ranges = _infer_ranges(list(statistics.values()), reference.channel_count)
    return ImageFormat(reference.channel_count, sample_type, ranges)


def check_image_compatible(
    path: Path | str, statistics: IntensityStatistics, image_format: ImageFormat
) -> None:
    """Raise `AttnsegError` if a model cannot take an image, and warn of any assumption made.

    Args:
        path: the image file, for messages.
        statistics: the result of `measure_intensity` for the image.
        image_format: the model's input format.
    """
    is_rgb_model = image_format == RGB_FORMAT
    has_convertible_bands = _has_convertible_bands(statistics, image_format.channel_count)
    directory = Path(path).parent
    if has_convertible_bands and _get_sample_type(statistics.dtype) == image_format.dtype:
        if _has_mismatched_units(statistics, image_format):
            warn_once(
                f"Images in {directory} are far brighter or darker than the model's intensity "
                f"ranges, {image_format.intensity_ranges}. Check their units."
            )
    elif is_rgb_model and tuple(statistics[:2]) == (4, "uint8"):
        warn_once(f"The model takes RGB, so the fourth band of images in {directory} is ignored.")
    elif is_rgb_model and has_convertible_bands and (bit_depth := infer_bit_depth(statistics)):
        warn_once(
            f"The model takes 8-bit images, so {statistics.dtype} images in {directory} are "
            f"assumed to hold {bit_depth} bits. If they do not, convert them to 8 bits."
        )
    else:
        raise AttnsegError(
            f"{path} has {_describe_samples(*statistics[:2])}, but the model takes "
            f"{image_format.describe()}. Convert the image, or train a model on such images."
        )


def convert_to_format(image: np.ndarray, image_format: ImageFormat, path: Path | str) -> np.ndarray:
    """Convert an image to the bands and sample type of a format.

    Args:
        image: `[H, W, C]` samples.
        image_format: the target. An incompatible image raises `AttnsegError`.
        path: the image file, for messages.

    Returns:
        `[H, W, image_format.channel_count]` samples; `image` itself if it matches already.
    """
    if (image.shape[-1], image.dtype) == (image_format.channel_count, image_format.dtype):
        return image
    statistics = measure_intensity(image)
    check_image_compatible(path, statistics, image_format)
    if image_format.dtype == "uint8" and image.dtype != np.uint8:
        image = (image // 2 ** (infer_bit_depth(statistics) - 8)).clip(0, 255)
    bands = image[..., _select_bands(image.shape[-1], image_format.channel_count)]
    with np.errstate(over="ignore"):  # float64 nodata becomes infinite.
        return np.ascontiguousarray(bands, image_format.dtype)


def convert_to_levels(image: Any, image_format: ImageFormat, xp: Any = np) -> Any:
    """Scale samples to levels, so that each band's intensity range maps to 0 to 255.

    Args:
        image: `[..., C]` samples.
        image_format: the format of `image`.
        xp: the array module of `image`: `numpy` or `jax.numpy`.

    Returns:
        float32 levels of the same shape, clipped to `LEVEL_LIMITS`, with NaN mapped to 0. For a
        uint8 format, `image` itself.
    """
    if image_format.dtype == "uint8":
        return image
    lows, highs = np.array(image_format.intensity_ranges).T
    with np.errstate(over="ignore"):
        offsets = image.astype(np.float32) - lows.astype(np.float32)
        levels = offsets * (255 / (highs - lows)).astype(np.float32)
    if image_format.dtype == "float32":
        levels = xp.where(levels == levels, levels, 0)  # Only NaN differs from itself.
    return xp.minimum(xp.maximum(levels, LEVEL_LIMITS[0]), LEVEL_LIMITS[1])


def convert_to_rgb(image: np.ndarray, image_format: ImageFormat) -> np.ndarray:
    """Convert an image to 8-bit RGB, for display.

    Args:
        image: `[H, W, C]` samples.
        image_format: supplies the intensity ranges.

    Returns:
        uint8 `[H, W, 3]`: the first three bands, two bands as magenta and green, or one as grey.
    """
    levels = convert_to_levels(convert_to_format(image, image_format, "An image"), image_format)
    if levels.shape[-1] != 3:
        levels = levels.take(np.arange(3) % levels.shape[-1], -1)
    return levels if levels.dtype == np.uint8 else levels.round().clip(0, 255).astype(np.uint8)


def infer_bit_depth(statistics: IntensityStatistics) -> int:
    """Infer how many bits of its sample type an integer image uses.

    Args:
        statistics: the result of `measure_intensity` for the image.

    Returns:
        8, 12 or 16, or 0 if it is ambiguous. A colour image with values below 4,096 may be a dark
        16-bit photo or 12-bit sensor data.
    """
    is_grey = statistics.channel_count < 3
    high = max(statistics.highs[: 1 if is_grey else 3])
    if np.dtype(statistics.dtype).kind == "f" or min(statistics.lows) < 0 or high >= 2**16:
        return 0
    bit_depth = next(bits for bits in (8, 12, 16) if high < 2**bits)
    return bit_depth if is_grey or bit_depth == 16 else 0


@cache
def warn_once(message: str) -> None:
    """Log a warning unless it has been logged since the last `reset_warnings`.

    Args:
        message: the text, which may be the same for thousands of images.
    """
    _logger.warning("%s", message)


def reset_warnings() -> None:
    """Let `warn_once` log each message again. A workflow that reads images calls this first."""
    warn_once.cache_clear()


def _get_sample_type(dtype: str) -> str:
    """Return the sample type in which a model takes files of `dtype`."""
    return dtype if dtype in _SAMPLE_TYPES else "int16" if dtype == "int8" else "float32"


def _is_blank(band: np.ndarray) -> bool:
    opaque = 1 if band.dtype.kind == "f" else np.iinfo(band.dtype).max
    return bool(band[0, 0] in (0, opaque) and (band == band[0, 0]).all())


def _measure_band(band: np.ndarray) -> IntensityRange:
    """Return the range without hot pixels. Zeros often pad the borders, so they are skipped."""
    values = band.astype(np.float64).ravel()
    values = np.sort(values[(abs(values) < _MAX_MAGNITUDE) & ~np.isin(values, _UNDECLARED_NODATA)])
    unsaturated = values[~np.isin(values, _SATURATED_VALUES)]
    values = unsaturated if unsaturated.any() else values
    outlier_count = min(max(4, int(len(values) * _OUTLIER_FRACTION)), len(values) // 16)
    values = values[: len(values) - outlier_count]
    nonzero = values[values != 0]
    if not len(nonzero):
        return 0.0, 0.0
    return float(nonzero[min(outlier_count, len(nonzero) - 1)]), float(values[-1])


def _rank_as_reference(image: IntensityStatistics) -> tuple[int, bool, bool]:
    """Compute a sort key, whose maximum is the image that the others are converted to match."""
    informative_count = image.channel_count - image.has_blank_alpha
    return informative_count, image.dtype == "uint8", not image.has_blank_alpha


def _uses_16_bit_range(image: IntensityStatistics) -> bool:
    colour_band_count = 1 if image.channel_count < 3 else 3
    return image.dtype == "uint16" and max(image.highs[:colour_band_count]) >= 2**14


def _has_convertible_bands(image: IntensityStatistics, channel_count: int) -> bool:
    counts = {image.channel_count, image.channel_count - image.has_blank_alpha}
    return channel_count in counts or (channel_count == 3 and 1 in counts)


def _select_bands(source_count: int, target_count: int) -> list[int]:
    """Return the source band of each target band: grey is repeated, and alpha is dropped."""
    return [0] * target_count if source_count < target_count else list(range(target_count))


def _has_mismatched_units(image: IntensityStatistics, image_format: ImageFormat) -> bool:
    bands = _select_bands(image.channel_count, image_format.channel_count)
    ranges = list(zip(bands, image_format.intensity_ranges, strict=False))
    is_too_dark = any(image.highs) and all(
        image.highs[band] - low < _MIN_RANGE_FRACTION * (high - low) for band, (low, high) in ranges
    )
    return is_too_dark or any(
        max(image.highs[band] - high, low - image.lows[band]) > 8 * (high - low)
        for band, (low, high) in ranges
        if image.lows[band] or image.highs[band]
    )


def _infer_ranges(
    images: Sequence[IntensityStatistics], channel_count: int
) -> tuple[IntensityRange, ...]:
    """Return each band's range. Those within 2 bits of the widest use it, for colour balance."""
    extremes = np.array(
        [
            np.array([image.lows, image.highs]).T[_select_bands(image.channel_count, channel_count)]
            for image in images
        ]
    )
    ranges = [_infer_band_range(band) for band in extremes.swapaxes(0, 1)]
    max_high = max((high for low, high in ranges if low == 0), default=0)
    return tuple(
        (low, max_high if low == 0 and 4.1 * high >= max_high else high) for low, high in ranges
    )


def _infer_band_range(extremes: np.ndarray) -> IntensityRange:
    """Return a range from 0 to a power of two, unless the band is negative or far from 0.

    Args:
        extremes: `[N, 2]`, the band's low and high in each image.
    """
    lows, highs = extremes[extremes.any(1)].T
    if not len(lows):
        return 0.0, 1.0
    low = float(np.quantile(lows, _OUTLIER_IMAGE_FRACTION, method="lower"))
    high = float(np.quantile(highs, 1 - _OUTLIER_IMAGE_FRACTION, method="higher"))
    # Outlier images may contain the only objects, so widen the range until none is clipped.
    lowest_level, highest_level = (limit / 255 for limit in LEVEL_LIMITS)
    origin = min(low, 0)
    high = max(high, origin + (float(highs.max()) - origin) / highest_level)
    low = min(low, high - (high - float(lows.min())) / (1 - lowest_level))
    if low < 0 or 0.75 * high < low < high:
        return low, high if low < high else 0.0
    limit = 2.0 ** math.ceil(math.log2(max(high, 1e-30)))
    return 0.0, limit * 255 / 256 if limit >= 256 else limit  # 12-bit samples are divided by 16.
