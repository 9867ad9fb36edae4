"""cuDNN's fused attention, extended to any sequence length, key mask and JAX transformation.

The kernel requires even sequence lengths, one head dimension for queries, keys and values, and
masked keys at the end. JAX defines only its first reverse-mode derivative, so other derivatives use
`attention_xla`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jaxtyping import Array

from attnseg.ops.kernels import attention_xla
from attnseg.ops.primitives import GradientRules, call_with_custom_gradient
from attnseg.runtime.devices import get_target

SequenceLengths = tuple[Array, Array] | None  # The `[N]` query counts and valid key counts.

_MAX_HEAD_DIM = 128  # The limit that all Ampere and later GPUs support.
_HEAD_DIM_MULTIPLE = 8


def is_supported(q: Array, k: Array, v: Array, key_mask: Array | None, head_count: int) -> bool:
    """Test whether cuDNN supports these operands on the current target.

    Args:
        q: `[N, queries, head_count * depth]`.
        k: `[N, keys, head_count * depth]`.
        v: `[N, keys, head_count * channels]`.
        key_mask: `[N, keys]`, True for the keys to attend to, or None for all.
        head_count: the number of attention heads.

    Returns:
        True for bfloat16 operands with `depth <= 128` and more than one position, on Ampere or
        later.
    """
    return (
        get_target().supports_bfloat16
        and q.dtype == k.dtype == v.dtype == jnp.bfloat16
        and q.shape[-1] // head_count <= _MAX_HEAD_DIM
        and min(q.shape[1], k.shape[1]) > 1
    )


def attend(
    q: Array,
    k: Array,
    v: Array,
    key_mask: Array | None,
    head_count: int,
    max_head_dim: int = _MAX_HEAD_DIM,
) -> Array:
    """Compute unscaled multi-head attention, padding the operands as cuDNN requires.

    Args:
        q: `[N, queries, head_count * depth]`.
        k: `[N, keys, head_count * depth]`.
        v: `[N, keys, head_count * channels]`.
        key_mask: `[N, keys]`, True for the keys to attend to, or None for all.
        head_count: the number of attention heads.
        max_head_dim: the largest head dimension to pass to cuDNN.

    Returns:
        `[N, queries, head_count * channels]`.
    """
    batch_size, query_count, _ = q.shape
    key_lengths = jnp.full(batch_size, k.shape[1], jnp.int32) if k.shape[1] % 2 else None
    if key_mask is not None:
        k, v = (_move_valid_keys_first(x, key_mask) for x in (k, v))
        key_lengths = jnp.maximum(key_mask.sum(1, dtype=jnp.int32), 1)

    # Values wider than `max_head_dim` are split into several heads with the same queries and keys.
    value_dim = v.shape[-1] // head_count
    head_dim = min(max(q.shape[-1] // head_count, value_dim), max_head_dim)
    head_dim += -head_dim % _HEAD_DIM_MULTIPLE
    split_count = -(-value_dim // head_dim)

    def split_heads(x: Array, count: int) -> Array:
        x = x.reshape(*x.shape[:2], head_count, -1)
        x = jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, count * head_dim - x.shape[-1])))
        x = x.reshape(*x.shape[:3], count, head_dim)
        return jax.lax.collapse(jnp.broadcast_to(x, (*x.shape[:3], split_count, head_dim)), 2, 4)

    heads = (split_heads(q, 1), split_heads(k, 1), split_heads(v, split_count))
    query_lengths = jnp.full(batch_size, heads[0].shape[1], jnp.int32)
    lengths = None if key_lengths is None else (query_lengths, key_lengths)
    y = call_with_custom_gradient(_RULES, heads, lengths)
    y = y.reshape(*y.shape[:2], head_count, -1)[:, :query_count, :, :value_dim]
    return y.reshape(batch_size, query_count, -1)


def _move_valid_keys_first(x: Array, key_mask: Array) -> Array:
    """Turn any mask into a prefix, since attention does not depend on the order of its keys."""
    order = jnp.argsort(~key_mask, axis=1)
    x = jnp.where(key_mask[..., None], x, 0)
    return jax.vmap(lambda rows, i: rows.at[i].get(mode="clip", unique_indices=True))(x, order)


def _call_cudnn(q: Array, k: Array, v: Array, lengths: SequenceLengths) -> Array:
    """Call the kernel on `q`, `k` and `v` of shape `[N, positions, heads, head_dim]`."""
    query_lengths, key_lengths = lengths or (None, None)
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        scale=1.0,
        query_seq_lengths=query_lengths,
        key_value_seq_lengths=key_lengths,
        implementation="cudnn",
    )


def _call_xla(q: Array, k: Array, v: Array, lengths: SequenceLengths) -> Array:
    key_mask = None if lengths is None else jnp.arange(k.shape[1]) < lengths[1][:, None]
    shape = q.shape
    q, k, v = (jax.lax.collapse(x, 2, 4) for x in (q, k, v))
    return attention_xla.attend(q, k, v, key_mask, shape[2]).reshape(shape)


def _unify_batch_sharding(arrays: Any) -> Any:
    """Give every leaf's batch axis the same sharding. JAX's cuDNN call does not check this."""
    leaves, structure = jax.tree.flatten(arrays)
    rule = ", ".join(
        " ".join(["batch", *(f"array{index}_axis{axis}" for axis in range(1, x.ndim))])
        for index, x in enumerate(leaves)
    )

    def partition_identity(mesh: Any, _: Any, results: Any) -> Any:
        shardings = tuple(result.sharding for result in results)
        return mesh, lambda *x: x, shardings, shardings

    identity = custom_partitioning(lambda *x: x)
    identity.def_partition(partition=partition_identity, sharding_rule=f"{rule} -> {rule}")
    return jax.tree.unflatten(structure, identity(*leaves))


def _make_transformable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add `vmap` and JVP rules to `function(kernel, *arrays)`, and return a function of `arrays`.

    `kernel` is `_call_cudnn`, or `_call_xla` in the JVP. Every array has a leading batch axis.
    """
    batched = jax.custom_batching.custom_vmap(
        lambda *arrays: function(_call_cudnn, *_unify_batch_sharding(arrays))
    )

    @batched.def_vmap
    def merge_batch_axes(size: int, is_mapped: list[Any], *arrays: Any) -> tuple[Any, Any]:
        def merge_axes(x: Array, has_axis: bool) -> Array:
            return jax.lax.collapse(x if has_axis else jax.lax.broadcast(x, [size]), 0, 2)

        results = batched(*jax.tree.map(merge_axes, list(arrays), is_mapped))
        results = jax.tree.map(lambda y: y.reshape(size, -1, *y.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    differentiable = jax.custom_jvp(lambda *arrays: batched(*arrays))
    differentiable.defjvp(partial(jax.jvp, partial(function, _call_xla)))
    return differentiable


def _compute_vjp(kernel: Callable[..., Array], heads: Any, lengths: Any) -> tuple[Array, Any]:
    return jax.vjp(partial(kernel, lengths=lengths), *heads)


_attend_for_inference = _make_transformable(lambda kernel, heads, lengths: kernel(*heads, lengths))
_attend_for_training = _make_transformable(lambda *arguments: _compute_vjp(*arguments)[0])
# This repeats the call in `_attend_for_training` to get its residuals, and XLA merges the two.
_compute_gradients = _make_transformable(
    lambda kernel, inputs, dy: _compute_vjp(kernel, *inputs)[1](dy)
)
_RULES = GradientRules(
    forward=lambda *inputs: (_attend_for_training(*inputs), inputs),
    backward=_compute_gradients,
    inference=_attend_for_inference,
)
