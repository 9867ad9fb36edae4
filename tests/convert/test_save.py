"""`attnseg.save`, which writes a bundle from a user's own training loop."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import freeze
from flax.traverse_util import flatten_dict, unflatten_dict
from PIL import Image

import attnseg
from attnseg.cli.main import main
from attnseg.models.factory import build_model, get_variable_shapes
from tests.arrays import make_pixels, make_random_variables
from tests.commands import make_train_command, run_evaluate
from tests.files import make_mask, save_image

CLASS_NAMES = ["soil", "crop", "weed"]
BIAS_NAME = "params/head/classifier/conv/bias"
# Defines classes as a notebook does: in `__main__`, from which no other process can import them.
NOTEBOOK_SOURCE = """
class Backbone(nn.Module):
    output_stride: int

    @nn.compact
    def __call__(self, images, ctx):
        return {"stage4": nn.Dense(4)(images[:, ::4, ::4])}

class Head(nn.Module):
    num_classes: int
    temperature: float = 1.0
    input_features = ("stage4",)

    @nn.compact
    def __call__(self, stages, ctx):
        return {"out": nn.Dense(self.num_classes)(stages["stage4"]) / self.temperature}
"""


@pytest.fixture(scope="module")
def model():
    return build_model(head="fcn", backbone="tiny", num_classes=len(CLASS_NAMES), width=8)


@pytest.fixture(scope="module")
def variables(model):
    return make_random_variables(get_variable_shapes(model))


@pytest.fixture(scope="module")
def bundle(model, variables, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "bundle"
    return attnseg.save(model, variables, str(path), classes=CLASS_NAMES).path


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for seed, split in enumerate(["train", "train", "val", "val"]):
        image, mask = make_mask(range(len(CLASS_NAMES)), (64, 64), seed)
        save_image(root / split / "images" / f"{seed}.png", image)
        save_image(root / split / "masks" / f"{seed}.png", mask)
    return root


def replace_array(variables, name, array):
    """Return a copy of `variables` in which `name` is `array`, or is deleted if that is None."""
    arrays = flatten_dict(variables, sep="/") | {name: array}
    return unflatten_dict({key: x for key, x in arrays.items() if x is not None}, sep="/")


def test_saved_bundle_loads_as_the_same_model(model, variables, bundle):
    loaded_model, loaded_variables = attnseg.load(bundle)
    assert loaded_model == model
    jax.tree.map(np.testing.assert_array_equal, loaded_variables, variables)
    assert list(attnseg.load_legend(bundle).classes) == CLASS_NAMES


def test_saved_bundle_predicts_evaluates_and_exports(model, variables, bundle, data_root, tmp_path):
    images = data_root / "val" / "images"
    assert main(["predict", f"--workdir={bundle}", f"--out={tmp_path}", str(images)]) == 0
    expected_confusion = 0
    for path in images.iterdir():
        expected = attnseg.apply(model, variables, np.asarray(Image.open(path))).argmax(-1)
        np.testing.assert_array_equal(Image.open(tmp_path / path.name), expected)
        labels = np.asarray(Image.open(data_root / "val" / "masks" / path.name))
        expected_confusion += attnseg.confusion_matrix(labels, expected, len(CLASS_NAMES))
    flags = [f"--data_root={data_root}", f"--report={tmp_path / 'report.html'}"]
    assert run_evaluate(bundle, tmp_path, *flags)["confusion"] == expected_confusion.tolist()
    assert attnseg.export(bundle, tmp_path / "model.onnx", size=64).relative_error < 1e-4


def test_saved_bundle_loads_in_predictor(model, variables, bundle):
    image = make_pixels(64, 64)
    expected = attnseg.apply(model, variables, image).argmax(-1)
    np.testing.assert_array_equal(attnseg.Predictor.load(bundle).predict(image), expected)


@pytest.mark.slow
def test_saved_bundle_can_be_finetuned(bundle, data_root, tmp_path, capsys):
    overrides = {
        "data.name": "folder",
        "data.classes": ",".join(CLASS_NAMES),
        "model.head": "fcn",
        "model.fcn.width": 8,
        "model.start_from": bundle,
        "train.steps": 1,
    }
    assert main(make_train_command(tmp_path / "run", data_root, overrides)) == 0
    assert "Reset: nothing" in capsys.readouterr().err


def test_save_accepts_colours_and_label_schemas(model, variables, tmp_path):
    colours = {"soil": (0, 0, 0), "crop": (0, 255, 0), "weed": (255, 0, 0)}
    classes = {name: np.uint8(colour) for name, colour in colours.items()}
    attnseg.save(model, variables, tmp_path, classes=classes)
    label_schema = attnseg.load_legend(tmp_path)
    assert label_schema.classes == colours
    attnseg.save(model, variables, tmp_path, classes=label_schema)  # This replaces the bundle.
    assert attnseg.load_legend(tmp_path) == label_schema


def test_frozen_bfloat16_variables_are_saved_as_float32(model, variables, tmp_path):
    variables_bf16 = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), variables)
    attnseg.save(model, freeze(variables_bf16), tmp_path, classes=CLASS_NAMES)
    loaded_arrays = flatten_dict(attnseg.load(tmp_path)[1])
    for path, array in flatten_dict(variables_bf16).items():
        np.testing.assert_array_equal(loaded_arrays[path], np.float32(array), strict=True)


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["soil", "crop"], "has 2 names, but the model predicts 3"),
        (["soil", "crop", "soil"], r"has duplicate names: \['soil'\]"),
        ("abc", "is 'abc'; expected a list of 3"),
        (set(CLASS_NAMES), "is .*; expected a list of 3"),
        (dict(enumerate(CLASS_NAMES)), "has the name 0; expected a non-empty string"),
        (dict.fromkeys(CLASS_NAMES, "red"), "gives 'soil' the colour 'red'"),
        (dict.fromkeys(CLASS_NAMES, (0, 0, 256)), "gives 'soil' the colour"),
    ],
)
def test_invalid_classes_are_rejected(model, variables, tmp_path, classes, message):
    with pytest.raises(attnseg.AttnsegError, match=f"`classes` {message}"):
        attnseg.save(model, variables, tmp_path / "bundle", classes=classes)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("corrupt_tree", "message"),
    [
        (lambda tree: tree["params"], "has no 'params'"),
        (lambda tree: {"params": tree["params"]}, "has no 'batch_stats'"),
        (lambda tree: (tree,), "is a tuple"),
        (lambda tree: replace_array(tree, BIAS_NAME, None), f"lacks .*{BIAS_NAME}"),
        (lambda tree: replace_array(tree, "params/extra", 0), "does not use .*params/extra"),
        (lambda tree: replace_array(tree, BIAS_NAME, np.zeros(4)), r"\(4,\); .* expects \(3,\)"),
        (lambda tree: replace_array(tree, BIAS_NAME, np.full(3, np.nan)), f"{BIAS_NAME} .* NaN"),
    ],
)
def test_invalid_variables_are_rejected(model, variables, tmp_path, corrupt_tree, message):
    with pytest.raises(attnseg.AttnsegError, match=message):
        attnseg.save(model, corrupt_tree(variables), tmp_path / "bundle", classes=CLASS_NAMES)
    assert not list(tmp_path.iterdir())


def test_save_writes_only_bundles_and_replaces_no_other_file(model, variables, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt", tmp_path / "model.onnx"):
        with pytest.raises(attnseg.AttnsegError, match="`output_path`"):
            attnseg.save(model, variables, path, classes=CLASS_NAMES)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_classes_defined_in_a_notebook_are_saved_and_loaded(tmp_path):
    namespace = {"__name__": "__main__", "nn": nn}
    exec(NOTEBOOK_SOURCE, namespace)
    custom_classes = {"head": namespace["Head"], "backbone": namespace["Backbone"]}
    model, variables = attnseg.create(
        **custom_classes, num_classes=3, temperature=2.0, key=jax.random.key(0), pretrained=False
    )
    parameters_only = {"params": variables["params"]}  # The model has no batch norm.
    attnseg.save(model, parameters_only, tmp_path / "bundle", classes=CLASS_NAMES)
    with pytest.raises(attnseg.AttnsegError, match="__main__:"):
        attnseg.load(tmp_path / "bundle")
    attnseg.export(tmp_path / "bundle", tmp_path / "copy", **custom_classes)
    images = make_pixels(1, 64, 64)
    np.testing.assert_array_equal(
        attnseg.apply(*attnseg.load(tmp_path / "copy", **custom_classes), images),
        attnseg.apply(model, variables, images),
    )
