"""Opens the data set on which a trained model is evaluated."""

from collections.abc import Mapping
from typing import Any

from attnseg.data.datasets import get_builtin_dataset
from attnseg.data.folder.scan import scan_dataset
from attnseg.data.folder.types import DataSettings, TrainedModel
from attnseg.data.types import Dataset
from attnseg.errors import require
from attnseg.filesystem import expand_path
from attnseg.progress import report_status
from attnseg.storage.metadata import Metadata

_MAX_PRINTED_LINES = 5


def open_dataset(metadata: Metadata, root: str, overrides: Mapping[str, Any]) -> Dataset:
    """Open a data set with its labels mapped to a trained model's classes.

    Args:
        metadata: the model's metadata.
        root: the data set's directory or archive, which may differ from the training data.
        overrides: values that replace fields of the model's `data` config, such as "classes".

    Returns:
        The built-in data set that the model was trained on, or the `folder` data set at `root`.

    Raises:
        AttnsegError: if the data has errors, or if `overrides` are set for a built-in data set.
    """
    data_config = metadata.config["data"]
    if data_config["name"] != "folder":
        require(
            not overrides,
            f"`data.{next(iter(overrides), '')}` applies only to the 'folder' data set, but the "
            f"model was trained on {data_config['name']!r}. Remove it.",
        )
        return get_builtin_dataset(data_config["name"])
    training_root = data_config["root"]  # Empty in an exported bundle.
    is_training_root = bool(training_root) and (
        expand_path(root).resolve() == expand_path(training_root).resolve()
    )
    model = TrainedModel(
        metadata.label_schema,
        metadata.image_format,
        metadata.generated_split,
        metadata.train_hashes,
        overridden_fields=overrides.keys(),
        is_training_root=is_training_root,
    )
    scan = scan_dataset(root, DataSettings.from_config({**data_config, **overrides}), model)
    report_status(scan.describe_images())
    for line in scan.describe_skipped()[:_MAX_PRINTED_LINES]:
        report_status(f"Skipped {line}")
    return scan.make_dataset()
