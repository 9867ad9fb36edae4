"""Compares every implementation with its reference. `make test-gpu` runs the CUDA cases too."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnseg import AttnsegError, ops
from attnseg.ops.dispatch import OPERATIONS, prefer_implementations, select_implementation
from attnseg.runtime.devices import PORTABLE, Target, get_target, use_target
from tests.arrays import compute_relative_error, make_normal_array
from tests.cudnn import emulate_cudnn_without_gpu

CPU = Target("cpu")
H100 = Target("cuda", 9.0)
T4 = Target("cuda", 7.5)


class Case(NamedTuple):
    operation: str
    expected_implementation: str
    target: Target
    shapes: tuple  # The shapes of the differentiable operands, which come first.
    constants: tuple = ()  # The remaining operands.
    bfloat16_operand_count: int = 0  # The first operands are bfloat16, and the rest float32.
    is_overridden: bool = False  # Whether it is selected only by `prefer_implementations`.


def make_conv_case(expected, target, shape, size, output_channels, stride=1, dilation=1, **options):
    shapes = (shape, (size, size, shape[-1], output_channels))
    constants = (stride, dilation, make_normal_array(output_channels))
    return Case("conv2d", expected, target, shapes, constants, **options)


def make_attention_case(
    expected, target, lengths, channel_counts, head_count=1, is_masked=False, **options
):
    query_count, key_count = lengths
    key_channels, value_channels = channel_counts
    shapes = (
        (2, query_count, key_channels),
        (2, key_count, key_channels),
        (2, key_count, value_channels),
    )
    index = np.arange(key_count)
    key_mask = np.stack([index % 3 > 0, index > key_count // 2]) if is_masked else None
    return Case("attention", expected, target, shapes, (key_mask, head_count), 3, **options)


def make_loss_case(operation, expected, target, logit_shape, label_shape):
    # The per-pixel cross-entropy is unspecified at the ignore index.
    values = [0, 1, 2] if operation == "cross_entropy" else [0, 1, 2, 255]
    labels = np.random.default_rng(0).choice(np.uint8(values), (2, *label_shape))
    return Case(operation, expected, target, ((2, *logit_shape, 3),), (labels,))


NORM_SHAPES = ((2, 9, 7, 6), (6,), (6,))
CONV_NORM_SHAPES = ((2, 12, 11, 4), (1, 1, 4, 8), (8,), (8,))
RESIZE_CONV_SHAPES = ((2, 3, 4, 8), (3, 3, 8, 4))
VALID_SIZES = np.int32([[9, 7], [4, 5]])
CASES = [
    make_conv_case("pointwise", CPU, (2, 5, 6, 8), 1, 4, stride=2),
    make_conv_case("matmul_gradient", CPU, (2, 9, 8, 3), 5, 16, stride=2),
    make_conv_case("shifted_outputs", CPU, (2, 6, 7, 40), 3, 2, dilation=2),
    make_conv_case("valid_regions", CPU, (2, 6, 7, 8), 3, 8, dilation=4),
    make_conv_case("winograd", CPU, (2, 24, 25, 128), 3, 128),
    make_conv_case("im2col", CPU, (2, 3, 4, 8), 3, 32),
    make_conv_case("float32", CPU, (2, 9, 8, 8), 3, 8, stride=2),
    make_conv_case("matmul", H100, (2, 1, 9, 8), 1, 16),
    make_conv_case("matmul_1x1", H100, (2, 5, 9, 8), 1, 16, is_overridden=True),
    make_conv_case("space_to_batch", H100, (2, 12, 17, 6), 3, 5, dilation=4),
    make_conv_case("space_to_batch", T4, (2, 3, 5, 6), 3, 5, dilation=6),
    make_conv_case("row_major_gradient", H100, (2, 9, 8, 8), 3, 8, stride=2),
    make_conv_case("xla", Target("rocm"), (2, 9, 8, 8), 3, 8, dilation=2),
    make_attention_case("sequential", CPU, (9, 11), (8, 12), head_count=2, is_masked=True),
    make_attention_case("cudnn", H100, (64, 64), (128, 128), head_count=2),
    make_attention_case("cudnn", H100, (33, 47), (128, 128), head_count=2, is_masked=True),
    make_attention_case("cudnn", H100, (35, 35), (12, 300)),
    make_attention_case("cudnn", H100, (36, 38), (16, 4), is_masked=True),
    make_attention_case("cudnn_256", H100, (35, 35), (64, 512), is_overridden=True),
    make_attention_case("xla", H100, (9, 11), (136, 8)),
    make_attention_case("xla", H100, (1, 1), (8, 8)),
    make_attention_case("xla", T4, (9, 11), (8, 8)),
    Case("batch_norm", "one_pass", H100, NORM_SHAPES, (True,), 1),
    Case("batch_norm", "one_pass", H100, NORM_SHAPES, (False,), 1),
    Case("batch_norm", "xla", H100, NORM_SHAPES, (True,)),
    Case("conv2d_batch_norm", "covariance", H100, CONV_NORM_SHAPES, (1, 1, True), 1),
    Case("conv2d_batch_norm", "covariance", H100, CONV_NORM_SHAPES, (2, 1, False), 1),
    Case("conv2d_batch_norm", "xla", H100, CONV_NORM_SHAPES, (4, 1, False), 1),
    Case("conv2d_batch_norm", "xla", CPU, CONV_NORM_SHAPES, (1, 1, True), 1),
    Case("layer_norm", "custom_gradient", H100, NORM_SHAPES),
    Case("layer_norm", "xla", CPU, NORM_SHAPES),
    make_loss_case("cross_entropy", "fused", H100, (5, 7), (33, 50)),
    make_loss_case("cross_entropy", "fused", H100, (1, 2), (4, 1)),
    make_loss_case("cross_entropy", "xla", H100, (5, 7), (5, 7)),
    make_loss_case("dice_statistics", "fused", H100, (5, 7), (33, 50)),
    make_loss_case("dice_statistics", "xla", CPU, (5, 7), (33, 50)),
    Case("resize", "gather", H100, NORM_SHAPES[:1], ((16, 28), None, None)),
    Case("resize", "gather", H100, NORM_SHAPES[:1], ((2, 7), None, None)),
    Case("resize", "xla", H100, NORM_SHAPES[:1], ((16, 29), None, None)),
    Case("resize", "xla", H100, NORM_SHAPES[:1], ((16, 28), VALID_SIZES, None)),
    Case("adaptive_avg_pool", "reduction", H100, NORM_SHAPES[:1], (1, VALID_SIZES)),
    Case("adaptive_avg_pool", "xla", H100, NORM_SHAPES[:1], (3, VALID_SIZES)),
    Case(
        "resize_and_conv2d", "convolve_first", CPU, RESIZE_CONV_SHAPES, ((6, 8), None, None, None)
    ),
    Case(
        "resize_and_conv2d",
        "convolve_first",
        H100,
        RESIZE_CONV_SHAPES,
        ((12, 16), None, None, None),
    ),
    Case("resize_and_conv2d", "xla", H100, RESIZE_CONV_SHAPES, ((6, 8), None, None, None)),
    Case("materialize_array", "scatter", CPU, NORM_SHAPES[:1]),
    Case("materialize_array", "xla", H100, NORM_SHAPES[:1]),
]


def make_operands(case, bfloat16_operand_count, seed=0):
    """Make operands that are exact in bfloat16, with a nonzero mean to test normalization."""
    arrays = [
        jnp.asarray(0.1 + make_normal_array(*shape, seed=10 * seed + index) / 3, jnp.bfloat16)
        for index, shape in enumerate(case.shapes)
    ]
    return [
        x if i < bfloat16_operand_count else x.astype(jnp.float32) for i, x in enumerate(arrays)
    ]


def convert_numpy_to_jax(x):
    return jnp.asarray(x) if isinstance(x, np.ndarray) else x


def apply_transformations(function, operands, tangents):
    """Return the outputs, gradients, forward derivatives and gradients under `vmap`."""

    def compute_with_gradients(*operands):
        outputs, pull_back = jax.vjp(function, *operands)
        cotangents = jax.tree.map(
            lambda y: jnp.asarray(make_normal_array(*y.shape, seed=99), y.dtype), outputs
        )
        return outputs, pull_back(cotangents)

    mapped = jax.vmap(lambda x: compute_with_gradients(x, *operands[1:]))
    stacked = jnp.stack([operands[0], tangents[0]])
    results = (
        function(*operands),
        compute_with_gradients(*operands),
        jax.jvp(function, operands, tangents),
        mapped(stacked),
    )
    return jax.tree.leaves(results)


@pytest.mark.parametrize(
    "case",
    CASES,
    ids=lambda case: f"{case.operation}-{case.expected_implementation}-{case.target.platform}",
)
def test_selected_implementation_matches_reference(case):
    case = case._replace(constants=jax.tree.map(convert_numpy_to_jax, case.constants))
    overrides = {case.operation: case.expected_implementation} if case.is_overridden else {}
    with use_target(case.target), prefer_implementations(overrides):
        operands = make_operands(case, case.bfloat16_operand_count)
        selected = select_implementation(case.operation, *operands, *case.constants)
    assert selected.name == case.expected_implementation
    if selected.name == "xla":
        return  # It is the reference, which the other tests in this directory check.

    def compute_results(implementation, target, bfloat16_operand_count):
        def transform_implementation(*inputs):
            return apply_transformations(
                lambda *operands: implementation.function(*operands, *case.constants), *inputs
            )

        inputs = (make_operands(case, bfloat16_operand_count, seed) for seed in (0, 1))
        with emulate_cudnn_without_gpu(), use_target(target):
            return jax.jit(transform_implementation)(*inputs)

    needs_bfloat16 = selected.name.startswith("cudnn") and get_target().supports_bfloat16
    with jax.default_matmul_precision("highest"):
        expected = compute_results(OPERATIONS[case.operation][-1], PORTABLE, 0)
        actual = compute_results(
            selected, case.target, case.bfloat16_operand_count * needs_bfloat16
        )
    errors = [compute_relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert max(errors) < (0.03 if needs_bfloat16 else 2e-5)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_portable_reference_binds_no_custom_primitive(operation):
    case = next(case for case in CASES if case.operation == operation)
    constants = jax.tree.map(convert_numpy_to_jax, case.constants)
    reference = OPERATIONS[operation][-1].function

    def compute_vjp(*operands):
        outputs, pull_back = jax.vjp(lambda *x: reference(*x, *constants), *operands)
        return pull_back(outputs)

    operands = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in case.shapes]
    with use_target(PORTABLE):
        jaxpr_text = str(jax.make_jaxpr(compute_vjp)(*operands))
    assert "bilinear[" not in jaxpr_text
    assert "linear_map[" not in jaxpr_text


def test_every_implementation_has_a_case():
    registered = {(name, entry.name) for name, entries in OPERATIONS.items() for entry in entries}
    assert {(case.operation, case.expected_implementation) for case in CASES} == registered


@pytest.mark.parametrize("mean", [0.0, 4.0])
@pytest.mark.parametrize("size", [1, 3], ids=["covariance-cuda", "one_pass-cuda"])
def test_bfloat16_batch_norm_error_is_comparable_to_reference(size, mean):
    x = jnp.asarray(mean + np.maximum(make_normal_array(4, 24, 24, 16), 0), jnp.bfloat16)
    weights = (
        make_normal_array(size, size, 16, 64) / 4,
        1 + make_normal_array(64) / 4,
        make_normal_array(64, seed=1),
    )
    cotangent = 0.2 + make_normal_array(4, 24, 24, 64)

    def compute_results(target, dtype):
        def convolve_and_normalize(x, *weights):
            return ops.conv2d_batch_norm(x, *weights)[0].astype(jnp.float32)

        with use_target(target):
            y, pull_back = jax.vjp(convolve_and_normalize, x.astype(dtype), *weights)
            return y, *pull_back(cotangent)

    with jax.default_matmul_precision("highest"):
        expected = compute_results(PORTABLE, jnp.float32)

    def compute_errors(target):
        results = compute_results(target, jnp.bfloat16)
        return np.array(list(map(compute_relative_error, results, expected)))

    errors = compute_errors(H100)
    reference_errors = compute_errors(PORTABLE)
    assert (errors < np.maximum(3 * reference_errors, 0.01)).all(), (errors, reference_errors)


def test_jit_cache_key_includes_target_and_overrides():
    gradient = jax.jit(jax.grad(lambda x, kernel: ops.conv2d(x, kernel, dilation=2).sum()))

    def traces_dilated_convolution():
        traced = gradient.trace(make_normal_array(1, 16, 16, 8), make_normal_array(3, 3, 8, 8))
        return "rhs_dilation=(2, 2)" in str(traced.jaxpr)

    with use_target(H100):
        assert not traces_dilated_convolution()
        with prefer_implementations({"conv2d": "xla"}):
            assert traces_dilated_convolution()
        assert not traces_dilated_convolution()
    with use_target(PORTABLE):
        assert traces_dilated_convolution()


def test_prefer_implementations_rejects_unknown_name():
    with pytest.raises(AttnsegError, match="of conv2d is 'fft'; choose one of: pointwise"):
        prefer_implementations({"conv2d": "fft"})
