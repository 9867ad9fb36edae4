"""Bundles that are exported from runs, and the arguments of `attnseg.export`."""

import json
import os
import shutil

import jax
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import attnseg
from attnseg.cli.main import main
from tests.commands import make_train_command, run_evaluate
from tests.files import write_camvid

CAMVID_CLASS_COUNT = 11
CUSTOM_HEAD_SOURCE = """
import flax.linen as nn

class Head(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, stages, ctx):
        x = stages["stage1"]
        return {"out": nn.Dense(self.num_classes)(x - x.mean((1, 2), keepdims=True))}
"""


def make_short_train_command(workdir, data_root, **model_fields):
    overrides = {f"model.{name}": value for name, value in ({"head": "fcn"} | model_fields).items()}
    return make_train_command(workdir, data_root, overrides | {"train.steps": 2})


def train_model(workdir, data_root, **model_fields):
    assert main(make_short_train_command(workdir, data_root, **model_fields)) == 0
    return workdir


def evaluate_model(workdir, data_root, *flags):
    return run_evaluate(workdir, data_root, f"--data_root={data_root}", *flags)


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    return write_camvid(tmp_path_factory.mktemp("private"), shapes=[(40, 56), (33, 50)])


@pytest.fixture(scope="module")
def run_directory(data_root):
    return train_model(data_root / "run", data_root)


@pytest.fixture(scope="module")
def bundle_directory(data_root, run_directory):
    path = data_root / "bundle"
    for _ in range(2):  # The second export replaces the first.
        assert main(["export", f"--workdir={run_directory}", f"--out={path}"]) == 0
    return path


def test_copied_bundle_is_equivalent_to_its_run(
    data_root, run_directory, bundle_directory, tmp_path, capsys
):
    bundle = shutil.copytree(bundle_directory, tmp_path / "a b [é]")
    assert sorted(path.name for path in bundle.iterdir()) == ["bundle.json", "weights.safetensors"]
    model, variables = attnseg.load(bundle)
    run_model, run_variables = attnseg.load(run_directory)
    assert model == run_model
    jax.tree.map(np.testing.assert_array_equal, variables, run_variables)
    assert attnseg.load_legend(bundle) == attnseg.load_legend(run_directory)

    expected = evaluate_model(run_directory, data_root)
    assert evaluate_model(bundle, data_root, f"--report={tmp_path / 'report.html'}") == expected
    assert evaluate_model(bundle, data_root, "--split=train")["trained_on"] == 6
    metadata_text = (bundle / "bundle.json").read_text()
    assert json.loads(metadata_text)["scores"]["miou"] == expected["miou"]
    assert data_root.name not in metadata_text  # A bundle must not disclose local paths.

    images = str(data_root / "val")
    assert main(["predict", f"--workdir={bundle}", f"--out={tmp_path}", images]) == 0
    train_model(tmp_path / "finetuned", data_root, start_from=bundle)
    assert "Reset: nothing" in capsys.readouterr().err


def make_metadata_editor(**changes):
    def edit_metadata(bundle):
        fields = json.loads((bundle / "bundle.json").read_text())
        for name, value in changes.items():
            section = fields if name in fields else fields["model"]
            section[name] = value
        (bundle / "bundle.json").write_text(json.dumps(fields))

    return edit_metadata


def flip_weight_bit(bundle):
    content = bytearray((bundle / "weights.safetensors").read_bytes())
    content[-1] ^= 1
    (bundle / "weights.safetensors").write_bytes(content)


@pytest.mark.parametrize(
    ("corrupt_bundle", "message"),
    [
        (flip_weight_bit, "weights.safetensors is damaged"),
        (lambda bundle: os.truncate(bundle / "bundle.json", 99), "bundle.json is damaged"),
        (lambda bundle: (bundle / "bundle.json").unlink(), "bundle.json is missing"),
        (lambda bundle: (bundle / "weights.safetensors").unlink(), "safetensors is missing"),
        (make_metadata_editor(format_version=99), "Upgrade attnseg"),
        (make_metadata_editor(classes=["a"]), "bundle.json is damaged"),
        (make_metadata_editor(output_stride=8), "checksum"),
        (make_metadata_editor(config={}), "bundle.json is damaged"),
        (make_metadata_editor(width="wide"), "Cannot build the model in .*bundle.json"),
        (make_metadata_editor(head="untrusted_module:Head"), "does not import code"),
    ],
)
def test_load_rejects_corrupt_or_newer_bundle(bundle_directory, tmp_path, corrupt_bundle, message):
    bundle = shutil.copytree(bundle_directory, tmp_path / "bundle")
    corrupt_bundle(bundle)
    with pytest.raises(attnseg.AttnsegError, match=message):
        attnseg.load(bundle)


@pytest.mark.parametrize(
    ("output_format", "name"), [("bundle", "run"), ("bundle", "val"), ("onnx", "run/run.json")]
)
def test_export_does_not_replace_other_files(data_root, run_directory, output_format, name):
    with pytest.raises(attnseg.AttnsegError, match=r"`output_path`.* (Name a new|Choose another)"):
        attnseg.export(run_directory, data_root / name, format=output_format)


@pytest.mark.parametrize(("size", "expected_size"), [(32, [32, 32]), ((24, 40), [24, 40])])
def test_export_returns_its_verification_and_prints_nothing(
    bundle_directory, tmp_path, capsys, size, expected_size
):
    path = tmp_path / "model.onnx"
    result = attnseg.export(str(bundle_directory), str(path), size=size, progress=False)
    assert result.path == path
    assert result.format == "onnx"
    assert result.pixel_agreement > 0.99
    assert 0 < result.relative_error < 1e-4
    assert onnxruntime.InferenceSession(path).get_inputs()[0].shape == ["N", *expected_size, 3]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("size", size) for size in (0, (), (1, 2, 3), (32, 1.5), "64", 5000)),
        ("batch_size", -1),
        ("checkpoint", "first"),
        ("format", "tflite"),
    ],
)
def test_export_error_names_the_invalid_argument(run_directory, tmp_path, name, value):
    with pytest.raises(attnseg.AttnsegError, match=f"`{name}` is "):
        attnseg.export(run_directory, tmp_path / "model.onnx", **{name: value})


def test_commands_report_checkpoint_file_with_checksum_mismatch(
    data_root, run_directory, tmp_path, capsys
):
    run = shutil.copytree(run_directory, tmp_path / "run")
    (run / "final_scores.json").unlink()
    largest_file = max(run.glob("checkpoints/latest/*/variables/**/d/*"), key=os.path.getsize)
    with largest_file.open("r+b") as file:
        file.seek(largest_file.stat().st_size // 2)
        file.write(bytes(4096))
    for command in (
        ["evaluate", f"--workdir={run}"],
        ["export", f"--workdir={run}", f"--out={tmp_path / 'bundle'}"],
        make_short_train_command(run, data_root),
        make_short_train_command(tmp_path / "finetuned", data_root, start_from=run),
    ):
        assert main(command) == 1
        assert f"{largest_file.name} fails its checksum" in capsys.readouterr().err


@pytest.mark.slow
def test_custom_head_is_trained_exported_and_evaluated(data_root, tmp_path, monkeypatch):
    (tmp_path / "my_heads.py").write_text(CUSTOM_HEAD_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    run = train_model(tmp_path / "run", data_root, head="my_heads:Head")
    bundle = attnseg.export(run, tmp_path / "bundle").path
    flags = ["--head=my_heads:Head", "--size=40x56", f"--out={tmp_path / 'model.onnx'}"]
    assert main(["export", f"--workdir={bundle}", *flags]) == 0
    for source in (run, bundle):
        train_model(tmp_path / f"from_{source.name}", data_root, start_from=source)

    model, variables = attnseg.load(bundle, head="my_heads:Head")
    expected_confusion = 0
    for path in (data_root / "val").iterdir():
        mask = np.asarray(Image.open(data_root / "valannot" / path.name))
        labels = np.where(mask == CAMVID_CLASS_COUNT, 255, mask)
        predictions = attnseg.apply(model, variables, np.asarray(Image.open(path))).argmax(-1)
        expected_confusion += attnseg.confusion_matrix(labels, predictions, CAMVID_CLASS_COUNT)
    scores = evaluate_model(bundle, data_root, "--head=my_heads:Head")
    assert scores["confusion"] == expected_confusion.tolist()
