"""DINOv2-S from timm's blocks, and the convolutional branch for its high-resolution stages."""

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from benchmarks.pytorch.layers import ConvBN, resize_like

_PATCH_SIZE = 14
_EMBED_DIM = 384
_HEAD_COUNT = 6
_BLOCK_COUNT = 12
_POSITION_GRID_SIZE = 37  # The grid of the pretrained position embedding.
_STRIDES_BY_BLOCK = {6: 8, 9: 16, 12: 32}  # The blocks whose outputs form stages 2 to 4.
STAGE_CHANNELS = [64, 128, _EMBED_DIM, _EMBED_DIM]


class DINOv2(nn.Module):
    """The vision transformer. It returns token grids at the strides of ResNet stages 2 to 4."""

    def __init__(self, output_stride: int) -> None:
        super().__init__()
        self.output_stride = output_stride
        self.patches = nn.Linear(3 * _PATCH_SIZE**2, _EMBED_DIM)
        self.class_token = nn.Parameter(torch.zeros(1, 1, _EMBED_DIM))
        self.positions = nn.Parameter(torch.zeros(1, 1 + _POSITION_GRID_SIZE**2, _EMBED_DIM))
        self.blocks = nn.ModuleList(
            Block(_EMBED_DIM, _HEAD_COUNT, qkv_bias=True, init_values=1.0, norm_layer=_make_norm)
            for _ in range(_BLOCK_COUNT)
        )
        self.norm = _make_norm(_EMBED_DIM)

    def forward(self, images: Tensor) -> list[Tensor]:
        grid_shape = [-(-length // _PATCH_SIZE) for length in images.shape[2:]]
        x = self._embed_patches(images, grid_shape)
        stages = []
        for block_number, block in enumerate(self.blocks, 1):
            x = block(x)
            if block_number in _STRIDES_BY_BLOCK:
                tokens = self.norm(x)[:, 1:].mT.unflatten(2, grid_shape)
                stride = min(_STRIDES_BY_BLOCK[block_number], self.output_stride)
                stage_shape = [-(-length // stride) for length in images.shape[2:]]
                stages.append(F.interpolate(tokens, stage_shape, mode="bilinear"))
        return stages

    def _embed_patches(self, images: Tensor, grid_shape: list[int]) -> Tensor:
        """Return the class token and the patch tokens, with position embeddings added."""
        image_shape = [_PATCH_SIZE * count for count in grid_shape]
        if image_shape != list(images.shape[2:]):
            images = F.interpolate(images, image_shape, mode="bilinear")
        rows, columns = grid_shape
        patches = images.movedim(1, 3).reshape(-1, rows, _PATCH_SIZE, columns, 3 * _PATCH_SIZE)
        tokens = self.patches(patches.transpose(2, 3).flatten(3).flatten(1, 2))
        positions = self.positions[:, 1:]
        if grid_shape != [_POSITION_GRID_SIZE] * 2:
            position_grid = positions.mT.unflatten(2, (_POSITION_GRID_SIZE, _POSITION_GRID_SIZE))
            positions = F.interpolate(position_grid, grid_shape, mode="bicubic").flatten(2).mT
        class_token = (self.class_token + self.positions[:, :1]).expand(len(tokens), -1, -1)
        return torch.cat([class_token, tokens + positions], 1)


class DetailBranch(nn.Module):
    """Computes stages 1 and 2, at strides 4 and 8, from the image and the token grids."""

    def __init__(self) -> None:
        super().__init__()
        self.stride2 = ConvBN(3, 32, 3, stride=2)
        self.stride4 = ConvBN(32, 64, 3, stride=2)
        self.stride8 = ConvBN(64, 64, 3, stride=2)
        self.tokens = ConvBN(3 * _EMBED_DIM, 64)
        self.stage2 = ConvBN(128, 128, 3)
        self.stage1 = ConvBN(192, 64, 3)

    def forward(self, images: Tensor, stages: list[Tensor]) -> list[Tensor]:
        stride4_features = self.stride4(self.stride2(images))
        tokens = self.tokens(_resize_and_concatenate(*stages))
        stage2 = self.stage2(_resize_and_concatenate(self.stride8(stride4_features), tokens))
        stage1 = self.stage1(_resize_and_concatenate(stride4_features, stage2))
        return [stage1, stage2, *stages[1:]]


def _resize_and_concatenate(*feature_maps: Tensor) -> Tensor:
    """Concatenate the channels of feature maps, at the resolution of the first one."""
    return torch.cat([resize_like(x, feature_maps[0]) for x in feature_maps], 1)


def _make_norm(channels: int, **options: object) -> nn.LayerNorm:
    return nn.LayerNorm(channels, eps=1e-6, **options)
