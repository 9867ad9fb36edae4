"""U-Net (Ronneberger et al. 2015), with "same" padding, batch norm and nearest upsampling."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from attnseg import ops
from attnseg.errors import require_positive
from attnseg.models.backbones.vgg import LEVEL_NAMES, UNET_DEPTHS, VGGEncoder
from attnseg.models.layers import Context, Conv, ConvBN
from attnseg.ops import FeatureDict


class UNet(nn.Module):
    """The `unet` head: a decoder with a skip connection from each encoder level."""

    output_stride: ClassVar[int] = 16
    backbone_name: ClassVar[str] = "plain"  # A key of `HEAD_ENCODERS`.
    input_features: ClassVar[tuple[str, ...]] = LEVEL_NAMES

    num_classes: int
    width: int = 64  # The channels of the first level.

    def __post_init__(self) -> None:
        require_positive(width=self.width)
        super().__post_init__()

    @nn.nowrap
    def make_backbone(self) -> VGGEncoder:
        """Construct the encoder, which replaces `model.backbone`.

        Returns:
            Five levels of two convolutions, whose channels double from `width`.
        """
        widths = tuple(self.width * 2**level for level in range(len(UNET_DEPTHS)))
        return VGGEncoder(widths, UNET_DEPTHS, parent=None)

    @nn.compact
    def __call__(self, levels: FeatureDict, ctx: Context) -> FeatureDict:
        x = levels["level4"]
        for level in (3, 2, 1, 0):
            skip = levels[f"level{level}"]
            width = skip.shape[-1]
            x = ConvBN(width, 3, name=f"up{level}")(ops.repeat_2x2(x, skip.shape[1:3]), ctx)
            x = ConvBN(width, 3, name=f"join{level}")(jnp.concatenate([skip, x], -1), ctx)
            x = ConvBN(width, 3, name=f"refine{level}")(x, ctx)
        return {"out": Conv(self.num_classes, name="classifier")(x, ctx)}
