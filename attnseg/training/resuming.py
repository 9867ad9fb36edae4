"""Checks whether a config and a dataset may resume or extend the run in a directory."""

import json
from typing import Any

from attnseg.config_loader import flatten_config, get_default_fields
from attnseg.errors import require
from attnseg.image_format import RGB_FORMAT, ImageFormat
from attnseg.storage.artifacts import Run
from attnseg.storage.metadata import Metadata
from attnseg.training.config_checks import is_head_option

# The fields that may change on resuming. The data is compared by its hash, not by `data.root`.
_MUTABLE_FIELDS = (
    "data.root",
    "data.workers",
    "model.rematerialise",
    "train.log_every",
    "train.checkpoint_every",
    "train.eval_every",
    "eval.batch_size",
    "eval.tile",
)


def read_resumable_metadata(
    run: Run, config: dict[str, Any], allow_extension: bool = False
) -> Metadata | None:
    """Read the metadata of the run to resume, or raise `AttnsegError` if `config` conflicts.

    Args:
        run: the run directory, which need not exist.
        config: the resolved config to train with, as a nested dict.
        allow_extension: whether `train.steps` may exceed the stored value.

    Returns:
        The stored metadata, or None if there are no results to keep and training starts anew.
    """
    run.check_directory()
    if not run.exists():
        return None
    metadata = run.read_metadata()
    if not run.has_results():
        return None
    stored_step_count = get_stored_step_count(metadata)
    requested_step_count = config["train"]["steps"]
    if allow_extension:
        config = config | {"train": config["train"] | {"steps": stored_step_count}}
    changes = describe_config_changes(metadata.config, config)
    require(
        not changes,
        f"{run.directory} holds a run with another config: {'; '.join(changes)}. "
        "Choose another `workdir`, or restore those values to resume.",
    )
    require(
        requested_step_count >= stored_step_count,
        f"train.steps is {requested_step_count}, but {run.directory} holds a run of "
        f"{stored_step_count} steps, which cannot be shortened. Set "
        f"`train.steps={stored_step_count}` or more, or choose another `workdir`.",
    )
    if requested_step_count > stored_step_count and run.is_finished():
        require(
            run.get_step(),
            f"{run.directory} has no latest checkpoint, so `train.steps` cannot be raised. "
            "Restore the checkpoint, or choose another `workdir`.",
        )
    return metadata


def get_stored_step_count(metadata: Metadata) -> int:
    """Look up the total number of steps that a stored run is configured for.

    Args:
        metadata: the run's metadata.

    Returns:
        Its `train.steps`.
    """
    return metadata.config.get("train", {}).get("steps", get_default_fields()["train.steps"])


def describe_config_changes(old_config: dict[str, Any], new_config: dict[str, Any]) -> list[str]:
    """List the differences that would change a run's weights or scores.

    Args:
        old_config: a stored config, as a nested dict. A field that it lacks, because an older
            release wrote it, is compared at its default value.
        new_config: a complete config, as a nested dict.

    Returns:
        One clause for each difference, such as "seed changed from 0 to 1".
    """
    old_fields = _flatten_to_json(get_default_fields()) | _flatten_to_json(old_config)
    new_fields = _flatten_to_json(new_config)
    head_section = f"model.{old_fields['model.head']}."
    changes = []
    for name in new_fields | old_fields:
        if name in _MUTABLE_FIELDS or (is_head_option(name) and not name.startswith(head_section)):
            continue
        if name in old_fields and name in new_fields:
            if old_fields[name] != new_fields[name]:
                changes.append(f"{name} changed from {old_fields[name]!r} to {new_fields[name]!r}")
        elif "_options." in name:  # The options of custom code have no known defaults.
            changes.append(
                f"{name}={new_fields[name]!r} was added"
                if name in new_fields
                else f"{name}={old_fields[name]!r} was removed"
            )
    return changes


def choose_image_format(
    dataset_format: ImageFormat, stored_metadata: Metadata | None
) -> ImageFormat:
    """Choose the format of the model's input.

    Args:
        dataset_format: the format of the dataset's images.
        stored_metadata: the metadata of the run to resume, or None for a new run.

    Returns:
        The dataset's format for a new run, and the format that a resumed run was trained with.
    """
    if not stored_metadata:
        return dataset_format
    is_16_bit_rgb = dataset_format.channel_count == 3 and dataset_format.dtype == "uint16"
    if stored_metadata.image_format == RGB_FORMAT and is_16_bit_rgb:
        # Format version 2 stores no intensity range: its models take each sample's high byte.
        return ImageFormat(3, "uint16", ((0, 255 * 256),) * 3)
    return stored_metadata.image_format


def require_same_data(run: Run, metadata: Metadata, train_digest: str) -> None:
    """Raise `AttnsegError` if the training data has changed since the run started.

    Args:
        run: the run, for the message.
        metadata: its stored metadata.
        train_digest: the hash of the current training split.
    """
    require(
        metadata.train_digest == train_digest,
        f"{run.directory} holds a run on other training data, which was at "
        f"{metadata.config['data']['root']!r}. Choose another `workdir`, or restore that data.",
    )


def _flatten_to_json(config: dict[str, Any]) -> dict[str, Any]:
    """Return the fields by dotted name, with lists for tuples as in run.json."""
    return dict(flatten_config(json.loads(json.dumps(config))))
