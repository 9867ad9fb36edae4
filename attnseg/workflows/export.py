"""Exports a trained model as a bundle, an ONNX graph or a StableHLO graph."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from attnseg.errors import require, require_choice
from attnseg.filesystem import expand_path, is_stream
from attnseg.progress import report_phase, show_progress
from attnseg.storage.artifacts import open_artifact
from attnseg.storage.outputs import check_bundle_output, check_output
from attnseg.workflows.model_loading import check_custom_classes, load_model

if TYPE_CHECKING:
    from attnseg.convert.external_model import Classes
    from attnseg.models.segmenter import Segmenter

_GRAPH_FORMATS = ("onnx", "stablehlo")
FORMATS = ("bundle", *_GRAPH_FORMATS)
_DEFAULT_SIZE = 512
_MAX_PIXEL_COUNT = 2**23


class ExportResult(NamedTuple):
    """A written export, and its comparison with `attnseg.apply` on generated images."""

    path: Path
    format: str  # "bundle", "onnx" or "stablehlo".
    pixel_agreement: float  # The fraction of pixels with the same predicted class.
    relative_error: float  # The largest difference in a logit, divided by the largest logit.


def export(
    workdir: str | PathLike[str],
    output_path: str | PathLike[str],
    *,
    format: str | None = None,
    size: int | Sequence[int] | None = None,
    batch_size: int = 0,
    checkpoint: str = "latest",
    head: str | type | None = None,
    backbone: str | type | None = None,
    progress: bool = True,
) -> ExportResult:
    """Export a model, and keep the result only if it reproduces the model's logits.

    Args:
        workdir: a run directory or a bundle.
        output_path: a bundle's directory or a graph's file. It may overwrite only another export.
        format: "bundle", "onnx" or "stablehlo". By default, the suffix `.onnx` or `.stablehlo`
            selects that format, and any other name selects a bundle.
        size: a graph's input size in pixels: `(height, width)`, or one integer for a square. The
            default is 512.
        batch_size: a graph's batch size, or 0 for a dynamic one.
        checkpoint: a run's "latest" or "best" checkpoint.
        head: the class of a bundle's custom head, or its "module:Class".
        backbone: the class of a bundle's custom backbone, or its "module:Class".
        progress: whether to show status lines on standard error.

    Returns:
        The output's path and format, and the result of its verification.
    """
    artifact = open_artifact(workdir)
    metadata = artifact.read_metadata()
    path = expand_path(output_path)
    output_format = _choose_format(path, format)
    graph_size = _validate_size(_DEFAULT_SIZE if size is None else size)
    require(
        isinstance(batch_size, Integral) and batch_size >= 0,
        f"`batch_size` is {batch_size!r}; expected a positive integer, or 0 for a dynamic size.",
    )
    require_choice("`checkpoint`", checkpoint, ("latest", "best"))
    check_custom_classes([artifact], head, backbone)
    if output_format == "bundle":
        require(
            size is None and not batch_size,
            "`size` and `batch_size` have no effect on a bundle, which accepts any input shape. "
            "Remove them, or export a graph with `output_path=model.onnx`.",
        )
        check_bundle_output(path)
    else:
        _check_graph_output(path, output_format)

    with show_progress(progress):
        model, variables = load_model(artifact, checkpoint, head, backbone)
        from attnseg.convert.export import export_bundle, export_graph

        if output_format == "bundle":
            origin = artifact.describe_weights(checkpoint)
            scores = artifact.read_score_summary(checkpoint)
            verification = export_bundle(path, model, variables, metadata, origin, scores)
        else:
            label_schema = metadata.label_schema
            verification = export_graph(
                path, output_format, model, variables, label_schema, graph_size, int(batch_size)
            )
    return ExportResult(path, output_format, *verification)


def save(
    model: "Segmenter",
    variables: Mapping[str, Any],
    output_path: str | PathLike[str],
    *,
    classes: "Classes",
    progress: bool = True,
) -> ExportResult:
    """Save a model from your own training loop as a bundle.

    The bundle works wherever a run does: in `load`, `Predictor.load`, `export`, `evaluate` (with
    `data_root`), the `predict` command and `model.start_from`.

    Args:
        model: a model from `attnseg.create` or `attnseg.load`.
        variables: its "params" and, if it has batch norm, its "batch_stats". The arrays may be
            sharded and may be bfloat16; they are stored as float32.
        output_path: the bundle's directory. It may overwrite only another bundle.
        classes: the class names in the order of the logits, a mapping of those names to RGB
            colours, or the result of `attnseg.load_legend`.
        progress: whether to show status lines on standard error.

    Returns:
        The bundle's path, and the result of its verification.
    """
    path = expand_path(output_path)
    require(
        _choose_format(path, None) == "bundle",
        f"`output_path` {path} ends in {path.suffix}, but attnseg.save writes only bundles. Pass a "
        "directory, and then convert the bundle with attnseg.export.",
    )
    with show_progress(progress):
        with report_phase("Checking the variables"):
            from attnseg.convert import external_model
            from attnseg.convert.export import export_bundle
            from attnseg.models.factory import get_build_arguments
            from attnseg.models.segmenter import Segmenter

            require(
                isinstance(model, Segmenter),
                f"`model` is a {type(model).__name__}; expected a model from attnseg.create.",
            )
            model_arguments = get_build_arguments(model)
            label_schema = external_model.make_label_schema(classes, model_arguments["num_classes"])
            host_variables = external_model.validate_variables(model, variables)
        check_bundle_output(path)
        metadata = external_model.make_metadata(model_arguments, label_schema)
        origin = "saved from a custom training loop, with unknown training images"
        verification = export_bundle(path, model, host_variables, metadata, origin)
    return ExportResult(path, "bundle", *verification)


def _choose_format(path: Path, requested_format: str | None) -> str:
    if requested_format is not None:
        require_choice("`format`", requested_format, FORMATS)
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in _GRAPH_FORMATS:
        return requested_format or "bundle"
    require(
        requested_format in (None, suffix),
        f"`format` is {requested_format}, but `output_path` {path} has the suffix of {suffix}. "
        "Remove `format`, or change the suffix.",
    )
    return suffix


def _validate_size(size: Any) -> tuple[int, int]:
    """Convert an integer or a pair of integers to a height and a width."""
    dimensions = tuple(size) if isinstance(size, Sequence) else (size, size)
    message = (
        f"`size` is {size!r}; expected a positive height and width, with up to "
        f"{_MAX_PIXEL_COUNT:,} pixels."
    )
    require(len(dimensions) == 2 and all(isinstance(n, Integral) for n in dimensions), message)
    height, width = map(int, dimensions)
    require(min(height, width) > 0 and height * width <= _MAX_PIXEL_COUNT, message)
    return height, width


def _check_graph_output(path: Path, graph_format: str) -> None:
    require(not is_stream(path), f"`output_path` is the stream {path}; expected a regular file.")
    check_output(path, "`output_path`", graph_format)
    require(
        graph_format != "onnx" or (find_spec("onnx") and find_spec("onnxruntime")),
        "ONNX export needs the packages onnx and onnxruntime. In attnseg's source directory, run: "
        'pip install ".[onnx]"',
    )
