"""`attnseg.train`: its observer, interruption from a notebook, and extending a run."""

import asyncio
import contextlib
import io
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import pytest

import attnseg
from attnseg.storage.artifacts import Run
from attnseg.training.resuming import describe_config_changes, read_resumable_metadata
from attnseg.training.step import TrainStep
from tests.files import write_camvid
from tests.processes import read_curve, read_logged_events, read_metrics_rows
from tests.training.runs import (
    assert_same_run,
    make_camvid_config,
    make_config,
    make_raising_observer,
)


class FinishedRun(NamedTuple):
    run: Run
    scores: object
    observed_rows: list
    output: str


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_camvid(tmp_path_factory.mktemp("data"), shapes=[(32, 32)])


def make_config_with_steps(root, steps):
    fields = {"train.steps": steps, "train.eval_every": 4, "model.fcn.dropout": 0.1}
    return make_camvid_config(root, fields)


@pytest.fixture(scope="module")
def baseline(root):
    """Train six steps without interruption."""
    config = make_config_with_steps(root, 6)
    rows = []
    with contextlib.redirect_stderr(io.StringIO()) as output:
        scores = attnseg.train(config, root / "run", observer=rows.append)
    assert config == make_config_with_steps(root, 6)
    return FinishedRun(Run(root / "run"), scores, rows, output.getvalue())


def test_observer_receives_the_rows_of_metrics_jsonl(baseline):
    rows = baseline.observed_rows
    assert rows == read_metrics_rows(baseline.run.directory)
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 4, 5, 6, 6]
    assert rows[-1]["val/miou"] == baseline.scores.miou
    for metric in ("iou", "dice", "precision", "recall"):
        assert any(name.startswith(f"{metric}/") for name in rows[-1])
    events = read_logged_events(baseline.run.directory)
    assert {(name, row["step"]) for row in rows for name in row if name != "step"} == {
        key for key, value in events.items() if value.HasField("simple_value")
    }


def test_class_scores_are_reported_at_the_end(baseline):
    assert baseline.scores.format_table() in baseline.output


def test_finished_run_returns_its_scores_and_explains_how_to_extend(root, baseline, capsys):
    assert attnseg.train(make_config_with_steps(root, 6), baseline.run.directory) == baseline.scores
    assert "`train.steps=12`" in capsys.readouterr().err


def test_interrupted_training_saves_and_resumes_exactly(root, baseline, tmp_path, capfd):
    run = Run(tmp_path / "run")
    handlers = []

    def train(observer=None):
        config = make_config_with_steps(root, 6)
        return attnseg.train(config, run.directory, observer=observer, progress=False)

    def interrupt_at_step_2(row):
        handlers.append(signal.getsignal(signal.SIGTERM))
        make_raising_observer(2, KeyboardInterrupt)(row)

    async def interrupt_in_event_loop():
        with pytest.raises(KeyboardInterrupt) as interruption:
            train(interrupt_at_step_2)
        return interruption  # A notebook also keeps the traceback, and so every local variable.

    threads_before = set(threading.enumerate())
    interruption = asyncio.run(interrupt_in_event_loop())
    assert run.get_step() == 2
    assert handlers == [signal.getsignal(signal.SIGTERM)] * 2
    assert not (run.directory / "run.lock").exists()
    deadline = time.monotonic() + 10
    while threads := [
        thread for thread in set(threading.enumerate()) - threads_before if not thread.daemon
    ]:
        assert time.monotonic() < deadline, (threads, interruption)
        time.sleep(0.01)

    # An observer's exception stops training one step later, before that step's validation.
    with pytest.raises(ConnectionError):
        train(make_raising_observer(3, ConnectionError))
    assert run.get_step() == 4

    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(train).result() == baseline.scores
    assert capfd.readouterr() == ("", "")
    assert_same_run(run.directory, baseline.run.directory)


def test_interrupt_that_loses_the_donated_state_saves_nothing(root, tmp_path, monkeypatch):
    call_step = TrainStep.__call__

    def interrupt_third_step(self, state, batch, index):
        result = call_step(self, state, batch, index)
        if index == 2:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(TrainStep, "__call__", interrupt_third_step)
    with pytest.raises(KeyboardInterrupt):
        attnseg.train(make_config_with_steps(root, 6), tmp_path)
    assert Run(tmp_path).get_step() == 0


def test_extension_is_crash_safe_and_resumes_exactly(root, baseline, tmp_path, capsys):
    config = make_config_with_steps(root, 10)
    expected = Run(shutil.copytree(baseline.run.directory, tmp_path / "expected"))
    scores = attnseg.train(config, expected.directory)
    learning_rate = config.optimizer.learning_rate * (1 - 6 / 10) ** 0.9
    output = capsys.readouterr().err
    assert "from 6 to 10 steps" in output
    assert f"resumes at {learning_rate:.3g}" in output
    assert read_curve(expected.directory, "learning_rate")[7] == pytest.approx(learning_rate)
    miou_curve = read_curve(expected.directory, "val/miou")
    assert list(miou_curve) == [4, 6, 8, 10]
    assert expected.get_step("best") == max(miou_curve, key=miou_curve.get)
    assert expected.read_score_summary()["miou"] == scores.miou

    # A failure before the extension's first checkpoint keeps the metadata and the scores.
    run = Run(shutil.copytree(baseline.run.directory, tmp_path / "run"))
    with (
        mock.patch("attnseg.training.trainer.is_finite", return_value=False),
        pytest.raises(attnseg.AttnsegError, match="not finite after step 8"),
    ):
        attnseg.train(config, run.directory)
    assert run.read_metadata() == baseline.run.read_metadata()
    assert run.read_score_summary() == baseline.run.read_score_summary()
    assert run.read_curves() == baseline.run.read_curves()

    with pytest.raises(KeyboardInterrupt):
        attnseg.train(config, run.directory, observer=make_raising_observer(7, KeyboardInterrupt))
    assert run.get_step() == 7
    assert not run.final_scores_file.exists()
    assert run.read_metadata().config["train"]["steps"] == 10
    attnseg.train(config, run.directory)
    assert_same_run(run.directory, expected.directory)


def test_fewer_steps_are_rejected(root, baseline):
    with pytest.raises(attnseg.AttnsegError, match=r"Set `train\.steps=6` or more"):
        attnseg.train(make_config_with_steps(root, 5), baseline.run.directory)


def test_more_steps_are_a_config_change_unless_extension_is_allowed(root, baseline):
    config = make_config_with_steps(root, 7).to_dict()
    assert read_resumable_metadata(baseline.run, config, allow_extension=True)
    with pytest.raises(attnseg.AttnsegError, match=r"train\.steps changed from 6 to 7"):
        read_resumable_metadata(baseline.run, config)


@pytest.mark.parametrize(
    "field", ["model.head_options.x", "model.backbone_options.x", "loss.objective_options.x"]
)
def test_custom_options_must_not_change(field):
    unset, one, two = (make_config(fields).to_dict() for fields in ({}, {field: 1}, {field: 2}))
    assert describe_config_changes(one, one) == []
    assert describe_config_changes(one, two) == [f"{field} changed from 1 to 2"]
    assert describe_config_changes(unset, one) == [f"{field}=1 was added"]
    assert describe_config_changes(one, unset) == [f"{field}=1 was removed"]


def test_metrics_file_outside_a_run_is_not_overwritten(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("{}\n")
    with pytest.raises(attnseg.AttnsegError, match=r"write over: metrics\.jsonl"):
        attnseg.train(make_config({}), tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "{}\n"


def test_invalid_arguments_are_rejected_before_jax_is_imported(tmp_path):
    script = """if True:
        import sys, attnseg, pytest
        config = attnseg.load_config("demo")
        with pytest.raises(attnseg.AttnsegError, match="`observer` is 3"):
            attnseg.train(config, sys.argv[1], observer=3)
        with pytest.raises(attnseg.AttnsegError, match="is a file"):
            attnseg.train(config, sys.argv[1])
        with pytest.raises(attnseg.AttnsegError, match="load_config"):
            attnseg.train("demo", sys.argv[1])
        assert not sys.modules.keys() & {"jax", "torch", "tensorboardX"}
    """
    (tmp_path / "file").touch()
    subprocess.run([sys.executable, "-c", script, tmp_path / "file"], check=True)
