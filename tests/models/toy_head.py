"""A complete third-party head, for `test_extensions.py`."""

from typing import ClassVar

import flax.linen as nn

from attnseg import Conv, ConvBN, PositionAttention


class ToyHead(nn.Module):
    """A decoder on a token grid, which uses every operation that depends on the valid sizes."""

    input_features: ClassVar[tuple[str, ...]] = ("tokens4",)

    num_classes: int
    width: int = 4

    @nn.compact
    def __call__(self, features, ctx):
        low = ConvBN(self.width, 3, name="low")(features["tokens4"], ctx)
        high = ConvBN(self.width, 3, stride=2, name="high")(low, ctx)
        x = PositionAttention(2, name="attention")(low, high, ctx) + ctx.global_mean(low)
        return {"out": Conv(self.num_classes, name="classifier")(x, ctx)}
