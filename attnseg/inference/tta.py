"""Multi-scale and flip test-time augmentation (TTA) of a padded batch."""

from functools import partial
from typing import cast

import jax
import jax.numpy as jnp

from attnseg import ops
from attnseg.inference.options import InferenceOptions
from attnseg.inference.tiling import ForwardFunction, Sizes, apply_sliding_window
from attnseg.models.layers import rescale_feature_map
from attnseg.models.segmenter import Images
from attnseg.ops import FeatureMap


def compute_class_scores(
    forward: ForwardFunction, options: InferenceOptions, images: Images, sizes: Sizes
) -> FeatureMap:
    """Apply `forward` to every TTA view of a batch, and combine the results.

    Args:
        forward: maps padded images and their sizes to logits.
        options: the scales, flip and sliding window.
        images: the padded `[N, H, W, C]` batch.
        sizes: `[N, 2]` unpadded heights and widths. May be None if `options.is_single_pass`.

    Returns:
        `[N, H, W, K]` logits for a single view, or the sum of the probabilities of several.
    """
    pixels = images.astype(jnp.float32)
    if options.window:
        forward = partial(apply_sliding_window, forward, options)
    if options.view_count == 1:
        return _apply_at_scale(forward, options.scales[0], pixels, sizes)

    def sum_over_scales(pixels: FeatureMap) -> FeatureMap:
        logits = (_apply_at_scale(forward, scale, pixels, sizes) for scale in options.scales)
        return sum(map(jax.nn.softmax, logits), jnp.zeros(()))

    if not options.flip:
        return sum_over_scales(pixels)
    # `lax.map` compiles the model once for both orientations.
    views = jnp.stack([pixels, _flip_horizontally(pixels, sizes)])
    scores, flipped_scores = jax.lax.map(sum_over_scales, views)
    return scores + _flip_horizontally(flipped_scores, sizes)


def _apply_at_scale(
    forward: ForwardFunction, scale: float, pixels: FeatureMap, sizes: Sizes
) -> FeatureMap:
    if scale == 1:
        return forward(pixels, sizes)
    scaled_pixels, scaled_sizes = rescale_feature_map(pixels, sizes, scale)
    logits = forward(scaled_pixels, cast(Sizes, scaled_sizes))
    return ops.resize(logits, pixels.shape[1:3], scaled_sizes, sizes)


def _flip_horizontally(x: FeatureMap, sizes: Sizes) -> FeatureMap:
    """Flip each image within its unpadded width, so that the padding stays on the right."""
    column_indices = jnp.maximum(sizes[:, 1:] - 1 - jnp.arange(x.shape[2]), 0)
    return jax.vmap(lambda image, columns: image[:, columns])(x, column_indices)
