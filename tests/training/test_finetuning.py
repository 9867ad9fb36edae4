"""Starting a run from the weights of another model, with `model.start_from`."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import attnseg
from attnseg.cli.main import main
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.storage.artifacts import Run
from attnseg.training.state import transfer_weights
from tests.arrays import make_random_variables
from tests.commands import make_train_command
from tests.files import write_camvid
from tests.processes import read_final_scores


def train_one_step(root, run_name, fields):
    fields = {"model.head": "fcn", "train.steps": 1} | fields
    return main(make_train_command(root / run_name, root, fields))


def get_model_shapes(model_arguments):
    return get_variable_shapes(build_model(**model_arguments))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Train a run on the three validation images."""
    root = write_camvid(tmp_path_factory.mktemp("finetuning"), shapes=[(32, 32)])
    assert train_one_step(root, "source", {"data.train_split": "val"}) == 0
    return Run(root / "source")


@pytest.mark.parametrize(
    ("class_slice", "changed_arguments", "reset_layers"),
    [
        (slice(None), {}, set()),
        (slice(None, None, -1), {}, {"classifier"}),
        (slice(3), {}, {"classifier"}),
        (slice(None), {"width": 8}, {"classifier", "reduce"}),
    ],
)
def test_only_mismatched_layers_are_reset(source, class_slice, changed_arguments, reset_layers):
    metadata = source.read_metadata()
    classes = metadata.classes[class_slice]
    arguments = metadata.model | changed_arguments | {"num_classes": len(classes)}
    initial_variables = make_random_variables(get_model_shapes(arguments))
    initial_weights = flatten_dict(initial_variables)
    source_weights = flatten_dict(attnseg.load(source.directory)[1])
    variables = transfer_weights(initial_variables, arguments, classes, source)
    for path, array in flatten_dict(variables).items():
        expected_weights = initial_weights if path[2] in reset_layers else source_weights
        np.testing.assert_array_equal(array, expected_weights[path])


def test_partly_matching_layer_is_reset(source, monkeypatch):
    arguments = {"head": "dfn", "backbone": "tiny", "num_classes": 11, "normalised": False}
    source_shapes = get_model_shapes(arguments | {"normalised": True})
    monkeypatch.setattr(source, "read_variables", lambda: source_shapes)
    initial_variables = jax.tree.map(lambda leaf: np.empty(leaf.shape), get_model_shapes(arguments))
    classes = source.read_metadata().classes
    variables = transfer_weights(initial_variables, arguments, classes, source)
    block = variables["params"]["head"]["enter1"]
    is_reset = {name: isinstance(layer["kernel"], np.ndarray) for name, layer in block.items()}
    assert is_reset == {"project": True, "conv1": False, "conv2": True}


def test_different_backbone_is_rejected(source):
    metadata = source.read_metadata()
    arguments = metadata.model | {"backbone": "resnet18"}
    with pytest.raises(attnseg.AttnsegError, match="another backbone: fcn on tiny"):
        transfer_weights(get_model_shapes(arguments), arguments, metadata.classes, source)


def test_run_reports_loaded_layers_and_inherits_training_hashes(source, capsys):
    root = source.directory.parent
    run = Run(root / "tuned")
    fields = {
        "model.start_from": source.directory,
        "model.pretrained": True,  # `model.start_from` takes precedence, so nothing is downloaded.
        "optimizer.learning_rate": 0,
        "seed": 1,
    }
    assert train_one_step(root, "tuned", fields) == 0
    assert "step 1\nLoaded: 3 layers\nReset: nothing\nUnused: nothing" in capsys.readouterr().err
    params = attnseg.load(run.directory)[1]["params"]
    jax.tree.map(np.testing.assert_array_equal, params, attnseg.load(source.directory)[1]["params"])
    assert read_final_scores(run.directory)["trained_on"] == 3

    # A run that stopped before its first checkpoint reads the source's hashes again.
    run.write_metadata(dataclasses.replace(run.read_metadata(), train_hashes=[]))
    run.final_scores_file.unlink()
    shutil.rmtree(run.directory / "checkpoints")
    assert train_one_step(root, "tuned", fields) == 0
    assert read_final_scores(run.directory)["trained_on"] == 3


def test_missing_source_is_rejected(source, capsys):
    root = source.directory.parent
    assert train_one_step(root, "no_source", {"model.start_from": root / "missing"}) == 1
    assert "is not a run" in capsys.readouterr().err
