"""DenseASPP (Yang et al. 2018): densely connected dilated convolutions."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from attnseg.errors import require_positive
from attnseg.models.heads.common import LOGIT_SCALE, apply_classifiers, require_dilation_rates
from attnseg.models.layers import Context, ConvBN
from attnseg.ops import FeatureDict


class DenseASPP(nn.Module):
    """The `denseaspp` head: each block reads stage 4 and the outputs of all earlier blocks."""

    output_stride: ClassVar[int] = 8
    input_features: ClassVar[tuple[str, ...]] = ("stage4",)

    num_classes: int
    width: int = 512  # The channels inside each block.
    growth: int = 128  # The output channels of each block.
    rates: tuple[int, ...] = (3, 6, 12, 18, 24)  # The dilation of each block.
    dropout: float = 0.1

    def __post_init__(self) -> None:
        require_positive(width=self.width, growth=self.growth)
        require_dilation_rates(self.rates)
        super().__post_init__()

    @nn.compact
    def __call__(self, stages: FeatureDict, ctx: Context) -> FeatureDict:
        x = stages["stage4"]
        for index, rate in enumerate(self.rates):
            y = ConvBN(self.width, name=f"reduce{index}")(x, ctx)
            y = ConvBN(self.growth, 3, dilation=rate, name=f"atrous{index}")(y, ctx)
            x = jnp.concatenate([x, y], -1)
        return {"out": LOGIT_SCALE * apply_classifiers(self, ctx, x)["out"]}
