"""SegNet (Badrinarayanan et al. 2017): a VGG-16 encoder and a symmetric decoder."""

from typing import ClassVar

import flax.linen as nn

from attnseg import ops
from attnseg.errors import require_positive
from attnseg.models.backbones.vgg import LEVEL_NAMES, VGG16_DEPTHS, VGGEncoder
from attnseg.models.layers import Context, Conv, ConvBN
from attnseg.ops import FeatureDict


class SegNet(nn.Module):
    """The `segnet` head, which upsamples by max unpooling."""

    output_stride: ClassVar[int] = 32
    backbone_name: ClassVar[str] = "vgg16_bn"  # A key of `HEAD_ENCODERS`.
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
            VGG-16 with batch norm, scaled to `width`.
        """
        widths = tuple(self.width * factor for factor in (1, 2, 4, 8, 8))
        return VGGEncoder(widths, VGG16_DEPTHS, parent=None)

    @nn.compact
    def __call__(self, levels: FeatureDict, ctx: Context) -> FeatureDict:
        x = ops.max_pool_2x2(levels["level4"])
        for level in (4, 3, 2, 1, 0):
            x = ops.unpool(x, levels[f"level{level}"])
            for index in range(VGG16_DEPTHS[level] - 1):
                x = ConvBN(x.shape[-1], 3, name=f"level{level}_{index}")(x, ctx)
            if level:  # At level 0, the classifier replaces this last convolution.
                x = ConvBN(levels[f"level{level - 1}"].shape[-1], 3, name=f"leave{level}")(x, ctx)
        return {"out": Conv(self.num_classes, 3, name="classifier")(x, ctx)}
