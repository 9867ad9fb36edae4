"""Optimizer options, layer freezing, gradient accumulation and gradient checkpointing."""

from unittest import mock

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

import attnseg
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.storage.artifacts import Run
from attnseg.training.builders import build_optimizer, build_train_step, check_config
from attnseg.training.model_config import get_model_arguments
from attnseg.training.step import TrainState, TrainStep
from tests.arrays import (
    compute_relative_error,
    make_normal_array,
    make_pixels,
    make_random_variables,
)
from tests.files import write_camvid
from tests.training.runs import (
    assert_same_run,
    make_camvid_config,
    make_config,
    make_raising_observer,
)

DINOV2_FIELDS = {"model.backbone": "dinov2tiny", "optimizer.name": "adamw"}


def build_configured_model(config):
    return build_model(**get_model_arguments(config, 4))


def run_one_step(fields, images):
    """Return the change of each variable, by its path, and the step's metrics."""
    config = make_config(fields)
    step = build_train_step(config, build_configured_model(config), [1] * 4)
    variables = make_random_variables(step.state_shapes.variables)
    state = TrainState(variables, jax.jit(step.optimizer.init)(variables["params"]))
    sizes = np.full((len(images), 2), images.shape[1])
    state, metrics = step(state, {"image": images, "label": images[..., 0] % 3, "size": sizes}, 0)
    return flatten_dict(jax.tree.map(np.subtract, state.variables, variables)), metrics


def test_adamw_with_warmup_and_layer_decay_matches_pytorch():
    torch = pytest.importorskip("torch")
    fields = {
        "optimizer.learning_rate": 0.01,
        "optimizer.head_multiplier": 5,
        "optimizer.layer_decay": 0.5,
        "optimizer.weight_decay": 0.3,
        "optimizer.warmup_steps": 3,
        "train.steps": 6,
    }
    config = make_config(DINOV2_FIELDS | fields)
    optimizer = build_optimizer(config, build_configured_model(config))
    groups = {  # Each parameter's learning-rate factor and weight decay.
        ("backbone", "patches", "kernel"): (1 / 16, 0.3),
        ("backbone", "positions"): (1 / 16, 0),
        ("backbone", "block1", "gain1"): (1 / 4, 0),
        ("backbone", "block3", "out", "kernel"): (1, 0.3),
        ("backbone", "norm", "scale"): (1, 0),
        ("detail", "stage1", "kernel"): (5, 0.3),
        ("head", "classifier", "bias"): (5, 0),
    }
    initial_value = make_normal_array(9)
    params = unflatten_dict(dict.fromkeys(groups, initial_value))
    torch_params = [torch.tensor(initial_value, requires_grad=True) for _ in groups]
    torch_optimizer = torch.optim.AdamW(
        {"params": [tensor], "lr": 0.01 * factor, "weight_decay": decay}
        for tensor, (factor, decay) in zip(torch_params, groups.values(), strict=True)
    )
    torch_schedule = torch.optim.lr_scheduler.LambdaLR(
        torch_optimizer, lambda step: min(1, (step + 1) / 3) * (1 - step / 6) ** 0.9
    )
    state = optimizer.init(params)
    for index in range(5):
        gradient = make_normal_array(9, seed=index + 1)
        gradients = unflatten_dict(dict.fromkeys(groups, gradient))
        updates, state = optimizer.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        for tensor in torch_params:
            tensor.grad = torch.tensor(gradient)
        torch_optimizer.step()
        torch_schedule.step()
    for path, tensor in zip(groups, torch_params, strict=True):
        update = flatten_dict(params)[path] - initial_value
        expected_update = tensor.detach().numpy() - initial_value
        assert compute_relative_error(update, expected_update) < 1e-3, path


@pytest.mark.parametrize(
    ("frozen", "optimizer_name", "trained_names"),
    [("batch_norm", "sgd", {"kernel"}), ("backbone", "adamw", set())],
)
def test_only_unfrozen_variables_change(frozen, optimizer_name, trained_names):
    fields = {"model.frozen": frozen, "optimizer.name": optimizer_name}
    updates, _ = run_one_step(fields, make_pixels(2, 64, 64))
    for path, update in updates.items():
        assert update.any() == (path[1] == "head" or path[-1] in trained_names), path


def test_freezing_the_lower_half_trains_only_the_upper_blocks():
    fields = DINOV2_FIELDS | {"model.frozen": "lower_half"}
    updates, _ = run_one_step(fields, make_pixels(2, 32, 32))
    layers = {path[2] for path, update in updates.items() if path[1] == "backbone" and update.any()}
    assert layers == {"block2", "block3", "norm"}


def test_step_uses_the_configured_loss():
    fields = {"loss.hard_pixels": 0.25, "loss.dice": 2, "train.accumulate": 2}
    _, losses = run_one_step(fields, make_pixels(4, 64, 64))
    np.testing.assert_allclose(losses["total"], losses["out"] + 2 * losses["dice"], 1e-5)


def test_accumulation_averages_the_microbatch_updates():
    images = make_pixels(4, 64, 64)
    updates, _ = run_one_step({"train.accumulate": 2}, images)
    first_updates, _ = run_one_step({}, images[::2])
    second_updates, _ = run_one_step({}, images[1::2])
    for path, update in updates.items():
        # Batch statistics are updated once per microbatch, with momentum 0.9.
        first_weight, second_weight = (0.5, 0.5) if path[0] == "params" else (0.9, 1)
        expected = first_weight * first_updates[path] + second_weight * second_updates[path]
        assert compute_relative_error(update, expected) < 1e-3


@pytest.mark.slow
def test_run_with_non_default_options_resumes_exactly(tmp_path):
    fields = {
        "optimizer.name": "adamw",
        "model.frozen": "batch_norm",
        "loss.hard_pixels": 0.25,
        "loss.dice": 2,
        "augment.rare_crops": 0.5,
        "train.accumulate": 2,
        "train.batch_size": 4,
        "train.steps": 2,
    }
    config = make_camvid_config(write_camvid(tmp_path, shapes=[(32, 32)]), fields)
    with mock.patch("attnseg.training.builders.TrainStep", wraps=TrainStep) as step_class:
        attnseg.train(config, tmp_path / "expected")
    assert step_class.call_args.args[3:5] == ((None, 0.25, 2), 2)

    workdir = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        attnseg.train(config, workdir, observer=make_raising_observer(1, KeyboardInterrupt))
    assert Run(workdir).get_step() == 1
    attnseg.train(config, workdir)
    assert_same_run(workdir, tmp_path / "expected")


def count_saved_activations(fields, images):
    """Count the values, other than weights, that the forward pass keeps for the backward pass."""
    model = build_configured_model(make_config(fields))
    variables = get_variable_shapes(model)

    def compute_logits(variables):
        return model.apply(variables, images, train=True, mutable="batch_stats")[0]

    def count_values(tree):
        return sum(leaf.size for leaf in jax.tree.leaves(tree))

    backward = jax.eval_shape(lambda variables: jax.vjp(compute_logits, variables)[1], variables)
    return count_values(backward) - count_values(variables)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["dinov2tiny", "resnet18"])
def test_gradient_checkpointing_saves_memory_and_keeps_the_updates(backbone, monkeypatch):
    monkeypatch.setattr("attnseg.models.backbones.resnet.BLOCK_COUNTS", {18: (1, 1, 1, 1)})
    default_fields = {"model.backbone": backbone}
    remat_fields = default_fields | {"model.rematerialise": True}
    images = make_pixels(2, 64, 64)
    expected_updates, _ = run_one_step(default_fields, images)
    updates, _ = run_one_step(remat_fields, images)
    for path, expected in expected_updates.items():
        np.testing.assert_allclose(updates[path], expected, rtol=1e-3, atol=1e-5)
    default_count = count_saved_activations(default_fields, images)
    assert count_saved_activations(remat_fields, images) < 0.9 * default_count


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"optimizer.name": "adam"}, "sgd, adamw"),
        ({"optimizer.warmup_steps": -1}, "0 or more"),
        ({"loss.hard_pixels": 0}, "loss.hard_pixels"),
        ({"loss.dice": -1}, "loss.dice"),
        ({"augment.rare_crops": 2}, "augment.rare_crops"),
        ({"optimizer.layer_decay": 0.9}, "for DINOv2"),
        (DINOV2_FIELDS | {"optimizer.layer_decay": 2}, "from 0 to 1"),
        ({"optimizer.momentum": 1}, "below 1"),
        ({"model.frozen": "head"}, "batch_norm, lower_half, backbone"),
        ({"model.frozen": "lower_half"}, "does not apply to the backbone"),
        ({"train.accumulate": 3}, "must divide"),
    ],
)
def test_invalid_option_is_rejected(fields, message):
    with pytest.raises(attnseg.AttnsegError, match=message):
        check_config(make_config(fields))
