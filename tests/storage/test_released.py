"""Runs and bundles of released versions must keep working. Never change `released/`."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import attnseg
from attnseg.cli.main import main
from attnseg.data.datasets import DATASETS
from attnseg.storage.artifacts import Run, open_artifact
from tests.arrays import compute_relative_error, make_pixels
from tests.commands import format_overrides
from tests.processes import read_curve

RELEASED = Path(__file__).parent / "released"
# The released runs have four steps, and were stopped after step 2.
RUN_FIELDS = {
    "model.backbone": "tiny",
    "model.apam.width": 8,
    "model.apam.decoder_width": 8,
    "augment.crop": "32,32",
    "train.batch_size": 2,
    "train.log_every": 1,
    "train.checkpoint_every": 2,
}


@pytest.mark.parametrize("name", ["run1", "run2", "run3", "bundle1", "bundle2"])
def test_released_model_gives_its_original_logits(name):
    model, variables = attnseg.load(RELEASED / name)
    logits = attnseg.apply(model, variables, make_pixels(9, 11))
    assert compute_relative_error(logits, np.load(RELEASED / "logits.npy")) < 1e-5
    assert attnseg.load_legend(RELEASED / name) == DATASETS["demo"].label_schema
    stored_variables = open_artifact(RELEASED / name).read_variables()
    jax.tree.map(np.testing.assert_array_equal, stored_variables, variables)


@pytest.mark.parametrize(
    ("name", "step_counts"),
    [
        ("run1", [4]),
        ("run2", [4, 6]),
        pytest.param("run1", [6], id="run1-extended-before-it-finished"),
    ],
)
def test_released_run_can_be_evaluated_resumed_and_extended(tmp_path, name, step_counts):
    workdir = shutil.copytree(RELEASED / name, tmp_path / name)
    assert main(["evaluate", f"--workdir={workdir}"]) == 0
    for step_count in step_counts:
        overrides = format_overrides(RUN_FIELDS | {"train.steps": step_count})
        assert main(["train", "--config=demo", f"--workdir={workdir}", *overrides]) == 0
        assert Run(workdir).get_step() == step_count
        assert list(read_curve(workdir, "loss/total")) == list(range(1, step_count + 1))
