"""ResNet (He et al. 2016), version 1.5, with dilation in place of the last strides."""

import re

import flax.linen as nn

from attnseg import ops
from attnseg.errors import require, require_choice
from attnseg.models.backbones.spec import (
    UNUSED_CNN_TENSORS,
    BackboneSpec,
    VariablePath,
    get_conv_bn_torch_name,
)
from attnseg.models.layers import Context, ConvBN, add_residual, wrap_with_remat
from attnseg.ops import FeatureDict, FeatureMap

# The number of blocks in each stage, by depth.
BLOCK_COUNTS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
_MIN_BOTTLENECK_DEPTH = 50
# The PyTorch convolution and batch norm modules of each `ConvBN`, in the stem and in a block.
_TORCH_STEM_MODULES = {
    "stem": ("conv1", "bn1"),
    "stem1": ("conv1.0", "conv1.1"),
    "stem2": ("conv1.3", "conv1.4"),
    "stem3": ("conv1.6", "bn1"),
}
_TORCH_BLOCK_MODULES = {
    "conv1": ("conv1", "bn1"),
    "conv2": ("conv2", "bn2"),
    "conv3": ("conv3", "bn3"),
    "shortcut": ("downsample.0", "downsample.1"),
}


class ResidualBlock(nn.Module):
    """A basic block or a bottleneck block."""

    width: int  # The channels of the 3x3 convolutions.
    is_bottleneck: bool
    stride: int
    dilations: tuple[int, int]  # For the first 3x3 convolution, and for a basic block's second.

    @nn.compact
    def __call__(self, x: FeatureMap, ctx: Context) -> FeatureMap:
        first_dilation, second_dilation = self.dilations
        if self.is_bottleneck:
            y = ConvBN(self.width, name="conv1")(x, ctx)
            y = ConvBN(self.width, 3, self.stride, first_dilation, name="conv2")(y, ctx)
            y = ConvBN(4 * self.width, relu=False, name="conv3")(y, ctx)
        else:
            y = ConvBN(self.width, 3, self.stride, first_dilation, name="conv1")(x, ctx)
            y = ConvBN(self.width, 3, 1, second_dilation, relu=False, name="conv2")(y, ctx)
        if self.stride > 1 or x.shape[-1] != y.shape[-1]:
            x = ConvBN(y.shape[-1], stride=self.stride, relu=False, name="shortcut")(x, ctx)
        return add_residual(x, y, relu=True)


class ResNet(nn.Module):
    """A ResNet that returns `stage1` to `stage4`, at strides 4 to `output_stride`."""

    depth: int  # A key of `BLOCK_COUNTS`.
    output_stride: int = 32
    deep_stem: bool = False  # Use three 3x3 convolutions instead of one 7x7 (ResNet-C).
    multi_grid: tuple[int, ...] = ()  # The dilation of each block in stage 4.
    dilate_second: bool = True  # Dilate a basic block's second 3x3. mmsegmentation does not.

    def __post_init__(self) -> None:
        require_choice("output_stride", self.output_stride, (8, 16, 32))
        if self.multi_grid:
            block_count = BLOCK_COUNTS[self.depth][-1]
            require(
                len(self.multi_grid) >= block_count and min(self.multi_grid) > 0,
                f"`model.multi_grid` is {self.multi_grid}; expected a positive dilation for each "
                f"of the {block_count} blocks in stage 4.",
            )
            require(
                self.output_stride < 32,
                "`model.multi_grid` is set, but `model.output_stride` is 32; expected 8 or 16.",
            )
        super().__post_init__()

    @property
    def channels(self) -> int:
        """The channel count of stage 4."""
        return 2048 if self.depth >= _MIN_BOTTLENECK_DEPTH else 512

    @nn.compact
    def __call__(self, x: FeatureMap, ctx: Context) -> FeatureDict:
        if self.deep_stem:
            x = ConvBN(32, 3, 2, name="stem1")(x, ctx)
            x = ConvBN(32, 3, name="stem2")(x, ctx)
            x = ConvBN(64, 3, name="stem3")(x, ctx)
        else:
            x = ConvBN(64, 7, 2, name="stem")(x, ctx)
        # Activations are >= 0 after ReLU, so zeroed padding cannot change the max-pool result.
        x = ops.max_pool(ctx.clear_padding(x))

        stages = {}
        for stage, block_count in enumerate(BLOCK_COUNTS[self.depth], 1):
            for index in range(block_count):
                x = self._make_block(stage, index, ctx)(x, ctx)
            stages[f"stage{stage}"] = x
        return stages

    @nn.nowrap
    def _make_block(self, stage: int, index: int, ctx: Context) -> ResidualBlock:
        dilation = max(1, 2 ** (stage + 1) // self.output_stride)
        # As in torchvision, a stage's first 3x3 convolution uses the previous stage's dilation.
        dilations = (dilation if index else max(1, dilation // 2), dilation)
        if stage == 4 and self.multi_grid:
            dilations = (self.multi_grid[index], self.multi_grid[index])
        dilations = (dilations[0], dilations[1] if self.dilate_second else 1)
        stride = 2 if stage > 1 and index == 0 and dilation == 1 else 1
        is_bottleneck = self.depth >= _MIN_BOTTLENECK_DEPTH
        block_class = wrap_with_remat(ResidualBlock, ctx, static_argnums=(2,))
        name = f"stage{stage}_{index}"
        return block_class(32 * 2**stage, is_bottleneck, stride, dilations, name=name)


def get_torch_name(path: VariablePath) -> str:
    """Map a variable to its name in a timm or torchvision checkpoint.

    Args:
        path: the path below the backbone, such as `("stage1_0", "conv2", "scale")`.

    Returns:
        The tensor's name, such as "layer1.0.bn2.weight".
    """
    if block := re.fullmatch(r"stage(\d)_(\d+)", path[0]):
        prefix = f"layer{block[1]}.{block[2]}."
        return prefix + get_conv_bn_torch_name(*_TORCH_BLOCK_MODULES[path[1]], path[-1])
    return get_conv_bn_torch_name(*_TORCH_STEM_MODULES[path[0]], path[-1])


def make_spec(depth: int) -> BackboneSpec:
    """Create a ResNet's entry for the backbone registry.

    Args:
        depth: a key of `BLOCK_COUNTS`.

    Returns:
        Its spec, with torchvision's ImageNet weights as the default.
    """
    options = ["output_stride", "deep_stem", "multi_grid", "rematerialise"]
    fixed_fields = {"depth": depth}
    if depth < _MIN_BOTTLENECK_DEPTH:
        options.append("dilate_second")
    else:
        fixed_fields["dilate_second"] = True  # A bottleneck block has no second 3x3 convolution.
    return BackboneSpec(
        ResNet,
        fixed_fields=fixed_fields,
        options=tuple(options),
        freeze_modes=("nothing", "batch_norm", "backbone"),
        input_layers=("stem", "stem1"),
        default_weights=f"timm/resnet{depth}.tv_in1k",
        get_torch_name=get_torch_name,
        unused_tensors=UNUSED_CNN_TENSORS,
    )
