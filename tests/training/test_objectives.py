"""Custom training objectives."""

import sys

import jax
import numpy as np
import pytest

import attnseg
from attnseg.models.factory import build_model
from attnseg.training.builders import build_train_step, check_config
from attnseg.training.model_config import get_model_arguments
from attnseg.training.objectives import OBJECTIVES
from attnseg.training.step import TrainState
from tests.arrays import make_pixels, make_random_variables
from tests.files import write_camvid
from tests.processes import read_metrics_rows
from tests.training.runs import make_camvid_config, make_config
from tests.training.toy_objective import make_penalized_objective

TOY_MODULE = "tests.training.toy_objective"
TOY_OBJECTIVE = f"{TOY_MODULE}:make_penalized_objective"


def build_step(fields):
    config = make_config(fields)
    return build_train_step(config, build_model(**get_model_arguments(config, 3)), [1] * 3)


def test_registered_objective_is_used_and_frozen_parameters_do_not_change(monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "penalized", make_penalized_objective)
    step = build_step({"loss.objective": "penalized", "model.frozen": "backbone"})
    variables = make_random_variables(step.state_shapes.variables)
    params = variables["params"]
    images = make_pixels(2, 32, 32)
    batch = {"image": images, "label": images[..., 0] % 3, "size": np.full((2, 2), 32)}
    state, metrics = step(TrainState(variables, step.optimizer.init(params)), batch, 0)
    assert metrics["total"] == pytest.approx(metrics["data"] + 0.01 * metrics["penalty"])
    unchanged = jax.tree.map(np.array_equal, state.variables["params"], params)
    assert all(jax.tree.leaves(unchanged["backbone"]))
    assert not any(jax.tree.leaves(unchanged["head"]))


def test_imported_objective_trains_with_accumulation_and_is_not_needed_to_load(
    tmp_path, monkeypatch
):
    fields = {
        "loss.objective": TOY_OBJECTIVE,
        "loss.objective_options.penalty_weight": 0.5,
        "model.scale": 0.5,
        "train.accumulate": 2,
        "train.batch_size": 4,
        "train.steps": 1,
    }
    config = make_camvid_config(write_camvid(tmp_path / "data", shapes=[(32, 32)]), fields)
    scores = attnseg.train(config, tmp_path / "run")
    row = read_metrics_rows(tmp_path / "run")[0]
    assert row["loss/total"] == pytest.approx(row["loss/data"] + 0.5 * row["loss/penalty"])
    monkeypatch.setitem(sys.modules, TOY_MODULE, None)  # Importing it now fails.
    assert attnseg.evaluate(tmp_path / "run").miou == scores.miou


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"loss.objective": "distil"}, "'distil'; expected supervised"),
        ({"loss.objective": "missing_module:make"}, "Cannot import .* PYTHONPATH"),
        ({"loss.objective": "math:pi"}, "not a function"),
        ({"loss.objective_options.weight": 1}, "unexpected keyword argument 'weight'"),
        ({"loss.objective": TOY_OBJECTIVE, "loss.objective_options.weight": 1}, "penalty_weight"),
    ],
)
def test_invalid_name_or_option_is_rejected(fields, message):
    with pytest.raises(attnseg.AttnsegError, match=message):
        check_config(make_config(fields))


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (None, "returned None; expected a function"),
        (lambda *_: 0.0, r"must return \(loss, metrics, batch_stats\)"),
        (
            lambda _, stats, *__: (0.0, {"sizes": np.zeros(2)}, stats),
            "loss/sizes; expected a scalar",
        ),
        (lambda *_: (0.0, {}, None), "structure of its argument"),
    ],
)
def test_invalid_result_is_rejected(monkeypatch, objective, message):
    monkeypatch.setitem(OBJECTIVES, "invalid", lambda model, loss_options: objective)
    with pytest.raises(attnseg.AttnsegError, match=message):
        build_step({"loss.objective": "invalid"}).lower((2, 32, 32))
