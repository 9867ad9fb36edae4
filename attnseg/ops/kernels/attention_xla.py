"""Memory-efficient attention in XLA: an online softmax over blocks of the score matrix.

Derivatives recompute the scores, as in FlashAttention (Dao et al., 2022).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnseg.ops.kernels.matmul_cpu import matmul, matmul_transposed

Matrix = Float[Array, "_positions _channels"]


class BlockSizes(NamedTuple):
    """The dimensions of the blocks of scores that are in memory at one time.

    Attributes:
        queries: the number of queries in a block of the forward pass.
        keys: the number of keys in a block of the forward pass.
        derivative_queries: the number of queries in a block of the derivative, which has all keys.
    """

    queries: int
    keys: int
    derivative_queries: int


_SEQUENTIAL_BLOCK_SIZES = BlockSizes(2048, 512, 512)  # These fit in a CPU's cache.
_PARALLEL_BLOCK_SIZES = BlockSizes(4096, 4096, 1024)  # These saturate a GPU.
_MASKED_SCORE = -(2.0**41)  # Finite, because a fully masked block of `-inf` would give NaN.


def attend(
    q: Array, k: Array, v: Array, key_mask: Array | None, head_count: int, sequential: bool = False
) -> Array:
    """Compute multi-head attention with the heads moved into the batch.

    Args:
        q: `[N, queries, head_count * depth]`.
        k: `[N, keys, head_count * depth]`.
        v: `[N, keys, head_count * channels]`.
        key_mask: `[N, keys]`, True for the keys to attend to, or None for all.
        head_count: the number of attention heads.
        sequential: whether to process one head of one image at a time.

    Returns:
        `[N, queries, head_count * channels]`.
    """
    batch_size, query_count, _ = q.shape
    heads = (x.reshape(*x.shape[:2], head_count, -1).swapaxes(1, 2) for x in (q, k, v))
    key_mask = None if key_mask is None else key_mask.repeat(head_count, 0)
    y = attend_single_head(*(jax.lax.collapse(x, 0, 2) for x in heads), key_mask, sequential)
    y = y.reshape(batch_size, head_count, query_count, -1).swapaxes(1, 2)
    return y.reshape(batch_size, query_count, -1)


@partial(jax.jit, static_argnames="sequential")
def attend_single_head(
    q: Array, k: Array, v: Array, key_mask: Array | None, sequential: bool
) -> Array:
    """Compute single-head attention for a batch, in at least float32.

    Args:
        q: `[N, queries, depth]`.
        k: `[N, keys, depth]`.
        v: `[N, keys, channels]`.
        key_mask: `[N, keys]`, True for the keys to attend to, or None for all.
        sequential: whether to loop over the batch instead of vectorizing over it.

    Returns:
        `[N, queries, channels]`, in the dtype of `v`.
    """
    if key_mask is not None:  # An extra channel adds the mask to the scores.
        q = jnp.concatenate([q, jnp.ones_like(q[..., :1])], -1)
        k = jnp.where(key_mask[..., None], k, 0)
        score_offsets = jnp.where(key_mask, 0, _MASKED_SCORE).astype(k.dtype)
        k = jnp.concatenate([k, score_offsets[..., None]], -1)
        v = jnp.where(key_mask[..., None], v, 0)
    inputs = [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in (q, k, v)]
    if sequential:
        y = jax.lax.map(lambda qkv: attend_blockwise(*qkv, _SEQUENTIAL_BLOCK_SIZES), inputs)
    else:
        y = jax.vmap(lambda qkv: attend_blockwise(*qkv, _PARALLEL_BLOCK_SIZES))(inputs)
    return y.astype(v.dtype)


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def attend_blockwise(q: Matrix, k: Matrix, v: Matrix, block_sizes: BlockSizes) -> Matrix:
    """Compute `softmax(q k^T) v` for one sequence, one block of scores at a time.

    Args:
        q: `[queries, depth]`.
        k: `[keys, depth]`.
        v: `[keys, channels]`.
        block_sizes: the maximum dimensions of a block.

    Returns:
        `[queries, channels]`.
    """
    return _attend_with_logsumexp(q, k, v, block_sizes)[0]


def _attend_with_logsumexp(
    q: Matrix, k: Matrix, v: Matrix, block_sizes: BlockSizes
) -> tuple[Matrix, Matrix]:
    """Return the attention output, and the logarithm of each query's softmax denominator."""
    first_size = (len(k) - 1) % block_sizes.keys + 1  # Only the first key block may be shorter.
    key_blocks, value_blocks = (
        x[first_size:].reshape(-1, block_sizes.keys, x.shape[-1]) for x in (k, v)
    )

    def attend_query_block(q: Matrix) -> tuple[Matrix, Matrix]:
        def accumulate_key_block(carry: Any, block: Any) -> tuple[Any, None]:
            """Update the softmax's sums, which are scaled by `exp(-max_score)`."""
            previous_max, denominator, numerator = carry
            keys, values = block
            scores = q @ keys.T
            max_score = jnp.maximum(previous_max, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - max_score)
            correction = jnp.exp(previous_max - max_score)
            denominator = correction * denominator + weights.sum(-1, keepdims=True)
            return (max_score, denominator, correction * numerator + weights @ values), None

        carry, _ = accumulate_key_block((-jnp.inf, 0, 0), (k[:first_size], v[:first_size]))
        carry, _ = jax.lax.scan(accumulate_key_block, carry, (key_blocks, value_blocks))
        max_score, denominator, numerator = carry
        return numerator / denominator, max_score + jnp.log(denominator)

    return _map_row_blocks(attend_query_block, block_sizes.queries, q)


@attend_blockwise.defjvp
def _differentiate_blockwise(
    block_sizes: BlockSizes, primals: Any, tangents: Any
) -> tuple[Matrix, Matrix]:
    """Compute the JVP. With the saved logsumexp, the scores need no normalization pass."""
    q, k, v = primals
    dq, dk, dv = tangents
    y, logsumexp = _attend_with_logsumexp(q, k, v, block_sizes)
    # With these transposed in advance, the backward pass never transposes a block of scores.
    k_transposed = k.T
    dk_transposed = dk.T
    dv_transposed = dv.T

    @jax.checkpoint
    def compute_tangent(q: Matrix, dq: Matrix, y: Matrix, logsumexp: Matrix) -> Matrix:
        weights = jnp.exp(q @ k_transposed - logsumexp)
        weighted_dscores = weights * (dq @ k_transposed + matmul(q, dk_transposed))
        score_term = weighted_dscores @ v - weighted_dscores.sum(-1, keepdims=True) * y
        return score_term + matmul_transposed(weights, dv_transposed)

    return y, _map_row_blocks(compute_tangent, block_sizes.derivative_queries, q, dq, y, logsumexp)


def _map_row_blocks(function: Callable[..., Any], max_block_size: int, *arrays: Matrix) -> Any:
    """Apply `function` in a loop to equal blocks of rows, and concatenate the results."""
    row_count = len(arrays[0])
    block_count = -(-row_count // max_block_size)

    def split_rows(x: Matrix) -> Array:
        x = jnp.pad(x, ((0, -row_count % block_count), (0, 0)), "edge")
        return x.reshape(block_count, -1, x.shape[-1])

    results = jax.lax.map(lambda blocks: function(*blocks), [split_rows(x) for x in arrays])
    return jax.tree.map(lambda y: y.reshape(-1, y.shape[-1])[:row_count], results)
