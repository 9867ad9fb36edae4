"""Training and evaluation end to end, on a miniature CamVid."""

import json
import shutil
import socket
from unittest import mock

import jax
import numpy as np
import pytest

import attnseg
from attnseg.cli.main import main
from attnseg.losses import compute_total_loss
from attnseg.storage.artifacts import Run
from attnseg.storage.checkpoints import CheckpointWriter
from attnseg.training.monitor import Monitor
from tests.commands import make_train_command, run_evaluate
from tests.files import make_mask, save_image, write_camvid
from tests.processes import read_logged_events

FIELDS = {
    "augment.crop": "64,64",
    "optimizer.learning_rate": 0.001,
    "train.steps": 4,
    "train.batch_size": 4,
    "train.log_every": 1,
    "train.checkpoint_every": 2,
    "train.eval_every": 2,
}


def make_command(workdir, data, changes=()):
    return make_train_command(workdir, data, FIELDS | dict(changes))


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_camvid(tmp_path_factory.mktemp("data"), shapes=[(40, 56), (70, 90), (65, 33)])


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, data):
    """A finished run, trained with all network calls mocked and counted."""
    workdir = tmp_path_factory.mktemp("runs") / "a"
    network_calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", lambda *a: network_calls.append(a))
        patch.setattr(socket, "getaddrinfo", lambda *a, **_: network_calls.append(a))
        patch.setattr(
            "attnseg.training.objectives.compute_total_loss",
            loss_spy := mock.Mock(wraps=compute_total_loss),
        )
        assert main(make_command(workdir, data)) == 0
    assert not network_calls
    assert loss_spy.call_count == 1  # The first step reused the ahead-of-time trace.
    return workdir


def test_evaluate_reproduces_the_final_validation_score(finished_run, tmp_path, capsys):
    scores = run_evaluate(finished_run, tmp_path)
    events = read_logged_events(finished_run)
    assert scores["miou"] == pytest.approx(events["val/miou", 4].simple_value, rel=1e-6)
    low, high = (events[f"val/miou_{end}", 4].simple_value for end in ("low", "high"))
    assert scores["miou_interval"] == pytest.approx([low, high], rel=1e-6)
    assert (len(scores["iou"]), np.shape(scores["confusion"])) == (11, (11, 11))
    assert "latest checkpoint, step 4" in scores["protocol"]
    assert scores["protocol"] in capsys.readouterr().out
    assert [step for name, step in events if name == "images_per_second"] == [2, 3, 4]
    assert 0 < events["data_wait", 3].simple_value < 1
    assert events["val/predictions", 4].image.width > 0
    assert (finished_run / "predictions.png").exists()


def test_evaluate_selects_the_best_checkpoint(finished_run, tmp_path):
    scores = run_evaluate(finished_run, tmp_path, "--checkpoint=best")
    events = read_logged_events(finished_run)
    assert scores["miou"] == pytest.approx(max(events["val/miou", s].simple_value for s in (2, 4)))
    assert "chosen on val" in scores["protocol"]


def test_protocol_names_the_inference_options_and_training_images(finished_run, tmp_path):
    options = ["--split=train", "--scales=0.5", "--flip", "--window=32x48", "--overlap=0.5"]
    assert run_evaluate(finished_run, tmp_path, *options)["protocol"].startswith(
        "camvid train, 6 images, 6 OF THEM TRAINED ON; "
        "sliding 32x48 window at stride 16x24, scales 0.5, with flip"
    )


def test_validation_on_training_images_is_tagged(finished_run, data, tmp_path):
    run = Run(shutil.copytree(finished_run, tmp_path / "run"))
    metadata = run.read_metadata()
    metadata.config["data"]["val_split"] = "train"
    run.write_metadata(metadata)
    run.final_scores_file.unlink()
    shutil.rmtree(run.events_directory)
    assert main(make_command(run.directory, data, {"data.val_split": "train"})) == 0
    assert {name for name, _ in read_logged_events(run.directory) if name.endswith("miou")} == {
        "trained_on_val/miou"
    }
    assert json.loads(run.final_scores_file.read_text())["trained_on"] == 6


def test_two_runs_are_compared_on_the_same_images(finished_run, tmp_path, capsys):
    other = shutil.copytree(finished_run, tmp_path / "other")
    variables = attnseg.load(other)[1]
    variables["params"]["head"]["classifier"]["conv"]["bias"] = np.float32([1e9] + [0] * 10)
    with CheckpointWriter(Run(other)) as writer:
        writer.save_latest(5, variables, {"unused": np.zeros(1)})
    scores = run_evaluate(finished_run, tmp_path, f"--compare={other}")
    result = scores["comparison"]
    true_counts = np.sum(scores["confusion"], 1)
    expected = 100 * true_counts[0] / true_counts.sum() / np.count_nonzero(true_counts)
    assert result["miou"] == pytest.approx(expected)
    assert result["difference"] == pytest.approx(scores["miou"] - result["miou"])
    assert f"): {result['verdict']}. " in capsys.readouterr().out
    command = ["evaluate", f"--workdir={finished_run}", f"--compare={other}"]
    assert main([*command, "--split=train"]) == 0
    assert "TRAINED ON" in capsys.readouterr().out.splitlines()[-1]
    assert main([*command, f"--json={other / 'final_scores.json'}"]) == 1


def test_profile_needs_neither_data_nor_weights(tmp_path, capsys, monkeypatch):
    fields = ["model.head=fcn", "model.backbone=tiny", "augment.crop=64,32"]
    command = ["profile", "--config=voc_apam_r101", *(f"--config.{field}" for field in fields)]
    assert main([*command, f"--json={tmp_path / 'p.json'}"]) == 0
    figures = json.loads((tmp_path / "p.json").read_text())
    assert figures["conv_gmacs"] * 1e9 == pytest.approx(128 * 3 * 8 + 32 * 512 * (9 * 8 + 21))
    assert figures["memory_gib"] * 2**30 > 4 * (figures["params_m"] * 1e6 + 64 * 32 * 21)
    assert "fcn on tiny, 21 classes, 64x32" in capsys.readouterr().out
    assert main([*command, "--batch_size=1000000000"]) == 1
    assert "Lower --batch_size" in capsys.readouterr().err
    assert main([*command, "--batch_size=0"]) == 1
    assert "--batch_size is 0" in capsys.readouterr().err
    assert main([*command, f"--hlo={tmp_path}"]) == 1
    assert "--hlo needs --target" in capsys.readouterr().err
    monkeypatch.setattr("attnseg.runtime.cross_compilation.has_cuda_plugin", lambda: False)
    assert main([*command, "--target=t4"]) == 1
    assert 'pip install ".[cuda]"' in capsys.readouterr().err


def test_run_resumes_after_data_root_and_worker_count_change(
    finished_run, data, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "report_evaluation", mock.Mock(side_effect=KeyboardInterrupt))
        assert main(make_command(run, data)) == 130
    moved = shutil.copytree(data, tmp_path / "moved")
    assert main(make_command(run, moved, {"data.workers": 1})) == 0
    jax.tree.map(np.testing.assert_array_equal, attnseg.load(run)[1], attnseg.load(finished_run)[1])
    assert (run / "final_scores.json").read_text() == (
        finished_run / "final_scores.json"
    ).read_text()
    assert json.loads((run / "run.json").read_text())["config"]["data"]["root"] == str(moved)


def test_finished_run_is_not_modified(finished_run, data, tmp_path, capsys):
    before = read_modification_times(finished_run)
    assert main(make_command(finished_run, data)) == 0
    unused_head_option = {"model.psp.width": 3}
    assert main(make_command(finished_run, data, unused_head_option)) == 0
    assert main(make_command(finished_run, data, {"seed": 1})) == 1
    assert "seed changed from 0 to 1" in capsys.readouterr().err
    assert main(make_command(finished_run, write_camvid(tmp_path))) == 1
    assert "other training data" in capsys.readouterr().err
    assert read_modification_times(finished_run) == before


def test_unrelated_checkpoint_directory_is_not_overwritten(data, tmp_path, capsys):
    (tmp_path / "checkpoints").mkdir()
    assert main(make_command(tmp_path, data)) == 1
    assert "would write over" in capsys.readouterr().err


def test_non_finite_loss_is_never_checkpointed(data, tmp_path, capsys):
    assert main(make_command(tmp_path, data, {"optimizer.learning_rate": 1e30})) == 1
    assert "at step 2" in capsys.readouterr().err
    with pytest.raises(attnseg.AttnsegError, match="no latest checkpoint"):
        attnseg.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "corrupt_data", "message"),
    [
        ({"data.root": "nowhere"}, None, "nowhere does not exist"),
        ({"data.root": ""}, None, "--config.data.root=DIR"),
        ({"train.stesp": 1}, None, "no field train.stesp"),
        ({"train.steps": 0}, None, "train.steps is 0"),
        ({"model.apam.dropout": 1}, None, "dropout is 1"),
        ({"model.pretrained": True, "model.weights": "w.safetensors"}, None, "no weights file"),
        ({"model.pretrained": True, "model.head": "unet"}, None, "model.pretrained=False"),
        ({}, lambda root: shutil.rmtree(root / "valannot"), "no directory valannot"),
        ({}, lambda root: (root / "val/val2.png").write_text("?"), "val2.png (not an image)"),
        (
            {},
            lambda root: save_image(root / "valannot/val0.png", make_mask([40])[1]),
            "out of range",
        ),
    ],
)
def test_invalid_input_fails_with_an_error_and_creates_no_run(
    tmp_path, capsys, changes, corrupt_data, message
):
    root = write_camvid(tmp_path / "data")
    if corrupt_data:
        corrupt_data(root)
    assert main(make_command(tmp_path / "run", root, changes)) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("error: ")
    assert message in last_line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--split=dev", "train, val, test"),
        ("--scales=0", "in (0, 4]"),
        ("--workdir=x", "not a run"),
        ("--config.seed=1", "Unknown arguments"),
    ],
)
def test_evaluate_rejects_invalid_options(finished_run, capsys, option, message):
    assert main(["evaluate", "--workdir", str(finished_run), option]) == 1
    assert message in capsys.readouterr().err
