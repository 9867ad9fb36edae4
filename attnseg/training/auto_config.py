"""Opens a config's data set, and auto-configures the fields that the config leaves at 0."""

import copy
import dataclasses
import math
from collections import defaultdict
from operator import attrgetter

import numpy as np
from ml_collections import ConfigDict

from attnseg.data.datasets import get_builtin_dataset
from attnseg.data.folder.label_inference import has_generated_names
from attnseg.data.folder.scan import scan_dataset
from attnseg.data.folder.types import DatasetScan, DataSettings, ResumedRun
from attnseg.data.types import Dataset
from attnseg.labels import LabelSchema
from attnseg.progress import report_status
from attnseg.storage.metadata import Metadata
from attnseg.storage.metadata_schema import AUTO_FIELDS

# These sizes are in pixels after scaling by `model.scale`. An image's size is sqrt(height * width).
_MIN_IMAGE_SIZE = 224
_MAX_IMAGE_SIZE = 640
_MIN_CLASS_WIDTH = 12  # Downscaling keeps the mean run length of every class above this.
_MAX_CROP_SIZE = 224
_PATCH_SIZE = 14  # The patch size of DINOv2.
_TILE_SIZE = 640

# These limits apply at the image's original resolution.
_MAX_TILE_SIZE = 2048
_MAX_LOGITS_PER_TILE = 2**26

_MIN_SCALE = 0.25
_MAX_SCALE = 4.0
_STEP_MULTIPLE = 50
_MAX_PRINTED_LINES = 5


def resolve_config_and_dataset(
    config: ConfigDict, resumed_metadata: Metadata | None = None
) -> tuple[ConfigDict, Dataset]:
    """Open a config's data set and, for the `folder` data set, auto-configure the config.

    Args:
        config: the training config, which is not modified.
        resumed_metadata: the metadata of the run to resume, if any. The run keeps its generated
            split, its class order, and its values of the `AUTO_FIELDS` that are unset in `config`.
            A field that `config` sets, such as a larger `train.steps`, is returned unchanged.

    Returns:
        The config with a value in every field, and the data set.

    Raises:
        AttnsegError: if the data set has errors.
    """
    if config.data.name != "folder":
        return config, get_builtin_dataset(config.data.name)
    resumed = None
    if resumed_metadata:
        resumed = ResumedRun(resumed_metadata.generated_split, resumed_metadata.image_format)
    scan = scan_dataset(config.data.root, DataSettings.from_config(config.data), resumed=resumed)
    dataset = scan.make_dataset()
    _report_scan(scan)
    if resumed_metadata and resumed_metadata.config["data"]["name"] == "folder":
        config = _restore_auto_fields(config, ConfigDict(resumed_metadata.config))
        if _has_same_classes(resumed_metadata.label_schema, dataset.label_schema):
            dataset = dataclasses.replace(dataset, label_schema=resumed_metadata.label_schema)
    return resolve_auto_fields(config, scan), dataset


def resolve_auto_fields(config: ConfigDict, scan: DatasetScan) -> ConfigDict:
    """Choose the input scale, crop size, step count, validation interval and tile size.

    Args:
        config: the training config, which is not modified.
        scan: a scan with a label schema and at least one labelled pixel.

    Returns:
        A copy of `config` with a value in each of `model.scale`, `augment.crop`, `train.steps`,
        `train.eval_every` and `eval.tile` that was 0 or empty.
    """
    config = copy.deepcopy(config)
    model = config.model
    train = config.train
    model.scale = model.scale or _choose_scale(scan)
    config.augment.crop = config.augment.crop or _choose_crop(scan, model.scale)
    batch_shape = (train.batch_size, *config.augment.crop)
    train_epoch_steps = _count_epoch_steps(scan, "train", model.scale, batch_shape)
    val_epoch_steps = _count_epoch_steps(scan, "val", model.scale, batch_shape)
    train.steps = train.steps or _choose_step_count(train_epoch_steps, train.effort)
    train.eval_every = train.eval_every or _choose_eval_interval(train.steps, val_epoch_steps)
    config.eval.tile = config.eval.tile or _choose_tile_size(scan, model.scale)
    return config


def _report_scan(scan: DatasetScan) -> None:
    for line in (
        scan.describe_images(),
        *scan.describe_classes(),
        *scan.diagnostics.notes,
        *(f"Skipped {line}" for line in scan.describe_skipped()[:_MAX_PRINTED_LINES]),
        *scan.duplicates[:_MAX_PRINTED_LINES],
    ):
        report_status(line)


def _restore_auto_fields(config: ConfigDict, stored_config: ConfigDict) -> ConfigDict:
    """Return a copy of `config` with the stored value in each of its unset `AUTO_FIELDS`."""
    config = copy.deepcopy(config)
    for name in AUTO_FIELDS:
        if not attrgetter(name)(config):
            value = attrgetter(name)(stored_config)
            value = tuple(value) if isinstance(value, list) else value  # JSON has no tuples.
            config.update_from_flattened_dict({name: value})
    return config


def _has_same_classes(stored: LabelSchema, current: LabelSchema) -> bool:
    """Compare two schemas, ignoring the class order and any generated names in `stored`."""

    def get_class_definitions(schema: LabelSchema) -> set[object]:
        names = [""] * len(schema.classes) if has_generated_names(stored) else list(schema.classes)
        values_by_index = defaultdict(set)
        for value, index in schema.label_map.items():
            values_by_index[index].add(value)
        return {
            (None if index is None else names[index], frozenset(values))
            for index, values in values_by_index.items()
        }

    return get_class_definitions(stored) == get_class_definitions(current)


def _choose_scale(scan: DatasetScan) -> float:
    """Upscale small images, and downscale large ones subject to `_MIN_CLASS_WIDTH`."""
    median_size = float(np.median([math.prod(shape) for shape in scan.shapes.values()])) ** 0.5
    if median_size < _MIN_IMAGE_SIZE:
        return min(_MAX_SCALE, round(_MIN_IMAGE_SIZE / median_size, 2))
    scale = max(
        _MAX_IMAGE_SIZE / median_size, _MIN_CLASS_WIDTH / min(scan.mean_run_lengths), _MIN_SCALE
    )
    return min(1.0, round(scale, 2))


def _choose_crop(scan: DatasetScan, scale: float) -> tuple[int, ...]:
    """Round the median scaled shape to at least 3 patches, and at most `_MAX_CROP_SIZE`."""
    median_shape = scale * np.median(list(scan.shapes.values()), 0)
    return tuple(
        min(_MAX_CROP_SIZE, max(3, round(size / _PATCH_SIZE)) * _PATCH_SIZE)
        for size in median_shape
    )


def _count_epoch_steps(
    scan: DatasetScan, split: str, scale: float, batch_shape: tuple[int, ...]
) -> float:
    """Divide the number of pixels in the scaled split by the number in one batch."""
    shapes = (scan.shapes.get(sample.id, (0,)) for sample in scan.splits.get(split, ()))
    return scale**2 * sum(map(math.prod, shapes)) / max(math.prod(batch_shape), 1)


def _choose_step_count(epoch_steps: float, effort: int) -> int:
    return _round_up_steps(effort * max(3, epoch_steps**0.5))


def _choose_eval_interval(step_count: int, val_epoch_steps: float) -> int:
    """Validate four times per run, at intervals of at least 5 times `val_epoch_steps`."""
    return max(math.ceil(step_count / 4), _round_up_steps(5 * val_epoch_steps))


def _round_up_steps(step_count: float) -> int:
    return _STEP_MULTIPLE * math.ceil(step_count / _STEP_MULTIPLE)


def _choose_tile_size(scan: DatasetScan, scale: float) -> int:
    """Return the inference tile size, in pixels at the image's original resolution."""
    assert scan.label_schema
    memory_limit = (_MAX_LOGITS_PER_TILE / len(scan.label_schema.classes)) ** 0.5
    return round(min(_TILE_SIZE / scale, memory_limit, _MAX_TILE_SIZE))
