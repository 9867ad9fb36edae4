"""Spatial group-wise enhancement (Li, Hu and Yang 2019), as a replacement for APAM's attention."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from attnseg import ops
from attnseg.errors import require, require_non_negative, require_positive
from attnseg.models.heads.common import apply_classifiers
from attnseg.models.layers import Context, ConvBN
from attnseg.ops import FeatureDict, FeatureMap


class SpatialGroupEnhancement(nn.Module):
    """Gates each channel group at each position by its similarity to the group's spatial mean."""

    groups: int  # The number of channel groups.

    @nn.compact
    def __call__(self, x: FeatureMap, ctx: Context) -> FeatureMap:
        scale = self.param("scale", nn.initializers.zeros, (self.groups,))
        bias = self.param("bias", nn.initializers.ones, (self.groups,))
        grouped_shape = (*x.shape[:3], self.groups, -1)
        similarity = x * ops.cast_like(ctx.global_mean(x), x)
        similarity = similarity.reshape(grouped_shape).sum(-1, dtype=scale.dtype)
        centred = similarity - ctx.global_mean(similarity)
        standardized = centred * jax.lax.rsqrt(ctx.global_mean(jnp.square(centred)) + 1e-5)
        gate = nn.sigmoid(scale * standardized + bias)
        groups = x.reshape(grouped_shape)
        return (groups * ops.cast_like(gate[..., None], groups)).reshape(x.shape)


class SGE(nn.Module):
    """The `sge` head: group-wise enhancement of stage 4, between two 3x3 convolutions."""

    output_stride: ClassVar[int] = 8
    input_features: ClassVar[tuple[str, ...]] = ("stage4",)

    num_classes: int
    width: int = 512  # The channels of the attention module.
    groups: int = 64  # The number of channel groups.
    dropout: float = 0.1
    aux_weight: float = 0.4  # The weight of the loss on the attention module's output.

    def __post_init__(self) -> None:
        require_positive(width=self.width, groups=self.groups)
        require(
            self.width % self.groups == 0,
            f"width is {self.width}; it must be a multiple of groups, which is {self.groups}.",
        )
        require_non_negative(aux_weight=self.aux_weight)
        super().__post_init__()

    @nn.compact
    def __call__(self, stages: FeatureDict, ctx: Context) -> FeatureDict:
        x = ConvBN(self.width, 3, name="reduce")(stages["stage4"], ctx)
        attended = SpatialGroupEnhancement(self.groups, name="attention")(x, ctx)
        x = ConvBN(self.width, 3, name="refine")(attended, ctx)
        return apply_classifiers(self, ctx, x, aux=attended)
