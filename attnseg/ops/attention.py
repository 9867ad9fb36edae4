"""Exact attention that never materializes the full score matrix."""

from functools import partial
from typing import Any

import jax
from jaxtyping import Array, Bool, Float

from attnseg.ops.dispatch import Implementation, call_operation, register_operation
from attnseg.ops.kernels import attention_cudnn, attention_xla
from attnseg.runtime.devices import get_target

Queries = Float[Array, "batch queries depth"]
Keys = Float[Array, "batch keys depth"]
Values = Float[Array, "batch keys channels"]
KeyMask = Bool[Array, "batch keys"] | None
AttentionOutput = Float[Array, "batch queries channels"]


@jax.jit
def attend(q: Queries, k: Keys, v: Values, visible: KeyMask = None) -> AttentionOutput:
    """Compute `softmax(q k^T) v`, unscaled, with the softmax in float32.

    Args:
        q: `[N, queries, depth]`.
        k: `[N, keys, depth]`.
        v: `[N, keys, channels]`.
        visible: an optional `[N, keys]` key mask. Keys where it is False have no effect.

    Returns:
        `[N, queries, channels]`, in the dtype of `v`.
    """
    return call_operation("attention", q, k, v, visible, 1)


@partial(jax.jit, static_argnames="head_count")
def attend_multi_head(
    q: Queries, k: Keys, v: Values, head_count: int, key_mask: KeyMask = None
) -> AttentionOutput:
    """Compute multi-head attention: `attend` on each of `head_count` equal groups of channels.

    Args:
        q: `[N, queries, head_count * depth]`, already scaled.
        k: `[N, keys, head_count * depth]`.
        v: `[N, keys, head_count * channels]`.
        head_count: the number of attention heads.
        key_mask: `[N, keys]`, True for the keys to attend to, or None for all.

    Returns:
        `[N, queries, head_count * channels]`, in the dtype of `v`.
    """
    return call_operation("attention", q, k, v, key_mask, head_count)


def _supports_head_dim_256(*operands: Any) -> bool:
    is_hopper_or_later = get_target().compute_capability >= 9
    return is_hopper_or_later and attention_cudnn.is_supported(*operands)


register_operation(
    "attention",
    Implementation("sequential", partial(attention_xla.attend, sequential=True), "cpu"),
    Implementation("cudnn", attention_cudnn.attend, "cuda", attention_cudnn.is_supported),
    # `cudnn` supports the same operands, so only `prefer_implementations` selects this.
    Implementation(
        "cudnn_256",
        partial(attention_cudnn.attend, max_head_dim=256),
        "cuda",
        _supports_head_dim_256,
    ),
    reference=attention_xla.attend,
)
