"""A complete third-party backbone, for `test_extensions.py`."""

from typing import ClassVar

import flax.linen as nn

from attnseg import ConvBN, TokenGrid


class ToyBackbone(nn.Module):
    """One strided convolution, whose output is a token grid."""

    feature_names: ClassVar[tuple[str, ...]] = ("tokens4",)

    stride: int = 7
    width: int = 4

    @nn.compact
    def __call__(self, images, ctx):
        tokens = ConvBN(self.width, 3, self.stride, name="embedding")(images, ctx)
        valid_sizes = None if ctx.sizes is None else -(-ctx.sizes // self.stride)
        return {"tokens4": TokenGrid(tokens, valid_sizes)}
