"""Dilated convolutions for CPUs, as sums of one shifted matrix product per kernel offset."""

import math
from functools import reduce
from itertools import product
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from attnseg.ops.kernels.conv_xla import Kernel
from attnseg.ops.kernels.matmul_cpu import matmul
from attnseg.ops.masking import FeatureMap


class _KernelOffset(NamedTuple):
    """The element `kernel[row, column]`, which reads the input at `(y + dy, x + dx)`."""

    row: int
    column: int
    dy: int
    dx: int


def convolve_valid_regions(x: FeatureMap, kernel: Kernel, stride: int, dilation: int) -> FeatureMap:
    """Convolve without multiplying the zero padding, which dominates at a large dilation.

    Args:
        x: `[N, H, W, C]`.
        kernel: `[size, size, C, D]`.
        stride: must be 1.
        dilation: the kernel's dilation.

    Returns:
        `[N, H, W, D]`.
    """

    def compute_term(row: int, column: int, dy: int, dx: int) -> FeatureMap:
        region = _pad_or_crop(x, (-max(dy, 0), min(dy, 0)), (-max(dx, 0), min(dx, 0)))
        y = matmul(lax.collapse(region, 0, 3), kernel[row, column]).reshape(*region.shape[:3], -1)
        return _pad_or_crop(y, (max(-dy, 0), max(dy, 0)), (max(-dx, 0), max(dx, 0)))

    offsets = _list_overlapping_offsets(x.shape, len(kernel), dilation)
    return reduce(lax.add, (compute_term(*offset) for offset in offsets))


def convolve_shifted_outputs(
    x: FeatureMap, kernel: Kernel, stride: int, dilation: int
) -> FeatureMap:
    """Convolve with one matmul for all offsets, and shift its outputs. Use it if D is far below C.

    Args:
        x: `[N, H, W, C]`.
        kernel: `[size, size, C, D]`.
        stride: must be 1.
        dilation: the kernel's dilation.

    Returns:
        `[N, H, W, D]`.
    """
    y = matmul(lax.collapse(x, 0, 3), flatten_kernel_offsets(kernel)[0, 0])
    y = y.reshape(*x.shape[:3], *kernel.shape[:2], -1)
    terms = (
        _pad_or_crop(y[:, :, :, row, column], (-dy, dy), (-dx, dx))
        for row, column, dy, dx in _list_overlapping_offsets(x.shape, len(kernel), dilation)
    )
    return reduce(lax.add, terms)


def flatten_kernel_offsets(kernel: Kernel) -> Kernel:
    """Make the 1x1 kernel that computes the term of every kernel offset as separate channels.

    Args:
        kernel: `[size, size, C, D]`.

    Returns:
        `[1, 1, C, size * size * D]`, ordered by kernel row, kernel column and output channel.
    """
    return jnp.moveaxis(kernel, 2, 0).reshape(1, 1, kernel.shape[2], -1)


def compute_valid_fraction(shape: tuple[int, ...], size: int, dilation: int) -> float:
    """Compute the fraction of a stride-1 convolution's multiplications that read no zero padding.

    Args:
        shape: the input's `(N, H, W, C)`.
        size: the kernel's height and width.
        dilation: the kernel's dilation.

    Returns:
        A number in `(0, 1]`.
    """
    _, height, width, _ = shape
    valid_count = sum(
        (height - abs(offset.dy)) * (width - abs(offset.dx))
        for offset in _list_overlapping_offsets(shape, size, dilation)
    )
    return valid_count / math.prod((height, width, size, size))


def _list_overlapping_offsets(
    shape: tuple[int, ...], size: int, dilation: int
) -> list[_KernelOffset]:
    """List the kernel offsets that read at least one pixel that is not zero padding."""
    shifts = [(index - size // 2) * dilation for index in range(size)]
    return [
        _KernelOffset(row, column, dy, dx)
        for (row, dy), (column, dx) in product(enumerate(shifts), repeat=2)
        if abs(dy) < shape[1] and abs(dx) < shape[2]
    ]


def _pad_or_crop(x: FeatureMap, rows: tuple[int, int], columns: tuple[int, int]) -> FeatureMap:
    """Pad each spatial axis with `(before, after)` zeros. A negative count crops."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (*rows, 0), (*columns, 0), (0, 0, 0)])
