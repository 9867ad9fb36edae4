"""Converts files, PIL images and arrays to the bands and dtype that a model takes."""

from os import PathLike
from pathlib import PurePath
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from attnseg.data.band_files import read_sample_image
from attnseg.data.read_errors import translate_read_errors
from attnseg.data.types import Raster, Sample
from attnseg.errors import AttnsegError, require
from attnseg.filesystem import expand_path
from attnseg.image_format import (
    ImageFormat,
    check_image_compatible,
    convert_to_format,
    measure_intensity,
)
from attnseg.inference.files.jobs import PredictionJob, group_band_files
from attnseg.inference.inputs import check_value_range

ImageSource = str | PathLike[str] | Image.Image | np.ndarray


def make_file_job(path: str | PathLike[str], band_file_count: int, name: str) -> PredictionJob:
    """Check that an image file exists, and find the files of its other bands.

    Args:
        path: the image file.
        band_file_count: the number of files per image; see `group_band_files`.
        name: the argument's name, for the error message.

    Returns:
        The job for `read_job_image`.
    """
    file = expand_path(path)
    problem = "is a directory" if file.is_dir() else "does not exist"
    require(file.is_file(), f"`{name}` is {file}, which {problem}; expected an image file.")
    return group_band_files([PredictionJob(file, PurePath(file.stem))], band_file_count)[0]


def read_job_image(job: PredictionJob, image_format: ImageFormat) -> Raster:
    """Read an image, apply its EXIF orientation, and convert it to `image_format`.

    Args:
        job: the image's file or files.
        image_format: the model's input format.

    Returns:
        `[H, W, C]` pixel values in `image_format`.
    """
    path = job.image
    sample = Sample("", path, path, extra_bands=job.extra_bands)
    image = read_sample_image(sample, image_format.keeps_alpha)
    check_image_compatible(path, measure_intensity(image), image_format)
    return convert_to_format(image, image_format, path)


def convert_image(image: Any, image_format: ImageFormat, name: str) -> np.ndarray:
    """Validate an in-memory image or batch, and copy it in `image_format`.

    Args:
        image: a PIL image, or an array-like `[H, W]`, `[H, W, C]` or `[N, H, W, C]`.
        image_format: the model's input format.
        name: the argument's name, for error messages.

    Returns:
        A new `[H, W, C]` or `[N, H, W, C]` array of `image_format`.
    """
    if isinstance(image, Image.Image):
        with translate_read_errors(f"`{name}`"):
            image = _decode_pil_image(image, image_format)
    array = _convert_to_numeric_array(image, name)
    array = _convert_bands(array, image_format, name)
    check_value_range(array, image_format, name)
    if array.dtype != image_format.dtype and image_format.dtype != "float32":
        limits = np.iinfo(image_format.dtype)
        array = np.nan_to_num(array.astype(np.float32)).round().clip(limits.min, limits.max)
    with np.errstate(over="ignore"):  # A float64 nodata value becomes infinite.
        return array.astype(image_format.dtype)


def _decode_pil_image(image: Image.Image, image_format: ImageFormat) -> np.ndarray:
    image = ImageOps.exif_transpose(image)
    is_high_bit_depth = image.mode[0] in "IF"
    if is_high_bit_depth or (image.mode == "L" and image_format.channel_count == 1):
        return np.asarray(image)
    keeps_alpha = image_format.keeps_alpha and image.has_transparency_data
    return np.asarray(image.convert("RGBA" if keeps_alpha else "RGB"))


def _convert_to_numeric_array(image: Any, name: str) -> np.ndarray:
    """Return `image` with a channel axis, in native byte order."""
    expectation = (
        "expected a path, a PIL image, or an array [height, width], [height, width, bands] or "
        "[batch, height, width, bands]"
    )
    if isinstance(image, list | tuple):
        expectation += ". Use `predict_many` for several files or images"
        require(  # `np.asarray` would ignore their EXIF orientations and palettes.
            not any(isinstance(item, Image.Image) for item in image),
            f"`{name}` is a {type(image).__name__} of PIL images; {expectation}.",
        )
    try:
        array = np.asarray(image)
    except (TypeError, ValueError):  # For example, a list of arrays of different shapes.
        array = np.array(None)
    if array.dtype.kind in "OUSc":
        raise AttnsegError(f"`{name}` has type {type(image).__name__}; {expectation}.")
    require(
        2 <= array.ndim <= 4 and array.size, f"`{name}` has shape {array.shape}; {expectation}."
    )
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return array[..., None] if array.ndim == 2 else array


def _convert_bands(array: np.ndarray, image_format: ImageFormat, name: str) -> np.ndarray:
    """Repeat a grey band or drop an opaque alpha channel, if the model takes three bands."""
    band_count = array.shape[-1]
    expected_count = image_format.channel_count
    if band_count == expected_count:
        return array
    if expected_count == 3 and band_count == 1:
        return array.repeat(3, -1)
    if expected_count == 3 and band_count == 4 and (array[..., 3] == 255).all():
        return array[..., :3]
    is_channels_first = array.shape[-3] in (1, expected_count) and band_count > array.shape[-3]
    hint = " Move the channel axis to the end: np.moveaxis(image, -3, -1)." * is_channels_first
    raise AttnsegError(
        f"`{name}` has shape {array.shape}; expected [height, width, {expected_count}], since the "
        f"model takes {image_format.describe()}.{hint}"
    )
