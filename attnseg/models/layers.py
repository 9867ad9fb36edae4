"""The forward-pass context and the layers that backbones and heads share.

Layers compute in the dtype of their input. In a padded batch, each image occupies the top left of
the array, and the layers keep the padding from affecting the valid positions.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from attnseg import ops
from attnseg.errors import require
from attnseg.ops import FeatureMap, Projection, ValidSizes

PADDING_MULTIPLE = 32  # Every stage's stride divides a padded height and width.
BATCH_NORM_MOMENTUM = 0.9  # The decay of the running statistics. PyTorch's `momentum` is 0.1.
_kernel_init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # PyTorch's default.


@dataclass(frozen=True)
class Context:
    """The mode of a forward pass, and the operations that exclude padding from their results.

    Attributes:
        train: whether to use batch statistics and dropout.
        auxiliary: whether to compute the outputs that only the loss uses.
        sizes: `[N, 2]` unpadded heights and widths of the images, or None without padding.
        padded_height: the height of the padded images, in pixels.
        rematerialise: whether to apply gradient checkpointing to the backbone's blocks.
        explicit_sizes: pairs of a padded (height, width) and its `[N, 2]` valid sizes, for token
            grids. The stride of any other feature map must divide `padded_height`.
    """

    train: bool = False
    auxiliary: bool = False
    sizes: ValidSizes = None
    padded_height: int = 0
    rematerialise: bool = False
    explicit_sizes: tuple[tuple[tuple[int, ...], ValidSizes], ...] = ()

    def get_valid_sizes(self, x: FeatureMap) -> ValidSizes:
        """Compute the unpadded size of each feature map in a batch.

        Args:
            x: `[N, h, w, C]`.

        Returns:
            `[N, 2]` heights and widths, or None if the batch is not padded.
        """
        if self.sizes is None:
            return None
        for shape, valid_sizes in self.explicit_sizes:
            if shape == x.shape[1:3]:
                return valid_sizes
        stride = self.padded_height // x.shape[1]
        return -(-self.sizes // stride)

    def get_key_mask(self, x: FeatureMap) -> Bool[Array, "_batch _positions"] | None:
        """Compute the attention mask that excludes the padding.

        Args:
            x: the `[N, h, w, C]` feature map whose positions are the keys.

        Returns:
            `[N, h * w]`, True at valid positions, or None if the batch is not padded.
        """
        valid_sizes = self.get_valid_sizes(x)
        if valid_sizes is None:
            return None
        return ops.make_valid_mask(valid_sizes, x.shape[1:3]).reshape(len(x), -1)

    def clear_padding(self, x: FeatureMap) -> FeatureMap:
        """Set the padding to zero, so that it acts as a convolution's zero padding.

        Args:
            x: `[N, h, w, C]`.

        Returns:
            `[N, h, w, C]`.
        """
        return ops.clear_padding(x, self.get_valid_sizes(x))

    def global_mean(self, x: FeatureMap) -> FeatureMap:
        """Apply global average pooling to the valid positions.

        Args:
            x: `[N, h, w, C]`.

        Returns:
            `[N, 1, 1, C]`.
        """
        return ops.adaptive_avg_pool(x, 1, self.get_valid_sizes(x))

    def resize_like(self, x: FeatureMap, like: FeatureMap) -> FeatureMap:
        """Resize the valid region of `x` bilinearly to the valid region of `like`.

        Args:
            x: `[N, h, w, C]`.
            like: `[N, h2, w2, C2]`.

        Returns:
            `[N, h2, w2, C]`.
        """
        if x.shape[1:3] == like.shape[1:3]:
            return x
        return ops.resize(x, like.shape[1:3], self.get_valid_sizes(x), self.get_valid_sizes(like))


class PooledGrid(NamedTuple):
    """A `[N, bins, bins, C]` result of adaptive pooling, which contains no padding."""

    grid: FeatureMap


# A list stands for the concatenation of its feature maps, each resized to the size of the first.
ConvInput = FeatureMap | list[FeatureMap | PooledGrid] | Projection


class Conv(nn.Module):
    """A convolution with "same" padding. Call it as `(x, ctx)` on `[N, h, w, C]` features."""

    features: int  # Output channels.
    size: int = 1  # The kernel's height and width.
    use_bias: bool = True
    dilation: int = 1

    @nn.compact
    def __call__(self, x: ConvInput, ctx: Context) -> FeatureMap:
        y = _convolve(x, _declare_kernel(self, x), ctx, dilation=self.dilation)
        if self.use_bias:
            y += ops.cast_like(self._declare_bias(), y)
        return y

    @nn.compact
    def make_projection(self, x: Any) -> Projection:
        """Represent the output of a 1x1 layer without computing it.

        Args:
            x: the layer's input.

        Returns:
            The input, matrix and bias, which a following layer can fold into its kernel.
        """
        assert self.size == 1
        matrix = _declare_kernel(self, x)[0, 0]
        return Projection(x, matrix, self._declare_bias() if self.use_bias else None)

    def apply_with_projection(self, x: FeatureMap, ctx: Context) -> tuple[FeatureMap, Projection]:
        """Apply a 1x1 layer, and also return it in a form that the next layer can fold.

        Args:
            x: `[N, h, w, C]`.
            ctx: the context of the forward pass.

        Returns:
            The `[N, h, w, features]` output, and an equivalent `Projection`.
        """
        return self(x, ctx), self.make_projection(x)

    @nn.nowrap
    def _declare_bias(self) -> Array:
        return self.param("bias", nn.initializers.zeros, (self.features,))


class Dense(Conv):
    """A 1x1 `Conv` that folds adjacent per-channel operations into its weights."""

    @nn.compact
    def __call__(  # type: ignore[override]
        self, x: FeatureMap, input_offset: Array | None = None, output_scale: Array | None = None
    ) -> FeatureMap:
        """Compute `((x + input_offset) @ kernel + bias) * output_scale`."""
        kernel = _declare_kernel(self, x)
        bias = self._declare_bias()
        if input_offset is not None:
            bias += (input_offset[:, None] * kernel[0, 0]).sum(0)
        y = ops.conv2d(x, kernel, channel_scale=output_scale)
        return y + ops.cast_like(bias if output_scale is None else bias * output_scale, y)


class ConvBN(nn.Module):
    """A convolution, batch norm and ReLU. Inference folds the batch norm into the kernel."""

    features: int  # Output channels.
    size: int = 1  # The kernel's height and width.
    stride: int = 1
    dilation: int = 1
    relu: bool = True

    def __call__(self, x: ConvInput, ctx: Context) -> FeatureMap:
        return self._convolve_and_normalize(x, ctx)[0]

    def apply_with_projection(self, x: FeatureMap, ctx: Context) -> tuple[FeatureMap, Projection]:
        """Apply a 1x1 layer without ReLU, and also return it in a form that can be folded.

        Args:
            x: `[N, h, w, C]`.
            ctx: the context of the forward pass.

        Returns:
            The `[N, h, w, features]` output, and an equivalent `Projection`.
        """
        assert self.size == self.stride == 1 and not self.relu
        y, kernel, *batch_norm_values = self._convolve_and_normalize(x, ctx)
        channel_scale, offset = ops.fold_batch_norm(*batch_norm_values)
        return y, Projection(x, kernel[0, 0] * channel_scale, offset)

    @nn.compact
    def _convolve_and_normalize(self, x: ConvInput, ctx: Context) -> tuple[Array, ...]:
        """Return the output, and the kernel, scale, bias, mean and variance that produced it."""
        shape = (self.features,)
        kernel = _declare_kernel(self, x)
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        var = self.variable("batch_stats", "var", jnp.ones, shape)

        if not ctx.train:
            channel_scale, offset = ops.fold_batch_norm(scale, bias, mean.value, var.value)
            y = _convolve(x, kernel, ctx, self.stride, self.dilation, channel_scale)
            y += ops.cast_like(offset, y)
            return nn.relu(y) if self.relu else y, kernel, scale, bias, mean.value, var.value

        if isinstance(x, list):
            normalized = ops.batch_norm(_convolve(x, kernel, ctx), scale, bias, self.relu)
        else:
            operands = _prepare_operands(x, kernel, ctx)
            normalized = ops.conv2d_batch_norm(
                *operands, scale, bias, self.stride, self.dilation, self.relu
            )
        y, batch_mean, batch_var = normalized
        value_count = math.prod(y.shape[:3])
        require(
            value_count > 1,
            f"Batch norm in {'/'.join(self.path)} has only one value per channel. Train with a "
            "batch size of 2 or more per microbatch (`train.batch_size` / `train.accumulate`).",
        )
        mean.value += (1 - BATCH_NORM_MOMENTUM) * (batch_mean - mean.value)
        unbiased_var = batch_var * (value_count / (value_count - 1))
        var.value += (1 - BATCH_NORM_MOMENTUM) * (unbiased_var - var.value)
        return y, kernel, scale, bias, batch_mean, batch_var


def round_up_to_padding(length: float) -> int:
    """Compute a padded height or width.

    Args:
        length: the unpadded length, in pixels.

    Returns:
        The smallest multiple of `PADDING_MULTIPLE` that is at least `length`.
    """
    return math.ceil(length / PADDING_MULTIPLE) * PADDING_MULTIPLE


def compute_strided_sizes(
    shape: tuple[int, ...], sizes: ValidSizes, stride: int
) -> tuple[tuple[int, ...], ValidSizes]:
    """Divide a shape and its valid sizes by a stride, rounding up.

    Args:
        shape: the padded height and width.
        sizes: `[N, 2]` unpadded heights and widths, or None.
        stride: the divisor.

    Returns:
        The strided `shape` and `sizes`.
    """
    strided_shape = tuple(-(-length // stride) for length in shape)
    return strided_shape, None if sizes is None else -(-sizes // stride)


def rescale_feature_map(
    x: FeatureMap, sizes: ValidSizes, scale: float
) -> tuple[FeatureMap, ValidSizes]:
    """Resize a batch bilinearly by a factor.

    Args:
        x: `[N, H, W, C]`.
        sizes: `[N, 2]` unpadded heights and widths, or None.
        scale: the factor.

    Returns:
        The resized batch and its valid sizes. A padded batch is padded to `PADDING_MULTIPLE` again.
    """
    if scale == 1:
        return x, sizes
    # A lookup table makes traced and static lengths round identically.
    scaled_lengths = np.arange(max(x.shape[1:3]) + 1) * scale + 0.5
    scaled_lengths = np.maximum(scaled_lengths, 1).astype(np.int32)
    shape = tuple(scaled_lengths[list(x.shape[1:3])].tolist())
    if sizes is None:
        return ops.resize(x, shape), None
    scaled_sizes = jnp.take(scaled_lengths, sizes, mode="clip")
    return ops.resize(x, tuple(map(round_up_to_padding, shape)), sizes, scaled_sizes), scaled_sizes


def add_residual(x: FeatureMap, residual: FeatureMap, relu: bool = False) -> FeatureMap:
    """Add a residual branch to its skip connection.

    Args:
        x: `[N, h, w, C]`, the skip connection.
        residual: `[N, h, w, C]`.
        relu: whether to apply a ReLU to the sum.

    Returns:
        `[N, h, w, C]`, materialized, because XLA:CPU would otherwise recompute the sums of all
        earlier blocks in each later block.
    """
    y = x + residual
    return ops.materialize_array(ops.apply_relu(y) if relu else y)


def project_jointly(x: ConvInput, ctx: Context, *layers: Conv) -> list[FeatureMap]:
    """Apply several 1x1 layers in one convolution, which reads the input once.

    Args:
        x: the input of every layer.
        ctx: the context of the forward pass.
        *layers: the layers.

    Returns:
        Each layer's `[N, h, w, features]` output.
    """
    projections = [layer.make_projection(x) for layer in layers]
    kernel = jnp.concatenate([projection.matrix for projection in projections], 1)[None, None]
    boundaries = np.cumsum([layer.features for layer in layers[:-1]])
    outputs = jnp.split(_convolve(x, kernel, ctx), boundaries, -1)
    return [
        y if projection.offset is None else y + ops.cast_like(projection.offset, y)
        for y, projection in zip(outputs, projections, strict=True)
    ]


def wrap_with_remat(
    block_class: type[nn.Module], ctx: Context, static_argnums: tuple[int, ...] = ()
) -> Any:
    """Apply gradient checkpointing to a backbone block if `ctx.rematerialise` is set.

    Args:
        block_class: the block's module class.
        ctx: the context of the forward pass.
        static_argnums: the indices of the call arguments that are not arrays. `self` is 0.

    Returns:
        A module class with the same fields and variable names.
    """
    if not ctx.rematerialise:
        return block_class
    return nn.remat(block_class, static_argnums=static_argnums)


def flatten_spatial_axes(x: FeatureMap) -> Float[Array, "_batch _positions _channels"]:
    """Reshape a feature map to a sequence, for attention.

    Args:
        x: `[N, h, w, C]`.

    Returns:
        `[N, h * w, C]`.
    """
    return x.reshape(x.shape[0], -1, x.shape[-1])


def _declare_kernel(layer: Conv | ConvBN, x: ConvInput) -> Array:
    inputs = [x.matrix] if isinstance(x, Projection) else jax.tree.leaves(x)
    channel_count = sum(array.shape[-1] for array in inputs)
    shape = (layer.size, layer.size, channel_count, layer.features)
    return layer.param("kernel", _kernel_init, shape)


def _convolve(
    x: ConvInput,
    kernel: Array,
    ctx: Context,
    stride: int = 1,
    dilation: int = 1,
    channel_scale: Array | None = None,
) -> FeatureMap:
    if isinstance(x, list):
        assert stride == dilation == 1
        return _convolve_concatenation(x, kernel, ctx, channel_scale)
    return ops.conv2d(*_prepare_operands(x, kernel, ctx), stride, dilation, channel_scale)


def _prepare_operands(
    x: FeatureMap | Projection, kernel: Array, ctx: Context
) -> tuple[FeatureMap, Array]:
    """Fold a projection into `kernel`, and zero the padding that `kernel` would read."""
    source, kernel = x.fold_into_kernel(kernel) if isinstance(x, Projection) else (x, kernel)
    return ctx.clear_padding(source) if len(kernel) > 1 else source, kernel


def _convolve_concatenation(
    inputs: list[Any], kernel: Array, ctx: Context, channel_scale: Array | None
) -> FeatureMap:
    """Sum the convolutions of each input with its slice of `kernel`, without concatenating."""
    feature_maps = jax.tree.leaves(inputs)
    kernels = jnp.split(kernel, np.cumsum([x.shape[-1] for x in feature_maps[:-1]]), axis=2)
    first = feature_maps[0]
    shape = first.shape[1:3]
    y = _convolve(first, kernels[0], ctx, channel_scale=channel_scale)
    for item, x, kernel_slice in zip(inputs[1:], feature_maps[1:], kernels[1:], strict=True):
        is_pooled = isinstance(item, PooledGrid)
        if not is_pooled and x.shape[1:3] == shape:
            y += _convolve(x, kernel_slice, ctx, channel_scale=channel_scale)
            continue
        source_sizes = None if is_pooled else ctx.get_valid_sizes(x)
        y += ops.resize_and_conv2d(
            x, kernel_slice, shape, source_sizes, ctx.get_valid_sizes(first), channel_scale
        )
    return y
