"""Max pooling, unpooling and adaptive pooling, with PyTorch's window conventions."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from attnseg.ops.dispatch import Implementation, call_operation, register_operation
from attnseg.ops.masking import FeatureMap, ValidSizes, clear_padding, get_valid_lengths
from attnseg.ops.resizing import multiply_spatial_axes


@jax.jit
def max_pool(x: FeatureMap) -> FeatureMap:
    """Apply 3x3 max pooling with stride 2 and padding 1. Its gradient needs no scatter.

    Args:
        x: `[N, H, W, C]`.

    Returns:
        `[N, ceil(H / 2), ceil(W / 2), C]`.
    """
    return _max_pool_axis(_max_pool_axis(x, 1), 2)


@jax.jit
def max_pool_2x2(x: FeatureMap) -> FeatureMap:
    """Apply 2x2 max pooling with stride 2, as PyTorch does with `ceil_mode=True`.

    Args:
        x: `[N, H, W, C]`.

    Returns:
        `[N, ceil(H / 2), ceil(W / 2), C]`.
    """
    return _max_pool_2x2(x)


@jax.jit
def unpool(x: FeatureMap, pool_input: FeatureMap) -> FeatureMap:
    """Apply max unpooling, with the argmax indices of `max_pool_2x2(pool_input)`.

    Args:
        x: `[N, ceil(H / 2), ceil(W / 2), C]`.
        pool_input: `[N, H, W, C]`. It gets no gradient.

    Returns:
        `[N, H, W, C]`, with the values of `x` at the argmax indices and zeros elsewhere.
    """
    _, transpose = jax.vjp(_max_pool_2x2, jax.lax.stop_gradient(pool_input))
    return transpose(x)[0]


@partial(jax.jit, static_argnames="bins")
def adaptive_avg_pool(x: FeatureMap, bins: int, valid_sizes: ValidSizes = None) -> FeatureMap:
    """Apply adaptive average pooling to the unpadded region of `x`.

    Args:
        x: `[N, H, W, C]`.
        bins: the output's height and width.
        valid_sizes: `[N, 2]` unpadded heights and widths, or None if there is no padding.

    Returns:
        `[N, bins, bins, C]`.
    """
    return call_operation("adaptive_avg_pool", x, bins, valid_sizes)


@partial(jax.jit, static_argnames="bins")
def adaptive_max_pool(x: FeatureMap, bins: int, valid_sizes: ValidSizes = None) -> FeatureMap:
    """Apply adaptive max pooling to the unpadded region of `x`.

    Args:
        x: `[N, H, W, C]`.
        bins: the output's height and width.
        valid_sizes: `[N, 2]` unpadded heights and widths, or None if there is no padding.

    Returns:
        `[N, bins, bins, C]`.
    """
    row_mask, column_mask = _make_bin_masks(x, bins, valid_sizes)
    x = jnp.where(row_mask[:, :, :, None, None], x[:, None], -jnp.inf).max(2)
    return jnp.where(column_mask[:, None, :, :, None], x[:, :, None], -jnp.inf).max(3)


def _average_globally(x: FeatureMap, bins: int, valid_sizes: ValidSizes) -> FeatureMap:
    """Average with a reduction, which avoids the float32 copy of `x` that a matmul needs."""
    dtype = jnp.promote_types(x.dtype, jnp.float32)
    total = clear_padding(x, valid_sizes).sum((1, 2), dtype, keepdims=True)
    heights = get_valid_lengths(valid_sizes, x.shape[1:3], 0)
    widths = get_valid_lengths(valid_sizes, x.shape[1:3], 1)
    return (total / (heights * widths)[..., None]).astype(x.dtype)


def _average_bins(x: FeatureMap, bins: int, valid_sizes: ValidSizes) -> FeatureMap:
    masks = _make_bin_masks(x, bins, valid_sizes)
    row_matrix, column_matrix = (mask / mask.sum(-1, keepdims=True) for mask in masks)
    x_f32 = clear_padding(x, valid_sizes).astype(jnp.promote_types(x.dtype, jnp.float32))
    return multiply_spatial_axes(x_f32, row_matrix, column_matrix).astype(x.dtype)


def _make_bin_masks(
    x: FeatureMap, bins: int, valid_sizes: ValidSizes
) -> list[Bool[Array, "_batch _bins _length"]]:
    """Return, for the rows and for the columns, a mask of the indices that each bin overlaps."""

    def make_mask(axis: int) -> Array:
        length = get_valid_lengths(valid_sizes, x.shape[1:3], axis)
        bin_index = jnp.arange(bins)[:, None]
        pixel_index = jnp.arange(x.shape[1 + axis])
        is_after_start = (pixel_index + 1) * bins > bin_index * length
        return is_after_start & (pixel_index * bins < (bin_index + 1) * length)

    return [make_mask(0), make_mask(1)]


def _max_pool_2x2(x: FeatureMap) -> FeatureMap:
    for axis in (2, 1):
        x = _select_maximum(*_split_even_odd(x, axis))
    return x


def _max_pool_axis(x: FeatureMap, axis: int) -> FeatureMap:
    """Apply max pooling along `axis`, with window size 3 and stride 2."""
    even, odd = _split_even_odd(x, axis)
    previous_odd = _pad_with_negative_infinity(odd, axis, 1, -1)
    return _select_maximum(_select_maximum(previous_odd, even), odd)


def _split_even_odd(x: FeatureMap, axis: int) -> tuple[FeatureMap, ...]:
    x = _pad_with_negative_infinity(x, axis, 0, x.shape[axis] % 2)
    return jnp.unstack(x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :]), axis=axis + 1)


def _select_maximum(a: FeatureMap, b: FeatureMap) -> FeatureMap:
    """Take the elementwise maximum. In a tie, `a` gets the entire gradient, as in PyTorch."""
    return jnp.where(a >= b, a, b)


def _pad_with_negative_infinity(x: FeatureMap, axis: int, before: int, after: int) -> FeatureMap:
    widths = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return jax.lax.pad(x, jnp.array(-jnp.inf, x.dtype), widths)


register_operation(
    "adaptive_avg_pool",
    Implementation("reduction", _average_globally, "cuda", lambda x, bins, valid_sizes: bins == 1),
    reference=_average_bins,
)
