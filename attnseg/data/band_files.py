"""Reads a sample's image, which may be stored as one file per band, as in nnU-Net."""

import io

import numpy as np
import tifffile

from attnseg.data.image_io import decode_image, read_image
from attnseg.data.read_errors import translate_read_errors
from attnseg.data.types import Raster, Sample
from attnseg.errors import require


def read_sample_image(sample: Sample, keeps_alpha: bool | None) -> Raster:
    """Read and decode the image of `sample`, with all of its band files.

    Args:
        sample: the files to read. Its mask is not opened.
        keeps_alpha: whether an alpha channel is returned as a band; see `ImageFormat.keeps_alpha`.
            None selects the default of `read_image`.

    Returns:
        The `[H, W, C]` image, in the file's sample type.

    Raises:
        AttnsegError: if a file is missing or cannot be decoded. The message names the file.
    """
    return read_sample_bytes_and_image(sample, keeps_alpha)[1]


def read_sample_bytes_and_image(sample: Sample, keeps_alpha: bool | None) -> tuple[bytes, Raster]:
    """Read the image of `sample` as `read_sample_image` does, and return its encoding too.

    Args:
        sample: the files to read. Its mask is not opened.
        keeps_alpha: as in `read_sample_image`.

    Returns:
        The result of `read_image_bytes`, and the `[H, W, C]` image decoded from it.
    """
    with translate_read_errors(sample.image):
        encoded = read_image_bytes(sample)
        return encoded, decode_image(encoded, sample.image, keeps_alpha)


def read_image_bytes(sample: Sample) -> bytes:
    """Read the encoded image of `sample`.

    Args:
        sample: the files to read. Its mask is not opened.

    Returns:
        The content of the image file or, if there are band files, a multi-band TIFF of them all.
    """
    if not sample.extra_bands:
        return sample.image.read_bytes()
    paths = (sample.image, *sample.extra_bands)
    images = [read_image(path) for path in paths]
    for path, image in zip(paths, images, strict=True):
        require(
            (image.shape[:2], image.dtype) == (images[0].shape[:2], images[0].dtype),
            f"{path} and {sample.image} are bands of one image, but differ in size or sample type: "
            f"{image.shape[:2]} {image.dtype} and {images[0].shape[:2]} {images[0].dtype}. "
            "Export all bands with the same size and sample type.",
        )
        require(
            (image == image[..., :1]).all(),
            f"{path} is one band of an image, but is not grey. Save it with one channel.",
        )
    buffer = io.BytesIO()
    bands = np.dstack([image[..., 0] for image in images])
    tifffile.imwrite(buffer, bands, photometric="minisblack", planarconfig="contig")
    return buffer.getvalue()
