"""Runs complete networks through the CUDA implementations in bfloat16, on any device."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from attnseg.inference.functional import compute_training_outputs
from attnseg.losses import LossOptions, compute_total_loss
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.runtime.devices import PORTABLE, Target, use_target
from tests.arrays import RECIPE_DAFE_OPTIONS, make_random_variables
from tests.cudnn import emulate_cudnn_without_gpu
from tests.files import make_mask
from tests.tiny import SMALL_HEAD_OPTIONS


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("head", "backbone", "options"),
    [
        ("apam", "resnet50", {"dropout": 0.0}),
        ("dafe", "dinov2tiny", RECIPE_DAFE_OPTIONS | {"width": 128, "output_stride": 16}),
    ],
)
def test_bfloat16_gradient_error_is_comparable_to_reference(head, backbone, options):
    model = build_model(
        head=head, backbone=backbone, num_classes=3, **SMALL_HEAD_OPTIONS[head] | options
    )
    # Small residual branches keep a randomly initialized ResNet well conditioned.
    variables = jax.tree.map_with_path(
        lambda path, x: x / 10 if "['conv3']['scale']" in jax.tree_util.keystr(path) else x,
        make_random_variables(get_variable_shapes(model)),
    )
    samples = [make_mask([0, 1, 2, 255], (81, 97), seed) for seed in range(8)]
    images, labels = (np.stack(arrays) for arrays in zip(*samples, strict=True))

    def compute_gradient(target, dtype):
        def compute_loss(params):
            inputs = (variables | {"params": params}, images, jax.random.key(0))
            (_, logits), _ = compute_training_outputs(
                model.clone(dtype=dtype), *inputs, "compute_coarse_logits"
            )
            return compute_total_loss(model.head, logits, labels, None, LossOptions(dice=1.0))[0]

        with emulate_cudnn_without_gpu(), use_target(target):
            return np.asarray(ravel_pytree(jax.jit(jax.grad(compute_loss))(variables["params"]))[0])

    expected = compute_gradient(PORTABLE, "float32")

    def compute_error(target):
        difference = compute_gradient(target, "bfloat16") - expected
        return np.linalg.norm(difference) / np.linalg.norm(expected)

    assert compute_error(Target("cuda", 9.0)) < 1.25 * compute_error(PORTABLE) < 0.5
