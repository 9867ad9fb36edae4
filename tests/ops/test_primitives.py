import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp

import attnseg
from attnseg import ops
from attnseg.ops.kernels import conv_winograd
from attnseg.ops.kernels.conv_winograd import Tiling
from tests.arrays import (
    assert_values_and_gradients_close,
    compute_relative_error,
    convolve_reference,
    make_normal_array,
)

# JAX may change these in any release.
JAX_INTERNALS = re.compile(
    r"\b(find_top_trace|eval_context|manual_axis_type|jax\.(interpreters|_src))\b"
    r"|from jax import .*\b(interpreters|_src)\b"
)
MODULES_WITH_JAX_INTERNALS = {
    "ops/primitives.py",
    "runtime/cross_compilation.py",
    "runtime/devices.py",
}


def test_jax_internals_are_confined_to_listed_modules():
    package_directory = Path(attnseg.__file__).parent
    modules = {
        path.relative_to(package_directory).as_posix()
        for path in package_directory.rglob("*.py")
        if JAX_INTERNALS.search(path.read_text())
    }
    modules -= {name for name in modules if name.startswith("convert/onnx_")}  # They read jaxprs.
    assert modules == MODULES_WITH_JAX_INTERNALS


def test_bilinear_map_supports_second_derivatives_under_vmap():
    inputs = make_normal_array(2, 1, 5, 6, 3)
    kernel = make_normal_array(3, 3, 3, 2)

    def compute_hessian_vector_products(convolve):
        compute_gradients = jax.grad(lambda x, kernel: jnp.sin(convolve(x, kernel)).sum(), (0, 1))

        def differentiate_in_both_modes(x):
            _, tangents = jax.jvp(compute_gradients, (x, kernel), (x, kernel))
            _, pull_back = jax.vjp(compute_gradients, x, kernel)
            return *tangents, *pull_back((x, kernel))

        return jax.jit(jax.vmap(differentiate_in_both_modes))(inputs)

    convolve_winograd = partial(conv_winograd.convolve, tiling=Tiling((2, 2), 1))
    actual_products = compute_hessian_vector_products(convolve_winograd)
    expected_products = compute_hessian_vector_products(convolve_reference)
    for actual, expected in zip(actual_products, expected_products, strict=True):
        assert compute_relative_error(actual, expected) < 2e-5


def test_bilinear_map_gradients_are_correct_under_shard_map():
    def apply_network(x, first_kernel, second_kernel):
        y = conv_winograd.convolve(ops.conv2d(x, first_kernel), second_kernel, Tiling((2, 2), 1))
        return ops.resize(y, (9, 9))

    apply_sharded = jax.shard_map(
        apply_network,
        mesh=jax.sharding.Mesh(jax.devices(), ("data",)),
        in_specs=(jax.P("data"), jax.P(), jax.P()),
        out_specs=jax.P("data"),
    )
    arguments = (
        make_normal_array(2, 5, 6, 3),
        make_normal_array(3, 3, 3, 4),
        make_normal_array(3, 3, 4, 2),
    )
    assert_values_and_gradients_close(apply_sharded, apply_network, *arguments)
