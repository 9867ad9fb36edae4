"""Reads images with all their bands, in their sample type, and applies EXIF orientation."""

import io
from os import PathLike
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageOps
from tifffile import TiffFile

from attnseg.data import tiff_io
from attnseg.data.read_errors import (
    TOO_MANY_PIXELS,
    UnreadableFileError,
    check_image_size,
    translate_read_errors,
)
from attnseg.data.types import Raster
from attnseg.image_format import warn_once

_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_PNG_BAND_COUNTS = {0: 1, 2: 3, 4: 2, 6: 4}  # By the header's colour type.


def open_image(source: Path | io.BytesIO) -> Image.Image:
    """Open an image with Pillow, reading only its header. Reject stacks and oversized images.

    Args:
        source: a path, or the bytes of a file.

    Returns:
        The lazily decoded image, without its EXIF orientation applied.
    """
    try:
        image = Image.open(source)
    except Image.DecompressionBombError:
        raise UnreadableFileError(*TOO_MANY_PIXELS) from None
    check_image_size(image.width * image.height)
    if image.format == "TIFF" and image.is_animated:  # type: ignore[attr-defined]
        with TiffFile(source, offset=0) as tiff:
            if tiff_io.read_tiff_shape(tiff)[2] > tiff.pages.first.samplesperpixel:
                raise UnreadableFileError(
                    "it is a stack of pages", "Save each page as a separate file"
                )
    return image


def is_tiff(path: Path) -> bool:
    """Test whether a file is a TIFF, regardless of its suffix.

    Args:
        path: the file.

    Returns:
        True if it starts with a TIFF or BigTIFF signature.
    """
    with path.open("rb") as file:
        return file.read(4) in tiff_io.TIFF_SIGNATURES


def read_image_shape(path: Path) -> tuple[int, int]:
    """Read an image's size from its header.

    Args:
        path: the image file.

    Returns:
        The height and width, after EXIF orientation is applied.
    """
    with translate_read_errors(path):
        if is_tiff(path):
            with path.open("rb") as file, TiffFile(file) as tiff:
                height, width, _ = tiff_io.read_tiff_shape(tiff)
                orientation = tiff_io.get_orientation(tiff)
        else:
            with open_image(path) as image:
                width, height = image.size
                orientation = _get_header_orientation(image)
    return (width, height) if orientation in _TRANSPOSED_ORIENTATIONS else (height, width)


def read_image(path: str | PathLike[str], keep_alpha: bool | None = None) -> Raster:
    """Read an image file, and apply its EXIF orientation.

    Args:
        path: the image file.
        keep_alpha: whether a channel that is tagged as alpha is returned. By default it is, unless
            it is the transparency of an 8-bit image.

    Returns:
        `[H, W, C]` samples in the file's sample type. 8-bit greyscale, palette, CMYK and
        transparent images are converted to RGB.
    """
    path = Path(path)
    with translate_read_errors(path):
        return decode_image(path.read_bytes(), path, keep_alpha)


def decode_image(
    encoded: bytes, path: Path | None = None, keep_alpha: bool | None = None
) -> Raster:
    """Decode an image file's bytes, as `read_image` does.

    Args:
        encoded: the file's content.
        path: the file. If it is given, dropping a non-constant alpha channel logs a warning.
        keep_alpha: as in `read_image`.

    Returns:
        `[H, W, C]` samples.
    """
    has_tiff_signature = encoded.startswith(tiff_io.TIFF_SIGNATURES)
    if has_tiff_signature:
        samples, has_alpha = _decode_tiff(encoded)
    elif encoded.startswith(b"\x89PNG") and encoded[24:25] == b"\x10":  # The bit depth is 16.
        samples = _decode_16_bit_png(encoded)
        has_alpha = samples.shape[-1] in (2, 4)
    else:
        samples, has_alpha = _decode_with_pillow(encoded)
    if has_alpha and keep_alpha is None:
        may_be_data_band = has_tiff_signature and not _resembles_alpha(samples[..., -1])
        keep_alpha = may_be_data_band or samples.dtype != np.uint8
    if has_alpha and not keep_alpha:
        if path and (samples[..., -1] != samples[0, 0, -1]).any():
            warn_once(
                f"The alpha channel of images in {path.parent} is ignored. If it holds data, save "
                "them as TIFFs with photometric='minisblack' and planarconfig='contig'."
            )
        samples = samples[..., :-1]
    if samples.shape[-1] == 1 and samples.dtype == np.uint8:
        samples = samples.repeat(3, -1)
    return np.ascontiguousarray(samples, samples.dtype.newbyteorder("="))


def apply_orientation(samples: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation to an array.

    Args:
        samples: `[H, W, ...]`, in storage order.
        orientation: the value of the EXIF tag, from 1 to 8.

    Returns:
        A flipped or transposed view of `samples`.
    """
    if orientation in _TRANSPOSED_ORIENTATIONS:
        samples = samples.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return samples[::row_step, ::column_step]


def _get_header_orientation(image: Image.Image) -> int:
    """Call the base class's `getexif`, because that of a PNG would decode the pixels."""
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _decode_with_pillow(encoded: bytes) -> tuple[np.ndarray, bool]:
    """Return the samples, and whether their last band is alpha."""
    image = open_image(io.BytesIO(encoded))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":
        return np.asarray(image)[..., None], False
    mode = "RGBA" if image.mode != "RGB" and image.has_transparency_data else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode)), mode == "RGBA"


def _decode_16_bit_png(encoded: bytes) -> np.ndarray:
    """Decode with imagecodecs, because Pillow keeps only the high byte of colour samples."""
    orientation = _get_header_orientation(open_image(io.BytesIO(encoded)))
    samples = np.atleast_3d(imagecodecs.png_decode(encoded))
    return apply_orientation(samples[..., : _PNG_BAND_COUNTS[encoded[25]]], orientation)


def _decode_tiff(encoded: bytes) -> tuple[np.ndarray, bool]:
    """Return the samples, and whether their last band is tagged as alpha."""
    with TiffFile(io.BytesIO(encoded)) as tiff:
        tiff_io.read_tiff_shape(tiff)  # Rejects stacks and oversized images.
        if tiff_io.needs_colour_conversion(tiff):
            return _decode_with_pillow(encoded)[0][..., :3], False
        samples = apply_orientation(tiff_io.decode_tiff_bands(tiff), tiff_io.get_orientation(tiff))
        return samples, tiff_io.has_alpha_tag(tiff)


def _resembles_alpha(band: np.ndarray) -> bool:
    """Test whether an 8-bit band is mostly opaque or transparent, as alpha is except at edges.

    The tag is not enough: GDAL and tifffile tag any fourth 8-bit band as alpha, even near infrared.
    """
    opaque_count = np.count_nonzero(band == 255)
    partial_count = np.count_nonzero(band) - opaque_count
    return bool(opaque_count > 4 * partial_count)
