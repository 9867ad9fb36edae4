"""Tests that need a GPU, but no dataset, weights, tfds or grain. `make test-gpu` runs them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attnseg
from attnseg import ops
from attnseg.inference.functional import compute_logits
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.runtime.devices import get_target
from attnseg.training.optimizer import make_poly_schedule, make_sgd
from attnseg.training.step import TrainState, TrainStep
from tests.arrays import (
    RECIPE_DAFE_OPTIONS,
    compute_relative_error,
    make_normal_array,
    make_pixels,
    make_random_variables,
)
from tests.cudnn import TRANSFORMATIONS, assert_attention_transforms_correctly
from tests.files import make_mask

pytestmark = pytest.mark.skipif(
    not get_target().supports_bfloat16, reason="needs a GPU, Ampere or later"
)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(("length", "channels"), [(1024, 512), (777, 64)])
def test_cudnn_attention_matches_reference(length, channels, is_masked):
    q = make_normal_array(2, length, 64) / 2
    k = make_normal_array(2, length, 64, seed=1) / 2
    v = make_normal_array(2, length, channels)
    inputs = [jnp.asarray(x, jnp.bfloat16) for x in (q, k, v)]
    index = np.arange(length)
    # The first image masks scattered keys, and the second masks entire blocks.
    key_mask = np.stack([index % 3 < 2, index < length // 2]) if is_masked else None

    def attend_reference(q, k, v):
        scores = jnp.einsum("nqd,nkd->nqk", q, k, preferred_element_type=jnp.float32)
        return jax.nn.softmax(scores, where=key_mask[:, None] if is_masked else None) @ v

    def compute_output_and_gradients(attend):
        y, pull_back = jax.vjp(lambda *qkv: attend(*qkv).astype(jnp.float32), *inputs)
        return y, *pull_back(make_normal_array(*y.shape, seed=2))

    assert "cudnn" in ops.attend.lower(*inputs, key_mask).as_text()
    actual_arrays = compute_output_and_gradients(lambda *qkv: ops.attend(*qkv, key_mask))
    expected_arrays = compute_output_and_gradients(attend_reference)
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert compute_relative_error(actual, expected) < 0.03


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_cudnn_attention_supports_transformation(name):
    assert_attention_transforms_correctly(name, jnp.bfloat16, tolerance=0.05)


def test_apply_runs_cpu_arrays_on_cpu_with_and_without_jit():
    options = {"head": "danet", "backbone": "tiny", "num_classes": 3, "width": 16, "key_width": 8}
    model = build_model(**options)
    variables = make_random_variables(get_variable_shapes(model))
    images = make_pixels(1, 33, 41)
    expected = attnseg.apply(model, variables, images)
    cpu_inputs = jax.device_put((variables, images), jax.devices("cpu")[0])
    for apply in (attnseg.apply, jax.jit(attnseg.apply, static_argnums=0)):
        logits = apply(model, *cpu_inputs)
        assert logits.devices() == {jax.devices("cpu")[0]}
        assert compute_relative_error(logits, expected) < 0.1


@pytest.mark.parametrize(
    ("head", "overrides"),
    [
        ("apam", {}),
        ("dafe", RECIPE_DAFE_OPTIONS),
        ("apam", {"backbone": "dinov2tiny", "low_stage": 1}),
    ],
)
def test_bfloat16_training_converges_and_predictions_match_float32(head, overrides):
    options = {"head": head, "backbone": "resnet18", "num_classes": 4, "width": 64, **overrides}
    model, variables = attnseg.create(**options, key=jax.random.key(0), pretrained=False)
    assert model.dtype == "bfloat16"
    samples = [make_mask([0, 1, 2, 3], (128, 128), seed) for seed in range(8)]
    images, labels = (np.stack(arrays) for arrays in zip(*samples, strict=True))
    batch = {"image": images, "label": labels, "size": np.full((8, 2), 128)}

    optimizer = make_sgd(make_poly_schedule(0.01, 100, 0.9), 0.9, 1e-4, 1)
    step = TrainStep(model, optimizer, 0)
    state = TrainState(variables, optimizer.init(variables["params"]))
    for index in range(100):
        state, _ = step(state, batch, index)
    assert {leaf.dtype for leaf in jax.tree.leaves(state.variables)} == {np.dtype("float32")}

    logits = attnseg.apply(model, state.variables, images)
    float32_logits = attnseg.apply(model.clone(dtype="float32"), state.variables, images)
    assert (logits.argmax(-1) == labels).mean() > 0.85
    assert (logits.argmax(-1) == float32_logits.argmax(-1)).mean() > 0.98

    padded_images = make_pixels(8, 160, 192)
    padded_images[:, :128, :128] = images
    padded_logits = compute_logits(model, state.variables, padded_images, batch["size"])
    assert (padded_logits[:, :128, :128].argmax(-1) == logits.argmax(-1)).mean() > 0.98
