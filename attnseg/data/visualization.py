"""Draws label overlays, thumbnails, and grids that compare predictions with the ground truth."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageOps

from attnseg.data.types import Example, Mask, RGBImage
from attnseg.image_format import ImageFormat, convert_to_rgb
from attnseg.labels import LabelSchema

# The layout of the prediction grid, in pixels.
_THUMBNAIL_SIZE = 320
_MARGIN = 6
_HEADER_HEIGHT = 26
_COLUMN_TITLES = ("image", "ground truth", "prediction")


def draw_overlay(image: RGBImage, labels: Mask, label_schema: LabelSchema) -> RGBImage:
    """Blend the class colours over an image, at 50% opacity.

    Args:
        image: uint8 `[H, W, 3]`.
        labels: `[H, W]` class indices.
        label_schema: supplies the colours.

    Returns:
        A new uint8 `[H, W, 3]` image.
    """
    colours = label_schema.palette[labels]
    return cv2.addWeighted(image, 0.5, colours, 0.5, 0, colours)


def resize_to_fit(pixels: np.ndarray, size: int) -> np.ndarray:
    """Resize an image or a mask, keeping its aspect ratio.

    Args:
        pixels: an `[H, W, C]` image, or an `[H, W]` mask, which uses nearest-neighbour sampling.
        size: the length of the output's longer edge, in pixels.

    Returns:
        The resized array.
    """
    height, width = pixels.shape[:2]
    scale = size / max(height, width)
    output_size = [max(1, round(length * scale)) for length in (width, height)]
    image_interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    interpolation = image_interpolation if pixels.ndim == 3 else cv2.INTER_NEAREST_EXACT
    return cv2.resize(pixels, output_size, interpolation=interpolation)


def draw_predictions(
    samples: Sequence[tuple[Example, Mask]], label_schema: LabelSchema, image_format: ImageFormat
) -> Image.Image:
    """Draw a grid with the columns image, ground truth and prediction.

    Args:
        samples: for each row, an example and its predicted `[H, W]` class indices.
        label_schema: supplies the class colours.
        image_format: the format of the examples' images.

    Returns:
        The grid, as an RGB image.
    """
    palette = label_schema.palette
    rows = [
        [
            _make_thumbnail(convert_to_rgb(example.image, image_format), Image.Resampling.BILINEAR),
            _make_thumbnail(palette[example.label], Image.Resampling.NEAREST),
            _make_thumbnail(palette[prediction], Image.Resampling.NEAREST),
        ]
        for example, prediction in samples
    ]
    *row_tops, height = np.cumsum([_HEADER_HEIGHT, *(row[0].height + _MARGIN for row in rows)])
    column_width = _THUMBNAIL_SIZE + _MARGIN
    grid = Image.new("RGB", (len(_COLUMN_TITLES) * column_width + _MARGIN, int(height)), "white")
    for column, title in enumerate(_COLUMN_TITLES):
        left = _MARGIN + column * column_width
        ImageDraw.Draw(grid).text((left, 4), title, "black", font_size=16)
        for top, row in zip(row_tops, rows, strict=True):
            grid.paste(row[column], (left, int(top)))
    return grid


def _make_thumbnail(pixels: np.ndarray, resampling: Image.Resampling) -> Image.Image:
    return ImageOps.contain(Image.fromarray(pixels), (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), resampling)
