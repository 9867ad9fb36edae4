"""Convolutions that are reordered with the linear operation before them, to save multiplications.

That operation is a 1x1 projection to more channels, or bilinear upsampling.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnseg.ops.conv import ChannelScale, conv2d
from attnseg.ops.dispatch import Implementation, call_operation, register_operation
from attnseg.ops.kernels.conv_cpu import flatten_kernel_offsets
from attnseg.ops.kernels.conv_xla import Kernel
from attnseg.ops.masking import FeatureMap, ValidSizes, clear_padding, get_valid_lengths
from attnseg.ops.resizing import AxisMatrix, compute_resize_matrices, multiply_spatial_axes, resize
from attnseg.runtime.devices import PORTABLE, get_target

# Constant input channels that represent a bias. One is enough, but cuDNN needs multiples of 8.
_BIAS_CHANNEL_COUNT = 8


class Projection(NamedTuple):
    """The feature map `source @ matrix + offset`, not yet evaluated.

    Attributes:
        source: `[N, H, W, C]` input of the projection.
        matrix: `[C, D]` weights.
        offset: an optional `[D]` bias.
    """

    source: FeatureMap
    matrix: Float[Array, "_in _out"]
    offset: Float[Array, " _out"] | None = None

    @property
    def is_folding_cheaper(self) -> bool:
        """Whether `fold_into_kernel` reduces the total cost of a following 3x3 convolution."""
        input_channels, output_channels = self.matrix.shape
        input_channels += 0 if self.offset is None else _BIAS_CHANNEL_COUNT
        if get_target() == PORTABLE:  # An export stores the folded kernel, so folding is free.
            return output_channels > input_channels
        saving = math.prod(self.source.shape[:3]) * (output_channels - input_channels)
        return saving > 3 * input_channels * output_channels

    @jax.jit
    def fold_into_kernel(self, kernel: Kernel) -> tuple[FeatureMap, Kernel]:
        """Fold the projection into the kernel of the convolution that follows it.

        Args:
            kernel: `[size, size, D, E]`.

        Returns:
            An input and a kernel whose convolution equals that of the projection with `kernel`.
        """
        source, matrix, offset = self
        if offset is not None:  # Channels of ones keep the bias out of the zero padding.
            source = jnp.pad(source, [(0, 0)] * 3 + [(0, _BIAS_CHANNEL_COUNT)], constant_values=1)
            matrix = jnp.vstack([matrix, *[offset / _BIAS_CHANNEL_COUNT] * _BIAS_CHANNEL_COUNT])
        matrices = jnp.broadcast_to(matrix, (*kernel.shape[:2], *matrix.shape))
        return source, jnp.matmul(matrices, kernel, precision="highest")


@partial(jax.jit, static_argnames="shape")
def resize_and_conv2d(
    x: FeatureMap,
    kernel: Kernel,
    shape: tuple[int, ...],
    input_sizes: ValidSizes = None,
    output_sizes: ValidSizes = None,
    channel_scale: ChannelScale = None,
) -> FeatureMap:
    """Resize `x` bilinearly, zero the padding, and convolve the result at stride 1.

    Args:
        x: `[N, h, w, C]`.
        kernel: `[size, size, C, D]`.
        shape: the output's `(H, W)`.
        input_sizes: `[N, 2]` unpadded heights and widths of `x`, or None if it has no padding.
        output_sizes: the same for the output.
        channel_scale: an optional `[D]` scale of the output channels.

    Returns:
        `[N, H, W, D]`.
    """
    operands = (x, kernel, shape, input_sizes, output_sizes, channel_scale)
    return call_operation("resize_and_conv2d", *operands)


def _resize_then_convolve(
    x: FeatureMap,
    kernel: Kernel,
    shape: tuple[int, ...],
    input_sizes: ValidSizes,
    output_sizes: ValidSizes,
    channel_scale: ChannelScale,
) -> FeatureMap:
    resized = clear_padding(resize(x, shape, input_sizes, output_sizes), output_sizes)
    return conv2d(resized, kernel, channel_scale=channel_scale)


def _is_cheaper_before_resizing(
    x: FeatureMap, kernel: Kernel, shape: tuple[int, ...], *_: object
) -> bool:
    """Convolve first, unless on a GPU the intermediate exceeds half the resized input's size."""
    size, input_channels, output_channels = kernel.shape[1:]
    convolved_size = size**2 * output_channels * math.prod(x.shape[1:3])
    resized_size = input_channels * math.prod(shape)
    return get_target().platform != "cuda" or 2 * convolved_size <= resized_size


def _convolve_then_resize(
    x: FeatureMap,
    kernel: Kernel,
    shape: tuple[int, ...],
    input_sizes: ValidSizes,
    output_sizes: ValidSizes,
    channel_scale: ChannelScale,
) -> FeatureMap:
    """Apply each kernel offset as a 1x1 convolution, then resize, shift and sum the results."""
    batch_size, height, width, _ = x.shape
    size = len(kernel)
    channel_scale = None if channel_scale is None else jnp.tile(channel_scale, size**2)
    y = conv2d(
        clear_padding(x, input_sizes), flatten_kernel_offsets(kernel), channel_scale=channel_scale
    )
    if size == 1:
        return clear_padding(resize(y, shape, input_sizes, output_sizes), output_sizes)
    y = y.reshape(batch_size, height, width, size, size, -1).transpose(0, 3, 1, 4, 2, 5)
    row_matrix, column_matrix = (
        _concatenate_shifted_matrices(matrix, get_valid_lengths(output_sizes, shape, axis), size)
        for axis, matrix in enumerate(compute_resize_matrices(x, shape, input_sizes, output_sizes))
    )
    y = y.reshape(batch_size, size * height, size * width, -1)
    return multiply_spatial_axes(y, row_matrix, column_matrix)


def _concatenate_shifted_matrices(matrix: AxisMatrix, valid_length: Array, size: int) -> AxisMatrix:
    """Concatenate one shifted resize matrix per kernel offset, zeroed beyond `valid_length`."""
    length = matrix.shape[1]
    matrix = jnp.where(jnp.arange(length)[:, None] < valid_length, matrix, 0)
    matrix = jnp.pad(matrix, [(0, 0), (size // 2,) * 2, (0, 0)])
    return jnp.concatenate([matrix[:, offset : offset + length] for offset in range(size)], -1)


register_operation(
    "resize_and_conv2d",
    Implementation("convolve_first", _convolve_then_resize, None, _is_cheaper_before_resizing),
    reference=_resize_then_convolve,
)
