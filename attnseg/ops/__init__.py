"""Pure array operations on NHWC feature maps. `dispatch` selects their implementations."""

from attnseg.ops.attention import attend, attend_multi_head
from attnseg.ops.conv import conv2d
from attnseg.ops.conv_factored import Projection, resize_and_conv2d
from attnseg.ops.cross_entropy import compute_dice_statistics, compute_pixel_cross_entropy
from attnseg.ops.elementwise import apply_relu, cast_like, gelu, materialize_array
from attnseg.ops.masking import FeatureDict, FeatureMap, ValidSizes, clear_padding, make_valid_mask
from attnseg.ops.normalization import batch_norm, conv2d_batch_norm, fold_batch_norm, layer_norm
from attnseg.ops.pooling import adaptive_avg_pool, adaptive_max_pool, max_pool, max_pool_2x2, unpool
from attnseg.ops.resizing import repeat_2x2, resize, resize_bicubic

__all__ = [
    "FeatureDict",
    "FeatureMap",
    "Projection",
    "ValidSizes",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "apply_relu",
    "attend",
    "attend_multi_head",
    "batch_norm",
    "cast_like",
    "clear_padding",
    "compute_dice_statistics",
    "compute_pixel_cross_entropy",
    "conv2d",
    "conv2d_batch_norm",
    "fold_batch_norm",
    "gelu",
    "layer_norm",
    "make_valid_mask",
    "materialize_array",
    "max_pool",
    "max_pool_2x2",
    "repeat_2x2",
    "resize",
    "resize_and_conv2d",
    "resize_bicubic",
    "unpool",
]
