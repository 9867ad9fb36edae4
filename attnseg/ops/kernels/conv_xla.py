"""XLA's convolution, and alternatives for the shapes at which it or its gradients are slow."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from attnseg.ops.elementwise import materialize_array
from attnseg.ops.kernels.matmul_cpu import matmul
from attnseg.ops.masking import FeatureMap
from attnseg.ops.primitives import BilinearRules, apply_bilinear_map

Kernel = Float[Array, "_size _size _in _out"]


def convolve(x: FeatureMap, kernel: Kernel, stride: int = 1, dilation: int = 1) -> FeatureMap:
    """Convolve with XLA's convolution and symmetric zero padding.

    Args:
        x: `[N, H, W, C]`.
        kernel: `[size, size, C, D]`, with an odd size.
        stride: the convolution's stride.
        dilation: the kernel's dilation.

    Returns:
        `[N, ceil(H / stride), ceil(W / stride), D]`.
    """
    return lax.conv_general_dilated(
        x,
        kernel,
        window_strides=(stride, stride),
        padding=[(len(kernel) // 2 * dilation,) * 2] * 2,
        rhs_dilation=(dilation, dilation),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )


def convolve_with_row_major_gradient(
    x: FeatureMap, kernel: Kernel, stride: int, dilation: int
) -> FeatureMap:
    """Convolve, and transpose the kernel's gradient from cuDNN's layout to row-major.

    Otherwise XLA runs the optimizer in cuDNN's layout, and copies the weights and the momentum to
    and from it.

    Args:
        x: `[N, H, W, C]`.
        kernel: `[size, size, C, D]`, with an odd size.
        stride: the convolution's stride.
        dilation: the kernel's dilation.

    Returns:
        `[N, ceil(H / stride), ceil(W / stride), D]`.
    """
    return convolve(x, _constrain_gradient_layout(kernel), stride, dilation)


@jax.custom_jvp
def _constrain_gradient_layout(kernel: Kernel) -> Kernel:
    return kernel


# A 1D array has only one layout, so a barrier on the flattened tangent forces row-major order.
_constrain_gradient_layout.defjvps(
    lambda tangent, *_: lax.optimization_barrier(tangent.ravel()).reshape(tangent.shape)
)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def convolve_with_undilated_gradient(
    x: FeatureMap, kernel: Kernel, stride: int, dilation: int
) -> FeatureMap:
    """Convolve, and under differentiation replace the dilation with space-to-batch.

    XLA uses cuDNN's backward kernels only for undilated convolutions.

    Args:
        x: `[N, H, W, C]`.
        kernel: `[size, size, C, D]`, with an odd size.
        stride: must be 1.
        dilation: the kernel's dilation.

    Returns:
        `[N, H, W, D]`.
    """
    return convolve(x, kernel, stride, dilation)


@convolve_with_undilated_gradient.defjvp
def _differentiate_undilated(stride: int, dilation: int, primals: Any, tangents: Any) -> Any:
    return jax.jvp(partial(_convolve_space_to_batch, dilation=dilation), primals, tangents)


def _convolve_space_to_batch(x: FeatureMap, kernel: Kernel, dilation: int) -> FeatureMap:
    """Run a dilated convolution as an undilated one on interleaved subgrids."""
    batch_size, height, width, channels = x.shape
    x = jnp.pad(x, ((0, 0), (0, -height % dilation), (0, -width % dilation), (0, 0)))
    row_count = x.shape[1] // dilation
    column_count = x.shape[2] // dilation
    subgrids = x.reshape(batch_size, row_count, dilation, column_count, dilation, channels)
    subgrids = subgrids.transpose(0, 2, 4, 1, 3, 5)
    y = convolve_with_row_major_gradient(lax.collapse(subgrids, 0, 3), kernel, 1, 1)
    y = y.reshape(*subgrids.shape[:-1], -1).transpose(0, 3, 1, 4, 2, 5)
    return y.reshape(*x.shape[:-1], -1)[:, :height, :width]


def convolve_im2col(
    x: FeatureMap, kernel: Kernel, stride: int = 1, dilation: int = 1
) -> FeatureMap:
    """Convolve by copying each output position's input patch into a row of one matmul (im2col).

    Args:
        x: `[N, H, W, C]`.
        kernel: `[size, size, C, D]`, with an odd size.
        stride: the convolution's stride.
        dilation: the kernel's dilation.

    Returns:
        `[N, ceil(H / stride), ceil(W / stride), D]`.
    """
    patches = jnp.concatenate(_slice_by_kernel_offset(x, len(kernel), stride, dilation), -1)
    y = matmul(lax.collapse(patches, 0, 3), lax.collapse(kernel, 0, 3))
    return y.reshape(*patches.shape[:3], -1)


def convolve_with_matmul_gradient(
    x: FeatureMap, kernel: Kernel, stride: int = 1, dilation: int = 1
) -> FeatureMap:
    """Convolve with XLA's convolution, but compute the kernel's gradient with matmuls.

    Args:
        x: `[N, H, W, C]`.
        kernel: `[size, size, C, D]`, with an odd size.
        stride: the convolution's stride.
        dilation: the kernel's dilation.

    Returns:
        `[N, ceil(H / stride), ceil(W / stride), D]`.
    """
    forward = partial(convolve, stride=stride, dilation=dilation)
    input_shape = x.shape

    def compute_input_gradient(kernel: Kernel, dy: FeatureMap) -> FeatureMap:
        input_type = jax.typeof(dy).update(shape=input_shape)
        return jax.linear_transpose(lambda x: forward(x, kernel), input_type)(dy)[0]

    rules = BilinearRules(
        forward,
        compute_input_gradient,
        partial(_compute_kernel_gradient, size=len(kernel), stride=stride, dilation=dilation),
    )
    return apply_bilinear_map(rules, x, kernel)


def _compute_kernel_gradient(
    x: FeatureMap, dy: FeatureMap, size: int, stride: int, dilation: int
) -> Kernel:
    if size * x.shape[-1] > dy.shape[-1]:  # One matmul per kernel offset is then efficient.
        slices = _slice_by_kernel_offset(x, size, stride, dilation)
        gradient = jnp.stack([jnp.einsum("nhwi,nhwo->io", shifted, dy) for shifted in slices])
    else:
        gradient = lax.map(
            lambda pair: _correlate_image(pair[0], pair[1], size, stride, dilation), (x, dy)
        ).sum(0)
    return gradient.reshape(size, size, x.shape[-1], -1)


def _correlate_image(image: Array, dy: Array, size: int, stride: int, dilation: int) -> Array:
    """Compute one image's kernel gradient by im2col in CHW layout, whose copies vectorize."""
    height, width, channels = image.shape
    offsets = range(0, size * dilation, dilation)
    padded = jnp.pad(jnp.moveaxis(image, -1, 0), [(0, 0), *[(size // 2 * dilation,) * 2] * 2])
    columns = materialize_array(jnp.stack([padded[..., j : j + width : stride] for j in offsets]))
    rows = [columns[:, :, i : i + height : stride].reshape(size * channels, -1) for i in offsets]
    return jnp.concatenate(rows) @ lax.collapse(dy, 0, 2)


def _slice_by_kernel_offset(
    x: FeatureMap, size: int, stride: int, dilation: int
) -> list[FeatureMap]:
    """Return the slice of the zero-padded input that each kernel offset multiplies."""
    _, height, width, _ = x.shape
    offsets = range(0, size * dilation, dilation)
    x = jnp.pad(x, [(0, 0), *[(size // 2 * dilation,) * 2] * 2, (0, 0)])
    return [x[:, i : i + height : stride, j : j + width : stride] for i in offsets for j in offsets]
