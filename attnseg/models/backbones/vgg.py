"""The VGG-style encoder of SegNet and U-Net: 3x3 convolutions and max pooling."""

import re

import flax.linen as nn
import numpy as np

from attnseg import ops
from attnseg.models.backbones.spec import (
    UNUSED_CNN_TENSORS,
    BackboneSpec,
    StateDict,
    VariablePath,
    get_conv_bn_torch_name,
)
from attnseg.models.layers import Context, ConvBN
from attnseg.ops import FeatureDict, FeatureMap

VGG16_DEPTHS = (2, 2, 3, 3, 3)
UNET_DEPTHS = (2, 2, 2, 2, 2)
LEVEL_NAMES = ("level0", "level1", "level2", "level3", "level4")


class VGGEncoder(nn.Module):
    """An encoder that returns `level0` to `level4`, at strides 1 to 16, with zeroed padding."""

    widths: tuple[int, ...]  # The channels of each level.
    depths: tuple[int, ...]  # The number of convolutions in each level.

    @nn.compact
    def __call__(self, x: FeatureMap, ctx: Context) -> FeatureDict:
        levels = {}
        for level, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            if level:
                x = ops.max_pool_2x2(x)
            for index in range(depth):
                x = ConvBN(width, 3, name=f"level{level}_{index}")(x, ctx)
            # Activations are >= 0 after ReLU, so zeroed padding cannot change the max-pool result.
            x = ctx.clear_padding(x)
            levels[f"level{level}"] = x
        return levels


def _get_torch_name(path: VariablePath) -> str:
    layer = re.fullmatch(r"level(\d)_(\d)", path[0])
    if not layer:
        raise KeyError(path)
    level, index = map(int, layer.groups())
    # PyTorch numbers all convolutions, batch norms, ReLUs and pooling layers in one sequence.
    conv_index = 3 * (sum(VGG16_DEPTHS[:level]) + index) + level
    return get_conv_bn_torch_name(f"features.{conv_index}", f"features.{conv_index + 1}", path[-1])


def _fold_conv_biases(tensors: StateDict) -> StateDict:
    """Subtract each convolution's bias from the next running mean, since `ConvBN` has no bias."""
    folded = dict(tensors)
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"features\.(\d+)\.running_mean", name):
            bias = folded.pop(f"features.{int(match[1]) - 1}.bias", 0)
            folded[name] = tensor.astype(np.float32) - bias
    return folded


VGG16_SPEC = BackboneSpec(
    VGGEncoder,
    fixed_fields={"depths": VGG16_DEPTHS},
    feature_names=LEVEL_NAMES,
    freeze_modes=("nothing", "batch_norm", "backbone"),
    input_layers=("level0_0",),
    default_weights="timm/vgg16_bn.tv_in1k",
    get_torch_name=_get_torch_name,
    unused_tensors=UNUSED_CNN_TENSORS,
    convert_state_dict=_fold_conv_biases,
)
UNET_SPEC = BackboneSpec(
    VGGEncoder,
    fixed_fields={"depths": UNET_DEPTHS},
    feature_names=LEVEL_NAMES,
    freeze_modes=VGG16_SPEC.freeze_modes,
    input_layers=VGG16_SPEC.input_layers,
)
