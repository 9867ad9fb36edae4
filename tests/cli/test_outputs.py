"""Every output is written atomically, and replaces only what attnseg wrote."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import attnseg
from attnseg.cli.main import main
from attnseg.filesystem import stage_output
from attnseg.storage.outputs import check_output, write_json
from tests.commands import TINY_FIELDS, format_overrides, make_train_command
from tests.files import write_camvid

MODEL_FLAGS = ["--config=demo", *format_overrides(TINY_FIELDS)]
COMMANDS = {
    "scores.json": ["evaluate", "--workdir=run", "--json"],
    "report.html": ["evaluate", "--workdir=run", "--report"],
    "sheet.html": ["check", ".", "--sheet"],
    "profile.json": ["profile", *MODEL_FLAGS, "--json"],
    "model.onnx": ["export", "--workdir=run", "--size=32", "--out"],
    "model.stablehlo": ["export", "--workdir=run", "--size=32", "--out"],
}
USER_FILES = {
    ".json": b'{\n  "miou": 1,\n  "annotations": [{"generator": "attnseg"}]\n}\n',
    ".html": b'<!doctype html>\n<html lang="en">\n<title>attnseg</title>',
    ".onnx": onnx.helper.make_model(onnx.GraphProto(), producer_name="pytorch").SerializeToString(),
    ".stablehlo": b"ML\xefR StableHLO_v1.15.0",
    ".md": b"### Results\n\n| Network | mIoU |\n",
    ".tex": b"\\begin{table}\\centering\n\\caption{Results}\n",
    ".csv": b"Network,mIoU\nmine,1\n",
    ".txt": b"HloModule jit_step\n",
    ".lock": b"pinned==1.0\n",
}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    root = write_camvid(tmp_path_factory.mktemp("data"), shapes=[(32, 32)])
    assert (
        main(make_train_command(root / "run", root, {"model.head": "fcn", "train.steps": 1})) == 0
    )
    return root / "run"


@pytest.fixture(autouse=True)
def working_directory(run_directory, tmp_path, monkeypatch):
    shutil.copytree(run_directory, tmp_path / "run")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize("name", COMMANDS)
def test_user_file_is_not_replaced(name, is_linked, capsys):
    content = USER_FILES[Path(name).suffix]
    if is_linked:
        Path(name).symlink_to("target")
    Path(name).write_bytes(content)
    assert main([*COMMANDS[name], name]) == 1
    assert f"would replace {name}" in capsys.readouterr().err
    assert Path(name).read_bytes() == content


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["profile", *MODEL_FLAGS, "--target=t4", "--hlo=."], "inference.txt"),
        *(
            (["table", "table2", "--workdir=.", "--no_training"], name)
            for name in ("table2.md", "table2.tex", "table2.csv", "table2_runs.csv", "tables.lock")
        ),
    ],
)
def test_user_file_in_an_output_directory_is_not_replaced(command, name, capsys):
    content = USER_FILES[Path(name).suffix]
    Path(name).write_bytes(content)
    assert main(command) == 1
    assert f"would replace {name}" in capsys.readouterr().err
    assert Path(name).read_bytes() == content


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"sheet.html"}))
def test_output_is_written_through_a_link_and_recognized_again(name):
    Path(name).symlink_to("new/target")
    assert main([*COMMANDS[name], name]) == 0
    assert Path(name).is_symlink() and list(Path("new").iterdir()) == [Path("new/target")]
    check_output(Path(name), "--out", Path(name).suffix[1:])


def test_export_format_is_inferred_from_the_suffix(capsys):
    assert main([*COMMANDS["model.onnx"], "model.ONNX"]) == 0
    assert onnx.load_from_string(Path("model.ONNX").read_bytes()).graph.input[0].name == "images"
    for other_format in ("bundle", "stablehlo"):
        assert main([*COMMANDS["model.onnx"], "other.onnx", f"--format={other_format}"]) == 1
        assert "has the suffix of onnx" in capsys.readouterr().err


def test_outputs_of_released_versions_are_recognized():
    scores = {"miou": 1.0, "pixel_accuracy": 2.0, "protocol": "val"}
    profile = {"head": "fcn", "backbone": "resnet18", "num_classes": 2, "size": [512, 512]}
    profile |= {"params_m": 1.5, "prediction_params_m": 1.5, "table4_params_m": 2.0}
    for fields in (scores, profile):
        Path("a.json").write_text(json.dumps(fields, indent=2))
        check_output(Path("a.json"), "--json", "json")
    Path("a.html").write_text(
        "<!doctype html>\n<title>run: evaluation</title>\n<style>\n"
        ":root { color-scheme: light dark; --ink: #1c2230; --soft: #626b7f; }"
    )
    check_output(Path("a.html"), "--report", "html")


@pytest.mark.parametrize("name", ["run.json", "final_scores.json"])
def test_files_of_any_run_are_protected(name, capsys):
    shutil.copytree("run", "other")
    Path("link.json").symlink_to(f"other/{name}")
    assert main([*COMMANDS["scores.json"], "link.json"]) == 1
    assert "belongs to a run" in capsys.readouterr().err


def test_directory_and_link_loop_are_rejected():
    Path("loop").symlink_to("loop")
    for name in ("run", "loop"):
        with pytest.raises(attnseg.AttnsegError, match=name):
            check_output(Path(name), "--json", "json")


@pytest.mark.parametrize("command", [["export", "--workdir=run"], ["import", "model.pth"]])
@pytest.mark.parametrize("name", ["weights.safetensors", "bundle.json", "notes.txt"])
@pytest.mark.parametrize("is_in_bundle", [False, True])
def test_bundle_does_not_replace_user_files(command, name, is_in_bundle, capsys):
    if is_in_bundle:
        shutil.copytree(Path(__file__).parents[1] / "storage/released/bundle1", "out")
    Path("out").mkdir(exist_ok=True)
    Path("out", name).write_text("{}")
    assert main([*command, "--out=out"]) == 1
    assert "Name a new directory" in capsys.readouterr().err
    assert Path("out", name).read_text() == "{}"


def test_failed_replacement_of_a_directory_keeps_the_earlier_one(monkeypatch):
    def fail_for_staged(source, target):
        if source.name == "staged":
            raise OSError(5, "Input/output error")
        os.rename(source, target)  # noqa: PTH104

    monkeypatch.setattr(Path, "rename", fail_for_staged)
    with pytest.raises(OSError, match="run"), stage_output(Path("run")) as staged:
        staged.mkdir()
    assert list(Path().iterdir()) == [Path("run")] and Path("run/run.json").is_file()


def test_bundle_is_written_into_the_working_directory(tmp_path, monkeypatch):
    Path("out").mkdir()
    monkeypatch.chdir("out")
    assert main(["export", f"--workdir={tmp_path / 'run'}", "--out=."]) == 0
    assert sorted(map(str, Path().iterdir())) == ["bundle.json", "weights.safetensors"]


def test_scores_without_per_image_counts_are_exported():
    scores = {"miou": 23.3, "pixel_accuracy": 63.9, "protocol": "val", "iou": {"sky": 23.3}}
    Path("run/final_scores.json").write_text(json.dumps(scores | {"confusion": [[1]]}))
    assert main(["export", "--workdir=run", "--out=bundle"]) == 0
    assert json.loads(Path("bundle/bundle.json").read_text())["scores"] == scores


def test_json_is_written_to_redirected_standard_output_in_order():
    script = (
        "from attnseg.storage.outputs import *; path = Path('/dev/stdout'); print('before'); "
        "check_output(path, '--json', 'json'); write_json(path, {}); print('after')"
    )
    with Path("log").open("w") as log:
        subprocess.run([sys.executable, "-c", script], stdout=log, check=True)
    assert Path("log").read_text() == 'before\n{\n  "generator": "attnseg"\n}\nafter\n'
    write_json(Path(os.devnull), {})
    assert Path(os.devnull).is_char_device()


def test_profile_counts_frozen_parameters_separately():
    options = ["--config.model.frozen=backbone", "--config.model.head=fcn", "--json=p.json"]
    assert main(["profile", "--config=demo", "--config.model.backbone=tiny", *options]) == 0
    figures = json.loads(Path("p.json").read_text())
    assert figures["frozen_params_m"] * 1e6 == pytest.approx(3 * 8 + 2 * 8)
    assert figures["params_m"] * 1e6 == pytest.approx(9 * 8 * 64 + 2 * 64 + 65 * 4)
