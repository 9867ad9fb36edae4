"""Adapts the layers that read the image from RGB to another number of bands."""

from typing import Any

import numpy as np

from attnseg.models.backbones.spec import BackboneSpec

_DETAIL_INPUT_LAYER = ("detail", "stride2")


def is_input_kernel(path: tuple[Any, ...], spec: BackboneSpec) -> bool:
    """Test whether a parameter is a kernel that is applied to the image.

    Args:
        path: the parameter's path below its collection, such as `("backbone", "stem", "kernel")`.
        spec: the model's backbone.

    Returns:
        True if the parameter's shape depends on the number of bands.
    """
    layers = {("backbone", name) for name in spec.input_layers}
    return path[-1] == "kernel" and path[:-1] in {*layers, _DETAIL_INPUT_LAYER}


def adapt_rgb_kernel(kernel: np.ndarray, channel_count: int) -> np.ndarray:
    """Convert an RGB kernel to another number of bands, preserving its response to grey images.

    The first three bands take the red, green and blue filters, and further bands take their mean.
    With two bands, each also takes half of the blue filter.

    Args:
        kernel: `[h, w, 3, out]`, or `[1, 1, h * w * 3, out]` for flattened patches.
        channel_count: the new number of bands.

    Returns:
        A kernel in the same layout, with `channel_count` in place of 3.
    """
    mixing_matrix = np.eye(3, channel_count, dtype=np.float32)
    mixing_matrix[:, 3:] = 1 / 3
    mixing_matrix[channel_count:] = 1
    mixing_matrix /= mixing_matrix.sum(1, keepdims=True)
    output_count = kernel.shape[-1]
    adapted = mixing_matrix.T @ np.reshape(kernel, (-1, 3, output_count))
    return adapted.reshape(*kernel.shape[:2], -1, output_count)
