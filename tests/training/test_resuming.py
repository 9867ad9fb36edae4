"""Runs that are killed, receive signals, or run out of disk space or memory."""

import os
import random
import resource
import shutil
import signal
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest

from attnseg.cli.main import main
from attnseg.filesystem import get_cache_directory
from attnseg.storage.artifacts import Run
from attnseg.storage.lock import lock_run
from attnseg.training import trainer
from attnseg.training.monitor import Monitor
from attnseg.training.step import TrainStep
from tests.files import write_camvid
from tests.processes import Process, make_process_command
from tests.training.runs import assert_same_run

KILL_COUNT = int(os.environ.get("ATTNSEG_TEST_KILLS", 3))
TRAIN_FIELDS = {"steps": 12 * KILL_COUNT, "checkpoint_every": 3, "eval_every": 6}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_camvid(tmp_path_factory.mktemp("data"), [("train", 60), ("val", 3)])


@pytest.fixture(scope="module")
def uninterrupted_run(root):
    assert main(make_process_command(root / "run", root, **TRAIN_FIELDS)) == 0
    return root / "run"


@contextmanager
def call_at_step(step, action, method_name="report_steps"):
    """Call `action` just before the `Monitor` method `method_name` is called for `step`."""
    original_method = getattr(Monitor, method_name)

    def call_action_and_report(self, reported_step, *arguments):
        if reported_step == step:
            action()
        original_method(self, reported_step, *arguments)

    with mock.patch.object(Monitor, method_name, call_action_and_report):
        yield


@pytest.mark.slow
def test_run_resumes_exactly_after_sigkill_in_any_phase(root, uninterrupted_run, tmp_path):
    rng = random.Random(0)
    workdir = tmp_path / "run"
    cache = tmp_path / "cache"
    command = make_process_command(workdir, root, **TRAIN_FIELDS)
    phases = {  # The condition that starts each phase, and the longest delay after it in seconds.
        "preparing": (lambda: any(cache.glob("prepared/partial-*/*")), 0.02),
        "saving": (lambda: any(workdir.glob("checkpoints/*/*tmp*")), 0.15),
        "training": (lambda: "\nstep" in process.log, 0.5),
        "starting": (lambda: True, 5),
    }
    for index in range(KILL_COUNT):
        phase = list(phases)[index % len(phases)]
        has_started, max_delay = phases[phase]
        if phase == "preparing":
            shutil.rmtree(cache / "prepared", ignore_errors=True)
        process = Process(command, tmp_path / "log", ATTNSEG_CACHE=str(cache))
        process.wait_until(has_started)
        time.sleep(rng.uniform(0, max_delay))
        process.kill()
        assert process.wait_for_exit() == -signal.SIGKILL, process.log
    assert main(command) == 0
    assert_same_run(workdir, uninterrupted_run)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_run_resumes_exactly_after_signals_a_full_disk_and_a_damaged_cache(
    root, uninterrupted_run, tmp_path, capsys
):
    run = Run(tmp_path / "run")
    command = make_process_command(run.directory, root, **TRAIN_FIELDS)
    for step, signal_number in ((1, signal.SIGTERM), (3, signal.SIGINT)):
        with call_at_step(step, partial(signal.raise_signal, signal_number)):
            assert main(command) == 128 + signal_number
        assert run.get_step() == step + 1

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with mock.patch.object(Monitor, "_write_metrics"), call_at_step(6, limit_file_size):
            assert main(command) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"checkpoint in {run.directory} (File too large)" in capsys.readouterr().err
    assert run.get_step() == 4

    with call_at_step(12, mock.Mock(side_effect=KeyboardInterrupt), "report_evaluation"):
        assert main(command) == 130
    assert run.get_step() == 12
    for path in get_cache_directory("prepared").glob("camvid-train*/**/*.array_record*"):
        path.write_bytes(bytes(path.stat().st_size))
    if main(command):
        assert "prepares it again" in capsys.readouterr().err
        assert main(command) == 0
    assert_same_run(run.directory, uninterrupted_run)


def test_run_resumes_exactly_after_a_signal_in_validation_and_zeros_in_the_logs(
    root, uninterrupted_run, tmp_path
):
    command = make_process_command(tmp_path, root, **TRAIN_FIELDS)
    evaluate_split = trainer.evaluate_split

    def signal_and_evaluate(*arguments, **options):
        signal.raise_signal(signal.SIGTERM)
        return evaluate_split(*arguments, **options)

    with mock.patch.object(trainer, "evaluate_split", signal_and_evaluate):
        assert main(command) == 128 + signal.SIGTERM
    assert Run(tmp_path).get_step() == 6
    with call_at_step(9, mock.Mock(side_effect=KeyboardInterrupt)):
        assert main(command) == 130
    for path in (max((tmp_path / "events").iterdir()), tmp_path / "metrics.jsonl"):
        with path.open("ab") as file:
            file.write(bytes(4096))
    assert main(command) == 0
    assert_same_run(tmp_path, uninterrupted_run)


def test_sighup_saves_despite_a_broken_pipe_and_a_late_signal_sets_the_exit_status(
    root, uninterrupted_run, tmp_path, monkeypatch, request
):
    command = make_process_command(tmp_path, root, **TRAIN_FIELDS)
    previous_handler = signal.signal(signal.SIGHUP, print)
    request.addfinalizer(partial(signal.signal, signal.SIGHUP, previous_handler))

    def close_terminal():
        monkeypatch.setattr("tqdm.tqdm.write", mock.Mock(side_effect=BrokenPipeError))
        signal.raise_signal(signal.SIGHUP)

    with call_at_step(1, close_terminal):
        assert main(command) == 128 + signal.SIGHUP
    assert Run(tmp_path).get_step() == 2
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # nohup does this.
    terminate = partial(signal.raise_signal, signal.SIGTERM)
    with (
        call_at_step(4, close_terminal),
        call_at_step(TRAIN_FIELDS["steps"], terminate, "report_evaluation"),
    ):
        assert main(command) == 128 + signal.SIGTERM
    assert_same_run(tmp_path, uninterrupted_run)


def test_locked_run_is_rejected(root, tmp_path, capsys):
    with lock_run(Run(tmp_path)):
        assert main(make_process_command(tmp_path, root)) == 1
    assert "Another process is training in" in capsys.readouterr().err


def test_non_finite_weights_never_replace_a_checkpoint(root, tmp_path, monkeypatch, capsys):
    call_step = TrainStep.__call__

    def overflow_in_sixth_step(self, state, batch, index):
        state, metrics = call_step(self, state, batch, index)
        return (jax.tree.map(lambda array: array + np.inf, state) if index == 5 else state), metrics

    monkeypatch.setattr(TrainStep, "__call__", overflow_in_sixth_step)
    assert main(make_process_command(tmp_path, root, **TRAIN_FIELDS)) == 1
    assert "not finite after step 6" in capsys.readouterr().err
    assert Run(tmp_path).get_step() == 3


def test_long_run_detects_a_lack_of_memory_or_disk_space_at_its_start(root, tmp_path, capsys):
    def raise_oom_error(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    full_disk = shutil.disk_usage(tmp_path)._replace(free=1000)
    failures = [
        ("attnseg.runtime.memory.get_memory_limit", lambda: 1000, "model.rematerialise=True"),
        ("attnseg.inference.predictor.predict_batch", raise_oom_error, "eval.tile"),
        ("shutil.disk_usage", lambda _: full_disk, "Free some space"),
    ]
    # Each attempt has another config, which may replace a run that has no results.
    for index, (target, replacement, message) in enumerate(failures):
        with mock.patch(target, replacement):
            assert main(make_process_command(tmp_path, root, steps=500 - index)) == 1
        log = capsys.readouterr().err
        assert message in log
        assert "\nstep " not in log
