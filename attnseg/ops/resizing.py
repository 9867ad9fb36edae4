"""Resizing as in PyTorch with `align_corners=False`: half-pixel centers and no antialiasing.

Resizing is separable: it multiplies the height axis by one matrix and the width axis by another.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnseg.ops.dispatch import Implementation, call_operation, register_operation
from attnseg.ops.elementwise import materialize_array
from attnseg.ops.kernels import resize_xla
from attnseg.ops.kernels.resize_xla import compute_source_coordinates
from attnseg.ops.masking import FeatureMap, ValidSizes, clear_padding, get_valid_lengths
from attnseg.ops.primitives import BilinearRules, apply_bilinear_map

# A linear map along one spatial axis. A batch size of 1 applies it to every image.
AxisMatrix = Float[Array, "_batch _out _in"]
NHCWArray = Float[Array, "_batch _height _channels _width"]

# At the default precision, a GPU rounds float32 operands to TF32's 10-bit mantissa.
_einsum = partial(jnp.einsum, precision="highest")
# Autodiff would compute the feature map's gradient in another axis order, and then transpose it.
# These rules transpose the much smaller matrix instead.
_HEIGHT_MATMUL_RULES = BilinearRules(
    partial(_einsum, "nuh,nhab->nuab"),
    partial(_einsum, "nhab,nuab->nuh"),
    lambda matrix, dy: _einsum("nhu,nuab->nhab", materialize_array(matrix.mT), dy),
)


@partial(jax.jit, static_argnames="shape")
def resize(
    x: FeatureMap,
    shape: tuple[int, ...],
    input_sizes: ValidSizes = None,
    output_sizes: ValidSizes = None,
) -> FeatureMap:
    """Resize the unpadded region of `x` bilinearly to the unpadded region of the output.

    Args:
        x: `[N, h, w, C]`.
        shape: the output's `(H, W)`.
        input_sizes: `[N, 2]` unpadded heights and widths of `x`, or None if it has no padding.
        output_sizes: the same for the output, whose padding has unspecified values.

    Returns:
        `[N, H, W, C]`.
    """
    if shape == x.shape[1:3] and input_sizes is None and output_sizes is None:
        return x
    return call_operation("resize", x, shape, input_sizes, output_sizes)


@partial(jax.jit, static_argnames="shape")
def resize_bicubic(
    x: FeatureMap, shape: tuple[int, ...], output_sizes: ValidSizes = None
) -> FeatureMap:
    """Resize one feature map, such as a position embedding, bicubically to each output size.

    Args:
        x: `[1, h, w, C]`.
        shape: the output's `(H, W)`.
        output_sizes: `[N, 2]` unpadded heights and widths of the output, or None for `shape`.

    Returns:
        `[N, H, W, C]`, where N is 1 if `output_sizes` is None.
    """

    def compute_matrix(axis: int) -> AxisMatrix:
        input_length = x.shape[1 + axis]
        output_lengths = get_valid_lengths(output_sizes, shape, axis)
        indices = jnp.arange(-2, input_length + 2)  # Out-of-bounds indices replicate the edge.
        output_indices = jnp.arange(shape[axis])[:, None]
        centers = compute_source_coordinates(output_indices, input_length, output_lengths)
        one_hot = jnp.clip(indices, 0, input_length - 1)[:, None] == jnp.arange(input_length)
        weights = _evaluate_cubic_kernel(jnp.abs(centers - indices))
        return jnp.where(one_hot, weights[..., None], 0).sum(2)

    row_matrix = compute_matrix(0)
    column_matrix = compute_matrix(1)
    x = jnp.broadcast_to(x, (len(row_matrix), *x.shape[1:]))
    return multiply_spatial_axes(x, row_matrix, column_matrix)


def repeat_2x2(x: FeatureMap, shape: tuple[int, ...]) -> FeatureMap:
    """Upsample by 2 with nearest-neighbour interpolation, and crop to `shape`.

    Args:
        x: `[N, ceil(H / 2), ceil(W / 2), C]`.
        shape: the output's `(H, W)`.

    Returns:
        `[N, H, W, C]`.
    """
    batch_size, height, width, channels = x.shape
    x = jax.lax.broadcast_in_dim(x, (batch_size, height, 2, width, 2, channels), (0, 1, 3, 5))
    x = x.reshape(batch_size, 2 * height, 2 * width, channels)
    return jax.lax.slice(x, (0,) * 4, (batch_size, *shape, channels))


def resize_to_nhcw(x: FeatureMap, shape: tuple[int, ...]) -> NHCWArray:
    """Resize bilinearly into the NHCW layout, in which a reduction over few channels vectorizes.

    Args:
        x: `[N, h, w, C]`, without padding.
        shape: the output's `(H, W)`.

    Returns:
        `[N, H, C, W]`.
    """
    row_matrix, column_matrix = compute_resize_matrices(x, shape, None, None)
    return _multiply_height_axis(multiply_width_axis(x, column_matrix), row_matrix)


def compute_resize_matrices(
    x: FeatureMap, shape: tuple[int, ...], input_sizes: ValidSizes, output_sizes: ValidSizes
) -> list[AxisMatrix]:
    """Compute the interpolation matrices of `resize`.

    Args:
        x: `[N, h, w, C]`. Only its shape is used.
        shape: the output's `(H, W)`.
        input_sizes: `[N, 2]` unpadded heights and widths of `x`, or None if it has no padding.
        output_sizes: the same for the output.

    Returns:
        The `[N, H, h]` row matrix and the `[N, W, w]` column matrix. Without padding, N is 1.
    """

    def compute_matrix(axis: int) -> AxisMatrix:
        input_lengths = get_valid_lengths(input_sizes, x.shape[1:3], axis)
        output_lengths = get_valid_lengths(output_sizes, shape, axis)
        output_indices = jnp.arange(shape[axis])[:, None]
        centers = compute_source_coordinates(output_indices, input_lengths, output_lengths)
        distances = jnp.clip(centers, 0, input_lengths - 1) - jnp.arange(x.shape[1 + axis])
        return jnp.maximum(1 - jnp.abs(distances), 0)

    return [compute_matrix(0), compute_matrix(1)]


def multiply_spatial_axes(
    x: FeatureMap, row_matrix: AxisMatrix, column_matrix: AxisMatrix
) -> FeatureMap:
    """Apply a separable linear map, such as resizing or average pooling.

    Args:
        x: `[N, h, w, C]`.
        row_matrix: `[N, H, h]` or `[1, H, h]`.
        column_matrix: `[N, W, w]` or `[1, W, w]`.

    Returns:
        `[N, H, W, C]`.
    """
    # The width axis needs a transpose, so it is multiplied while the array has fewer rows.
    if row_matrix.shape[1] < row_matrix.shape[2]:
        x = _multiply_height_axis(x, row_matrix)
        return jnp.swapaxes(multiply_width_axis(x, column_matrix), 2, 3)
    x = jnp.swapaxes(multiply_width_axis(x, column_matrix), 2, 3)
    return _multiply_height_axis(x, row_matrix)


def multiply_width_axis(x: FeatureMap, matrix: AxisMatrix) -> NHCWArray:
    """Apply a linear map along the width axis, and move that axis last.

    Args:
        x: `[N, H, w, C]`.
        matrix: `[N, W, w]` or `[1, W, w]`.

    Returns:
        `[N, H, C, W]`.
    """
    return _einsum("nhwc,nvw->nhcv", x, matrix.astype(x.dtype))


def _multiply_height_axis(
    x: Float[Array, "batch _in a b"], matrix: AxisMatrix
) -> Float[Array, "batch _out a b"]:
    matrix = jnp.broadcast_to(matrix.astype(x.dtype), (x.shape[0], *matrix.shape[1:]))
    return apply_bilinear_map(_HEIGHT_MATMUL_RULES, matrix, x)


def _resize_by_matmul(
    x: FeatureMap, shape: tuple[int, ...], input_sizes: ValidSizes, output_sizes: ValidSizes
) -> FeatureMap:
    x = clear_padding(x, input_sizes)
    return multiply_spatial_axes(x, *compute_resize_matrices(x, shape, input_sizes, output_sizes))


def _evaluate_cubic_kernel(distance: Array) -> Array:
    """Evaluate the cubic convolution kernel of Keys (1981), with PyTorch's `a = -0.75`."""
    inner = (1.25 * distance - 2.25) * distance**2 + 1
    outer = -0.75 * (distance - 1) * (distance - 2) ** 2
    return jnp.where(distance <= 1, inner, jnp.where(distance < 2, outer, 0))


def _has_small_static_scale(
    x: FeatureMap, shape: tuple[int, ...], input_sizes: ValidSizes, output_sizes: ValidSizes
) -> bool:
    scale = max(shape[0] / x.shape[1], shape[1] / x.shape[2])
    return input_sizes is None and output_sizes is None and scale <= resize_xla.MAX_SCALE


register_operation(
    "resize",
    Implementation("gather", resize_xla.resize, "cuda", _has_small_static_scale),
    reference=_resize_by_matmul,
)
