"""The two formats of a stored model, which share an interface for reading.

A run is the working directory of training: checkpoints, metrics and scores. A bundle is an
exported model: one safetensors file and one JSON file.
"""

import dataclasses
import hashlib
import json
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from attnseg.errors import AttnsegError, require, require_choice
from attnseg.filesystem import expand_path, write_file_atomically
from attnseg.storage.events import Curve, read_curves
from attnseg.storage.metadata import (
    JsonObject,
    Metadata,
    migrate_to_image_formats,
    read_metadata_file,
    serialize_label_schema,
    translate_parse_errors,
)
from attnseg.storage.metadata_schema import parse_metadata

# The config fields that can hold local paths, by section.
_PATH_FIELDS = {"data": ("root", "classes"), "model": ("start_from", "weights")}
_REQUIRED_SCORE_KEYS = ("miou", "pixel_accuracy", "protocol", "iou")


class Run:
    """The paths and contents of a run directory, which need not exist.

    Attributes:
        directory: the absolute path.
        metadata_file: run.json, with the config, the model's arguments and the classes.
        events_directory: the TensorBoard event files.
        metrics_file: metrics.jsonl, with the scalars of those events.
        predictions_file: sample predictions from the latest validation.
        final_scores_file: the scores of the last step. It exists only in a finished run.
        protected_files: the files that no other output may overwrite.
        is_trusted: whether loading may import the custom classes that the metadata names.
    """

    is_trusted = True

    def __init__(self, directory: str | PathLike[str]) -> None:
        """Compute the paths, without reading or creating anything.

        Args:
            directory: the run directory.
        """
        self.directory = expand_path(directory).absolute()
        self.metadata_file = self.directory / "run.json"
        self.events_directory = self.directory / "events"
        self.metrics_file = self.directory / "metrics.jsonl"
        self.predictions_file = self.directory / "predictions.png"
        self.final_scores_file = self.directory / "final_scores.json"
        self.protected_files = (self.metadata_file, self.final_scores_file, self.metrics_file)

    def get_checkpoint_directory(self, checkpoint: str) -> Path:
        """Locate the checkpoints of one kind.

        Args:
            checkpoint: "latest" or "best".

        Returns:
            The directory that has a subdirectory for each saved step.
        """
        return self.directory / "checkpoints" / checkpoint

    def get_step(self, checkpoint: str = "latest") -> int:
        """Find the newest complete checkpoint. Orbax gives an incomplete one a suffix.

        Args:
            checkpoint: "latest" or "best".

        Returns:
            Its number of training steps, or 0 if there is none.
        """
        require_choice("checkpoint", checkpoint, ("latest", "best"))
        names = (path.name for path in self.get_checkpoint_directory(checkpoint).glob("*"))
        return max((int(name) for name in names if name.isdigit()), default=0)

    def exists(self) -> bool:
        """Test whether the directory holds a run.

        Returns:
            True if it has a run.json.
        """
        return self.metadata_file.exists()

    def is_finished(self) -> bool:
        """Test whether the run has trained and evaluated its last step.

        Returns:
            True if it has a run.json and a final_scores.json.
        """
        return self.exists() and self.final_scores_file.exists()

    def has_results(self) -> bool:
        """Test whether the run has results, which training with another config must not replace.

        Returns:
            True if it has a checkpoint or final scores.
        """
        return self.exists() and bool(
            self.get_step() or self.get_step("best") or self.is_finished()
        )

    def check_directory(self) -> None:
        """Raise `AttnsegError` unless the directory holds a run, or a new run can start in it."""
        require(
            not self.directory.is_file(), f"{self.directory} is a file. Choose another `workdir`."
        )
        output_paths = (
            self.directory / "checkpoints",
            self.events_directory,
            self.metrics_file,
            self.predictions_file,
            self.final_scores_file,
        )
        conflicts = [path.name for path in output_paths if path.exists()]
        require(
            not conflicts or self.exists(),
            f"{self.directory} is not a run, and has files that a run would write over: "
            f"{', '.join(conflicts)}. Choose another `workdir`.",
        )

    def write_metadata(self, metadata: Metadata) -> None:
        """Write run.json atomically, and create the directory if necessary.

        Args:
            metadata: the contents.
        """
        self.directory.mkdir(parents=True, exist_ok=True)
        write_file_atomically(self.metadata_file, metadata.to_json(_RUN_MIGRATIONS), durable=True)

    def write_final_scores(self, scores_json: str) -> None:
        """Write final_scores.json atomically, which marks the run as finished.

        Args:
            scores_json: the result of `Scores.to_json`.
        """
        write_file_atomically(self.final_scores_file, scores_json, durable=True)

    def read_metadata(self) -> Metadata:
        """Read and validate run.json.

        Returns:
            Its contents, migrated to the current format.
        """
        require(
            self.exists(),
            f"{self.directory} is not a run: it has no run.json. Expected a run or a bundle.",
        )
        return read_metadata_file(self.metadata_file, _RUN_MIGRATIONS)

    def read_variables(self, checkpoint: str = "latest", shapes: Any = None) -> dict[str, Any]:
        """Read the model's variables into host memory.

        Args:
            checkpoint: "latest" or "best".
            shapes: if given, a tree of `jax.ShapeDtypeStruct` that the variables must match.

        Returns:
            The nested dict of NumPy arrays.
        """
        from attnseg.storage.checkpoints import restore_checkpoint_item  # Slow to import.

        return restore_checkpoint_item(self, checkpoint, "variables", shapes)

    def describe_weights(self, checkpoint: str = "latest") -> str:
        """Describe the origin of the weights, for `Scores.protocol`.

        Args:
            checkpoint: "latest" or "best".

        Returns:
            Text such as "best checkpoint, chosen on val, step 4000".
        """
        description = f"{checkpoint} checkpoint"
        if checkpoint == "best":
            description += f", chosen on {self.read_metadata().config['data']['val_split']}"
        return f"{description}, step {self.get_step(checkpoint)}"

    def read_score_summary(self, checkpoint: str = "latest") -> JsonObject | None:
        """Read the final scores, without the confusion matrix and the per-image counts.

        Args:
            checkpoint: "latest" or "best".

        Returns:
            The scores, or None unless that checkpoint is the last step of a finished run.
        """
        if not self.is_finished() or self.get_step(checkpoint) != self.get_step():
            return None
        try:
            scores = json.loads(self.final_scores_file.read_bytes())
            summary = {key: scores[key] for key in _REQUIRED_SCORE_KEYS}
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise AttnsegError(
                f"{self.final_scores_file} is damaged ({error!r}). Delete it, and run training "
                "again to recompute it."
            ) from None
        return summary | {key: scores[key] for key in scores if key not in ("images", "confusion")}

    def read_curves(self) -> dict[str, Curve]:
        """Read the training history.

        Returns:
            For each TensorBoard tag, its values by step.
        """
        return read_curves(self)


class Bundle:
    """The paths and contents of a bundle directory, which need not exist.

    Attributes:
        directory: the absolute path.
        metadata_file: bundle.json, with the config, the model's arguments and the classes.
        weights_file: the variables, as safetensors.
        protected_files: the files that no other output may overwrite.
        is_trusted: False, so that loading does not import the classes that bundle.json names.
    """

    is_trusted = False

    def __init__(self, directory: str | PathLike[str]) -> None:
        """Compute the paths, without reading or creating anything.

        Args:
            directory: the bundle directory.
        """
        self.directory = expand_path(directory).absolute()
        self.metadata_file = self.directory / "bundle.json"
        self.weights_file = self.directory / "weights.safetensors"
        self.protected_files = (self.metadata_file, self.weights_file)

    def exists(self) -> bool:
        """Test whether the directory holds a bundle, even an incomplete one.

        Returns:
            True if it has either of a bundle's files.
        """
        return self.metadata_file.exists() or self.weights_file.exists()

    def write(
        self, metadata: Metadata, weights: dict[str, np.ndarray], origin: str, scores: Any
    ) -> None:
        """Write both files into the directory, which must exist.

        Args:
            metadata: the model's metadata. Local paths are removed from the written copy.
            weights: the variables, by "/"-separated path.
            origin: a description of where the weights come from.
            scores: the score summary of these weights, or None.
        """
        arrays = {name: np.array(array, order="C") for name, array in weights.items()}
        data = safetensors.numpy.save(arrays)
        self.weights_file.write_bytes(data)
        checksum = _compute_checksum(metadata.model, data)
        text = _remove_local_paths(metadata).to_json(
            _BUNDLE_MIGRATIONS, origin=origin, scores=scores, sha256=checksum
        )
        self.metadata_file.write_text(text)

    def read_metadata(self) -> Metadata:
        """Read and validate bundle.json.

        Returns:
            Its contents, migrated to the current format.
        """
        for path in (self.metadata_file, self.weights_file):
            require(
                path.is_file(), f"{path} is missing. Copy the entire bundle, or export it again."
            )
        return read_metadata_file(self.metadata_file, _BUNDLE_MIGRATIONS)

    def read_field(self, name: str) -> Any:
        """Read a field of bundle.json that `Metadata` does not hold.

        Args:
            name: "origin", "scores" or "sha256".

        Returns:
            Its JSON value.
        """
        with translate_parse_errors(self.metadata_file):
            return parse_metadata(self.metadata_file.read_bytes())[name]

    def read_weights(self) -> dict[str, np.ndarray]:
        """Read the weights file, and verify its checksum.

        Returns:
            The variables, by "/"-separated path.
        """
        data = self.weights_file.read_bytes()
        require(
            _compute_checksum(self.read_metadata().model, data) == self.read_field("sha256"),
            f"{self.weights_file} is damaged, or `model` in {self.metadata_file.name} was edited: "
            "the checksum does not match. Copy or export the bundle again.",
        )
        return safetensors.numpy.load(data)

    def read_variables(self, checkpoint: str = "latest", shapes: Any = None) -> dict[str, Any]:
        """Read the model's variables into host memory.

        Args:
            checkpoint: must be "latest", since a bundle has one set of weights.
            shapes: if given, a tree of `jax.ShapeDtypeStruct` that the variables must match.

        Returns:
            The nested dict of NumPy arrays.
        """
        from flax.traverse_util import flatten_dict, unflatten_dict  # Slow to import.

        require(
            checkpoint == "latest",
            f"{self.directory} is a bundle, which has no {checkpoint} checkpoint. "
            "Omit `checkpoint`.",
        )
        weights = self.read_weights()
        if shapes is not None:
            actual = {name: array.shape for name, array in weights.items()}
            expected = {name: leaf.shape for name, leaf in flatten_dict(shapes, sep="/").items()}
            for name in sorted(actual | expected):
                require(
                    actual.get(name) == expected.get(name),
                    f"{self.metadata_file} is damaged, or a custom class has changed: {name} has "
                    f"shape {actual.get(name)} in the weights, and {expected.get(name)} in the "
                    "model.",
                )
        return unflatten_dict(weights, sep="/")

    def describe_weights(self, checkpoint: str = "latest") -> str:
        """Describe the origin of the weights, for `Scores.protocol`.

        Args:
            checkpoint: ignored.

        Returns:
            The description that was stored on export.
        """
        return self.read_field("origin")

    def read_score_summary(self, checkpoint: str = "latest") -> JsonObject | None:
        """Read the scores that were stored on export.

        Args:
            checkpoint: ignored.

        Returns:
            The scores, or None if the weights had not been evaluated.
        """
        return self.read_field("scores")

    def read_curves(self) -> dict[str, Curve]:
        """Read the training history, which a bundle does not keep.

        Returns:
            An empty dict.
        """
        return {}


def open_artifact(path: str | PathLike[str]) -> Run | Bundle:
    """Detect the format of a stored model.

    Args:
        path: a run or bundle directory.

    Returns:
        A `Bundle` if the directory holds only that, and otherwise a `Run`, which may not exist.
    """
    run = Run(path)
    bundle = Bundle(path)
    return bundle if bundle.exists() and not run.exists() else run


def _compute_checksum(model_arguments: JsonObject, weights_data: bytes) -> str:
    digest = hashlib.sha256(json.dumps(model_arguments, sort_keys=True).encode())
    digest.update(weights_data)
    return digest.hexdigest()


def _remove_local_paths(metadata: Metadata) -> Metadata:
    """Return a copy without local paths and image filenames, since bundles are shared."""
    config = json.loads(json.dumps(metadata.config))
    for section, names in _PATH_FIELDS.items():
        for name in config.get(section, {}).keys() & names:
            config[section][name] = ""
    return dataclasses.replace(metadata, config=config, generated_split={})


def _migrate_to_label_schema(fields: JsonObject) -> JsonObject:
    """Add the label schema to version 1, which stores only a built-in dataset's class names."""
    from attnseg.data.datasets import DATASETS  # Slow to import.

    label_schema = DATASETS[fields["config"]["data"]["name"]].label_schema
    return fields | serialize_label_schema(label_schema) | {"made_split": {}}


_RUN_MIGRATIONS = (_migrate_to_label_schema, migrate_to_image_formats)
_BUNDLE_MIGRATIONS = (migrate_to_image_formats,)
