from functools import partial

import jax
import jax.numpy as jnp
import pytest

from attnseg import ops
from attnseg.ops import dispatch
from attnseg.ops.kernels import conv_cpu, conv_winograd
from attnseg.ops.kernels.conv_winograd import Tiling, select_tiling
from attnseg.runtime.devices import PORTABLE, Target, use_target
from tests.arrays import (
    assert_values_and_gradients_close,
    compute_relative_error,
    convolve_reference,
    make_normal_array,
)


def assert_matches_reference(convolve, x_shape, kernel_shape, **options):
    assert_values_and_gradients_close(
        partial(convolve, **options),
        partial(convolve_reference, **options),
        make_normal_array(*x_shape),
        make_normal_array(*kernel_shape),
    )


@pytest.mark.parametrize(
    ("x_shape", "size", "output_channels", "stride", "dilation", "expected"),
    [
        ((2, 64, 64, 1024), 1, 256, 1, 1, "pointwise"),  # A ResNet bottleneck.
        ((2, 512, 512, 3), 7, 64, 2, 1, "matmul_gradient"),  # The ResNet stem.
        ((2, 64, 64, 2048), 3, 21, 1, 12, "shifted_outputs"),  # A DeepLabv2 classifier.
        ((2, 32, 32, 2048), 3, 256, 1, 18, "valid_regions"),  # An ASPP branch.
        ((2, 64, 64, 256), 3, 256, 1, 2, "winograd"),
        ((1, 14, 14, 512), 3, 512, 2, 1, "im2col"),
        ((2, 128, 128, 128), 3, 128, 2, 1, "float32"),
    ],
)
def test_conv2d_dispatches_typical_layers_on_cpu(
    monkeypatch, x_shape, size, output_channels, stride, dilation, expected
):
    selected_names = {}
    select_implementation = dispatch.select_implementation

    def record_selection(operation, *operands):
        implementation = select_implementation(operation, *operands)
        selected_names[operation] = implementation.name
        return implementation

    monkeypatch.setattr(dispatch, "select_implementation", record_selection)
    x = jax.ShapeDtypeStruct(x_shape, jnp.float32)
    kernel = jax.ShapeDtypeStruct((size, size, x_shape[-1], output_channels), jnp.float32)
    with use_target(Target("cpu")):  # `__wrapped__` bypasses jit's cache of traces.
        jax.eval_shape(lambda *arrays: ops.conv2d.__wrapped__(*arrays, stride, dilation), x, kernel)
    assert selected_names["conv2d"] == expected


def test_conv2d_compiles_to_winograd_with_fusion_barriers_by_default():
    x = jax.ShapeDtypeStruct((2, 24, 24, 128), jnp.float32)
    kernel = jax.ShapeDtypeStruct((3, 3, 128, 128), jnp.float32)
    with jax.default_device("cpu"):
        hlo_text = ops.conv2d.lower(x, kernel).compile().as_text()
    assert " convolution(" not in hlo_text
    assert "scatter-add" in hlo_text  # From `materialize_array`.


@pytest.mark.parametrize("shape", [(16, 16), (17, 13)])
@pytest.mark.parametrize(
    ("size", "stride", "dilation", "channels"),
    [(1, 1, 1, 8), (1, 2, 1, 8), (3, 1, 2, 8), (3, 2, 1, 8), (5, 2, 1, 3), (3, 1, 1, 256)],
)
def test_conv2d_matches_reference(shape, size, stride, dilation, channels):
    x_shape = (2, *shape, channels)
    kernel_shape = (size, size, channels, 96)
    assert_matches_reference(ops.conv2d, x_shape, kernel_shape, stride=stride, dilation=dilation)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 3)])
def test_conv2d_matches_reference_with_fewer_patches_than_filters(stride, dilation):
    assert_matches_reference(
        ops.conv2d, (2, 5, 4, 12), (3, 3, 12, 48), stride=stride, dilation=dilation
    )


def test_conv2d_matches_reference_for_portable_target():
    with use_target(PORTABLE):
        assert_matches_reference(ops.conv2d, (2, 12, 17, 6), (3, 3, 6, 5), dilation=4)


@pytest.mark.parametrize(("size", "channels"), [(1, 8), (3, 8), (7, 3)])
def test_conv2d_bfloat16_gradients_approximate_float32(size, channels):
    def compute_loss(x, kernel, dtype):
        return jnp.square(ops.conv2d(x.astype(dtype), kernel)).sum(dtype="float32")

    x = make_normal_array(2, 9, 9, channels)
    kernel = make_normal_array(size, size, channels, 32)
    compute_gradients = partial(jax.grad(compute_loss, (0, 1)), x, kernel)
    pairs = zip(compute_gradients("bfloat16"), compute_gradients("float32"), strict=True)
    for actual, expected in pairs:
        assert 0 < compute_relative_error(actual, expected) < 0.02


@pytest.mark.parametrize(
    "convolve", [conv_cpu.convolve_valid_regions, conv_cpu.convolve_shifted_outputs]
)
@pytest.mark.parametrize("dilation", [2, 6, 9])  # 9, 3 and 1 kernel offsets overlap the input.
def test_dilated_cpu_kernels_match_reference(convolve, dilation):
    assert_matches_reference(convolve, (2, 6, 9, 5), (3, 3, 5, 2), stride=1, dilation=dilation)


@pytest.mark.parametrize(
    ("shape", "tile_shape", "dilation", "channels"),
    [
        ((1, 1), (4, 4), 1, 6),
        ((16, 9), (2, 3), 2, 6),
        ((19, 33), (4, 2), 4, 6),
        ((7, 11), (3, 4), 1, 384),  # A large kernel, which is transformed one element at a time.
    ],
)
def test_winograd_matches_reference(shape, tile_shape, dilation, channels):
    assert_values_and_gradients_close(
        partial(conv_winograd.convolve, tiling=Tiling(tile_shape, dilation)),
        partial(convolve_reference, dilation=dilation),
        make_normal_array(2, *shape, channels),
        make_normal_array(3, 3, channels, channels - 1),
    )


@pytest.mark.parametrize(
    ("shape", "dilation", "expected"),
    [
        ((2, 64, 64, 256), 1, Tiling((4, 4), 1)),
        # 20 matmuls over 128 tiles cost less than 30 over 64, with the kernel's transform.
        ((1, 21, 29, 512), 4, Tiling((3, 2), 4)),
        ((1, 24, 64, 512), 4, Tiling((3, 4), 4)),
        ((1, 4, 4, 512), 1, None),
        ((8, 64, 64, 8), 1, None),
    ],
)
def test_select_tiling_minimizes_cost(shape, dilation, expected):
    assert select_tiling(shape, shape[-1], dilation) == expected
