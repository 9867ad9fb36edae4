"""The pyramid scene parsing network (Zhao et al. 2017)."""

from typing import ClassVar

import flax.linen as nn

from attnseg import ops
from attnseg.errors import require_positive
from attnseg.models.heads.common import apply_classifiers
from attnseg.models.layers import Context, ConvBN, PooledGrid
from attnseg.ops import FeatureDict, FeatureMap

PYRAMID_BINS = (1, 2, 3, 6)  # The output sizes of the adaptive average pooling.


class PyramidPooling(nn.Module):
    """The pyramid pooling module: convolves a feature map and its four pooled versions."""

    width: int  # The channels of each pooled branch, and of the output.
    kernel_size: int  # The height and width of the final kernel.

    @nn.compact
    def __call__(self, x: FeatureMap, ctx: Context) -> FeatureMap:
        levels: list[FeatureMap | PooledGrid] = [x]
        for bins in PYRAMID_BINS:
            pooled = ops.adaptive_avg_pool(x, bins, ctx.get_valid_sizes(x))
            levels.append(PooledGrid(ConvBN(self.width, name=f"bins{bins}")(pooled, ctx)))
        return ConvBN(self.width, self.kernel_size, name="project")(levels, ctx)


class PSP(nn.Module):
    """The `psp` head: pyramid pooling and a classifier on stage 4."""

    output_stride: ClassVar[int] = 8
    input_features: ClassVar[tuple[str, ...]] = ("stage4",)

    num_classes: int
    width: int = 512  # The channels of the pyramid pooling module.
    dropout: float = 0.1

    def __post_init__(self) -> None:
        require_positive(width=self.width)
        super().__post_init__()

    @nn.compact
    def __call__(self, stages: FeatureDict, ctx: Context) -> FeatureDict:
        x = PyramidPooling(self.width, 3, name="pyramid")(stages["stage4"], ctx)
        return apply_classifiers(self, ctx, x)
