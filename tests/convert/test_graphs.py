"""ONNX and StableHLO exports, compared with `attnseg.apply`."""

import json
import subprocess
import sys

import jax
import numpy as np
import onnxruntime
import pytest

import attnseg
from attnseg.convert import onnx_rules
from attnseg.convert.export import export_graph
from attnseg.labels import make_identity_schema
from attnseg.models.factory import build_model, get_variable_shapes
from tests.arrays import (
    RECIPE_DAFE_OPTIONS,
    compute_relative_error,
    make_pixels,
    make_random_variables,
)
from tests.tiny import SMALL_HEAD_OPTIONS

LABEL_SCHEMA = make_identity_schema({"<b>é": (0, 0, 0), 'a "b"': (1, 2, 3), "c": (9, 9, 9)})
SIZE = (45, 58)

# A module that is None in sys.modules cannot be imported.
SCRIPT_TEMPLATE = """
import sys
import numpy as np
sys.modules.update(attnseg=None, flax=None)
path = sys.argv[1]
images = np.load(sys.argv[2])
{inference}
np.save(sys.argv[2], logits)
"""
INFERENCE_SCRIPTS = {
    "onnx": """
sys.modules.update(jax=None, onnx=None)
import onnxruntime
logits = onnxruntime.InferenceSession(path).run(None, {"images": images})[0]""",
    "stablehlo": """
import jax
logits = jax.export.deserialize(bytearray(open(path, "rb").read())).call(images)""",
}


def make_random_model(head, backbone="tiny", **options):
    model = build_model(
        head=head, backbone=backbone, num_classes=3, **SMALL_HEAD_OPTIONS[head] | options
    )
    return model, make_random_variables(get_variable_shapes(model))


def run_without_attnseg(graph_format, path, images):
    array_path = path.with_suffix(".npy")
    np.save(array_path, images)
    script = SCRIPT_TEMPLATE.format(inference=INFERENCE_SCRIPTS[graph_format])
    subprocess.run([sys.executable, "-c", script, path, array_path], check=True)
    return np.load(array_path)


def compute_onnx_error(path, model, variables, images):
    (logits,) = onnxruntime.InferenceSession(path).run(None, {"images": images})
    with jax.default_matmul_precision("highest"):  # Reuses the export's compiled program.
        return compute_relative_error(logits, attnseg.apply(model, variables, images))


@pytest.mark.parametrize(
    ("head", "backbone", "options"),
    [
        pytest.param("apam", "resnet18", {"output_stride": 16}, marks=pytest.mark.exhaustive),
        ("dafe", "dinov2tiny", RECIPE_DAFE_OPTIONS | {"scale": 0.75}),
    ],
)
def test_graphs_run_without_attnseg_at_any_batch_size_and_store_class_names(
    tmp_path, monkeypatch, head, backbone, options
):
    monkeypatch.setattr(onnx_rules, "_ATTENTION_CHUNK_SCORES", 5000)
    model, variables = make_random_model(head, backbone, **options)
    images = make_pixels(2, *SIZE)
    indices = [0, 1, 0]  # The export itself is verified with a batch of two.
    expected = np.asarray(attnseg.apply(model, variables, images))[indices]
    jax_settings = dict(jax.config.values)
    for graph_format in INFERENCE_SCRIPTS:
        path = tmp_path / graph_format
        export_graph(path, graph_format, model, variables, LABEL_SCHEMA, SIZE)
        logits = run_without_attnseg(graph_format, path, images[indices])
        assert compute_relative_error(logits, expected) < 1e-4
        assert attnseg.__path__[0].encode() not in path.read_bytes()
    assert jax_settings.items() <= jax.config.values.items()

    stablehlo = (tmp_path / "stablehlo").read_bytes()
    assert b"StableHLO_v1.15.0" in stablehlo  # The version that jax 0.10.2 writes.
    stablehlo_properties = json.loads(jax.export.deserialize(bytearray(stablehlo)).fun_name)
    assert stablehlo_properties["classes"] == list(LABEL_SCHEMA.classes)
    onnx_metadata = onnxruntime.InferenceSession(tmp_path / "onnx").get_modelmeta()
    assert json.loads(onnx_metadata.custom_metadata_map["classes"]) == list(LABEL_SCHEMA.classes)


@pytest.mark.slow
@pytest.mark.parametrize("head", sorted(SMALL_HEAD_OPTIONS.keys() - {"dafe"}))
def test_onnx_matches_apply_for_every_head(tmp_path, head):
    options = {"pooling": "max", "fusion": "concat"} if head == "apam" else {}
    model, variables = make_random_model(head, **options)
    path = tmp_path / "model.onnx"
    verification = export_graph(path, "onnx", model, variables, LABEL_SCHEMA, SIZE)
    assert verification.pixel_agreement == 1
    assert compute_onnx_error(path, model, variables, make_pixels(2, *SIZE)) < 1e-4


def test_incorrect_export_is_discarded(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    path.write_text("previous export")
    monkeypatch.setitem(onnx_rules.FUNCTION_RULES, "relu", lambda graph, output_shape, x: x)
    with pytest.raises(attnseg.AttnsegError, match="differ from the model's"):
        export_graph(path, "onnx", *make_random_model("fcn"), LABEL_SCHEMA, SIZE, batch_size=1)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous export"]


def test_onnx_replaces_nan_and_clips_outliers(tmp_path):
    image_format = attnseg.ImageFormat(1, "float32", [(-5, 15)])
    model, variables = make_random_model("fcn", image_format=image_format)
    path = tmp_path / "model.onnx"
    export_graph(path, "onnx", model, variables, LABEL_SCHEMA, (16, 16))
    images = np.float32(make_pixels(2, 16, 16)[..., :1] / 16)
    images[0, 0, ::8, 0] = [np.nan, -np.inf]
    assert compute_onnx_error(path, model, variables, images) < 1e-4
