"""Training and evaluation on one device, on four devices, and in two processes."""

import json
import signal

import numpy as np
import pytest

from attnseg.cli.main import main
from attnseg.data.loader import load_training_batches
from attnseg.data.transforms import Augmentation
from attnseg.data.types import Example
from attnseg.storage.artifacts import Run
from tests.files import make_mask, write_camvid
from tests.processes import (
    Process,
    make_process_command,
    read_curve,
    read_final_scores,
    start_process_pair,
)

TRAIN_FIELDS = {"steps": 6, "checkpoint_every": 2, "eval_every": 3}
FOUR_DEVICES = {"JAX_NUM_CPU_DEVICES": "4"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    shapes = [(40, 56), (33, 50), (64, 60)]
    return write_camvid(tmp_path_factory.mktemp("data"), [("train", 9), ("val", 7)], shapes)


def assert_success(*processes):
    for process in processes:
        assert process.wait_for_exit() == 0, process.log


def test_each_process_reads_only_its_shard():
    read_indices = []

    class RecordingList(list):
        def __getitem__(self, index):
            read_indices.append(index)
            return super().__getitem__(index)

    examples = RecordingList(Example("", *make_mask([index, 20])) for index in range(7))

    def load_batches(shard):
        return list(
            load_training_batches(examples, Augmentation((9, 9)), 6, 0, range(2, 5), 0, shard)
        )

    sharded_batches = [load_batches((index, 3)) for index in range(3)]
    assert len(read_indices) == 3 * 6
    for batch, *shards in zip(load_batches((0, 1)), *sharded_batches, strict=True):
        images = np.concatenate([shard["image"] for shard in shards])
        np.testing.assert_array_equal(batch["image"], images)


@pytest.mark.slow
def test_device_layouts_give_the_same_run_and_share_checkpoints(root, tmp_path):
    one_device = tmp_path / "one_device"
    four_devices = tmp_path / "four_devices"
    two_processes = tmp_path / "two_processes"
    log_path = tmp_path / "log"
    scores_path = tmp_path / "scores.json"

    def make_train_command(workdir):
        return make_process_command(workdir, root, **TRAIN_FIELDS)

    assert main(make_train_command(one_device)) == 0
    assert_success(Process(make_train_command(four_devices), log_path, **FOUR_DEVICES))
    main_process, other_process = start_process_pair(make_train_command(two_processes), tmp_path)
    assert_success(main_process, other_process)
    assert "2 x cpu in 2 processes" in main_process.log
    assert "step" not in other_process.log
    assert len(list((two_processes / "events").iterdir())) == 1
    expected_scores = read_final_scores(one_device)
    expected_losses = read_curve(one_device, "loss/total")
    for workdir in (four_devices, two_processes):
        assert read_curve(workdir, "loss/total") == pytest.approx(expected_losses, rel=1e-5)
        assert read_final_scores(workdir)["confusion"] == expected_scores["confusion"]

    def make_compare_command(first, second):
        return ["evaluate", f"--workdir={first}", f"--compare={second}", f"--json={scores_path}"]

    def assert_expected_scores():
        scores = json.loads(scores_path.read_text())
        assert scores["confusion"] == expected_scores["confusion"]
        assert scores["images"] == expected_scores["images"]
        assert scores["comparison"]["difference"] == 0
        scores_path.unlink()

    assert main(make_compare_command(four_devices, two_processes)) == 0
    assert_expected_scores()
    command = make_compare_command(one_device, two_processes)
    assert_success(Process(command, log_path, **FOUR_DEVICES))
    assert_expected_scores()
    command = [*make_compare_command(one_device, four_devices), f"--report={tmp_path / 'r.html'}"]
    assert_success(*start_process_pair(command, tmp_path))
    assert_expected_scores()


@pytest.mark.slow
def test_sigterm_or_sigkill_of_one_process_stops_both(root, tmp_path):
    run = Run(tmp_path / "run")
    command = make_process_command(run.directory, root, steps=300, checkpoint_every=300)
    first, second = start_process_pair(command, tmp_path)
    first.wait_until(lambda: "step 5/" in first.log)
    second.terminate()
    exit_statuses = [first.wait_for_exit(), second.wait_for_exit()]
    assert exit_statuses == [128 + signal.SIGTERM] * 2, first.log + second.log
    saved_step = run.get_step()
    assert saved_step == max(read_curve(run.directory, "loss/total"))

    first, second = start_process_pair(command, tmp_path)
    first.wait_until(lambda: f"step {saved_step + 3}/" in first.log)
    second.kill()
    assert first.wait_for_exit() == 1
    assert "error: Another process has ended" in first.log
    assert "Traceback" not in first.log

    # The second loss after the checkpoint also depends on the saved momentum.
    expected_loss = run.read_curves()["loss/total"][saved_step + 2]
    assert main(command) == 0
    losses = read_curve(run.directory, "loss/total")
    assert list(losses) == list(range(1, 301))
    assert losses[saved_step + 2] == pytest.approx(expected_loss, rel=1e-5)
