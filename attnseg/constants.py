"""Pixel normalization statistics, which the data pipeline and the models share."""

from collections.abc import Sequence

import numpy as np

# ImageNet's per-channel statistics, on a scale from 0 to 255.
MEAN_RGB = (123.675, 116.28, 103.53)
STD_RGB = (58.395, 57.12, 57.375)


def extend_to_bands(rgb_statistic: Sequence[float], channel_count: int) -> np.ndarray:
    """Extend a mean or a standard deviation from RGB to another number of bands.

    Args:
        rgb_statistic: the values for red, green and blue.
        channel_count: the number of bands in the images.

    Returns:
        `[count_input_channels(channel_count)]`. Bands after the third get the average value.
    """
    input_count = count_input_channels(channel_count)
    return np.array([*rgb_statistic, *[np.mean(rgb_statistic)] * input_count][:input_count])


def count_input_channels(channel_count: int) -> int:
    """Count the channels of a backbone's input.

    Args:
        channel_count: the number of bands in the images.

    Returns:
        `channel_count`, except that a single band is broadcast to three channels.
    """
    return 3 if channel_count == 1 else channel_count
