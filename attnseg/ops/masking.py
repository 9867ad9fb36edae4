"""Masks for feature maps padded at the bottom and right, so that one program serves many sizes."""

from typing import TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

FeatureMap: TypeAlias = Float[Array, "_batch _height _width _channels"]
FeatureDict = dict[str, FeatureMap]  # A backbone's stages or a head's outputs, by name.
# The unpadded height and width of each feature map in a batch, or None if there is no padding.
ValidSizes: TypeAlias = Int[Array, "_batch 2"] | None


def get_valid_lengths(
    valid_sizes: ValidSizes, shape: tuple[int, ...], axis: int
) -> Int[Array, "_batch 1 1"]:
    """Get each feature map's unpadded length along one spatial axis.

    Args:
        valid_sizes: `[N, 2]` unpadded heights and widths, or None if there is no padding.
        shape: the padded `(H, W)`.
        axis: 0 for the height, or 1 for the width.

    Returns:
        `[N, 1, 1]` lengths in pixels, or `[1, 1, 1]` if `valid_sizes` is None.
    """
    if valid_sizes is None:
        return jnp.full((1, 1, 1), shape[axis])
    return valid_sizes[:, axis, None, None]


def make_valid_mask(
    valid_sizes: ValidSizes, shape: tuple[int, ...]
) -> Bool[Array, "_batch _height _width"]:
    """Make a mask that is True for the pixels that are not padding.

    Args:
        valid_sizes: `[N, 2]` unpadded heights and widths, or None if there is no padding.
        shape: the padded `(H, W)`.

    Returns:
        A `[N, H, W]` mask, or `[1, H, W]` if `valid_sizes` is None.
    """
    is_valid_row = jnp.arange(shape[0])[:, None] < get_valid_lengths(valid_sizes, shape, 0)
    return is_valid_row & (jnp.arange(shape[1]) < get_valid_lengths(valid_sizes, shape, 1))


def clear_padding(x: FeatureMap, valid_sizes: ValidSizes) -> FeatureMap:
    """Zero the padding, so that a convolution gives the same result as on the unpadded input.

    Args:
        x: `[N, H, W, C]`.
        valid_sizes: `[N, 2]` unpadded heights and widths, or None if there is no padding.

    Returns:
        `x` with zeros outside `valid_sizes`.
    """
    if valid_sizes is None:
        return x
    return jnp.where(make_valid_mask(valid_sizes, x.shape[1:3])[..., None], x, 0)
