"""Winograd's minimal filtering algorithm for 3x3 convolutions (Lavin and Gray, 2016).

F(4x4, 3x3) computes a 4x4 output tile from a 6x6 input window with 36 multiplications instead of
144: `Y = A^T [(G g G^T) * (B^T d B)] A`, for the kernel `g` and the window `d`. Over all tiles and
channels, each of the 36 elements of the transformed domain is one matrix product. One row of these
elements is computed at a time, so that the intermediate arrays stay in the CPU's cache.

A dilated convolution is an undilated one on each of `dilation**2` interleaved subgrids. The tiled
layout is therefore `[N, tile row, row, subgrid row, tile column, column, subgrid column, C]`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from attnseg.ops.elementwise import materialize_array
from attnseg.ops.kernels.conv_xla import Kernel
from attnseg.ops.masking import FeatureMap
from attnseg.ops.primitives import BilinearRules, apply_bilinear_map

# The finite interpolation points for each tile size. The last point is always infinity.
# For size 4, these give a smaller rounding error than the usual 0, 1, -1, 2, -2.
_INTERPOLATION_POINTS = {
    2: (0, 1, -1),
    3: (0, 1, -1, 0.5),
    4: (0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)),
}
# Transforming the kernel takes as long as applying it to this many tiles.
_KERNEL_TRANSFORM_COST = 70
_MIN_CHANNELS = 16
_MIN_SAVED_MULTIPLICATIONS = 2**25  # A smaller saving does not offset the extra XLA kernels.
# If `C * D` is at least this, a row of transformed kernel elements does not fit in the cache.
_LARGE_KERNEL_MATRIX_SIZE = 2**17


class Tiling(NamedTuple):
    """The division of a feature map into Winograd tiles.

    Attributes:
        tile_shape: the height and width of an output tile, each 2, 3 or 4.
        dilation: the convolution's dilation.
    """

    tile_shape: tuple[int, ...]
    dilation: int


def select_tiling(shape: tuple[int, ...], output_channels: int, dilation: int) -> Tiling | None:
    """Select the tiling with the lowest estimated cost.

    Args:
        shape: the input's `(N, H, W, C)`.
        output_channels: the kernel's number of output channels.
        dilation: the kernel's dilation.

    Returns:
        The tiling, or None if a direct convolution would be faster.
    """
    tile_shapes = product(_INTERPOLATION_POINTS, repeat=2)
    candidates = (Tiling(tile_shape, dilation) for tile_shape in tile_shapes)
    tiling = min(candidates, key=lambda candidate: _estimate_cost(candidate, shape))
    direct_cost = 9 * math.prod(shape[:3])
    saving = (direct_cost - _estimate_cost(tiling, shape)) * shape[-1] * output_channels
    has_enough_channels = min(shape[-1], output_channels) >= _MIN_CHANNELS
    return tiling if has_enough_channels and saving >= _MIN_SAVED_MULTIPLICATIONS else None


def convolve(x: FeatureMap, kernel: Kernel, tiling: Tiling) -> FeatureMap:
    """Convolve at stride 1, with Winograd's algorithm for the output and for both gradients.

    Args:
        x: `[N, H, W, C]`.
        kernel: `[3, 3, C, D]`.
        tiling: the tile shape and the dilation.

    Returns:
        `[N, H, W, D]`.
    """
    rules = BilinearRules(
        partial(_convolve_tiles, tiling),
        lambda kernel, dy: _convolve_tiles(tiling, dy, kernel, transpose=True),
        partial(_compute_kernel_gradient, tiling),
    )
    return apply_bilinear_map(rules, x, kernel)


def _count_tiles(tiling: Tiling, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Count the tile rows and the tile columns in each subgrid of an NHWC `shape`."""
    lengths = zip(shape[1:3], tiling.tile_shape, strict=True)
    return tuple(-(-length // (tile_size * tiling.dilation)) for length, tile_size in lengths)


def _estimate_cost(tiling: Tiling, shape: tuple[int, ...]) -> int:
    """Estimate the multiplications for one pair of an input channel and an output channel."""
    tile_count = shape[0] * math.prod(_count_tiles(tiling, shape)) * tiling.dilation**2
    window_area = math.prod(tile_size + 2 for tile_size in tiling.tile_shape)
    return window_area * (tile_count + _KERNEL_TRANSFORM_COST)


def _make_output_transform(tile_size: int) -> np.ndarray:
    """Make the `[tile_size + 2, tile_size]` matrix A."""
    return _make_vandermonde_matrix(tile_size, tile_size)


def _make_input_transform(tile_size: int) -> np.ndarray:
    """Make the `[tile_size + 2, tile_size + 2]` matrix B^T, rounded so that its zeros are exact."""
    return np.linalg.inv(_make_vandermonde_matrix(tile_size, tile_size + 2)).T.round(14)


def _make_kernel_transform(tile_size: int, flip: bool) -> np.ndarray:
    """Make the `[tile_size + 2, 3]` matrix G. With `flip`, it also reverses the kernel."""
    return _make_vandermonde_matrix(tile_size, 3)[:, :: -1 if flip else 1]


def _make_vandermonde_matrix(tile_size: int, coefficient_count: int) -> np.ndarray:
    """Make the matrix that evaluates a polynomial at the interpolation points."""
    finite_rows = np.vander(_INTERPOLATION_POINTS[tile_size], coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


@partial(jax.jit, static_argnames=("tiling", "transpose"))
def _convolve_tiles(
    tiling: Tiling, x: FeatureMap, kernel: Kernel, transpose: bool = False
) -> FeatureMap:
    """Convolve, or with `transpose` map the output's gradient `x` to the input's gradient."""
    (tile_height, tile_width), dilation = tiling
    row_count, column_count = _count_tiles(tiling, x.shape)
    windows = _split_into_tiles(tiling, x, halo=1)
    is_large_kernel = math.prod(kernel.shape[2:]) >= _LARGE_KERNEL_MATRIX_SIZE
    group_size = 1 if is_large_kernel else tile_width + 2  # Elements in one batched matmul.
    group_shape = (group_size, len(x), row_count, dilation, column_count, dilation, -1)

    def compute_transformed_row(input_weights: Array, kernel_weights: Array) -> Array:
        input_columns = _reduce_tile_rows(windows, input_weights, halo=1)
        kernel_columns = [
            _compute_weighted_sum(kernel_weights, jnp.unstack(kernel[:, j])) for j in range(3)
        ]
        input_transform = _make_input_transform(tile_width)
        kernel_transform = _make_kernel_transform(tile_width, flip=transpose)
        products: list[Array] = []
        for start in range(0, tile_width + 2, group_size):
            group = slice(start, start + group_size)
            inputs = _transform_tile_columns(input_transform[group], input_columns)
            weights = _apply_transform(kernel_transform[group], kernel_columns)
            # The axes are e: transformed element, t: tile, i and o: input and output channel.
            y = jnp.einsum("eto,eio->eti" if transpose else "eti,eio->eto", inputs, weights)
            products += jnp.unstack(y.reshape(group_shape))
        return _apply_transform(_make_output_transform(tile_width).T, products, axis=4)

    transforms = [
        _make_input_transform(tile_height),
        _make_kernel_transform(tile_height, flip=transpose),
    ]
    rows = _map_transform_rows(compute_transformed_row, transforms, windows)
    y = _apply_transform(_make_output_transform(tile_height).T, rows, axis=2)
    return lax.collapse(lax.collapse(y, 4, 7), 1, 4)[:, : x.shape[1], : x.shape[2]]


@partial(jax.jit, static_argnames="tiling")
def _compute_kernel_gradient(tiling: Tiling, x: FeatureMap, dy: FeatureMap) -> Kernel:
    """Correlate tiles of `x` with windows of `dy`, which the input's gradient also reads."""
    tile_height, tile_width = tiling.tile_shape
    tiles = _split_into_tiles(tiling, x, halo=0)
    windows = _split_into_tiles(tiling, dy, halo=1)

    def compute_transformed_row(tile_weights: Array, window_weights: Array) -> Array:
        tile_columns = _reduce_tile_rows(tiles, tile_weights, halo=0)
        inputs = _transform_tile_columns(_make_output_transform(tile_width), tile_columns)
        window_columns = _reduce_tile_rows(windows, window_weights, halo=1)
        cotangents = _transform_tile_columns(_make_input_transform(tile_width), window_columns)
        products = jnp.unstack(jnp.einsum("eti,eto->eio", inputs, cotangents))
        return _apply_transform(_make_kernel_transform(tile_width, flip=True).T, products)

    transforms = [_make_output_transform(tile_height), _make_input_transform(tile_height)]
    rows = _map_transform_rows(compute_transformed_row, transforms, tiles)
    return _apply_transform(_make_kernel_transform(tile_height, flip=True).T, rows)


def _map_transform_rows(
    function: Callable[..., Array], transforms: list[np.ndarray], tiles: Array
) -> Sequence[Array]:
    """Call `function` in a loop, with row `i` of each of `transforms` in iteration `i`.

    `lax.map` would initialize the outputs of all such loops from one array of zeros, which XLA then
    copies. An initial value from `tiles` is distinct for each loop, and under `shard_map` it varies
    over the same mesh axes as the results.
    """
    matrices = [jnp.asarray(transform, tiles.dtype) for transform in transforms]
    function = jax.jit(function)  # `eval_shape` and the loop then share one trace.
    result_shape = function.eval_shape(*(matrix[0] for matrix in matrices)).shape
    initial = jnp.broadcast_to(tiles[(0,) * tiles.ndim], (len(matrices[0]), *result_shape))

    def store_result(results: Array, inputs: Any) -> tuple[Array, None]:
        index, rows = inputs
        return lax.dynamic_update_index_in_dim(results, function(*rows), index, 0), None

    indices = np.arange(len(initial), dtype=np.uint32)
    return jnp.unstack(lax.scan(store_result, initial, (indices, matrices))[0])


def _split_into_tiles(tiling: Tiling, x: FeatureMap, halo: int) -> Array:
    """Pad `x` and reshape it to the tiled layout.

    With a `halo` of 1, each input window starts at a tile's corner and extends into the next tile.
    """
    dilation = tiling.dilation
    axis_shapes = [
        (count + halo, tile_size, dilation)
        for count, tile_size in zip(_count_tiles(tiling, x.shape), tiling.tile_shape, strict=True)
    ]
    padding = [
        (halo * dilation, math.prod(axis_shape) - halo * dilation - length)
        for axis_shape, length in zip(axis_shapes, x.shape[1:3], strict=True)
    ]
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    return materialize_array(x.reshape(len(x), *axis_shapes[0], *axis_shapes[1], -1))


def _reduce_tile_rows(tiles: Array, weights: Array, halo: int) -> list[Array]:
    """Sum the rows of each tile or window with `weights`, and return the columns of the sums."""
    sums = _compute_weighted_sum(weights, _unstack_tile_axis(tiles, 1, halo))
    return _unstack_tile_axis(materialize_array(sums), 3, halo)


def _transform_tile_columns(transform: np.ndarray, columns: list[Array]) -> Array:
    """Apply `transform` across `columns`, and return `[transformed elements, tiles, channels]`."""
    return lax.collapse(_apply_transform(transform, columns), 1, -1)


def _unstack_tile_axis(tiles: Array, axis: int, halo: int) -> list[Array]:
    """Return one array per row or column of a tile with its halo. `axis` indexes the tiles."""
    tile_count = tiles.shape[axis] - halo
    tile_size = tiles.shape[axis + 1]
    slices = []
    for window_index in range(tile_size + 2 * halo):
        first_tile, index = divmod(window_index, tile_size)
        shifted = lax.slice_in_dim(tiles, first_tile, first_tile + tile_count, axis=axis)
        slices.append(lax.index_in_dim(shifted, index, axis + 1, keepdims=False))
    return slices


def _compute_weighted_sum(weights: Array, arrays: Sequence[Array]) -> Array:
    return reduce(lax.add, map(lax.mul, jnp.unstack(weights), arrays))


def _apply_transform(transform: np.ndarray, arrays: Sequence[Array], axis: int = 0) -> Array:
    """Compute `sum(transform[i, j] * arrays[j] for j)`, with `i` as a new `axis` of the result."""
    shape = (*arrays[0].shape[:axis], len(transform), *arrays[0].shape[axis:])
    input_axes = [index for index in range(len(shape)) if index != axis]
    terms = (
        lax.mul(
            lax.broadcast_in_dim(x, shape, input_axes), lax.broadcast_in_dim(weights, shape, [axis])
        )
        for x, weights in zip(arrays, transform.T.astype(arrays[0].dtype), strict=True)
        if weights.any()
    )
    return reduce(lax.add, terms)
