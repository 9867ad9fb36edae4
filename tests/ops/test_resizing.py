import jax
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

pytestmark = pytest.mark.parametrize(
    ("input_shape", "output_shape"), [((5, 7), (33, 49)), ((33, 49), (8, 13)), ((1, 1), (4, 3))]
)


@pytest.mark.parametrize("channels", [3, 40])
def test_resize_matches_reference_with_and_without_padding(input_shape, output_shape, channels):
    x = make_normal_array(1, *input_shape, channels)
    expected = equations.resize(x[0], output_shape)[None]
    assert compute_relative_error(ops.resize(x, output_shape), expected) < 1e-5
    padded, valid_sizes = pad_with_nan(x)
    padded_output = ops.resize(padded, (64, 64), valid_sizes, np.array([output_shape]))
    height, width = output_shape
    assert compute_relative_error(padded_output[:, :height, :width], expected) < 1e-5


def test_resize_gradient_matches_jax_image_resize(input_shape, output_shape):
    assert_values_and_gradients_close(
        lambda x: ops.resize(x, output_shape),
        lambda x: jax.image.resize(x, (2, *output_shape, 3), "bilinear", antialias=False),
        make_normal_array(2, *input_shape, 3),
    )


def test_resize_matches_pytorch(input_shape, output_shape):
    torch = pytest.importorskip("torch")
    x = make_normal_array(1, *input_shape, 3)
    x_nchw = torch.tensor(x).movedim(3, 1)
    expected = torch.nn.functional.interpolate(x_nchw, output_shape, mode="bilinear").movedim(1, 3)
    assert compute_relative_error(ops.resize(x, output_shape), expected) < 1e-5
