"""Cross-entropy and Dice terms, fused with the bilinear upsampling of the logits.

The upsampled logits are never materialized. The width axis is resized first. The output rows
between two adjacent input rows then form a group, which is a broadcast of those two rows, and
XLA:GPU fuses that broadcast into each reduction.

Grouped arrays are `[batch, group, row in group, (class,) column]`.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from attnseg.ops.kernels.resize_xla import compute_source_coordinates
from attnseg.ops.primitives import GradientRules, call_with_custom_gradient
from attnseg.ops.resizing import compute_resize_matrices, multiply_width_axis

_CLASS_AXIS = 3
_PIXEL_AXES = (0, 1, 2, 4)


class _GroupedLabels(NamedTuple):
    labels: Array  # -1 in the rows that pad a group.
    fractions: Array  # `[group, row, 1, 1]`: the interpolation weight of the bottom input row.


def compute_cross_entropy(logits: Array, labels: Array) -> Array:
    """Compute `ops.compute_pixel_cross_entropy`.

    Args:
        logits: `[N, h, w, K]`.
        labels: `[N, H, W]` class indices.

    Returns:
        `[N, H, W]` losses.
    """
    rows, grouped, flat_indices = _group_rows(logits, labels)
    losses = jax.lax.collapse(call_with_custom_gradient(_CROSS_ENTROPY_RULES, rows, grouped), 1, 3)
    return losses.at[:, flat_indices].get(unique_indices=True, indices_are_sorted=True)


def compute_dice_statistics(logits: Array, labels: Array) -> Array:
    """Compute `ops.compute_dice_statistics`.

    Args:
        logits: `[N, h, w, K]`.
        labels: `[N, H, W]` class indices. Any other value is ignored.

    Returns:
        `[3, K]`: the sums of `probability * one_hot`, of `probability` and of `one_hot`.
    """
    rows, grouped, _ = _group_rows(logits, labels)
    return call_with_custom_gradient(_DICE_RULES, rows, grouped)


def _group_rows(logits: Array, labels: Array) -> tuple[Array, _GroupedLabels, np.ndarray]:
    """Return the `[N, h + 2, K, W]` input rows, the grouped labels and each label row's index."""
    input_height = logits.shape[1]
    height = labels.shape[1]
    logits = jnp.pad(logits, ((0, 0), (1, 1), (0, 0), (0, 0)), "edge")
    _, column_matrix = compute_resize_matrices(logits, labels.shape[1:], None, None)
    rows = multiply_width_axis(logits, column_matrix)

    # Adding 1 accounts for the row of edge padding.
    centers = 1 + compute_source_coordinates(np.arange(height), input_height, height)
    groups = centers.astype(int)
    offsets = np.arange(height) - np.searchsorted(groups, groups)
    # The out-of-bounds index `height` pads the shorter groups.
    row_indices = np.full((input_height + 1, offsets.max() + 1), height)
    row_indices[groups, offsets] = np.arange(height)
    grouped_labels = jnp.take(labels.astype(jnp.int32), row_indices, 1, fill_value=-1)
    fractions = jnp.asarray(np.append(centers % 1, 0)[row_indices, None, None], rows.dtype)
    return rows, _GroupedLabels(grouped_labels, fractions), groups * row_indices.shape[1] + offsets


def _interpolate_repeatedly(rows: Array, fractions: Array, call_key: Array) -> Iterator[Array]:
    """Yield copies of the resized logits, each for one consumer.

    XLA would materialize a value that has several consumers. The barriers keep it from merging the
    copies with each other, or with those of a call with a different array as `call_key`.
    """
    while True:
        fractions, _ = jax.lax.optimization_barrier((fractions, call_key))
        yield (1 - fractions) * rows[:, :-1, None] + fractions * rows[:, 1:, None]


def _compute_row_gradient(
    compute_gradient: Callable[[Array], Array], logits: Iterator[Array], fractions: Array
) -> Array:
    """Transpose the interpolation, given the gradient as a function of the resized logits."""
    top = ((1 - fractions) * compute_gradient(next(logits))).sum(2)
    bottom = (fractions * compute_gradient(next(logits))).sum(2)
    top = jnp.pad(top, ((0, 0), (0, 1), (0, 0), (0, 0)))
    return top + jnp.pad(bottom, ((0, 0), (1, 0), (0, 0), (0, 0)))


def _compute_logsumexp(rows: Array, fractions: Array) -> Array:
    logits = _interpolate_repeatedly(rows, fractions, fractions)
    max_logit = jax.lax.stop_gradient(next(logits).max(_CLASS_AXIS, keepdims=True))
    return jnp.log(jnp.exp(next(logits) - max_logit).sum(_CLASS_AXIS, keepdims=True)) + max_logit


def _encode_one_hot(labels: Array, rows: Array) -> Array:
    return jax.nn.one_hot(labels, rows.shape[2], dtype=rows.dtype, axis=_CLASS_AXIS)


def _is_labelled(labels: Array, rows: Array) -> Array:
    return jnp.expand_dims((labels >= 0) & (labels < rows.shape[2]), _CLASS_AXIS)


def _forward_cross_entropy(rows: Array, grouped: _GroupedLabels) -> tuple[Array, Any]:
    logsumexp = _compute_logsumexp(rows, grouped.fractions)
    logits = next(_interpolate_repeatedly(rows, grouped.fractions, grouped.labels))
    label_logits = (_encode_one_hot(grouped.labels, rows) * logits).sum(_CLASS_AXIS)
    return logsumexp.squeeze(_CLASS_AXIS) - label_logits, (rows, grouped, logsumexp)


def _backward_cross_entropy(residuals: Any, cotangent: Array) -> Array:
    rows, (labels, fractions), logsumexp = residuals

    def compute_gradient(logits: Array) -> Array:
        errors = jnp.exp(logits - logsumexp) - _encode_one_hot(labels, rows)
        return errors * jnp.expand_dims(cotangent, _CLASS_AXIS)

    logits = _interpolate_repeatedly(rows, fractions, cotangent)
    return _compute_row_gradient(compute_gradient, logits, fractions)


def _forward_dice_statistics(rows: Array, grouped: _GroupedLabels) -> tuple[Array, Any]:
    logsumexp = _compute_logsumexp(rows, grouped.fractions)
    logits = _interpolate_repeatedly(rows, grouped.fractions, logsumexp)
    one_hot = _encode_one_hot(grouped.labels, rows)
    terms = (
        jnp.exp(next(logits) - logsumexp) * one_hot,
        jnp.exp(next(logits) - logsumexp) * _is_labelled(grouped.labels, rows),
        one_hot,
    )
    return jnp.stack([term.sum(_PIXEL_AXES) for term in terms]), (rows, grouped, logsumexp)


def _backward_dice_statistics(residuals: Any, cotangent: Array) -> Array:
    rows, (labels, fractions), logsumexp = residuals
    logits = _interpolate_repeatedly(rows, fractions, cotangent)
    weights = cotangent[0, :, None] * _encode_one_hot(labels, rows) + cotangent[1, :, None]
    mean_weight = (jnp.exp(next(logits) - logsumexp) * weights).sum(_CLASS_AXIS, keepdims=True)

    def compute_gradient(logits: Array) -> Array:
        return jnp.exp(logits - logsumexp) * (weights - mean_weight) * _is_labelled(labels, rows)

    return _compute_row_gradient(compute_gradient, logits, fractions)


_CROSS_ENTROPY_RULES = GradientRules(_forward_cross_entropy, _backward_cross_entropy)
_DICE_RULES = GradientRules(_forward_dice_statistics, _backward_dice_statistics)
