"""Activations, casts and control over XLA's fusion of elementwise operations."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from attnseg.ops.dispatch import Implementation, call_operation, register_operation


@jax.jit
def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Compute the exact GELU with `erf`, which is faster than the `erfc` in `jax.nn.gelu`.

    Args:
        x: an array of any shape.

    Returns:
        The activations, computed in at least float32 and cast to the dtype of `x`.
    """
    x_f32 = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (0.5 * x_f32 * (1 + lax.erf(x_f32 * 0.5**0.5))).astype(x.dtype)


@jax.custom_jvp
def apply_relu(x: Array) -> Array:
    """Compute a ReLU whose derivative reads its output, so `x` need not be materialized.

    Args:
        x: an array of any shape.

    Returns:
        `max(x, 0)`.
    """
    return jax.nn.relu(x)


# The condition is `y != 0` because XLA would simplify `y > 0` to `x > 0`.
apply_relu.defjvps(lambda tangent, y, x: jnp.where(y != 0, tangent, 0))


def cast_like(value: Array, x: Array | np.ndarray) -> Array:
    """Cast `value` to the dtype of `x`, with a gradient that accumulates in float32.

    That gradient is a sum over the broadcast axes. With `astype`, XLA:GPU sums it in bfloat16.

    Args:
        value: an array that broadcasts to the shape of `x`, such as a bias.
        x: the array that `value` will be combined with.

    Returns:
        `value` in the dtype of `x`. For bfloat16, it is also broadcast to the shape of `x`.
    """
    if x.dtype != jnp.bfloat16:
        return value.astype(x.dtype)
    return jnp.broadcast_to(value.astype(jnp.float32), x.shape).astype(x.dtype)


def materialize_array(x: Array) -> Array:
    """Force XLA:CPU to write `x` to memory instead of fusing its producer into each consumer.

    Args:
        x: an array of any shape.

    Returns:
        The values of `x`, behind a fusion barrier if the target is a CPU.
    """
    return call_operation("materialize_array", x)


def _scatter_out_of_bounds(x: Array) -> Array:
    """Block fusion with a no-op scatter: jax 0.10 removes `optimization_barrier` before fusion."""
    axes = tuple(range(x.ndim))
    indices = np.array([x.shape] * 2, np.int32)
    updates = np.array([1, 3], x.dtype)  # Equal or consecutive values would need an extra kernel.
    dimension_numbers = lax.ScatterDimensionNumbers((), axes, axes)
    return lax.scatter_add(x, indices, updates, dimension_numbers, mode="drop")


register_operation(
    "materialize_array",
    Implementation("scatter", _scatter_out_of_bounds, "cpu"),
    reference=lambda x: x,
)
