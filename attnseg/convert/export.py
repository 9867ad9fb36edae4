"""Writes an export to a temporary path, verifies it against the model, and then renames it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.typing import ArrayLike

from attnseg.convert.stablehlo_export import run_stablehlo, write_stablehlo
from attnseg.errors import AttnsegError, get_first_line, require
from attnseg.filesystem import stage_output
from attnseg.image_format import ImageFormat
from attnseg.inference.functional import apply, compute_logits
from attnseg.inference.loading import load
from attnseg.labels import LabelSchema
from attnseg.models.segmenter import Segmenter, Variables
from attnseg.progress import report_phase
from attnseg.runtime.devices import PORTABLE, use_target
from attnseg.storage.artifacts import Bundle
from attnseg.storage.metadata import Metadata, serialize_label_schema

# Relative to the largest logit. The unscaled softmax of the attention heads amplifies rounding.
_MAX_RELATIVE_ERROR = 2e-3
_BUNDLE_TEST_SIZE = (64, 64)


class Verification(NamedTuple):
    """The comparison of an export with `apply` on generated images."""

    pixel_agreement: float  # The fraction of pixels with the same predicted class.
    relative_error: float  # The largest difference in a logit, divided by the largest logit.


def export_bundle(
    path: Path,
    model: Segmenter,
    variables: Variables,
    metadata: Metadata,
    origin: str,
    scores: dict[str, Any] | None = None,
) -> Verification:
    """Write a bundle, and keep it only if loading it reproduces the model's logits.

    Args:
        path: the output directory, which is replaced if it exists.
        model: the model that `metadata.model` describes.
        variables: its float32 variables.
        metadata: the contents of bundle.json.
        origin: a description of the weights, such as "latest checkpoint, step 100".
        scores: the validation scores of these weights, as JSON values.

    Returns:
        The comparison of the loaded bundle with `model`.
    """
    images = _make_test_images(1, _BUNDLE_TEST_SIZE, model.image_format)
    with stage_output(path) as staged_path:
        with report_phase("Writing the bundle"):
            staged_path.mkdir()
            Bundle(staged_path).write(metadata, flatten_dict(variables, sep="/"), origin, scores)
        with report_phase("Compiling and verifying the bundle"):
            loaded = load(
                staged_path, dtype=model.dtype, head=type(model.head), backbone=type(model.backbone)
            )
            return _verify_logits(apply(*loaded, images), apply(model, variables, images))


def export_graph(
    path: Path,
    graph_format: str,
    model: Segmenter,
    variables: Variables,
    label_schema: LabelSchema,
    size: tuple[int, ...],
    batch_size: int = 0,
) -> Verification:
    """Write a float32 graph with the weights as constants, and keep it only if it matches `apply`.

    Args:
        path: the output file, which is replaced if it exists.
        graph_format: "onnx" or "stablehlo".
        model: the model to export.
        variables: its variables.
        label_schema: the classes, which are stored in the file.
        size: the height and width of the graph's input, in pixels.
        batch_size: the graph's batch size, or 0 for a dynamic one.

    Returns:
        The comparison of the graph with `model`.
    """
    if graph_format == "onnx":
        from attnseg.convert.onnx_export import run_onnx, write_onnx  # An optional dependency.

    write_graph = write_onnx if graph_format == "onnx" else write_stablehlo
    run_graph = run_onnx if graph_format == "onnx" else run_stablehlo
    model = model.clone(dtype="float32")
    weights = jax.device_get(variables)
    image_spec = model.make_image_spec(batch_size or jax.export.symbolic_shape("N")[0], *size)
    images = _make_test_images(batch_size or 2, size, model.image_format)
    properties = serialize_label_schema(label_schema) | {
        "values": label_schema.values,
        "image_format": asdict(model.image_format),
    }

    def segment(images: jax.Array) -> jax.Array:
        return compute_logits(model, weights, images)

    # A GPU would otherwise use TF32, both in the verification and wherever the StableHLO runs.
    with stage_output(path) as staged_path, jax.default_matmul_precision("highest"):
        with report_phase("Compiling the model"):
            expected = np.asarray(apply(model, weights, images))
        try:
            with report_phase(f"Writing the {graph_format} graph"), use_target(PORTABLE):
                write_graph(staged_path, segment, image_spec, properties)
        except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
            if batch_size:
                raise
            raise AttnsegError(
                f"The model cannot be traced with a dynamic batch size ({get_first_line(error)}). "
                "Set `batch_size`."
            ) from error
        with report_phase(f"Verifying the {graph_format} graph"):
            return _verify_logits(run_graph(staged_path, images), expected)


def _make_test_images(count: int, size: tuple[int, ...], image_format: ImageFormat) -> np.ndarray:
    """Generate smooth random images with noise, scaled to the format's intensity ranges."""
    rng = np.random.default_rng(0)
    grids = rng.uniform(0, 224, (count, 6, 6, image_format.channel_count)).astype(np.float32)
    pixels = np.array([np.atleast_3d(cv2.resize(grid, size[::-1])) for grid in grids])
    pixels += rng.integers(0, 32, pixels.shape, np.uint8)
    minimums, maximums = np.array(image_format.intensity_ranges or [(0, 255)], np.float32).T
    return (minimums + pixels / 255 * (maximums - minimums)).astype(image_format.dtype)


def _verify_logits(actual: ArrayLike, expected: ArrayLike) -> Verification:
    actual = np.asarray(actual)
    expected = np.asarray(expected)
    require(
        np.isfinite(expected).all(),
        "The model's logits are not finite, so it was not exported. Check whether its training "
        "diverged.",
    )
    require(
        actual.shape == expected.shape,
        f"The export was discarded: its logits have shape {actual.shape}, but the model's have "
        f"{expected.shape}. This is a bug in attnseg.",
    )
    relative_error = np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-30)
    require(
        relative_error < _MAX_RELATIVE_ERROR,
        f"The export was discarded: its logits differ from the model's by {relative_error:.2g} of "
        f"the largest logit, and the tolerance is {_MAX_RELATIVE_ERROR}. If the model itself "
        "predicts correctly, this is a bug in attnseg.",
    )
    pixel_agreement = np.mean(actual.argmax(-1) == expected.argmax(-1))
    return Verification(float(pixel_agreement), float(relative_error))
