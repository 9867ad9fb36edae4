import jax.numpy as jnp

from attnseg import ops
from tests.arrays import (
    assert_values_and_gradients_close,
    compute_relative_error,
    make_normal_array,
)


def test_batch_norm_matches_reference():
    def normalize_reference(x, scale, bias):
        return (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + 1e-5) * scale + bias

    arguments = (3 + make_normal_array(2, 9, 9, 6), *make_normal_array(2, 6))
    assert_values_and_gradients_close(
        lambda *x: ops.batch_norm(*x)[0], normalize_reference, *arguments
    )


def test_batch_norm_variance_is_accurate_with_large_mean():
    x = 100 + make_normal_array(4, 8, 8, 3) / 10
    _, _, variance = ops.batch_norm(x, jnp.ones(3), jnp.zeros(3))
    assert compute_relative_error(variance, x.astype(float).var((0, 1, 2))) < 1e-3


def test_fold_batch_norm_matches_batch_norm():
    x = make_normal_array(2, 9, 9, 4)
    kernel = make_normal_array(3, 3, 4, 6)
    scale, bias = jnp.asarray(make_normal_array(2, 6))
    expected, mean, variance = ops.batch_norm(ops.conv2d(x, kernel), scale, bias)
    channel_scale, offset = ops.fold_batch_norm(scale, bias, mean, variance)
    actual = ops.conv2d(x, kernel, channel_scale=channel_scale) + offset
    assert compute_relative_error(actual, expected) < 1e-5
