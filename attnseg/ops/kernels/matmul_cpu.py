"""Matrix products whose gradients use the operand layouts that are fastest on XLA:CPU."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from attnseg.ops.elementwise import materialize_array
from attnseg.ops.primitives import BilinearRules, apply_bilinear_map


def matmul(a: Float[Array, "m k"], b: Float[Array, "k n"]) -> Float[Array, "m n"]:
    """Compute `a @ b`, with a row-major gradient for `b`.

    Autodiff would compute that gradient transposed, which slows its consumers.

    Args:
        a: `[m, k]`.
        b: `[k, n]`.

    Returns:
        `[m, n]`, in the dtype of `a`.
    """
    return apply_bilinear_map(_MATMUL_RULES, a, b)


def matmul_transposed(a: Float[Array, "m k"], b: Float[Array, "n k"]) -> Float[Array, "m n"]:
    """Compute `a @ b.T`, with gradients that never transpose `a`. Use it if `k` is far above `n`.

    Args:
        a: `[m, k]`.
        b: `[n, k]`.

    Returns:
        `[m, n]`, in the dtype of `a`.
    """
    return apply_bilinear_map(_MATMUL_TRANSPOSED_RULES, a, b)


def _multiply_matrices(a: Array, b: Array) -> Array:
    """Accumulate in at least float32, which XLA:CPU's fast bfloat16 kernel requires."""
    accumulator_dtype = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.matmul(a, b, preferred_element_type=accumulator_dtype).astype(a.dtype)


_MATMUL_RULES = BilinearRules(
    _multiply_matrices,
    lambda b, dy: _multiply_matrices(dy, b.T),
    lambda a, dy: _multiply_matrices(a.T, dy),
)
_MATMUL_TRANSPOSED_RULES = BilinearRules(
    lambda a, b: _multiply_matrices(a, b.T),
    lambda b, dy: _multiply_matrices(dy, b),
    # In jax 0.10, a matmul is slow if a transpose is fused into its left operand.
    lambda a, dy: _multiply_matrices(materialize_array(dy.T), a),
)
