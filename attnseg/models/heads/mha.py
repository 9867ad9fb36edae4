"""Mixed high-order attention (Chen, Deng and Hu 2019), as a replacement for APAM's attention."""

from functools import partial, reduce
from operator import mul
from typing import ClassVar

import flax.linen as nn

from attnseg.errors import require_non_negative, require_positive
from attnseg.models.heads.common import apply_classifiers
from attnseg.models.layers import Context, Conv, ConvBN
from attnseg.ops import FeatureDict, FeatureMap


class HighOrderAttention(nn.Module):
    """Gates each position's channels by polynomials of those channels."""

    order: int  # There is one gate for each degree from 1 to `order`.

    @nn.compact
    def __call__(self, x: FeatureMap, ctx: Context) -> FeatureMap:
        make_layer = partial(Conv, use_bias=False)
        width = x.shape[-1]
        hidden_width = -(-width // 4)
        gates = []
        for degree in range(1, self.order + 1):
            layers = (make_layer(hidden_width, name=f"factor{degree}_{i}") for i in range(degree))
            hidden = nn.relu(reduce(mul, (layer(x, ctx) for layer in layers)))
            gates.append(nn.sigmoid(make_layer(width, name=f"gate{degree}")(hidden, ctx)))
        return x * sum(gates) / self.order


class MHA(nn.Module):
    """The `mha` head: high-order attention on stage 4, between two 3x3 convolutions."""

    output_stride: ClassVar[int] = 8
    input_features: ClassVar[tuple[str, ...]] = ("stage4",)

    num_classes: int
    width: int = 512  # The channels of the attention module.
    order: int = 3  # The highest polynomial degree of the gates.
    dropout: float = 0.1
    aux_weight: float = 0.4  # The weight of the loss on the attention module's output.

    def __post_init__(self) -> None:
        require_positive(width=self.width, order=self.order)
        require_non_negative(aux_weight=self.aux_weight)
        super().__post_init__()

    @nn.compact
    def __call__(self, stages: FeatureDict, ctx: Context) -> FeatureDict:
        x = ConvBN(self.width, 3, name="reduce")(stages["stage4"], ctx)
        attended = HighOrderAttention(self.order, name="attention")(x, ctx)
        x = ConvBN(self.width, 3, name="refine")(attended, ctx)
        return apply_classifiers(self, ctx, x, aux=attended)
