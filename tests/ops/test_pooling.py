import flax.linen as nn
import numpy as np
import pytest

from attnseg import ops
from tests import equations
from tests.arrays import (
    assert_values_and_gradients_close,
    compute_relative_error,
    make_normal_array,
    pad_with_nan,
)


@pytest.mark.parametrize("shape", [(8, 8), (9, 7), (1, 2)])
def test_max_pool_matches_flax(shape):
    def pool_with_flax(x):
        return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))

    assert_values_and_gradients_close(ops.max_pool, pool_with_flax, make_normal_array(2, *shape, 3))


@pytest.mark.parametrize("shape", [(13, 17), (4, 4)])
@pytest.mark.parametrize(
    ("pool", "reduce"), [(ops.adaptive_avg_pool, np.mean), (ops.adaptive_max_pool, np.max)]
)
def test_adaptive_pooling_matches_reference_with_and_without_padding(shape, pool, reduce):
    x = make_normal_array(1, *shape, 3)
    expected = equations.adaptive_pool(x[0], 6, reduce)[None]
    padded, valid_sizes = pad_with_nan(x)
    assert compute_relative_error(pool(x, 6), expected) < 1e-6
    assert compute_relative_error(pool(padded, 6, valid_sizes), expected) < 1e-6


@pytest.mark.parametrize("shape", [(13, 17), (4, 4)])
def test_adaptive_pooling_matches_pytorch(shape):
    torch = pytest.importorskip("torch")
    x = make_normal_array(1, *shape, 3)
    x_nchw = torch.tensor(x).movedim(3, 1)
    expected_mean = torch.nn.functional.adaptive_avg_pool2d(x_nchw, 6).movedim(1, 3)
    expected_max = torch.nn.functional.adaptive_max_pool2d(x_nchw, 6).movedim(1, 3)
    assert compute_relative_error(ops.adaptive_avg_pool(x, 6), expected_mean) < 1e-6
    assert compute_relative_error(ops.adaptive_max_pool(x, 6), expected_max) == 0


@pytest.mark.parametrize("shape", [(6, 8), (5, 7)])
def test_max_pool_2x2_unpool_and_repeat_2x2_match_pytorch(shape):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    x = make_normal_array(2, *shape, 3).round()  # Rounding creates many ties.
    torch_pooled, indices = functional.max_pool2d(
        torch.tensor(x).movedim(3, 1), 2, ceil_mode=True, return_indices=True
    )
    pooled = ops.max_pool_2x2(x)
    np.testing.assert_array_equal(pooled, torch_pooled.movedim(1, 3))
    # Adding 9 distinguishes every pooled value from the zeros that unpooling inserts.
    unpooled = functional.max_unpool2d(torch_pooled + 9, indices, 2, output_size=shape)
    np.testing.assert_array_equal(ops.unpool(pooled + 9, x), unpooled.movedim(1, 3))
    repeated = functional.interpolate(torch_pooled, scale_factor=2)[..., : shape[0], : shape[1]]
    np.testing.assert_array_equal(ops.repeat_2x2(pooled, shape), repeated.movedim(1, 3))
