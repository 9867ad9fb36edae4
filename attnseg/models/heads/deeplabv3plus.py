"""DeepLab v3+ (Chen et al. 2018), with standard instead of depthwise separable convolutions."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from attnseg.errors import require_positive
from attnseg.models.heads.common import apply_classifiers, require_dilation_rates
from attnseg.models.layers import Context, ConvBN, PooledGrid
from attnseg.ops import FeatureDict, FeatureMap


class ASPP(nn.Module):
    """Atrous spatial pyramid pooling: 1x1, dilated 3x3 and global pooling branches."""

    width: int  # The channels of each branch, and of the output.
    rates: tuple[int, ...]  # The dilation of each 3x3 branch.

    @nn.compact
    def __call__(self, x: FeatureMap, ctx: Context) -> FeatureMap:
        branches = [ConvBN(self.width, name="point")(x, ctx)]
        for index, rate in enumerate(self.rates):
            branches.append(ConvBN(self.width, 3, dilation=rate, name=f"atrous{index}")(x, ctx))
        pooled = PooledGrid(ConvBN(self.width, name="image")(ctx.global_mean(x), ctx))
        return ConvBN(self.width, name="project")([jnp.concatenate(branches, -1), pooled], ctx)


class DeepLabV3Plus(nn.Module):
    """The `deeplabv3plus` head: ASPP on stage 4, and a decoder with stage 1."""

    output_stride: ClassVar[int] = 16
    input_features: ClassVar[tuple[str, ...]] = ("stage1", "stage4")

    num_classes: int
    width: int = 256  # The channels of ASPP and of the decoder.
    low_width: int = 48  # The channels of the projection of stage 1.
    rates: tuple[int, ...] = (6, 12, 18)  # The dilations of ASPP.
    dropout: float = 0.1

    def __post_init__(self) -> None:
        require_positive(width=self.width, low_width=self.low_width)
        require_dilation_rates(self.rates)
        super().__post_init__()

    @nn.compact
    def __call__(self, stages: FeatureDict, ctx: Context) -> FeatureDict:
        high = ASPP(self.width, self.rates, name="aspp")(stages["stage4"], ctx)
        low = ConvBN(self.low_width, name="low")(stages["stage1"], ctx)
        x = ConvBN(self.width, 3, name="join")([low, high], ctx)
        return apply_classifiers(self, ctx, ConvBN(self.width, 3, name="refine")(x, ctx))
