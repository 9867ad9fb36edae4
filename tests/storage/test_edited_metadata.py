"""An edited run.json or bundle.json gives an error that names it, never a traceback."""

import json
import shutil
from pathlib import Path

import pytest

import attnseg
from attnseg.cli.main import main
from attnseg.storage.artifacts import open_artifact

RELEASED = Path(__file__).parent / "released"
PLACEHOLDER = "<edited>"
FOLDER_DATA = {"name": "folder", "root": "", "val_split": "val"}


def edit_metadata(tmp_path, name, field, text):
    """Copy a released model, and replace a dotted `field` by JSON `text`, or delete it for None."""
    artifact = open_artifact(shutil.copytree(RELEASED / name, tmp_path / name))
    fields = json.loads(artifact.metadata_file.read_text())
    section = fields
    *parents, key = field.split(".")
    for parent in parents:
        section = section[parent]
    section[key] = PLACEHOLDER
    if text is None:
        del section[key]
    artifact.metadata_file.write_text(json.dumps(fields).replace(f'"{PLACEHOLDER}"', text or ""))
    return artifact


@pytest.mark.parametrize("name", ["run2", "bundle1"])
@pytest.mark.parametrize(
    ("field", "text"),
    [
        *(("format_version", text) for text in (None, "true", "1.0", '"1"', "0")),
        *(("config.seed", text) for text in ("Infinity", "NaN", "1e999", "9" * 5000)),
        *(("config.seed", "[" * depth + "]" * depth) for depth in (500, 100_000)),
        *(("classes", text) for text in (None, '"abcd"', "[1, 2, 3, 4]", '["a", "a", "b", "c"]')),
        ("colours", json.dumps([[0, 0, 300]] * 4)),
        ("label_map.0", "[0]"),
        ("label_map.99999999999", "0"),
        ("label_map.", "0"),
        ("mask_style", '"png"'),
        ("mask_threshold", '"128"'),
        ("train_hashes", "7"),
        ("made_split", "[]"),
        ("config.data.root", "null"),
        ("config.data.name", None),
        ("config", json.dumps({"data": FOLDER_DATA, "eval": {}, "model": {}})),
        ("config.eval.scales", '"1"'),
        ("config.eval.tile", "1.5"),
        ("config.model", "3"),
        ("model.backbone", None),
        ("model.image_format", '{"channel_count": 3}'),
        ("model.image_format", '{"channel_count": 3, "dtype": "uint16", "intensity_ranges": []}'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_every_command_reports_the_damaged_file(tmp_path, capsys, name, field, text):
    artifact = edit_metadata(tmp_path, name, field, text)
    workdir = f"--workdir={artifact.directory}"
    commands = [
        ["evaluate", workdir],
        ["predict", workdir, f"--out={tmp_path / 'masks'}", str(tmp_path)],
        ["export", workdir, f"--out={tmp_path / 'model.onnx'}"],
    ]
    if name == "run2":
        commands.append(["train", "--config=demo", workdir])
    for command in commands:
        assert main(command) == 1
        assert f"{artifact.metadata_file} is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("field", ["width", "bases", "scale", "output_stride"])
@pytest.mark.parametrize("text", ['"x"', "[[1]]"])
def test_invalid_model_argument_is_reported(tmp_path, field, text):
    artifact = edit_metadata(tmp_path, "run2", f"model.{field}", text)
    with pytest.raises(attnseg.AttnsegError, match=r"run\.json"):
        attnseg.load(artifact.directory)
