from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnseg import ops
from attnseg.ops.kernels.attention_xla import BlockSizes, attend_blockwise
from attnseg.runtime.devices import Target, use_target
from tests.arrays import (
    assert_values_and_gradients_close,
    compute_relative_error,
    make_normal_array,
)
from tests.cudnn import (
    TRANSFORMATIONS,
    assert_attention_transforms_correctly,
    emulate_cudnn_without_gpu,
)


def attend_reference(q, k, v):
    return jax.nn.softmax(q @ k.swapaxes(-1, -2)) @ v


@pytest.mark.parametrize("sizes", [(7, 5, 9), (16, 37, 16), (100, 100, 100)])
def test_attend_blockwise_matches_reference(sizes):
    q = make_normal_array(48, 8)
    k = make_normal_array(37, 8)
    v = make_normal_array(37, 20)
    assert_values_and_gradients_close(
        lambda *qkv: attend_blockwise(*qkv, BlockSizes(*sizes)), attend_reference, q, k, v
    )


def test_attend_jvp_matches_reference():
    shapes = [(2, 30, 8), (2, 37, 8), (2, 37, 20)]
    primals = [make_normal_array(*shape) for shape in shapes]
    tangents = [make_normal_array(*shape, seed=1) for shape in shapes]
    _, actual = jax.jvp(ops.attend, primals, tangents)
    _, expected = jax.jvp(attend_reference, primals, tangents)
    assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_cudnn_wrapper_supports_transformation(name):
    with emulate_cudnn_without_gpu(), use_target(Target("cuda", 9.0)):
        assert_attention_transforms_correctly(name, jnp.bfloat16, tolerance=0.05)


def test_attend_multi_head_matches_dot_product_attention():
    def attend_with_jax(q, k, v):
        heads = (x.reshape(2, -1, 3, 8) for x in (q, k, v))
        return jax.nn.dot_product_attention(*heads, scale=1.0).reshape(q.shape)

    q = make_normal_array(2, 30, 24)
    k = make_normal_array(2, 37, 24)
    v = make_normal_array(2, 37, 24, seed=1)
    assert_values_and_gradients_close(
        partial(ops.attend_multi_head, head_count=3), attend_with_jax, q, k, v
    )


def test_attend_ignores_masked_keys_despite_large_scores_and_nans():
    q = 100 * make_normal_array(1, 30, 8)
    k = make_normal_array(1, 1100, 8)
    v = make_normal_array(1, 1100, 20)
    key_mask = (np.arange(1100) % 3 > 0) & (np.arange(1100) > 600)  # Entire blocks are masked too.
    expected = attend_reference(q, k[:, key_mask], v[:, key_mask])
    k[:, ~key_mask] = np.nan
    v[:, ~key_mask] = np.nan
    assert compute_relative_error(ops.attend(q, k, v, visible=key_mask[None]), expected) < 1e-4


def test_attend_gradient_does_not_materialize_score_matrix():
    x = jax.ShapeDtypeStruct((1, 16_384, 64), jnp.float32)
    compute_gradients = jax.jit(jax.grad(lambda *qkv: ops.attend(*qkv).sum(), (0, 1, 2)))
    analysis = compute_gradients.lower(x, x, x).compile().memory_analysis()
    score_matrix_bytes = 4 * 16_384**2
    assert analysis.temp_size_in_bytes < score_matrix_bytes / 8
