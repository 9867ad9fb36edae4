"""Assertions for cuDNN attention, and a CPU emulation with the same restrictions."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from attnseg import ops
from attnseg.runtime.devices import get_target
from tests.arrays import compute_relative_error, make_normal_array

_attend_with_xla = partial(jax.nn.dot_product_attention, scale=1.0, implementation="xla")


def _sum_squares(function):
    return lambda *x: jnp.square(function(*x).astype(jnp.float32)).sum()


def _differentiate(function):
    return jax.grad(_sum_squares(function), (0, 1, 2))


def _shard_batch(function):
    mesh = jax.sharding.get_abstract_mesh()
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))


def _scan_over_queries(function):
    return lambda q, k, v: jax.lax.map(lambda x: function(x, k, v), jnp.stack([q, -q]))


def _map_over_queries(function):
    return lambda q, k, v: jax.vmap(function, (0, None, None))(jnp.stack([q, -q]), k, v)


def _push_forward(function):
    return lambda *x: jax.jvp(function, x, tuple(array[::-1] for array in x))[1]


# Each maps an attention function of (q, k, v) to a transformed function of the same arguments.
TRANSFORMATIONS = {
    "jvp": _push_forward,
    "vmap over queries": _map_over_queries,
    "grad of vmap": lambda f: _differentiate(_map_over_queries(f)),
    "jacrev": lambda f: jax.jacrev(lambda *x: f(*x)[0, 0, :3], (0, 1, 2)),
    "jvp of grad": lambda f: _push_forward(_differentiate(f)),
    "grad of grad": lambda f: _differentiate(lambda *x: _differentiate(f)(*x)[0]),
    "grad of scan": lambda f: _differentiate(_scan_over_queries(f)),
    "grad of checkpoint": lambda f: _differentiate(jax.checkpoint(f)),
    "grad of shard_map": lambda f: _differentiate(_shard_batch(f)),
}


def attend_with_mask(q, k, v, attend=ops.attend):
    return attend(q, k, v, jnp.broadcast_to(np.arange(k.shape[1]) % 4 > 0, k.shape[:2]))


def assert_attention_transforms_correctly(name, dtype, tolerance):
    def attend_reference(q, k, v, key_mask):
        return jax.nn.softmax(q @ k.mT, where=key_mask[:, None]) @ v

    shapes = [(2, 33, 16), (2, 37, 16), (2, 37, 24)]
    inputs = [jnp.asarray(make_normal_array(*shape, seed=1) / 2, dtype) for shape in shapes]
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("batch",))):
        actual = jax.jit(TRANSFORMATIONS[name](attend_with_mask))(*inputs)
        reference = TRANSFORMATIONS[name](partial(attend_with_mask, attend=attend_reference))
        expected = jax.jit(reference)(*(x.astype(jnp.float32) for x in inputs))
    errors = jax.tree.leaves(jax.tree.map(compute_relative_error, actual, expected))
    assert max(errors) < tolerance


def emulate_cudnn_without_gpu():
    """Mock cuDNN unless the device supports it. Call this before `use_target` hides the device."""
    if get_target().supports_bfloat16:
        return nullcontext()
    return mock.patch("jax.nn.dot_product_attention", _emulate_cudnn)


def _emulate_cudnn(
    q, k, v, *, scale, implementation, query_seq_lengths=None, key_value_seq_lengths=None
):
    assert (scale, implementation) == (1.0, "cudnn")
    assert q.shape[1] % 2 == k.shape[1] % 2 == q.shape[3] % 8 == 0
    assert k.shape == v.shape and q.shape[3] <= 256
    if key_value_seq_lengths is None:
        key_value_seq_lengths = jnp.full(len(k), k.shape[1], jnp.int32)
    return _attend_with_vjp_only(q, k, v, key_value_seq_lengths)


@jax.custom_vjp
def _attend_with_vjp_only(q, k, v, key_lengths):
    inputs = (x.astype(jnp.float32) for x in (q, k, v))
    return _attend_with_xla(*inputs, key_value_seq_lengths=key_lengths).astype(v.dtype)


def _attend_with_residuals(q, k, v, key_lengths):
    return jax.vjp(lambda *x: _attend_with_vjp_only.fun(*x, key_lengths), q, k, v)


_attend_with_vjp_only.defvjp(_attend_with_residuals, lambda pull_back, dy: (*pull_back(dy), None))
