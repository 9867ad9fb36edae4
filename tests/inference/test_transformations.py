"""The functional API under JAX transformations, meshes and exports, and inside other modules."""

import os
import subprocess
import sys
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attnseg
from attnseg.constants import MEAN_RGB, STD_RGB
from tests.arrays import compute_relative_error, make_normal_array, make_pixels
from tests.inference.networks import make_network

IMAGES = np.float32(make_pixels(2, 24, 32))

MESH_SCRIPT = """
import jax, numpy as np, attnseg
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from attnseg.runtime.devices import Target, use_target
from tests.arrays import compute_relative_error, make_pixels
from tests.inference.networks import make_network
from tests.tiny import add_tiny_backbones

add_tiny_backbones()
model, variables = make_network("danet")
host_images = np.float32(make_pixels(2, 24, 32))
labels = np.repeat(np.uint8(host_images[..., 0] % 3), 2, 1)

def compute_logits_and_gradient(variables, images):
    gradient = jax.grad(lambda x: attnseg.apply(model, variables, x)[..., 0].sum())(images)
    return attnseg.apply(model, variables, images), gradient

def compute_loss(logits, labels):
    return attnseg.cross_entropy(logits, labels) + attnseg.dice_loss(logits, labels)

expected = jax.jit(compute_logits_and_gradient)(variables, host_images)
expected_loss_gradient = jax.jit(jax.grad(compute_loss))(host_images / 99, labels)
for axis_type in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    images = jax.device_put(host_images, NamedSharding(mesh, P("data")))
    results = [[attnseg.apply(model, variables, images)]]
    with jax.set_mesh(mesh):
        results.append(jax.jit(compute_logits_and_gradient)(variables, images))
        attnseg.features(model, variables, images, ["stage1"])
        attnseg.apply_training(model, variables, images, jax.random.key(0))
        sharded_labels = jax.device_put(labels, P("data"))
        for platform in ("cpu", "cuda"):
            with use_target(Target(platform)):
                gradient = jax.jit(jax.grad(compute_loss))(images / 99, sharded_labels)
            assert compute_relative_error(gradient, expected_loss_gradient) < 1e-4
    assert results[-1][0].sharding.spec[0] == "data"
    if axis_type == AxisType.Auto:
        mapped = jax.shard_map(
            compute_logits_and_gradient, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data")
        )
        results.append(jax.jit(mapped)(variables, images))
    for result in results:
        assert all(compute_relative_error(a, b) < 1e-4 for a, b in zip(result, expected))
"""


def test_jvp_of_a_scan_matches_vjp_of_a_batch():
    model, variables = make_network("danet")

    def apply_in_scan(images):
        return jax.lax.scan(lambda _, x: (0, attnseg.apply(model, variables, x)), 0, images)[1]

    tangent = make_normal_array(*IMAGES.shape)
    cotangent = make_normal_array(*IMAGES.shape, seed=1)
    logits, output_tangent = jax.jit(lambda x: jax.jvp(apply_in_scan, (x,), (tangent,)))(IMAGES)
    expected, vjp = jax.vjp(lambda x: attnseg.apply(model, variables, x), IMAGES)
    assert compute_relative_error(logits, expected) < 1e-5
    np.testing.assert_allclose(
        np.vdot(output_tangent, cotangent), np.vdot(vjp(cotangent)[0], tangent), 1e-3
    )


def test_apply_neither_retraces_for_new_weights_nor_donates():
    model, variables = make_network("fcn", width=5)
    halved_variables = jax.tree.map(lambda x: x / 2, variables)
    images = jnp.asarray(IMAGES)
    with mock.patch("attnseg.ops.resize", wraps=attnseg.ops.resize) as resize:
        first_logits = attnseg.apply(model, variables, images)
        first_call_count = resize.call_count
        equal_model = make_network("fcn", width=5)[0]
        second_logits = attnseg.apply(equal_model, halved_variables, images)
    assert resize.call_count == first_call_count > 0
    assert compute_relative_error(first_logits, second_logits) > 0.01
    attnseg.apply_training(model, variables, images, jax.random.key(0))
    assert not any(x.is_deleted() for x in jax.tree.leaves((variables, halved_variables, images)))


@pytest.mark.slow
def test_results_are_unchanged_in_auto_and_explicit_meshes():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", MESH_SCRIPT], check=True, env=environment)


def test_jax_export_supports_a_symbolic_batch_size():
    model, variables = make_network("fcn")
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 24, 32, 3"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: attnseg.apply(model, variables, x)))(spec)
    expected = attnseg.apply(model, variables, IMAGES)
    assert compute_relative_error(exported.call(IMAGES), expected) < 1e-5


@pytest.mark.parametrize("entry_point", ["apply", "gradient", "apply_training", "features"])
def test_jax_export_selects_the_implementations_of_its_platform(entry_point):
    model, variables = make_network("fcn")
    function = {
        "apply": lambda x: attnseg.apply(model, variables, x),
        "gradient": jax.grad(lambda x: attnseg.apply(model, variables, x).sum()),
        "apply_training": lambda x: attnseg.apply_training(model, variables, x, jax.random.key(0)),
        "features": lambda x: attnseg.features(model, variables, x),
    }[entry_point]

    def count_convolutions(platform):
        exported = jax.export.export(jax.jit(function), platforms=[platform])(IMAGES)
        return exported.mlir_module().count("stablehlo.convolution")

    # On a CPU, a 1x1 convolution is a matrix product.
    assert count_convolutions("cuda") > count_convolutions("cpu")


def test_segmenter_as_a_submodule_takes_the_same_variables():
    class Parent(nn.Module):
        segmenter: nn.Module

        def __call__(self, images):
            return self.segmenter(images)["out"]

    model, variables = make_network("fcn")
    nested_variables = {name: {"segmenter": tree} for name, tree in variables.items()}
    shapes = jax.eval_shape(Parent(model).init, jax.random.key(0), IMAGES)
    assert jax.tree.structure(shapes) == jax.tree.structure(nested_variables)
    logits = jax.jit(Parent(model).apply)(nested_variables, IMAGES)
    assert compute_relative_error(logits, attnseg.apply(model, variables, IMAGES)) < 1e-6


def test_apply_training_returns_updated_batch_stats():
    model, variables = make_network("apam")
    logits, batch_stats = attnseg.apply_training(model, variables, IMAGES, jax.random.key(0))
    assert jax.tree.map(np.shape, logits) == {"aux": IMAGES.shape, "out": IMAGES.shape}
    normalized = (IMAGES[:, ::4, ::4] - np.array(MEAN_RGB)) / STD_RGB
    mean = normalized.mean((0, 1, 2)) @ variables["params"]["backbone"]["stem"]["kernel"][0, 0]
    expected = 0.9 * variables["batch_stats"]["backbone"]["stem"]["mean"] + 0.1 * mean
    assert compute_relative_error(batch_stats["backbone"]["stem"]["mean"], expected) < 1e-5


def test_apply_tiled_passes_unpadded_windows():
    def subtract_mean(x):
        assert x.shape[1:] == (10, 16, 3)
        return x - x.mean((1, 2), keepdims=True)

    images = IMAGES[:, :20]
    windows = images.reshape(2, 2, 10, 2, 16, 3)
    expected = (windows - windows.mean((2, 4), keepdims=True)).reshape(images.shape)
    outputs = attnseg.apply_tiled(subtract_mean, images, (10, 16), 0)
    assert compute_relative_error(outputs, expected) < 1e-5


def test_apply_tiled_is_differentiable():
    gradient = jax.grad(lambda x: attnseg.apply_tiled(jnp.square, x, (10, 50)).sum())(IMAGES[0])
    assert compute_relative_error(gradient, 2 * IMAGES[0]) < 1e-5


@pytest.mark.parametrize("loss_name", ["cross_entropy", "dice_loss"])
def test_losses_ignore_labels_outside_the_class_range(loss_name):
    compute_loss = getattr(attnseg, loss_name)
    logits = make_normal_array(1, 1, 3, 3)
    labels = np.array([[[1, -1, 255]]])
    expected = compute_loss(logits[:, :, :1], labels[..., :1])
    np.testing.assert_allclose(compute_loss(logits, labels), expected, 1e-6)
