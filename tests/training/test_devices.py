"""Compares one device with two, in float64: a few steps amplify float32 rounding 1000-fold."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from attnseg.losses import LossOptions
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.training.optimizer import make_poly_schedule, make_sgd
from attnseg.training.step import TrainState, TrainStep
from tests.arrays import compute_relative_error, make_pixels, make_random_variables


def save_updates_of_four_steps(output_path):
    model = build_model(head="apam", backbone="resnet18", num_classes=3, output_stride=32, width=8)
    variables = jax.tree.map(np.float64, make_random_variables(get_variable_shapes(model)))
    optimizer = make_sgd(make_poly_schedule(0.001, 5, 0.9), 0.9, 1e-4, 3)
    step = TrainStep(model.clone(dtype="float64"), optimizer, 0, LossOptions(None, 0.25, 1))
    state = TrainState(variables, optimizer.init(variables["params"]))
    for index in range(4):
        images = make_pixels(4, 64, 64, seed=index)
        labels = images[..., 0] % 3
        labels[0, :50] = 255  # The devices then have different numbers of labelled pixels.
        batch = {"image": images, "label": labels, "size": np.full((4, 2), 64)}
        state, _ = step(state, batch, index)
    updates = jax.tree.leaves(jax.tree.map(np.subtract, state.variables, variables))
    np.savez(output_path, *updates, device_count=jax.device_count())


def compute_updates_in_subprocess(device_count, directory):
    output_path = directory / f"{device_count}.npz"
    environment = {"JAX_NUM_CPU_DEVICES": str(device_count), "JAX_ENABLE_X64": "1"}
    command = [sys.executable, "-m", "tests.training.test_devices", output_path]
    subprocess.run(command, env=os.environ | environment, check=True)
    updates = dict(np.load(output_path))
    assert updates.pop("device_count") == device_count
    return updates


@pytest.mark.exhaustive
def test_two_devices_give_the_same_updates_as_one(tmp_path):
    expected = compute_updates_in_subprocess(1, tmp_path)
    actual = compute_updates_in_subprocess(2, tmp_path)
    assert max(compute_relative_error(actual[name], expected[name]) for name in expected) < 1e-6


if __name__ == "__main__":
    save_updates_of_four_steps(sys.argv[1])
