"""DeepLab v2 (Chen et al. 2018), without its CRF."""

from typing import ClassVar

import flax.linen as nn

from attnseg.models.heads.common import LOGIT_SCALE, require_dilation_rates
from attnseg.models.layers import Context, Conv
from attnseg.ops import FeatureDict


class DeepLabV2(nn.Module):
    """The `deeplabv2` head: the sum of dilated 3x3 classifiers on stage 4."""

    output_stride: ClassVar[int] = 8
    input_features: ClassVar[tuple[str, ...]] = ("stage4",)

    num_classes: int
    rates: tuple[int, ...] = (6, 12, 18, 24)  # The dilation of each classifier.

    def __post_init__(self) -> None:
        require_dilation_rates(self.rates)
        super().__post_init__()

    @nn.compact
    def __call__(self, stages: FeatureDict, ctx: Context) -> FeatureDict:
        first, *others = (
            Conv(self.num_classes, 3, dilation=rate, name=f"classifier{i}")(stages["stage4"], ctx)
            for i, rate in enumerate(self.rates)
        )
        # Compensate for a fan-in that is `9 * len(rates)` times that of a 1x1 classifier.
        logit_scale = LOGIT_SCALE / (9 * len(self.rates)) ** 0.5
        return {"out": sum(others, first) * logit_scale}
