"""Label schemas: a dataset's classes, their colours, and their values in mask files.

A *mask value* is the integer that a mask file gives a pixel: a grey level, a palette index, or a
colour encoded by `encode_colour`. A schema maps mask values to class indices.
"""

import colorsys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import UInt8

Colour = tuple[int, int, int]  # Red, green and blue, from 0 to 255.
# How mask files store their values: as 1-bit pixels, grey levels, palette indices or colours.
# With "colours", a palette file is read by its colours instead of its indices.
MaskStyle = Literal["bits", "grey", "palette", "colours"]

COLOUR_FLAG = 2**24  # Added to 0xRRGGBB, to distinguish a colour from a 16-bit grey level.
NODATA = -1  # The mask value of NaN and of negative values.
IGNORE_COLOUR = (255, 255, 255)  # The display colour of the ignore index.

_BACKGROUND_COLOUR = (38, 42, 56)
_GOLDEN_ANGLE = 0.381966  # As a fraction of the hue circle.


@dataclass(frozen=True)
class LabelSchema:
    """A dataset's classes, and the mapping from mask values to class indices.

    Attributes:
        classes: the display colour of each class name, in index order.
        label_map: the class index of each valid mask value, or None if that value is ignored.
        style: how mask files store their values.
        threshold: unless 0, masks are binarized: 255 from this grey level up, and 0 below it.
    """

    classes: Mapping[str, Colour]
    label_map: Mapping[int, int | None]
    style: MaskStyle = "grey"
    threshold: int = 0

    @property
    def values(self) -> list[int]:
        """The mask value of each class; the first in `label_map` if a class has several."""
        first_values = {index: value for value, index in reversed(list(self.label_map.items()))}
        return [first_values[index] for index in range(len(self.classes))]

    @property
    def palette(self) -> UInt8[np.ndarray, "labels 3"]:
        """The colour lookup table for class indices, up to and including the ignore index."""
        colours = np.full((get_ignore_index(len(self.classes)) + 1, 3), IGNORE_COLOUR, np.uint8)
        colours[: len(self.classes)] = list(self.classes.values())
        return colours


def make_identity_schema(
    classes: Mapping[str, Colour], *ignored_values: int, style: MaskStyle = "grey"
) -> LabelSchema:
    """Create the schema of masks whose values are the class indices.

    Args:
        classes: the display colour of each class name, in index order.
        *ignored_values: mask values that map to the ignore index.
        style: how mask files store their values.

    Returns:
        The schema.
    """
    identity_map = {index: index for index in range(len(classes))}
    return LabelSchema(classes, identity_map | dict.fromkeys(ignored_values), style)


def encode_colour(colour: Colour) -> int:
    """Convert a colour to a mask value.

    Args:
        colour: red, green and blue, from 0 to 255.

    Returns:
        The grey level if the three are equal, and otherwise `COLOUR_FLAG + 0xRRGGBB`.
    """
    red, green, blue = map(int, colour)
    return red if red == green == blue else COLOUR_FLAG + (red << 16 | green << 8 | blue)


def decode_colour(value: int) -> Colour:
    """Invert `encode_colour`.

    Args:
        value: an 8-bit grey level or an encoded colour.

    Returns:
        Red, green and blue, from 0 to 255.
    """
    return (value >> 16 & 255, value >> 8 & 255, value & 255) if value > 255 else (value,) * 3


def format_hex_colour(colour: Colour) -> str:
    """Format a colour in hexadecimal notation.

    Args:
        colour: red, green and blue, from 0 to 255.

    Returns:
        "#rrggbb".
    """
    return "#{:02x}{:02x}{:02x}".format(*colour)


def format_mask_value(value: int) -> str:
    """Format a mask value for messages and JSON files.

    Args:
        value: a mask value.

    Returns:
        "#rrggbb" for an encoded colour, and otherwise the decimal number.
    """
    return format_hex_colour(decode_colour(value)) if value >= COLOUR_FLAG else str(value)


def parse_mask_value(text: str) -> int:
    """Invert `format_mask_value`.

    Args:
        text: "#rrggbb" or a decimal integer.

    Returns:
        The mask value.
    """
    if text[0] == "#":
        return encode_colour(decode_colour(COLOUR_FLAG + int(text[1:], 16)))
    return int(text)


def get_voc_colour(index: int) -> Colour:
    """Compute an entry of the PASCAL VOC colour map.

    Bit `3 * k + channel` of `index` becomes bit `7 - k` of that channel.

    Args:
        index: a class index.

    Returns:
        Its colour.
    """
    red, green, blue = (
        sum(((index >> (3 * k + channel)) & 1) << (7 - k) for k in range(8)) for channel in range(3)
    )
    return red, green, blue


def get_distinct_colour(index: int) -> Colour:
    """Generate a display colour. Consecutive hues differ by the golden angle.

    Args:
        index: a class index. Class 0 is usually the background, and is dark.

    Returns:
        Its colour.
    """
    if index == 0:
        return _BACKGROUND_COLOUR
    hue = (0.09 + _GOLDEN_ANGLE * (index - 1)) % 1
    lightness = (0.55, 0.42, 0.7)[(index - 1) // 5 % 3]
    red, green, blue = (round(255 * value) for value in colorsys.hls_to_rgb(hue, lightness, 0.8))
    return red, green, blue


def get_label_dtype(num_classes: int) -> type[np.unsignedinteger]:
    """Select the smallest dtype that holds every class index and the ignore index.

    Args:
        num_classes: the number of classes.

    Returns:
        uint8 for up to 255 classes, and otherwise uint16.
    """
    return np.uint8 if num_classes < 2**8 else np.uint16


def get_ignore_index(num_classes: int) -> int:
    """Return the label of pixels that are excluded from the loss and the metrics.

    Args:
        num_classes: the number of classes.

    Returns:
        255 for up to 255 classes, and otherwise 65,535.
    """
    return np.iinfo(get_label_dtype(num_classes)).max


def get_mask_ignore_index(labels: np.ndarray) -> int:
    """Return the ignore index of a label array.

    Args:
        labels: class indices of any shape, in the dtype that `get_label_dtype` selects.

    Returns:
        The maximum of that dtype.
    """
    return np.iinfo(labels.dtype).max
