import jax
import numpy as np
import pytest

from attnseg import ops
from tests.arrays import (
    assert_values_and_gradients_close,
    compute_relative_error,
    convolve_reference,
    make_normal_array,
    pad_with_nan,
)


@pytest.mark.parametrize("size", [1, 3])
def test_fold_into_kernel_matches_projection_then_convolution(size):
    def convolve_folded(source, matrix, offset, kernel):
        return convolve_reference(*ops.Projection(source, matrix, offset).fold_into_kernel(kernel))

    def project_then_convolve(source, matrix, offset, kernel):
        return convolve_reference(source @ matrix + offset, kernel)

    arguments = (
        make_normal_array(2, 5, 6, 3),
        make_normal_array(3, 7),
        make_normal_array(7),
        make_normal_array(size, size, 7, 4),
    )
    assert_values_and_gradients_close(convolve_folded, project_then_convolve, *arguments)


@pytest.mark.parametrize("size", [1, 3])
def test_resize_and_conv2d_matches_reference_with_and_without_padding(size):
    x = make_normal_array(2, 3, 2, 4)
    kernel = make_normal_array(size, size, 4, 5)
    channel_scale = make_normal_array(5)

    def compute_actual(x, kernel, channel_scale):
        return ops.resize_and_conv2d(x, kernel, (9, 7), channel_scale=channel_scale)

    def compute_expected(x, kernel, channel_scale):
        resized = jax.image.resize(x, (2, 9, 7, 4), "bilinear")
        return convolve_reference(resized, kernel) * channel_scale

    assert_values_and_gradients_close(compute_actual, compute_expected, x, kernel, channel_scale)
    padded, valid_sizes = pad_with_nan(x)
    padded_output = ops.resize_and_conv2d(
        padded, kernel, (16, 16), valid_sizes, np.array([[9, 7]]), channel_scale
    )
    expected = compute_expected(x, kernel, channel_scale)
    assert compute_relative_error(padded_output[:, :9, :7], expected) < 1e-5
