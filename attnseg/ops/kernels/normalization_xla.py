"""Batch norm and layer norm that make fewer passes over GPU memory than the references.

The batch variance is `E[x^2] - E[x]^2` in float32. Its cancellation error is below the rounding
error of a bfloat16 input, but not of a float32 one.

The backward passes recompute elementwise values in each consumer. XLA would merge the copies and
materialize the result, so an `optimization_barrier` on a small operand keeps them distinct.

A name with the prefix `d` is the cotangent of that value: `dmean` is the gradient for `mean`.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from jaxtyping import Array

from attnseg.ops.conv import conv2d
from attnseg.ops.elementwise import apply_relu
from attnseg.ops.primitives import GradientRules, call_with_custom_gradient

BATCH_NORM_EPSILON = 1e-5
LAYER_NORM_EPSILON = 1e-6

BatchNormResult = tuple[Array, Array, Array]  # The output, the mean and the biased variance.


def normalize_batch(x: Array, scale: Array, bias: Array, relu: bool) -> BatchNormResult:
    """Compute `ops.batch_norm` with one reduction and one elementwise pass in each direction.

    Args:
        x: `[N, H, W, C]`.
        scale: `[C]`.
        bias: `[C]`.
        relu: whether to apply a ReLU to the output.

    Returns:
        The output, and the `[C]` mean and biased variance of `x`.
    """
    rules = GradientRules(partial(_forward_batch_norm, relu), partial(_backward_batch_norm, relu))
    return call_with_custom_gradient(rules, (x, scale, bias))


def normalize_by_covariance(
    x: Array, kernel: Array, scale: Array, bias: Array, stride: int, dilation: int, relu: bool
) -> BatchNormResult:
    """Compute `ops.conv2d_batch_norm` for a 1x1 `kernel`, from the statistics of its input.

    With `y = x W`, the mean is `mean(x) W` and the variance is `diag(W^T cov(x) W)`. The norm then
    folds into the kernel as in inference, and the unnormalized `y` is never materialized.

    Args:
        x: `[N, H, W, C]`.
        kernel: `[1, 1, C, D]`.
        scale: `[D]`.
        bias: `[D]`.
        stride: the convolution's stride.
        dilation: unused, because it has no effect on a 1x1 kernel.
        relu: whether to apply a ReLU to the output.

    Returns:
        The output, and the `[D]` mean and biased variance of `y`.
    """
    rules = GradientRules(_forward_covariance, _backward_covariance)
    operands = (x[:, ::stride, ::stride], kernel[0, 0], scale, bias)
    y, mean, variance = call_with_custom_gradient(rules, operands)
    return apply_relu(y) if relu else y, mean, variance


def normalize_layer(x: Array, scale: Array, bias: Array) -> Array:
    """Compute `ops.layer_norm`, with a gradient that materializes no float32 activations.

    Args:
        x: `[N, H, W, C]`.
        scale: `[C]`.
        bias: `[C]`.

    Returns:
        An array with the shape and dtype of `x`.
    """
    rules = GradientRules(_forward_layer_norm, _backward_layer_norm)
    return call_with_custom_gradient(rules, (x, scale, bias))


def _sum_pair(a: Array, b: Array) -> tuple[Array, Array]:
    """Sum two arrays over all axes but the last, in one reduction."""
    zero = np.zeros((), a.dtype)
    return jax.lax.reduce(
        (a, b), (zero, zero), lambda x, y: (x[0] + y[0], x[1] + y[1]), range(a.ndim - 1)
    )


def _forward_batch_norm(relu: bool, operands: Any, _: None) -> tuple[BatchNormResult, Any]:
    x, scale, bias = operands
    values = x.astype(scale.dtype)
    count = math.prod(x.shape[:-1])
    total, square_total = _sum_pair(values, jnp.square(values))
    mean = total / count
    variance = jnp.maximum(square_total / count - jnp.square(mean), 0)
    inverse_std = jax.lax.rsqrt(variance + BATCH_NORM_EPSILON)
    multiplier = scale * inverse_std
    offset = bias - mean * multiplier
    y = values * multiplier + offset
    y = (jax.nn.relu(y) if relu else y).astype(x.dtype)
    return (y, mean, variance), (x, mean, inverse_std, multiplier, offset)


def _backward_batch_norm(relu: bool, residuals: Any, cotangents: BatchNormResult) -> Any:
    x, mean, inverse_std, multiplier, offset = residuals
    dy, dmean, dvariance = cotangents
    count = math.prod(x.shape[:-1])
    values = x.astype(multiplier.dtype)

    def mask_cotangent(multiplier: Array, offset: Array) -> Array:
        # XLA materializes a boolean mask, but fuses this arithmetic one.
        mask = jnp.sign(jnp.maximum(values * multiplier + offset, 0)) if relu else 1
        return dy.astype(multiplier.dtype) * mask

    masked = mask_cotangent(*optimization_barrier((multiplier, offset)))
    dbias, dmultiplier = _sum_pair(masked, masked * (values - mean))
    dscale = dmultiplier * inverse_std
    dcentered = (2 * dvariance - dscale * multiplier * inverse_std) / count
    dconstant = (dmean - dbias * multiplier) / count
    multiplier, offset, dcentered, dconstant = optimization_barrier(
        (multiplier, offset, dcentered, dconstant)
    )
    dx = mask_cotangent(multiplier, offset) * multiplier + (values - mean) * dcentered + dconstant
    return dx.astype(x.dtype), dscale, dbias


def _forward_covariance(operands: Any, _: None) -> tuple[BatchNormResult, Any]:
    x, matrix, scale, bias = operands
    rows = x.reshape(-1, x.shape[-1])
    input_mean = rows.mean(0, dtype=scale.dtype)
    gram = jnp.matmul(rows.T, rows, preferred_element_type=scale.dtype)
    covariance = gram / len(rows) - jnp.outer(input_mean, input_mean)
    cross_covariance = jnp.matmul(covariance, matrix, precision="highest")  # cov(x, y).
    mean = (input_mean[:, None] * matrix).sum(0)
    variance = jnp.maximum((cross_covariance * matrix).sum(0), 0)
    inverse_std = jax.lax.rsqrt(variance + BATCH_NORM_EPSILON)
    multiplier = scale * inverse_std
    folded_matrix = (matrix * multiplier).astype(x.dtype)
    y = conv2d(x, folded_matrix[None, None]) + (bias - mean * multiplier).astype(x.dtype)
    residuals = (x, matrix, folded_matrix, input_mean, cross_covariance, inverse_std, multiplier)
    return (y, mean, variance), residuals


def _backward_covariance(residuals: Any, cotangents: BatchNormResult) -> Any:
    x, matrix, folded_matrix, input_mean, cross_covariance, inverse_std, multiplier = residuals
    dy, dmean, dvariance = cotangents
    rows = x.reshape(-1, x.shape[-1])
    dy_rows = dy.reshape(len(rows), -1)
    dbias = dy_rows.sum(0, dtype=multiplier.dtype)
    dfolded_matrix = jnp.matmul(rows.T, dy_rows, preferred_element_type=multiplier.dtype)
    dfolded_matrix -= jnp.outer(input_mean, dbias)
    dscale = (matrix * dfolded_matrix).sum(0) * inverse_std
    # This includes the variance's effect on `y`.
    twice_dvariance = 2 * dvariance - dscale * multiplier * inverse_std
    dmatrix = (
        dfolded_matrix * multiplier
        + cross_covariance * twice_dvariance
        + jnp.outer(input_mean, dmean)
    )

    # Through the statistics, the input's gradient is `(x - input_mean) @ dcovariance + dconstant`.
    dcovariance = (matrix * (twice_dvariance / len(rows))).astype(x.dtype) @ matrix.T.astype(
        x.dtype
    )
    dconstant = (matrix * (dmean - multiplier * dbias)).sum(1) / len(rows)
    offset = (dconstant - (input_mean[:, None] * dcovariance).sum(0)).astype(x.dtype)
    dx = conv2d(x, dcovariance[None, None]) + offset + conv2d(dy, folded_matrix.T[None, None])
    return dx, dmatrix, dscale, dbias


def _forward_layer_norm(operands: Any, _: None) -> tuple[Array, Any]:
    x, scale, bias = operands
    values = x.astype(scale.dtype)
    mean = values.mean(-1, keepdims=True)
    inverse_std = jax.lax.rsqrt(
        jnp.square(values - mean).mean(-1, keepdims=True) + LAYER_NORM_EPSILON
    )
    y = (values - mean) * inverse_std * scale + bias
    return y.astype(x.dtype), (x, scale, mean, inverse_std)


def _backward_layer_norm(residuals: Any, cotangent: Array) -> Any:
    x, scale, mean, inverse_std = residuals
    values = x.astype(scale.dtype)
    dy = cotangent.astype(scale.dtype)
    mean, inverse_std = optimization_barrier((mean, inverse_std))
    dbias, dscale = _sum_pair(dy, dy * ((values - mean) * inverse_std))
    mean, inverse_std = optimization_barrier((mean, inverse_std))
    normalized = (values - mean) * inverse_std
    dy *= scale
    dx = dy - dy.mean(-1, keepdims=True) - normalized * (dy * normalized).mean(-1, keepdims=True)
    return (dx * inverse_std).astype(x.dtype), dscale, dbias
