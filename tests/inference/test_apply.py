import subprocess
import sys

import jax
import numpy as np
import pytest

import attnseg
from tests.arrays import compute_relative_error, make_pixels


@pytest.fixture(scope="module")
def network():
    options = {"head": "dafe", "backbone": "resnet18", "num_classes": 3, "width": 8}
    return attnseg.create(**options, key=jax.random.key(0), pretrained=False)


def test_apply_under_jit_and_vmap_accepts_floats(network):
    model, variables = network
    images = make_pixels(2, 33, 40)
    apply_vmapped = jax.jit(jax.vmap(attnseg.apply, (None, None, 0)), static_argnums=0)
    logits = apply_vmapped(model, variables, np.float32(images))
    assert compute_relative_error(logits, attnseg.apply(model, variables, images)) < 1e-5


def test_microbatches_under_jit_match_a_single_batch(network, monkeypatch):
    images = make_pixels(6, 33, 40)
    monkeypatch.setattr("attnseg.inference.functional._CPU_MICROBATCH_PIXELS", 2 * 33 * 40)
    logits = jax.jit(lambda: attnseg.apply(*network, images))()  # No argument is traced.
    assert compute_relative_error(logits[2:4], attnseg.apply(*network, images[2:4])) < 1e-5


def test_image_gradient_matches_finite_differences(network):
    objective = jax.jit(jax.value_and_grad(lambda x: attnseg.apply(*network, x)[..., 0].sum()))
    image = np.float32(make_pixels(33, 40))
    _, gradient = objective(image)
    step = gradient / np.abs(gradient).max()
    central_difference = (objective(image + step)[0] - objective(image - step)[0]) / 2
    assert central_difference == pytest.approx(np.vdot(gradient, step), rel=0.05)


@pytest.mark.parametrize("shape", [(3, 32, 32), (32, 32), (0, 32, 3)])
def test_apply_rejects_other_layouts(network, shape):
    with pytest.raises(attnseg.AttnsegError, match="height, width, 3"):
        attnseg.apply(*network, np.zeros(shape))


def test_import_has_no_side_effects_and_skips_the_data_libraries():
    script = """
import os, sys, jax, flax.linen
initial_settings = dict(jax.config.values), dict(os.environ)
from attnseg import Predictor, apply, create
assert not {"tensorflow_datasets", "grain", "ml_collections", "orbax"} & set(sys.modules)
assert not jax._src.xla_bridge.backends_are_initialized()
assert initial_settings == (dict(jax.config.values), dict(os.environ))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
