"""Validates the image arrays that callers pass to the Python API."""

from collections.abc import Callable
from contextvars import ContextVar
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from attnseg.errors import AttnsegError, require
from attnseg.image_format import ImageFormat

_MAX_NORMALIZED_VALUE = 1.1  # Values in [0, 1], with a tolerance for interpolation overshoot.
_MAX_STANDARDIZED_VALUE = 10  # The magnitude of values after mean and std normalization.
_MIN_NODATA_VALUE = 1e30
_MEDIAN_SAMPLE_COUNT = 10_000

# The traced window of the current `apply_tiled` call, and the images that it was sliced from.
_window_source: ContextVar[tuple[Any, Any]] = ContextVar("window_source", default=(None, None))


def validate_images(images: Any, image_format: ImageFormat) -> Array:
    """Check that a model can take `images`, and convert them to a JAX array.

    The values of JAX arrays are not checked, since reading them would block on the device.

    Args:
        images: an array-like `[..., H, W, C]`.
        image_format: the model's input format.

    Returns:
        The images as a JAX array of the same shape.
    """
    source = convert_to_array(images, image_format.channel_count)
    images = jnp.asarray(source)
    require(
        images.shape[-1] == image_format.channel_count,
        f"`images` has shape {images.shape}; expected [..., height, width, "
        f"{image_format.channel_count}], since the model takes {image_format.describe()}.",
    )
    window, window_source = _window_source.get()
    source = window_source if source is window else source
    if isinstance(source, np.ndarray):
        check_value_range(source, image_format, "images")
    return images


def convert_to_array(images: Any, channel_count: int | str = "bands") -> np.ndarray | Array:
    """Convert an array-like to an array of real numbers with at least three axes.

    Args:
        images: an array-like `[..., H, W, C]`.
        channel_count: the expected `C`, used only in error messages.

    Returns:
        A JAX array if `images` contains any, and otherwise a NumPy array.
    """
    expectation = f"expected an array of real numbers, [..., height, width, {channel_count}]"
    leaves = jax.tree.leaves(images)
    if any(isinstance(leaf, str | bytes | PathLike) for leaf in leaves):
        raise AttnsegError(
            f"`images` is {images!r:.200}; {expectation}, such as uint8 from 0 to 255. "
            "Read a file with attnseg.read_image(path), or use attnseg.Predictor."
        )
    is_on_device = any(isinstance(leaf, jax.Array) for leaf in leaves)
    array = jnp.asarray(images) if is_on_device else np.asarray(images)
    require(
        array.ndim >= 3 and array.size and array.dtype.kind not in "OUSc",
        f"`images` is {array.dtype} of shape {array.shape}; {expectation}.",
    )
    return array


def call_on_window(function: Callable[[Array], Array], window: Array, source: Any) -> Array:
    """Call `function(window)`, so that `validate_images(window)` checks `source` instead.

    Args:
        function: the caller's function in `apply_tiled`.
        window: a traced slice of `source`, whose values cannot be read.
        source: the caller's images.

    Returns:
        The result of `function`.
    """
    token = _window_source.set((window, source))
    try:
        return function(window)
    finally:
        _window_source.reset(token)


def check_value_range(images: np.ndarray, image_format: ImageFormat, name: str) -> None:
    """Raise `AttnsegError` if the dtype or the values of `images` suggest a wrong scale.

    Args:
        images: an array of any shape.
        image_format: the model's input format.
        name: the argument's name, for the message.
    """
    dtype = images.dtype
    if dtype == image_format.dtype and dtype.kind != "f":
        return
    minimum = float(np.fmin.reduce(images, None))
    maximum = float(np.fmax.reduce(images, None))
    ranges = np.array(image_format.intensity_ranges or [(0, 255)])
    is_normalized = 0 < maximum <= _MAX_NORMALIZED_VALUE
    if image_format.dtype == "float32":
        # The median, unlike the maximum, is robust to nodata values and hot pixels.
        samples = images.flat[:: max(images.size // _MEDIAN_SAMPLE_COUNT, 1) | 1]
        samples = samples[np.isfinite(samples)]
        median = np.median(samples) if samples.size else 0
        is_too_large = 16 * abs(ranges).max() < median < _MIN_NODATA_VALUE
        is_too_small = is_normalized and ranges.min() >= 0 and ranges.max() >= 64
        is_valid = dtype.kind not in "bu" and not (is_too_large or is_too_small)
    elif dtype.kind in "biu" and dtype.itemsize <= 2:  # The dtype implies another bit depth.
        is_valid = dtype == np.int16 and image_format.dtype == "uint8" and maximum <= 255
    else:
        limit = _MAX_STANDARDIZED_VALUE
        is_standardized = -limit < minimum < -0.5 < maximum < limit
        is_too_small = (is_normalized or is_standardized) and dtype.kind not in "iu"
        is_too_large = maximum > 2 * np.iinfo(image_format.dtype).max
        is_valid = not (is_too_large or is_too_small)
    require(
        is_valid,
        f"`{name}` is {dtype} from {minimum:g} to {maximum:g}, but the model takes "
        f"{image_format.dtype} from {ranges.min():g} to {ranges.max():g}, or floats on that scale. "
        "Rescale the values, and do not normalize them.",
    )
