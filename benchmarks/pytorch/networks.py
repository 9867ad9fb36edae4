"""The baseline's heads and segmentation model.

Submodules and head options have attnseg's names, so that weights can be copied by name. Each head
takes the feature maps of the backbone's four stages. `enter<n>` and `leave<n>` are the residual
blocks before and after stage n is fused. docs/networks.md describes the architectures.
"""

from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from benchmarks.pytorch.attention import attend_fused
from benchmarks.pytorch.dinov2 import STAGE_CHANNELS, DetailBranch, DINOv2
from benchmarks.pytorch.layers import ConvBN, resize_like

Logits = dict[str, Tensor]  # "out" and, in training, the auxiliary and border outputs.

_PYRAMID_BIN_COUNTS = (1, 2, 3, 6)


class Classifier(nn.Module):
    """Channel dropout and a 1x1 convolution."""

    def __init__(self, in_channels: int, num_classes: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(dropout)
        self.conv = nn.Conv2d(in_channels, num_classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.dropout(x))


class FCN(nn.Module):
    """The `fcn` head: a 3x3 convolution and a classifier on the last stage."""

    def __init__(
        self, stage_channels: list[int], num_classes: int, width: int = 512, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.reduce = ConvBN(stage_channels[3], width, 3)
        self.classifier = Classifier(width, num_classes, dropout)

    def forward(self, stages: list[Tensor]) -> Logits:
        return {"out": self.classifier(self.reduce(stages[3]))}


class AdaptivePositionAttention(nn.Module):
    """Attention from every position to `grid_size` x `grid_size` average-pooled bases."""

    def __init__(self, width: int, grid_size: int) -> None:
        super().__init__()
        self.bases = ConvBN(width, width)
        self.query = ConvBN(width, width)
        self.grid_size = grid_size
        self.alpha = nn.Parameter(torch.ones(()))
        self.beta = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        bases = _flatten_positions(_pool_to_grid(self.bases(x), self.grid_size))
        weights = torch.softmax(self.alpha * (_flatten_positions(self.query(x)) @ bases.mT), -1)
        return self.beta * _unflatten_positions(weights @ bases, x) + x


class GlobalAttentionUpsampling(nn.Module):
    """Adds upsampled high-level features to channel-gated low-level features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.Conv2d(width, width, 1)
        self.gate = nn.Conv2d(width, width, 1)
        self.gamma = nn.Parameter(torch.ones(()))
        self.delta = nn.Parameter(torch.ones(()))

    def forward(self, low: Tensor, high: Tensor) -> Tensor:
        high = resize_like(high, low)
        gate = torch.sigmoid(self.gate(F.relu(self.hidden(_pool_globally(low + high)))))
        return (self.gamma + gate) * low + self.delta * high


class APAM(nn.Module):
    """The `apam` head: adaptive position attention, and a decoder with one skip connection."""

    def __init__(
        self,
        stage_channels: list[int],
        num_classes: int,
        width: int = 512,
        bases: int = 9,
        decoder_width: int = 512,
        low_stage: int = 2,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.reduce = ConvBN(stage_channels[3], width, 3)
        self.attention = AdaptivePositionAttention(width, bases)
        self.refine = ConvBN(width, decoder_width, 3)
        self.low_index = low_stage - 1
        self.low = ConvBN(stage_channels[self.low_index], decoder_width)
        self.gau = GlobalAttentionUpsampling(decoder_width)
        self.classifier = Classifier(decoder_width, num_classes, dropout)
        self.aux = Classifier(width, num_classes, dropout)

    def forward(self, stages: list[Tensor]) -> Logits:
        attended = self.attention(self.reduce(stages[3]))
        logits = self.classifier(self.gau(self.low(stages[self.low_index]), self.refine(attended)))
        return {"out": logits, "aux": self.aux(attended)} if self.training else {"out": logits}


class RefinementResidualBlock(nn.Module):
    """A 1x1 projection and a residual block. `normalised` adds batch norm to the linear layers."""

    def __init__(self, in_channels: int, width: int, normalised: bool) -> None:
        super().__init__()

        def make_linear_layer(channels: int, kernel_size: int) -> nn.Module:
            if normalised:
                return ConvBN(channels, width, kernel_size, relu=False)
            return nn.Conv2d(channels, width, kernel_size, padding=kernel_size // 2, bias=False)

        self.project = make_linear_layer(in_channels, 1)
        self.conv1 = ConvBN(width, width, 3)
        self.conv2 = make_linear_layer(width, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.project(x)
        return F.relu(x + self.conv2(self.conv1(x)), inplace=True)


class ChannelAttention(nn.Module):
    """Gates the low-level channels by the means of both inputs, and adds the high-level input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.Conv2d(2 * width, width, 1)
        self.gate = nn.Conv2d(width, width, 1)

    def forward(self, low: Tensor, high: Tensor) -> Tensor:
        pooled = torch.cat([_pool_globally(low), _pool_globally(high)], 1)
        return torch.sigmoid(self.gate(F.relu(self.hidden(pooled)))) * low + high


class PositionAttention(nn.Module):
    """Attention over all positions. `attend` holds the implementation, which can be replaced."""

    def __init__(self, width: int, key_width: int, scaled: bool, add_low: bool) -> None:
        super().__init__()
        self.query = nn.Conv2d(2 * width, key_width, 1)
        self.key = nn.Conv2d(2 * width, key_width, 1, bias=False)
        self.value = nn.Conv2d(width, width, 1, bias=False)
        self.out = ConvBN(width, width)
        self.scale = key_width**-0.5 if scaled else 1.0
        self.add_low = add_low
        self.attend = attend_fused

    def forward(self, low: Tensor, high: Tensor) -> Tensor:
        concatenated = torch.cat([low, high], 1)
        queries = _flatten_positions(self.query(concatenated))
        keys = _flatten_positions(self.key(concatenated))
        values = _flatten_positions(self.value(low))
        attended = self.attend(queries, keys, values, self.scale)
        output = self.out(_unflatten_positions(attended, low)) + high
        return output + low if self.add_low else output


class PyramidPooling(nn.ModuleDict):
    """PSPNet's pyramid pooling module."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__({f"bins{n}": ConvBN(in_channels, width) for n in _PYRAMID_BIN_COUNTS})
        self["project"] = ConvBN(in_channels + len(_PYRAMID_BIN_COUNTS) * width, width)

    def forward(self, x: Tensor) -> Tensor:
        levels = [
            resize_like(self[f"bins{n}"](_pool_to_grid(x, n)), x) for n in _PYRAMID_BIN_COUNTS
        ]
        return self["project"](torch.cat([x, *levels], 1))


class BorderNetwork(nn.ModuleDict):
    """Predicts class boundaries from each stage, at the resolution of stage 1, in training."""

    def __init__(self, stage_channels: list[int], width: int, normalised: bool) -> None:
        super().__init__()
        for stage in (2, 3, 4):
            self[f"leave{stage}"] = RefinementResidualBlock(width, width, normalised)
        for stage, in_channels in enumerate(stage_channels, 1):
            self[f"enter{stage}"] = RefinementResidualBlock(in_channels, width, normalised)
            self[f"classifier{stage}"] = nn.Conv2d(width, 1, 1)

    def forward(self, stages: list[Tensor]) -> Logits:
        features = [self["enter1"](stages[0])]
        for stage in (2, 3, 4):
            lateral = resize_like(self[f"enter{stage}"](stages[stage - 1]), features[0])
            features.append(self[f"leave{stage}"](features[-1] + lateral))
        return {
            f"border{stage}": self[f"classifier{stage}"](x) for stage, x in enumerate(features, 1)
        }


class DAFE(nn.ModuleDict):
    """The `dafe` head: channel attention in stages 4 and 3, and position attention in 2 and 1."""

    def __init__(
        self,
        stage_channels: list[int],
        num_classes: int,
        width: int = 512,
        key_width: int = 64,
        scaled: bool = False,
        add_low: bool = False,
        normalised: bool = False,
        classifier_expansion: int = 9,
        border_width: int = 21,
    ) -> None:
        super().__init__()
        self["pyramid"] = PyramidPooling(stage_channels[3], width)
        self["border"] = BorderNetwork(stage_channels, border_width, normalised)
        expanded_width = classifier_expansion * num_classes
        for stage, in_channels in enumerate(stage_channels, 1):
            self[f"enter{stage}"] = RefinementResidualBlock(in_channels, width, normalised)
            self[f"leave{stage}"] = RefinementResidualBlock(width, width, normalised)
            if stage > 2:
                self[f"attention{stage}"] = ChannelAttention(width)
            else:
                self[f"attention{stage}"] = PositionAttention(width, key_width, scaled, add_low)
            if expanded_width:
                self[f"expand{stage}"] = RefinementResidualBlock(width, expanded_width, normalised)
            else:
                self[f"expand{stage}"] = nn.Identity()
            self[f"classifier{stage}"] = nn.Conv2d(expanded_width or width, num_classes, 1)

    def forward(self, stages: list[Tensor]) -> Logits:
        high = self["pyramid"](stages[3])
        logits = {}
        for stage in (4, 3, 2, 1):
            low = self[f"enter{stage}"](stages[stage - 1])
            high = self[f"leave{stage}"](self[f"attention{stage}"](low, resize_like(high, low)))
            if stage == 1 or self.training:
                name = f"aux{stage}" if stage > 1 else "out"
                logits[name] = self[f"classifier{stage}"](self[f"expand{stage}"](high))
        return logits | self["border"](stages) if self.training else logits


class Segmenter(nn.Module):
    """Maps RGB images `[N, 3, H, W]` from 0 to 255 to logits of the same height and width."""

    def __init__(
        self, head: str, backbone: str, num_classes: int, output_stride: int, **head_options: Any
    ) -> None:
        super().__init__()
        if backbone == "dinov2s":
            self.backbone = DINOv2(output_stride)
            self.detail = DetailBranch()
            stage_channels = STAGE_CHANNELS
        else:
            self.backbone = timm.create_model(
                backbone, features_only=True, out_indices=(1, 2, 3, 4), output_stride=output_stride
            )
            self.detail = None
            stage_channels = self.backbone.feature_info.channels()
        head_class = {"apam": APAM, "dafe": DAFE, "fcn": FCN}[head]
        self.head = head_class(stage_channels, num_classes, **head_options)
        for name, values in (("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD)):
            self.register_buffer(name, 255 * torch.tensor(values)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Logits:
        x = ((images - self.mean) / self.std).to(next(self.backbone.parameters()).dtype)
        stages = self.backbone(x)
        logits = self.head(stages if self.detail is None else self.detail(x, stages))
        return {name: resize_like(values.to(self.mean), images) for name, values in logits.items()}


def list_position_attention_blocks(model: nn.Module) -> list[PositionAttention]:
    """Return the model's position attention blocks, starting with the highest resolution."""
    return [module for module in model.modules() if isinstance(module, PositionAttention)]


def _pool_to_grid(x: Tensor, grid_size: int) -> Tensor:
    if torch.is_grad_enabled() or torch.compiler.is_exporting():
        return F.adaptive_avg_pool2d(x, grid_size)
    return _pool_as_custom_op(x, grid_size)


@torch.library.custom_op("baseline::pool_to_grid", mutates_args=())
def _pool_as_custom_op(x: Tensor, grid_size: int) -> Tensor:
    """Hide adaptive pooling from `torch.compile`, which would recompile for every input size."""
    return F.adaptive_avg_pool2d(x, grid_size).contiguous()


_pool_as_custom_op.register_fake(
    lambda x, grid_size: x.new_empty(*x.shape[:2], grid_size, grid_size)
)


def _pool_globally(x: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(x, 1)


def _flatten_positions(x: Tensor) -> Tensor:
    """Reshape `[N, C, H, W]` to `[N, H * W, C]`."""
    return x.flatten(2).transpose(1, 2)


def _unflatten_positions(x: Tensor, reference: Tensor) -> Tensor:
    """Reshape `[N, H * W, C]` to `[N, C, H, W]`, with the height and width of `reference`."""
    return x.transpose(1, 2).unflatten(2, reference.shape[2:])
