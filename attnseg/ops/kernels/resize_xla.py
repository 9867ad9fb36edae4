"""Bilinear resizing as weighted gathers, which XLA:GPU fuses into neighbouring kernels.

A matrix product would need transposed and padded copies of the feature map.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from attnseg.ops.primitives import GradientRules, call_with_custom_gradient

# The largest upsampling factor. The gradient needs about `2 * factor` gathers along each axis.
MAX_SCALE = 4


def resize(x: Array, shape: tuple[int, ...], input_sizes: None, output_sizes: None) -> Array:
    """Compute `ops.resize` for a feature map without padding.

    Args:
        x: `[N, h, w, C]`.
        shape: the output's `(H, W)`.
        input_sizes: must be None, because the gather indices are compile-time constants.
        output_sizes: must be None.

    Returns:
        `[N, H, W, C]`.
    """
    matrices = [_make_resize_matrix(*sizes) for sizes in zip(x.shape[1:3], shape, strict=True)]
    rules = GradientRules(
        forward=lambda x, _: (_multiply_axes(matrices, x), None),
        # Autodiff would transpose each gather into a slower scatter.
        backward=lambda _, dy: _multiply_axes([matrix.T for matrix in matrices], dy),
    )
    return call_with_custom_gradient(rules, x)


def compute_source_coordinates(indices: Any, input_size: Any, output_size: Any) -> Any:
    """Map output pixel indices to input coordinates along one axis, with half-pixel centers.

    Args:
        indices: output pixel indices, as a NumPy or JAX array.
        input_size: the input's length in pixels; broadcasts against `indices`.
        output_size: the output's length in pixels; broadcasts against `indices`.

    Returns:
        Fractional input pixel indices, which are not clipped to the input.
    """
    return (indices + 0.5) * (input_size / output_size) - 0.5


def _make_resize_matrix(input_size: int, output_size: int) -> np.ndarray:
    centers = compute_source_coordinates(np.arange(output_size), input_size, output_size)
    distances = np.clip(centers, 0, input_size - 1)[:, None] - np.arange(input_size)
    return np.maximum(1 - np.abs(distances), 0)


def _multiply_axes(matrices: list[np.ndarray], x: Array) -> Array:
    """Multiply the row and column axes of `x` by two sparse matrices, accumulating in float32."""
    dtype = jnp.promote_types(x.dtype, jnp.float32)
    for axis, matrix in enumerate(matrices, 1):
        # Select the column indices of each row's nonzero entries.
        indices = np.argsort(matrix == 0, 1, kind="stable")[:, : (matrix != 0).sum(1).max()]
        weights = np.take_along_axis(matrix, indices, 1).astype(dtype)
        gather = partial(jnp.take, x, axis=axis, mode="clip")
        terms = (
            gather(index).astype(dtype) * weight.reshape(-1, *[1] * (3 - axis))
            for index, weight in zip(indices.T, weights.T, strict=True)
        )
        x = sum(terms, jnp.zeros((), dtype)).astype(x.dtype)
    return x
