"""Serializes examples for the split cache, losslessly and in formats that are fast to decode."""

import io

import cv2
import imagecodecs
import numpy as np
from PIL import Image

from attnseg.data.image_io import decode_image
from attnseg.data.types import Mask, Raster

EncodedExample = dict[str, bytes]  # The keys are "image" and "label".

_JPEG_SIGNATURE = b"\xff\xd8"
_ZSTD_SIGNATURE = b"\x28\xb5\x2f\xfd"


def encode_example(file_bytes: bytes, image: Raster, label: Mask) -> EncodedExample:
    """Serialize an image and its labels.

    Args:
        file_bytes: the content of the file that `image` was decoded from.
        image: `[H, W, C]`. A JPEG keeps `file_bytes`, any other 8-bit RGB image is stored as a PNG,
            and the rest as a zstd-compressed `.npy` file.
        label: `[H, W]` class indices, stored as a greyscale PNG.

    Returns:
        The encoded image and labels.
    """
    buffer = io.BytesIO()
    Image.fromarray(label).save(buffer, "PNG", compress_level=1)
    return {"image": _encode_image(file_bytes, image), "label": buffer.getvalue()}


def decode_example(encoded: EncodedExample) -> tuple[Raster, Mask]:
    """Invert `encode_example`.

    Args:
        encoded: its result.

    Returns:
        The `[H, W, C]` image and the `[H, W]` class indices.
    """
    image_bytes = encoded["image"]
    label = np.asarray(Image.open(io.BytesIO(encoded["label"])))
    if image_bytes.startswith(_ZSTD_SIGNATURE):
        return np.load(io.BytesIO(imagecodecs.zstd_decode(image_bytes))), label
    return decode_image(image_bytes), label


def _encode_image(file_bytes: bytes, image: Raster) -> bytes:
    if file_bytes.startswith(_JPEG_SIGNATURE):
        return file_bytes
    if image.shape[-1] == 3 and image.dtype == np.uint8:
        return cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()
    buffer = io.BytesIO()
    np.save(buffer, image)
    return bytes(imagecodecs.zstd_encode(buffer.getvalue(), level=1))
