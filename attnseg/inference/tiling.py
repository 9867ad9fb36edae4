"""Two ways to predict an image piecewise.

Tiles are cut on the host to bound memory, and each pixel takes its label from one tile. Sliding
windows are cut on the device, and the logits of overlapping windows are averaged.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from attnseg import ops
from attnseg.inference.bucketing import Shape
from attnseg.inference.options import InferenceOptions
from attnseg.models.layers import round_up_to_padding
from attnseg.ops import FeatureMap

Sizes = Int[Array, "batch 2"]  # The unpadded height and width of each image.
ForwardFunction = Callable[[FeatureMap, Sizes], FeatureMap]  # (padded images, sizes) -> logits

# The context that a tile includes beyond its output region, as a fraction of the tile size.
_MARGIN_FRACTION = 1 / 16


class Tile(NamedTuple):
    """A rectangular region of an image. Each field holds a row slice and a column slice.

    Attributes:
        input_slices: the pixels that the model receives, in image coordinates.
        output_slices: the pixels whose prediction is used, in image coordinates.
        local_output_slices: the same pixels in tile coordinates.
    """

    input_slices: tuple[slice, ...]
    output_slices: tuple[slice, ...]
    local_output_slices: tuple[slice, ...]

    @property
    def shape(self) -> Shape:
        """The height and width of the model's input."""
        return tuple(axis.stop - axis.start for axis in self.input_slices)


def split_into_tiles(shape: Shape, tile_size: int) -> list[Tile]:
    """Split an image into overlapping tiles of equal shape.

    Args:
        shape: the image's height and width.
        tile_size: the maximum height and width of a tile. An image of up to `2 * tile_size**2`
            pixels is not split.

    Returns:
        The tiles in row-major order. Their output regions partition the image.
    """
    max_size = tile_size if math.prod(shape) > 2 * tile_size**2 else max(shape)
    axis_slices = (_split_axis(length, max_size) for length in shape)
    return [Tile(*zip(rows, columns, strict=True)) for rows, columns in product(*axis_slices)]


def apply_sliding_window(
    forward: ForwardFunction, options: InferenceOptions, images: FeatureMap, sizes: Sizes | None
) -> FeatureMap:
    """Average the logits of overlapping windows. The last window ends at the image's edge.

    Args:
        forward: maps a batch of windows and their sizes to logits.
        options: the window size and overlap.
        images: the `[N, H, W, C]` batch.
        sizes: `[N, 2]` unpadded heights and widths. If None, neither the images nor the windows
            are padded.

    Returns:
        `[N, H, W, K]` logits.
    """
    batch_size, height, width, _ = images.shape
    window = np.array(options.window)
    strides = np.array(options.strides)
    slice_shape = np.minimum(window, (height, width)).tolist()
    if sizes is not None:
        slice_shape = list(map(round_up_to_padding, slice_shape))
    # `dynamic_slice` would shift a slice that extends past the edge of the array.
    padding = np.maximum(slice_shape - window, 0)
    images = jnp.pad(images, [(0, 0), (0, padding[0]), (0, padding[1]), (0, 0)])
    # NumPy keeps the window count static, which reverse-mode differentiation of the loop needs.
    xp = np if sizes is None else jnp
    image_sizes = np.array([[height, width]]) if sizes is None else sizes
    window_sizes = xp.minimum(image_sizes, window)
    last_origins = image_sizes - window_sizes
    grid_shapes = -(-last_origins // strides) + 1  # Each image's rows and columns of windows.

    def slice_windows(x: FeatureMap, origins: Sizes) -> FeatureMap:
        slice_image = partial(lax.dynamic_slice, slice_sizes=(*slice_shape, x.shape[-1]))
        return jax.vmap(lambda image, origin: slice_image(image, (*origin, 0)))(x, origins)

    def write_window(image: Array, update: Array, origin: Array) -> Array:
        return lax.dynamic_update_slice(image, update, (*origin, 0))

    def compute_window_logits(origins: Sizes) -> FeatureMap:
        windows = slice_windows(images, origins)
        return forward(windows, jnp.broadcast_to(window_sizes, (batch_size, 2)))

    def accumulate_window(index: Array, sums: FeatureMap) -> FeatureMap:
        grid_indices = jnp.stack(jnp.divmod(index, grid_shapes[:, 1]), -1)
        origins = jnp.minimum(grid_indices * strides, last_origins)
        origins = jnp.broadcast_to(origins, (batch_size, 2))
        # An extra channel of ones counts the windows that cover each pixel.
        update = jnp.pad(compute_window_logits(origins), [(0, 0)] * 3 + [(0, 1)], constant_values=1)
        is_active = grid_indices[:, :1] < grid_shapes[:, :1]  # A smaller image has fewer windows.
        update = slice_windows(sums, origins) + ops.clear_padding(update, window_sizes * is_active)
        return jax.vmap(write_window)(sums, update, origins)

    zero_origins = np.zeros((batch_size, 2), np.int32)
    num_classes = jax.eval_shape(compute_window_logits, zero_origins).shape[-1]
    sums = jnp.zeros((batch_size, *images.shape[1:3], num_classes + 1))
    sums = lax.fori_loop(0, grid_shapes.prod(1).max(), accumulate_window, sums)[:, :height, :width]
    return sums[..., :-1] / jnp.maximum(sums[..., -1:], 1)


def _split_axis(length: int, max_size: int) -> list[tuple[slice, ...]]:
    """Return the three slices of each `Tile` along one axis."""
    if length <= max_size:
        return [(slice(0, length),) * 3]
    overlap = 2 * int(max_size * _MARGIN_FRACTION)
    tile_count = math.ceil((length - overlap) / (max_size - overlap))
    size = math.ceil((length + (tile_count - 1) * overlap) / tile_count)
    starts = np.linspace(0, length - size, tile_count).round().astype(int).tolist()
    seams = [0, *((first + size + second) // 2 for first, second in pairwise(starts)), length]
    return [
        (slice(start, start + size), slice(low, high), slice(low - start, high - start))
        for start, (low, high) in zip(starts, pairwise(seams), strict=True)
    ]
