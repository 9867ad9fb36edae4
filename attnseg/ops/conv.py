"""Convolution with PyTorch's symmetric padding."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnseg.ops.dispatch import Implementation, call_operation, register_operation
from attnseg.ops.kernels import conv_cpu, conv_winograd, conv_xla
from attnseg.ops.kernels.conv_xla import Kernel
from attnseg.ops.kernels.matmul_cpu import matmul
from attnseg.ops.masking import FeatureMap

ChannelScale = Float[Array, " _out"] | None
# The arguments are (x, kernel, stride, dilation).
Convolution = Callable[[FeatureMap, Kernel, int, int], FeatureMap]

_MIN_SIMD_CHANNELS = 8  # Fewer input channels, as in an image, cannot fill a SIMD register.
# Below this `compute_valid_fraction`, skipping the zero padding is faster than Winograd.
_MIN_WINOGRAD_VALID_FRACTION = 0.6


@partial(jax.jit, static_argnames=("stride", "dilation"))
def conv2d(
    x: FeatureMap,
    kernel: Kernel,
    stride: int = 1,
    dilation: int = 1,
    channel_scale: ChannelScale = None,
) -> FeatureMap:
    """Convolve `x` with an odd, square `kernel`, in the dtype of `x`.

    Args:
        x: `[N, H, W, C]`.
        kernel: `[size, size, C, D]`.
        stride: the step between output positions, in input pixels.
        dilation: the step between kernel elements, in input pixels.
        channel_scale: an optional `[D]` scale of the output channels.

    Returns:
        `[N, ceil(H / stride), ceil(W / stride), D]`.
    """
    return call_operation("conv2d", x, kernel, stride, dilation, channel_scale)


def _wrap_with_kernel_scaling(convolve: Convolution) -> Callable[..., FeatureMap]:
    """Fold the channel scale into the kernel, so that the output is written once."""

    def convolve_and_scale(
        x: FeatureMap, kernel: Kernel, stride: int, dilation: int, scale: ChannelScale
    ) -> FeatureMap:
        kernel = kernel if scale is None else kernel * scale
        return convolve(x, kernel.astype(x.dtype), stride, dilation)

    return convolve_and_scale


def _wrap_with_output_scaling(convolve: Convolution) -> Callable[..., FeatureMap]:
    """Apply the channel scale to the output, where XLA:CPU fuses it and copies no kernel."""

    def convolve_and_scale(
        x: FeatureMap, kernel: Kernel, stride: int, dilation: int, scale: ChannelScale
    ) -> FeatureMap:
        # Only 1x1 kernels run in bfloat16. Winograd's algorithm needs float32 for accuracy, and is
        # still faster than a direct convolution in bfloat16.
        dtype = x.dtype if len(kernel) == 1 else jnp.promote_types(x.dtype, jnp.float32)
        y = convolve(x.astype(dtype), kernel.astype(dtype), stride, dilation)
        return (y if scale is None else y * scale).astype(x.dtype)

    return convolve_and_scale


def _is_pointwise(x: FeatureMap, kernel: Kernel, *_: object) -> bool:
    return len(kernel) == 1


def _is_pointwise_on_sequence(x: FeatureMap, kernel: Kernel, *_: object) -> bool:
    """A token sequence is a feature map of height 1."""
    return len(kernel) == 1 and x.shape[1] == 1


def _has_few_channels(x: FeatureMap, *_: object) -> bool:
    return x.shape[-1] < _MIN_SIMD_CHANNELS


def _is_dilated(x: FeatureMap, kernel: Kernel, stride: int, dilation: int, *_: object) -> bool:
    return len(kernel) > 1 and stride == 1 and dilation > 1


def _is_dilated_with_few_outputs(
    x: FeatureMap, kernel: Kernel, stride: int, dilation: int, *_: object
) -> bool:
    size, input_channels, output_channels = kernel.shape[1:]
    has_few_outputs = 2 * size**2 * output_channels <= input_channels
    return _is_dilated(x, kernel, stride, dilation) and has_few_outputs


def _is_mostly_padding(
    x: FeatureMap, kernel: Kernel, stride: int, dilation: int, *_: object
) -> bool:
    valid_fraction = conv_cpu.compute_valid_fraction(x.shape, len(kernel), dilation)
    is_dilated = _is_dilated(x, kernel, stride, dilation)
    return is_dilated and valid_fraction < _MIN_WINOGRAD_VALID_FRACTION


def _has_winograd_tiling(
    x: FeatureMap, kernel: Kernel, stride: int, dilation: int, *_: object
) -> bool:
    tiling = conv_winograd.select_tiling(x.shape, kernel.shape[-1], dilation)
    return len(kernel) == 3 and stride == 1 and tiling is not None


def _has_fewer_patches_than_filters(x: FeatureMap, kernel: Kernel, stride: int, *_: object) -> bool:
    return math.prod(x.shape[:3]) < kernel.shape[-1] * stride**2


def _convolve_winograd(x: FeatureMap, kernel: Kernel, stride: int, dilation: int) -> FeatureMap:
    tiling = conv_winograd.select_tiling(x.shape, kernel.shape[-1], dilation)
    assert tiling is not None
    return conv_winograd.convolve(x, kernel, tiling)


def _convolve_pointwise(
    multiply: Callable[[Array, Array], Array],
    x: FeatureMap,
    kernel: Kernel,
    stride: int,
    dilation: int,
) -> FeatureMap:
    x = x[:, ::stride, ::stride]
    return multiply(x.reshape(-1, x.shape[-1]), kernel[0, 0]).reshape(*x.shape[:-1], -1)


def _make_cpu_implementation(
    name: str, convolve: Convolution, is_supported: Callable[..., bool] = lambda *_: True
) -> Implementation:
    return Implementation(name, _wrap_with_output_scaling(convolve), "cpu", is_supported)


def _make_cuda_implementation(
    name: str, convolve: Convolution, is_supported: Callable[..., bool] = lambda *_: True
) -> Implementation:
    return Implementation(name, _wrap_with_kernel_scaling(convolve), "cuda", is_supported)


register_operation(
    "conv2d",
    _make_cpu_implementation("pointwise", partial(_convolve_pointwise, matmul), _is_pointwise),
    _make_cpu_implementation(
        "matmul_gradient", conv_xla.convolve_with_matmul_gradient, _has_few_channels
    ),
    _make_cpu_implementation(
        "shifted_outputs", conv_cpu.convolve_shifted_outputs, _is_dilated_with_few_outputs
    ),
    _make_cpu_implementation("valid_regions", conv_cpu.convolve_valid_regions, _is_mostly_padding),
    _make_cpu_implementation("winograd", _convolve_winograd, _has_winograd_tiling),
    _make_cpu_implementation("im2col", conv_xla.convolve_im2col, _has_fewer_patches_than_filters),
    _make_cpu_implementation("float32", conv_xla.convolve),
    _make_cuda_implementation(
        "matmul", partial(_convolve_pointwise, jnp.matmul), _is_pointwise_on_sequence
    ),
    _make_cuda_implementation(
        "space_to_batch", conv_xla.convolve_with_undilated_gradient, _is_dilated
    ),
    _make_cuda_implementation("row_major_gradient", conv_xla.convolve_with_row_major_gradient),
    # `row_major_gradient` supports all operands, so only `prefer_implementations` selects this.
    _make_cuda_implementation(
        "matmul_1x1", partial(_convolve_pointwise, jnp.matmul), _is_pointwise
    ),
    reference=_wrap_with_kernel_scaling(conv_xla.convolve),
)
