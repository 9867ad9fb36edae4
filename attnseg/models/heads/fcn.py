"""The fully convolutional network (Long et al. 2015), as in torchvision and mmsegmentation."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from attnseg.errors import require_positive
from attnseg.models.heads.common import apply_classifiers
from attnseg.models.layers import Context, ConvBN
from attnseg.ops import FeatureDict


class FCN(nn.Module):
    """The `fcn` head: 3x3 convolutions and a classifier on stage 4."""

    output_stride: ClassVar[int] = 8
    input_features: ClassVar[tuple[str, ...]] = ("stage4",)

    num_classes: int
    width: int = 512  # The channels of the convolutions.
    convs: int = 1  # The number of convolutions. mmsegmentation uses 2.
    join_input: bool = False  # Add a concatenated skip: mmsegmentation's `concat_input`.
    dropout: float = 0.1

    def __post_init__(self) -> None:
        require_positive(width=self.width, convs=self.convs)
        super().__post_init__()

    @nn.compact
    def __call__(self, stages: FeatureDict, ctx: Context) -> FeatureDict:
        x = ConvBN(self.width, 3, name="reduce")(stages["stage4"], ctx)
        for index in range(1, self.convs):
            x = ConvBN(self.width, 3, name=f"refine{index}")(x, ctx)
        if self.join_input:
            x = ConvBN(self.width, 3, name="join")(jnp.concatenate([stages["stage4"], x], -1), ctx)
        return apply_classifiers(self, ctx, x)
