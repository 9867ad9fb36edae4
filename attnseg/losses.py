"""Segmentation losses. Each is a mean over the valid pixels, and 0 if there are none."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from attnseg import ops
from attnseg.errors import require
from attnseg.labels import get_ignore_index
from attnseg.ops import FeatureDict
from attnseg.ops.cross_entropy import Labels

FOCAL_GAMMA = 2
FOCAL_ALPHA = 0.25
BORDER_WIDTH = 7  # In pixels: the size of the square that dilates the label boundaries.
MAX_INVERSE_FREQUENCY = 1000  # Keeps a class with very few pixels from dominating the loss.
# Online hard example mining (OHEM) keeps every pixel whose label probability is below this.
OHEM_PROBABILITY_THRESHOLD = 0.7
_OHEM_SAMPLE_STRIDE = 8  # OHEM estimates its quantile on a subsample, because a full sort is slow.

PixelMask = Bool[Array, "batch height width"]
Scalar = Float[Array, ""]
ClassWeights = Float[np.ndarray, " classes"] | None


class LossOptions(NamedTuple):
    """The options of `compute_total_loss`.

    Attributes:
        class_weights: optional `[K]` weights for every cross-entropy term.
        hard_pixels: the minimum fraction of pixels that OHEM keeps for `out`. 1 disables OHEM.
        dice: the weight of the Dice loss of `out`. 0 disables it.
    """

    class_weights: ClassWeights = None
    hard_pixels: float = 1.0
    dice: float = 0.0


DEFAULT_LOSS_OPTIONS = LossOptions()


def compute_total_loss(
    head: Any,
    logits: FeatureDict,
    labels: Labels,
    sizes: ops.ValidSizes,
    options: LossOptions = DEFAULT_LOSS_OPTIONS,
) -> tuple[Scalar, dict[str, Scalar]]:
    """Compute the supervised training loss of a head's outputs.

    An output's name selects its loss: cross-entropy for `out` and `aux*`, and the focal loss on
    class borders for `border*`. Any other output, such as an embedding, gets no loss.

    Args:
        head: has `num_classes`, and optionally `aux_weight` and `border_weight` (default 1).
        logits: the head's outputs by name, at any stride. `out`, which is required, and `aux*` are
            `[N, h, w, num_classes]`, and `border*` is `[N, h, w, 1]`.
        labels: `[N, H, W]` class indices. Any other value is ignored.
        sizes: `[N, 2]` unpadded heights and widths of `labels`, or None if there is no padding.
        options: the class weights, OHEM and the Dice loss.

    Returns:
        The weighted sum of the loss terms, and the unweighted terms by output name, with `dice`.
    """
    require(
        "out" in logits,
        f"{type(head).__name__} returned the outputs {list(logits)}; expected one named 'out'. "
        "Return {'out': logits} from its __call__.",
    )
    class_names = [name for name in logits if name == "out" or name.startswith("aux")]
    border_names = [name for name in logits if name.startswith("border")]
    _check_channel_counts(head, logits, class_names, head.num_classes)
    _check_channel_counts(head, logits, border_names, 1)

    total = jnp.zeros(())
    terms = {}
    for name in class_names:
        weight = 1 if name == "out" else getattr(head, "aux_weight", 1)
        ohem_fraction = options.hard_pixels if name == "out" else 1
        terms[name] = cross_entropy(logits[name], labels, options.class_weights, ohem_fraction)
        total += weight * terms[name]
    if options.dice:
        terms["dice"] = dice_loss(logits["out"], labels)
        total += options.dice * terms["dice"]
    if border_names:
        targets, loss_mask = border_targets(labels, sizes, get_ignore_index(head.num_classes))
        for name in border_names:
            border_logits = ops.resize(logits[name], labels.shape[1:])[..., 0]
            terms[name] = focal_loss(border_logits, targets, loss_mask)
            total += getattr(head, "border_weight", 1) * terms[name]
    return total, terms


def compute_class_weights(pixel_counts: Sequence[int], power: float) -> ClassWeights:
    """Compute inverse-frequency class weights, scaled so that the most frequent class has 1.

    Args:
        pixel_counts: the number of training pixels of each of the K classes.
        power: the exponent of the inverse frequency, which is capped at `MAX_INVERSE_FREQUENCY`.

    Returns:
        `[K]` float32 weights, or None if `power` is 0.
    """
    if power == 0:
        return None
    inverse_frequency = max(pixel_counts) / np.maximum(pixel_counts, 1)
    return np.minimum(inverse_frequency, MAX_INVERSE_FREQUENCY).astype(np.float32) ** power


def cross_entropy(
    logits: ops.FeatureMap,
    labels: Labels,
    class_weights: ClassWeights = None,
    hard_pixels: float = 1.0,
) -> Scalar:
    """Compute the mean cross-entropy over the pixels whose label is in `[0, K)`.

    Args:
        logits: `[N, h, w, K]`; resized bilinearly to the shape of `labels`.
        labels: `[N, H, W]` class indices. Any other value is ignored.
        class_weights: optional `[K]` weights of the mean.
        hard_pixels: if below 1, apply online hard example mining (OHEM). It keeps the pixels whose
            label has a probability below 0.7, and at least about this fraction of labelled pixels.

    Returns:
        The scalar loss, or 0 if no pixel is labelled.
    """
    num_classes = logits.shape[-1]
    labels = _promote_labels(labels, num_classes)
    losses = ops.compute_pixel_cross_entropy(logits, labels)
    is_labelled = (labels >= 0) & (labels < num_classes)
    weights = is_labelled * (
        True if class_weights is None else _gather_class_weights(class_weights, labels, num_classes)
    )
    if hard_pixels < 1:
        weights *= _select_hard_examples(losses, is_labelled, hard_pixels)
    return _compute_weighted_mean(losses, weights)


def dice_loss(logits: ops.FeatureMap, labels: Labels) -> Scalar:
    """Compute one minus the batch's soft Dice score, averaged over the classes in `labels`.

    Args:
        logits: `[N, h, w, K]`; resized bilinearly to the shape of `labels`.
        labels: `[N, H, W]` class indices. Any other value is ignored.

    Returns:
        The scalar loss, or 0 if no pixel is labelled.
    """
    intersection, predicted_area, label_area = ops.compute_dice_statistics(logits, labels)
    class_losses = 1 - 2 * intersection / jnp.maximum(predicted_area + label_area, 1)
    return _compute_weighted_mean(class_losses, label_area > 0)


def focal_loss(
    logits: Float[Array, "batch height width"], targets: PixelMask, counted: PixelMask
) -> Scalar:
    """Compute the binary focal loss `-alpha_t (1 - p_t)^gamma log(p_t)` (Lin et al., 2017).

    Args:
        logits: `[N, H, W]` logits of the positive class.
        targets: `[N, H, W]`, True for the positive pixels.
        counted: `[N, H, W]` loss mask, True for the pixels to average over.

    Returns:
        The scalar loss with alpha 0.25 and gamma 2, or 0 if the loss mask is empty.
    """
    log_p = jax.nn.log_sigmoid(jnp.where(targets, logits, -logits))
    alpha = jnp.where(targets, FOCAL_ALPHA, 1 - FOCAL_ALPHA)
    return _compute_weighted_mean(-alpha * (1 - jnp.exp(log_p)) ** FOCAL_GAMMA * log_p, counted)


def border_targets(
    labels: Labels, sizes: ops.ValidSizes = None, void: int = 255
) -> tuple[PixelMask, PixelMask]:
    """Compute binary border targets: the label boundaries, dilated by 3 pixels.

    The boundary of an ignored region is a border too, because PASCAL VOC outlines its objects with
    the ignore index. The boundary between an image and its padding is not.

    Args:
        labels: `[N, H, W]` class indices.
        sizes: `[N, 2]` unpadded heights and widths, or None if there is no padding.
        void: the ignore index.

    Returns:
        The `[N, H, W]` targets and loss mask for `focal_loss`. The mask excludes the padding, and
        the ignored pixels that are not borders.
    """
    is_valid = jnp.broadcast_to(ops.make_valid_mask(sizes, labels.shape[1:]), labels.shape)
    row_changes = (labels[:, 1:] != labels[:, :-1]) & is_valid[:, 1:]
    column_changes = (labels[:, :, 1:] != labels[:, :, :-1]) & is_valid[:, :, 1:]
    edges = jnp.zeros_like(is_valid)
    for padding in ((0, 1), (1, 0)):  # The pixels before and after a change are both edges.
        row_edges = jnp.pad(row_changes, ((0, 0), padding, (0, 0)))
        edges |= row_edges | jnp.pad(column_changes, ((0, 0), (0, 0), padding))
    for window in ((1, BORDER_WIDTH, 1), (1, 1, BORDER_WIDTH)):
        edges = jax.lax.reduce_window(edges, False, jax.lax.bitwise_or, window, (1, 1, 1), "SAME")
    targets = edges & is_valid
    return targets, targets | (is_valid & (_promote_labels(labels, void) != void))


def _check_channel_counts(
    head: Any, logits: FeatureDict, names: Sequence[str], expected_count: int
) -> None:
    for name in names:
        require(
            logits[name].shape[3:] == (expected_count,),
            f"{type(head).__name__}'s output {name!r} has shape {logits[name].shape}; expected "
            f"[N, h, w, {expected_count}]. 'out' and 'aux*' need num_classes channels, and "
            "'border*' needs 1. An output with any other name gets no loss.",
        )


def _promote_labels(labels: Labels, value: int) -> Labels:
    """Cast `labels` to int32 if comparing them with `value` would overflow their dtype."""
    is_overflow = jnp.issubdtype(labels.dtype, jnp.integer) and value > jnp.iinfo(labels.dtype).max
    return labels.astype(jnp.int32) if is_overflow else labels


def _gather_class_weights(class_weights: ArrayLike, labels: Labels, num_classes: int) -> Array:
    require(
        np.shape(class_weights) == (num_classes,),
        f"`class_weights` has shape {np.shape(class_weights)}, but `logits` has {num_classes} "
        "classes. Pass one weight per class.",
    )
    return jnp.take(jnp.asarray(class_weights), labels, mode="clip")


def _select_hard_examples(losses: Array, is_labelled: Array, min_fraction: float) -> Array:
    """Return the mask of the pixels that OHEM keeps."""
    sample = jnp.where(is_labelled, jax.lax.stop_gradient(losses), jnp.nan)
    sample = sample[:, ::_OHEM_SAMPLE_STRIDE, ::_OHEM_SAMPLE_STRIDE]
    threshold = jnp.fmin(
        -np.log(OHEM_PROBABILITY_THRESHOLD), jnp.nanquantile(sample, 1 - min_fraction)
    )
    return ~(losses < threshold)  # Unlike `>=`, this keeps a NaN loss, so divergence is detected.


def _compute_weighted_mean(losses: Array, weights: Array) -> Scalar:
    total_weight = weights.sum()
    return (losses * weights).sum() / jnp.where(total_weight > 0, total_weight, 1)
