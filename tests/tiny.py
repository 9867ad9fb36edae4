"""Small backbones and head options that compile quickly, for tests."""

import dataclasses

import flax.linen as nn
from jax import lax

from attnseg.models.backbones import BACKBONES, vit
from attnseg.models.layers import ConvBN

SMALL_HEAD_OPTIONS = {
    "apam": {"width": 16, "decoder_width": 16},
    "dafe": {"width": 16, "key_width": 8, "classifier_expansion": 2, "border_width": 4},
    "danet": {"width": 16, "key_width": 8},
    "deeplabv2": {"rates": (1, 6)},
    "deeplabv3plus": {"width": 16, "low_width": 8, "rates": (2, 6)},
    "denseaspp": {"width": 16, "growth": 8, "rates": (1, 3)},
    "dfn": {"width": 16, "classifier_expansion": 0, "border_width": 4},
    "fcn": {"width": 16},
    "linear": {},
    "mha": {"width": 16},
    "psp": {"width": 16},
    "segnet": {"width": 8},
    "sge": {"width": 16, "groups": 4},
    "unet": {"width": 8},
}


class TinyBackbone(nn.Module):
    """One strided 1x1 convolution, subsampled to the sizes of a ResNet's stages."""

    output_stride: int

    @nn.compact
    def __call__(self, x, ctx):
        stages = {"stage1": ConvBN(8, stride=4, name="stem")(x, ctx)}
        for stage in (2, 3, 4):
            stride = 2 if 2 ** (stage + 1) <= self.output_stride else 1
            x = stages[f"stage{stage - 1}"]
            stages[f"stage{stage}"] = lax.slice(x, (0,) * 4, x.shape, (1, stride, stride, 1))
        return stages


def add_tiny_backbones():
    """Register the backbones `tiny` and `dinov2tiny`."""
    BACKBONES["tiny"] = dataclasses.replace(
        BACKBONES["resnet18"],
        module_class=TinyBackbone,
        fixed_fields={},
        options=("output_stride", "rematerialise"),
        default_weights="",
    )
    BACKBONES["dinov2tiny"] = vit.make_spec(128, 4)
