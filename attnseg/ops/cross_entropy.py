"""Cross-entropy and Dice terms of logits that are resized bilinearly to their labels."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Integer

from attnseg.ops.dispatch import Implementation, call_operation, register_operation
from attnseg.ops.kernels import cross_entropy_xla
from attnseg.ops.masking import FeatureMap
from attnseg.ops.resizing import NHCWArray, resize_to_nhcw
from attnseg.runtime.devices import call_with_auto_axes

Labels = Integer[Array, "batch height width"]
PixelLosses = Float[Array, "batch height width"]


@jax.jit
def compute_pixel_cross_entropy(logits: FeatureMap, labels: Labels) -> PixelLosses:
    """Compute each pixel's cross-entropy.

    Args:
        logits: `[N, h, w, K]`; resized bilinearly to the shape of `labels`.
        labels: `[N, H, W]` class indices.

    Returns:
        `[N, H, W]` losses. The caller must mask those whose label is outside `[0, K)`.
    """
    batch_spec = PartitionSpec(jax.typeof(logits).sharding.spec[0])
    return call_with_auto_axes(partial(call_operation, "cross_entropy"), batch_spec, logits, labels)


@jax.jit
def compute_dice_statistics(logits: FeatureMap, labels: Labels) -> Float[Array, "3 classes"]:
    """Compute the per-class sums of the soft Dice score, over all labelled pixels of the batch.

    Args:
        logits: `[N, h, w, K]`; resized bilinearly to the shape of `labels`.
        labels: `[N, H, W]` class indices. Any other value is ignored.

    Returns:
        `[3, K]`: the sums of `probability * one_hot`, of `probability` and of `one_hot`.
    """
    return call_with_auto_axes(
        partial(call_operation, "dice_statistics"), PartitionSpec(), logits, labels
    )


def _compute_cross_entropy(logits: FeatureMap, labels: Labels) -> PixelLosses:
    logits_nhcw = resize_to_nhcw(logits, labels.shape[1:])
    logits_nhcw -= jax.lax.stop_gradient(logits_nhcw.max(2, keepdims=True))
    logsumexp = jnp.log(jnp.exp(logits_nhcw).sum(2))
    return logsumexp - jnp.where(_encode_one_hot(labels, logits_nhcw), logits_nhcw, 0).sum(2)


def _compute_dice_statistics(logits: FeatureMap, labels: Labels) -> Array:
    logits_nhcw = resize_to_nhcw(logits, labels.shape[1:])
    one_hot = _encode_one_hot(labels, logits_nhcw)
    probabilities = jax.nn.softmax(logits_nhcw, 2) * one_hot.any(2, keepdims=True)
    terms = (probabilities * one_hot, probabilities, one_hot)
    return jnp.stack([term.sum(3, probabilities.dtype).sum((0, 1)) for term in terms])


def _encode_one_hot(labels: Labels, logits_nhcw: NHCWArray) -> Array:
    return labels[:, :, None] == jnp.arange(logits_nhcw.shape[2])[:, None]


def _is_upsampled(logits: FeatureMap, labels: Labels) -> bool:
    return labels.shape[1] > logits.shape[1]


register_operation(
    "cross_entropy",
    Implementation("fused", cross_entropy_xla.compute_cross_entropy, "cuda", _is_upsampled),
    reference=_compute_cross_entropy,
)
register_operation(
    "dice_statistics",
    Implementation("fused", cross_entropy_xla.compute_dice_statistics, "cuda", _is_upsampled),
    reference=_compute_dice_statistics,
)
