"""Builds tiny training configs, and compares the runs that they produce."""

import jax
import numpy as np

import attnseg
from attnseg.config_loader import load_config
from tests.processes import read_curve, read_final_scores

TINY_FCN_FIELDS = {"model.head": "fcn", "model.fcn.width": 8, "model.backbone": "tiny"}


def make_config(fields):
    return load_config("demo", TINY_FCN_FIELDS | fields)


def make_camvid_config(root, fields):
    data_fields = {"data.name": "camvid", "data.root": root, "augment.crop": (32, 32)}
    return make_config(data_fields | {"train.batch_size": 2, "train.log_every": 1} | fields)


def make_raising_observer(step, exception):
    """Make an observer that raises `exception` when it receives the losses of `step`."""

    def observe(row):
        if row["step"] == step and "loss/total" in row:
            raise exception

    return observe


def assert_same_run(workdir, expected_workdir):
    for checkpoint in ("latest", "best"):
        _, variables = attnseg.load(workdir, checkpoint=checkpoint)
        _, expected_variables = attnseg.load(expected_workdir, checkpoint=checkpoint)
        jax.tree.map(np.testing.assert_array_equal, variables, expected_variables)
    for name in ("loss/total", "val/miou"):
        assert read_curve(workdir, name) == read_curve(expected_workdir, name)
    assert read_final_scores(workdir) == read_final_scores(expected_workdir)
