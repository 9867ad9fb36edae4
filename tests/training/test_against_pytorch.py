"""Compares SGD steps with PyTorch's, in float64 so that rounding changes no ReLU input's sign."""

import jax
import numpy as np
import pytest

from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.training.optimizer import make_poly_schedule, make_sgd
from attnseg.training.step import TrainState, TrainStep
from tests.arrays import (
    RECIPE_DAFE_OPTIONS,
    compute_relative_error,
    make_pixels,
    make_random_variables,
)
from tests.files import make_mask

torch = pytest.importorskip("torch")

# The head, output stride, auxiliary loss weight and head options.
CASES = {
    "apam": ("apam", 8, 0.4, {"width": 16, "decoder_width": 24, "bases": 3, "dropout": 0.0}),
    "dafe of the paper": ("dafe", 32, 1.0, {"width": 16, "key_width": 8}),
    "dafe of the recipes": ("dafe", 32, 1.0, {"width": 16, "key_width": 8, **RECIPE_DAFE_OPTIONS}),
    "fcn": ("fcn", 16, 0.0, {"width": 16, "dropout": 0.0}),
}
CROP_SHAPE = (49, 64)


@pytest.fixture(autouse=True)
def use_float64():
    torch.set_default_dtype(torch.float64)
    with jax.enable_x64(True):
        yield
    torch.set_default_dtype(torch.float32)


def make_batch(seed):
    """Return three crops with ignored pixels, the last padded, and a mask that excludes padding."""
    labels = np.stack([make_mask([0, 1, 2, 255], CROP_SHAPE, 3 * seed + i)[1] for i in range(3)])
    valid_mask = np.ones(labels.shape, bool)
    valid_mask[2, 30:] = False
    valid_mask[2, :, 41:] = False
    labels[~valid_mask] = 255
    sizes = np.array([CROP_SHAPE, CROP_SHAPE, (30, 41)])
    return {
        "image": make_pixels(3, *CROP_SHAPE, seed=seed),
        "label": labels,
        "size": sizes,
    }, valid_mask


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=pytest.mark.exhaustive) if "paper" in case else case
        for case in CASES
    ],
)
def test_three_sgd_steps_match_pytorch(case):
    from benchmarks.pytorch import networks, training
    from benchmarks.weights import convert_to_state_dict

    head, stride, aux_weight, options = CASES[case]
    arguments = {"head": head, "backbone": "resnet18", "num_classes": 3, "output_stride": stride}
    model = build_model(**arguments, **options)
    variables = jax.tree.map(np.float64, make_random_variables(get_variable_shapes(model)))
    optimizer = make_sgd(make_poly_schedule(0.003, 4, 0.9), 0.9, 0.01, 10)
    step = TrainStep(model.clone(dtype="float64"), optimizer, seed=0)
    state = TrainState(variables, optimizer.init(variables["params"]))

    initial_weights = convert_to_state_dict(variables)
    torch_model = networks.Segmenter(**arguments, **options)
    torch_model.load_state_dict(initial_weights)
    torch_optimizer, torch_schedule = training.make_optimizer(torch_model, 0.003, 10, 0.01, steps=4)

    for index in range(3):
        batch, valid_mask = make_batch(index)
        state, losses = step(state, batch, index)
        logits = torch_model(torch.tensor(batch["image"]).movedim(3, 1))
        labels = torch.tensor(batch["label"]).long()
        loss = training.compute_total_loss(logits, labels, torch.tensor(valid_mask), aux_weight)
        torch_optimizer.zero_grad()
        loss.backward()
        torch_optimizer.step()
        torch_schedule.step()
        assert float(losses["total"]) == pytest.approx(loss.item(), rel=1e-5)

    expected = torch_model.state_dict()
    for name, value in convert_to_state_dict(state.variables).items():
        update = value - initial_weights[name]
        expected_update = expected[name] - initial_weights[name]
        assert compute_relative_error(update, expected_update) < 1e-4, name
