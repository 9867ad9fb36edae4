"""Saving and restoring checkpoints, and detecting damage to a run's files."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from attnseg import AttnsegError
from attnseg.configs import base
from attnseg.labels import LabelSchema
from attnseg.runtime.devices import get_replicated_sharding
from attnseg.storage.artifacts import Run
from attnseg.storage.checkpoints import CheckpointWriter, restore_checkpoint_item
from attnseg.storage.metadata import Metadata


def make_variables(value):
    return {"weight": jax.device_put(np.full(3, value, np.float32))}


def restore_variables(run, checkpoint):
    sharding = get_replicated_sharding()
    return restore_checkpoint_item(run, checkpoint, "variables", make_variables(0), sharding)


def list_saved_steps(run, checkpoint):
    return [int(path.name) for path in run.get_checkpoint_directory(checkpoint).iterdir()]


def test_best_and_latest_checkpoints_are_kept_across_restarts(tmp_path):
    run = Run(tmp_path)
    for step, miou in enumerate([10.0, 30.0, 20.0], 1):
        with CheckpointWriter(run) as writer:
            writer.save_latest(step, make_variables(step), make_variables(-step))
            writer.save_if_best(step, make_variables(step), miou)
    for checkpoint, step in (("latest", 3), ("best", 2)):
        assert list_saved_steps(run, checkpoint) == [step]
        assert restore_variables(run, checkpoint)["weight"][0] == step


def test_best_checkpoint_is_replaced_when_the_validation_data_changes(tmp_path):
    run = Run(tmp_path)
    for step, (digest, miou) in enumerate([("a", 90.0), ("b", 0.0), ("b", 20.0), ("b", 10.0)], 1):
        with CheckpointWriter(run, digest) as writer:
            writer.save_if_best(step, make_variables(step), miou)
        assert list_saved_steps(run, "best") == [min(step, 3)]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("")])
def test_best_checkpoint_sets_has_results_and_its_damaged_score_is_reported(tmp_path, damage):
    run = Run(tmp_path)
    run.metadata_file.touch()
    with CheckpointWriter(run) as writer:
        writer.save_if_best(1, make_variables(1), 10.0)
    assert run.has_results()  # Otherwise a run with another config would inherit these weights.
    damage(run.get_checkpoint_directory("best") / "1/metrics/metrics")
    with pytest.raises(AttnsegError, match=r"checkpoints/best is damaged\. Move"):
        CheckpointWriter(run)


def test_incomplete_checkpoint_is_ignored_and_damaged_one_is_reported(tmp_path):
    run = Run(tmp_path)
    with CheckpointWriter(run) as writer:
        writer.save_latest(1, make_variables(1), make_variables(1))
    (run.get_checkpoint_directory("latest") / "2.orbax-checkpoint-tmp").mkdir()
    assert run.get_step() == 1
    for path in (run.get_checkpoint_directory("latest") / "1/variables").rglob("d/*"):
        path.write_bytes(b"x")
    with pytest.raises(AttnsegError, match="latest/1/variables is damaged"):
        restore_variables(run, "latest")


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "damaged"), ("[]", "damaged"), (json.dumps({"format_version": 4}), "Upgrade")],
)
def test_damaged_or_newer_metadata_is_reported(tmp_path, text, message):
    metadata = Metadata(
        config=base.get_config().to_dict() | {"augment": {}, "model": {}, "eval": {"flip": True}},
        model={"head": "fcn", "backbone": "tiny", "num_classes": 1},
        label_schema=LabelSchema({"a": (1, 2, 3)}, {2**24 + 5: 0, 7: 0, 9: None}, "colours"),
        generated_split={"x.png": "val"},
    )
    run = Run(tmp_path)
    run.write_metadata(metadata)
    assert run.read_metadata() == metadata
    run.metadata_file.write_text(text)
    with pytest.raises(AttnsegError, match=message):
        run.read_metadata()


@pytest.mark.parametrize("checkpoint", ["latest", "best"])
def test_zeroed_block_in_any_file_fails_the_checksum(tmp_path, checkpoint):
    run = Run(tmp_path)
    variables = {"weight": jax.device_put(np.random.default_rng(0).random(8192, np.float32))}
    with CheckpointWriter(run) as writer:
        writer.save_latest(1, variables, variables)
        writer.save_if_best(1, variables, 10.0)
    step_directory = run.get_checkpoint_directory(checkpoint) / "1"
    paths = [
        path
        for item in ("variables", "optimizer")
        for path in (step_directory / item).rglob("*")
        if path.is_file() and path.name != "commit_success.txt"
    ]
    assert max(path.stat().st_size for path in paths) > 16384
    for path in paths:
        content = path.read_bytes()
        start = len(content) // 2
        path.write_bytes((content[:start] + bytes(4096) + content[start + 4096 :])[: len(content)])
        with pytest.raises(AttnsegError, match=rf"{checkpoint}/1/\w+ is damaged: .* checksum"):
            run.read_variables(checkpoint, variables)
        path.write_bytes(content)
    shutil.rmtree(run.get_checkpoint_directory("latest") / "1/optimizer")
    restored = run.read_variables(checkpoint, variables)
    np.testing.assert_array_equal(restored["weight"], variables["weight"])
