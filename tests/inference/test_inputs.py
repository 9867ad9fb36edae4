from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import attnseg
from attnseg import ImageFormat
from attnseg.inference.inputs import validate_images
from attnseg.models.factory import build_model
from tests.arrays import make_normal_array, make_pixels

PHOTO = make_pixels(16, 16)
FORMAT_12_BIT = ImageFormat(3, "uint16", [(0, 4080)] * 3)
FORMAT_REFLECTANCE = ImageFormat(3, "float32", [(0, 1)] * 3)


@pytest.mark.parametrize(
    ("images", "image_format", "message"),
    [
        (PHOTO / 255, ImageFormat(), "float64 from 0 to 1, .* uint8 from 0 to 255"),
        ([np.float32(PHOTO / 255)], ImageFormat(), "float32 from 0 to 1"),
        (make_normal_array(16, 16, 3), ImageFormat(), "float32 from -"),
        (PHOTO * np.uint16(16), ImageFormat(), "uint16 from 0 to 4080"),
        (PHOTO * 16.0, ImageFormat(), "float64 from 0 to 4080"),
        (PHOTO > 0, ImageFormat(), "bool"),
        (PHOTO, FORMAT_12_BIT, "uint8 from 0 to 255, .* uint16 from 0 to 4080"),
        (PHOTO / 255, FORMAT_12_BIT, "float64 from 0 to 1"),
        (np.float32(PHOTO), FORMAT_REFLECTANCE, "float32 from 0 to 255"),
        (np.float32(PHOTO / 255), ImageFormat(3, "float32", [(0, 9000)] * 3), "from 0 to 1,"),
        (PHOTO, FORMAT_REFLECTANCE, "float32 from 0 to 1"),
        *((path, ImageFormat(), "read_image") for path in ("a.png", Path("a.png"), ["a.png"])),
        (None, ImageFormat(), "expected an array"),
    ],
)
def test_invalid_images_are_reported_with_dtype_and_range(images, image_format, message):
    model = build_model(head="fcn", backbone="tiny", num_classes=2, image_format=image_format)
    for function in (
        partial(attnseg.apply, model, {}),
        partial(attnseg.features, model, {}),
        partial(attnseg.attention_maps, model, {}, points=[[0, 0]]),
        partial(attnseg.apply_training, model, {}, key=None),
        partial(attnseg.apply_tiled, partial(attnseg.apply, model, {}), window=(8, 8)),
    ):
        with pytest.raises(attnseg.AttnsegError, match=message):
            function(images)


def test_validate_images_accepts_valid_images_and_any_jax_values():
    for images in (PHOTO * 1.02 - 2, PHOTO * 0.0, PHOTO.tolist(), Image.fromarray(PHOTO)):
        validate_images(images, ImageFormat())
    validate_images(PHOTO * 16.0, FORMAT_12_BIT)
    validate_images(PHOTO / 255, FORMAT_REFLECTANCE)
    validate_images(jnp.asarray(PHOTO / 255), ImageFormat())
    jax.eval_shape(lambda x: validate_images([x, x], ImageFormat()), PHOTO / 255)


def test_apply_tiled_accepts_images_that_its_function_rescales():
    def rescale_windows(windows):
        return validate_images(255 * windows, ImageFormat())

    np.testing.assert_allclose(
        attnseg.apply_tiled(rescale_windows, PHOTO / 255, (8, 8)), PHOTO, atol=1e-3
    )
