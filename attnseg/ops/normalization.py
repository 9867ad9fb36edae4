"""Batch normalization for training, its folding for inference, and layer normalization."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnseg.ops.conv import conv2d
from attnseg.ops.dispatch import Implementation, call_operation, register_operation
from attnseg.ops.kernels import normalization_xla
from attnseg.ops.kernels.conv_xla import Kernel
from attnseg.ops.kernels.normalization_xla import (
    BATCH_NORM_EPSILON,
    LAYER_NORM_EPSILON,
    BatchNormResult,
)
from attnseg.ops.masking import FeatureMap

ChannelVector = Float[Array, " channels"]

# With fewer positions, the `covariance` implementation spends more memory traffic on the
# covariance matrix and the kernel than it saves on the output.
_MIN_POSITIONS_PER_OUTPUT_CHANNEL = 4


@partial(jax.jit, static_argnames="relu")
def batch_norm(
    x: FeatureMap, scale: ChannelVector, bias: ChannelVector, relu: bool = False
) -> BatchNormResult:
    """Apply batch normalization in training mode, with the statistics of `x`.

    Args:
        x: `[N, H, W, C]`.
        scale: `[C]`.
        bias: `[C]`.
        relu: whether to apply a ReLU to the output.

    Returns:
        The output in the dtype of `x`, and the `[C]` mean and biased variance in that of `scale`.
    """
    return call_operation("batch_norm", x, scale, bias, relu)


@partial(jax.jit, static_argnames=("stride", "dilation", "relu"))
def conv2d_batch_norm(
    x: FeatureMap,
    kernel: Kernel,
    scale: ChannelVector,
    bias: ChannelVector,
    stride: int = 1,
    dilation: int = 1,
    relu: bool = False,
) -> BatchNormResult:
    """Apply `conv2d` and then `batch_norm`, as one operation that a GPU can fuse.

    Args:
        x: `[N, H, W, C]`.
        kernel: `[size, size, C, D]`.
        scale: `[D]`.
        bias: `[D]`.
        stride: the convolution's stride.
        dilation: the convolution's dilation.
        relu: whether to apply a ReLU to the output.

    Returns:
        The output, and the `[D]` mean and biased variance of the convolution's result.
    """
    return call_operation("conv2d_batch_norm", x, kernel, scale, bias, stride, dilation, relu)


def fold_batch_norm(
    scale: ChannelVector, bias: ChannelVector, mean: ChannelVector, variance: ChannelVector
) -> tuple[ChannelVector, ChannelVector]:
    """Convert batch normalization with fixed statistics to `x * channel_scale + offset`.

    Args:
        scale: `[C]` learned scale.
        bias: `[C]` learned bias.
        mean: `[C]` mean of the input.
        variance: `[C]` variance of the input.

    Returns:
        `channel_scale` and `offset`, both `[C]`.
    """
    channel_scale = scale * jax.lax.rsqrt(variance + BATCH_NORM_EPSILON)
    return channel_scale, bias - mean * channel_scale


@jax.jit
def layer_norm(x: FeatureMap, scale: ChannelVector, bias: ChannelVector) -> FeatureMap:
    """Apply layer normalization over the channel axis, computing in the dtype of `scale`.

    Args:
        x: `[N, H, W, C]`.
        scale: `[C]`.
        bias: `[C]`.

    Returns:
        An array with the shape and dtype of `x`.
    """
    return call_operation("layer_norm", x, scale, bias)


def _normalize_batch(
    x: FeatureMap, scale: ChannelVector, bias: ChannelVector, relu: bool
) -> BatchNormResult:
    values = x.astype(scale.dtype).reshape(-1, x.shape[-1])
    mean = values.mean(0)
    # The variance formula holds for any `center`. A constant one saves a reduction in the gradient.
    center = jax.lax.stop_gradient(mean)
    variance = jnp.square(values - center).mean(0) - jnp.square(mean - center)
    multiplier, offset = fold_batch_norm(scale, bias, mean, variance)
    y = (values * multiplier + offset).astype(x.dtype).reshape(x.shape)
    return jax.nn.relu(y) if relu else y, mean, variance


def _convolve_then_normalize(
    x: FeatureMap,
    kernel: Kernel,
    scale: ChannelVector,
    bias: ChannelVector,
    stride: int,
    dilation: int,
    relu: bool,
) -> BatchNormResult:
    return batch_norm(conv2d(x, kernel, stride, dilation), scale, bias, relu)


def _normalize_layer(x: FeatureMap, scale: ChannelVector, bias: ChannelVector) -> FeatureMap:
    values = x.astype(scale.dtype)
    centered = values - values.mean(-1, keepdims=True)
    variance = jnp.square(centered).mean(-1, keepdims=True)
    multiplier = jax.lax.rsqrt(variance + LAYER_NORM_EPSILON) * scale
    return (centered * multiplier + bias).astype(x.dtype)


def _is_bfloat16(x: FeatureMap, *_: object) -> bool:
    return x.dtype == jnp.bfloat16


def _is_large_pointwise_expansion(
    x: FeatureMap,
    kernel: Kernel,
    scale: ChannelVector,
    bias: ChannelVector,
    stride: int,
    *_: object,
) -> bool:
    size, input_channels, output_channels = kernel.shape[1:]
    position_count = math.prod(x.shape[:3]) // stride**2
    return (
        _is_bfloat16(x)
        and size == 1
        and output_channels >= 2 * input_channels
        and position_count >= _MIN_POSITIONS_PER_OUTPUT_CHANNEL * output_channels
    )


register_operation(
    "batch_norm",
    Implementation("one_pass", normalization_xla.normalize_batch, "cuda", _is_bfloat16),
    reference=_normalize_batch,
)
register_operation(
    "conv2d_batch_norm",
    Implementation(
        "covariance",
        normalization_xla.normalize_by_covariance,
        "cuda",
        _is_large_pointwise_expansion,
    ),
    reference=_convolve_then_normalize,
)
register_operation(
    "layer_norm",
    Implementation("custom_gradient", normalization_xla.normalize_layer, "cuda"),
    reference=_normalize_layer,
)
