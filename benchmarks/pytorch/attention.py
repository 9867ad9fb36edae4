"""Implementations of attention on `[batch, positions, channels]`, and their autotuning."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.runner import select_fastest

AttentionFunction = Callable[[Tensor, Tensor, Tensor, float], Tensor]

_HEAD_DIMS = (64, 128, 256)
_QUERY_CHUNK_SIZE = 256
_MAX_SCORE_COUNT = 2**29  # The most attention scores that autotuning materializes.
_SAMPLED_QUERY_COUNT = 2048
_AUTOTUNING_SECONDS = 0.2  # Per implementation.


def attend_dense(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Materialize the attention matrix, as the paper's equations do."""
    return torch.softmax(scale * q @ k.mT, -1) @ v


def attend_fused(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Call `scaled_dot_product_attention` with a single head."""
    return F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], scale=scale)[:, 0]


def attend_fused_in_heads(q: Tensor, k: Tensor, v: Tensor, scale: float, head_dim: int) -> Tensor:
    """Split `v` into heads that share a zero-padded `q` and `k`.

    FlashAttention kernels require the same head dimension for all three.
    """
    v = v.unflatten(2, (-1, head_dim)).transpose(1, 2)
    q, k = (F.pad(x, (0, head_dim - x.shape[-1]))[:, None] for x in (q, k))
    q, k = (x.expand(-1, v.shape[1], -1, -1) for x in (q, k))
    return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(2)


def attend_chunked(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Apply dense attention to one chunk of queries at a time."""
    chunks = q.split(_QUERY_CHUNK_SIZE, 1)
    return torch.cat([attend_dense(chunk, k, v, scale) for chunk in chunks], 1).contiguous()


@torch.library.custom_op("baseline::attend_chunked", mutates_args=())
def _attend_chunked_as_custom_op(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Hide the loop from `torch.compile`, which would unroll it. This op has no gradient."""
    return attend_chunked(q, k, v, scale)


_attend_chunked_as_custom_op.register_fake(
    lambda q, k, v, scale: v.new_empty(*q.shape[:2], v.shape[2])
)

IMPLEMENTATIONS: dict[str, AttentionFunction] = {
    "dense": attend_dense,
    "fused": attend_fused,
    "chunked": _attend_chunked_as_custom_op,
    **{f"fused_{dim}": partial(attend_fused_in_heads, head_dim=dim) for dim in _HEAD_DIMS},
}


def select_fastest_implementation(k: Tensor, v: Tensor, is_training: bool) -> str:
    """Return the key of the fastest of `IMPLEMENTATIONS` for inputs shaped like `k` and `v`."""
    names = [f"fused_{dim}" for dim in _HEAD_DIMS if k.shape[-1] <= dim and v.shape[-1] % dim == 0]
    scores_fit_in_memory = len(k) * k.shape[1] ** 2 <= _MAX_SCORE_COUNT
    # On a CPU, `attend_fused` also materializes the attention matrix.
    can_use_fused = scores_fit_in_memory or k.is_cuda
    if scores_fit_in_memory:
        names.append("dense")
    if can_use_fused:
        names.append("fused")
    if not is_training:
        names.append("chunked")
    k, v = (torch.randn_like(x, requires_grad=is_training) for x in (k, v))
    # "dense" and "fused" must be timed with all queries. For the other implementations, the time
    # is proportional to the number of queries, so a sample is sufficient.
    query_count = None if can_use_fused else _SAMPLED_QUERY_COUNT

    def run_implementation(name: str) -> float:
        total = IMPLEMENTATIONS[name](k[:, :query_count], k, v, 0.1).sum()
        return (torch.autograd.grad(total, (k, v))[0].sum() if is_training else total).item()

    return select_fastest(
        names, lambda name: partial(run_implementation, name), _AUTOTUNING_SECONDS
    )
