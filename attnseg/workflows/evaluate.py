"""Evaluates a run or a bundle on a split."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnseg.errors import require, require_choice
from attnseg.filesystem import expand_path
from attnseg.image_format import reset_warnings
from attnseg.inference.options import InferenceOptions, resolve_inference_options
from attnseg.progress import report_phase, report_status, show_progress
from attnseg.storage.artifacts import Bundle, Run, open_artifact
from attnseg.storage.metadata import Metadata
from attnseg.storage.outputs import check_output
from attnseg.workflows.model_loading import check_custom_classes, load_model

if TYPE_CHECKING:
    from attnseg.data.split_cache import Split
    from attnseg.evaluation.evaluator import Evaluation
    from attnseg.evaluation.scores import Scores
    from attnseg.models.segmenter import Segmenter, Variables
    from attnseg.reports.evaluation import ErrorAnalysis

# The config fields that may differ between the evaluation data and the training data.
DATA_FIELD_TYPES = {
    "data.images": str,
    "data.masks": str,
    "data.classes": str,
    "data.ignore": str,
    "data.unpaired": str,
    "data.empty_shapes": str,
    "data.splits": str,
    "data.threshold": int,
}


def evaluate(
    workdir: str | PathLike[str],
    *,
    split: str | None = None,
    data_root: str | PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    checkpoint: str = "latest",
    head: str | type | None = None,
    backbone: str | type | None = None,
    scales: Sequence[float] | None = None,
    flip: bool | None = None,
    window: int | Sequence[int] | None = None,
    overlap: float | None = None,
    crop: int | None = None,
    tile: int | None = None,
    batch_size: int | None = None,
    compare: str | PathLike[str] | None = None,
    report: str | PathLike[str] | None = None,
    observer: "Callable[[Scores], object] | None" = None,
    progress: bool = True,
) -> "Scores":
    """Evaluate a trained model on a split. An argument that is None defaults to the run's config.

    Args:
        workdir: a run directory or a bundle.
        split: the split's name, such as "val" or "test".
        data_root: the dataset's root directory.
        overrides: `data.*` fields for data that is laid out differently from the training data,
            such as `{"data.masks": "labels"}`.
        checkpoint: "latest", or "best" for the one with the highest validation mIoU.
        head: the class of a bundle's custom head, or its "module:Class".
        backbone: the same for a custom backbone.
        scales: the scale factors of multi-scale test-time augmentation (TTA).
        flip: whether to use horizontal-flip TTA.
        window: the sliding window's height and width in pixels, or `()` for none.
        overlap: the fraction by which adjacent windows overlap.
        crop: resize the short side to this many pixels and evaluate the centre square; 0 for none.
        tile: the maximum tile size for large images, in pixels.
        batch_size: images per device, or 0 to choose automatically. It does not affect the scores.
        compare: a second run or bundle, which is evaluated in the same way.
        report: if given, write an HTML report to this file.
        observer: called with the scores before the report is written, in the main process.
        progress: show progress on standard error.

    Returns:
        The scores, as percentages. With `compare`, they also have `.baseline` and `.comparison`.
    """
    artifacts = [open_artifact(path) for path in (workdir, compare) if path is not None]
    metadata = artifacts[0].read_metadata()
    require(
        metadata.classes == artifacts[-1].read_metadata().classes,
        f"`compare` is {compare}, whose classes differ from those of {workdir}. Compare models "
        "that were trained on the same classes.",
    )
    check_custom_classes(artifacts, head, backbone)
    options, batch_size = resolve_inference_options(
        metadata.config["eval"],
        scales=scales,
        flip=flip,
        window=window,
        overlap=overlap,
        crop=crop,
        tile=tile,
        batch_size=batch_size,
    )
    data_fields = _check_data_overrides(overrides or {})
    if report:
        check_output(expand_path(report), "`report`", "html")

    reset_warnings()
    with show_progress(progress):
        with report_phase("Importing JAX"):
            from attnseg.evaluation.compared_scores import attach_comparison
            from attnseg.runtime.devices import describe_devices
            from attnseg.runtime.distributed import is_main_process

        split_data = _open_split(metadata, data_root, data_fields, split)
        report_status(f"Device: {describe_devices()}")
        analysis = _make_error_analysis(metadata) if report else None
        network = load_model(artifacts[0], checkpoint, head, backbone)
        evaluation = _evaluate_model(
            artifacts[0], checkpoint, network, split_data, options, batch_size, analysis
        )
        scores = evaluation.scores
        comparison_lines = []
        if compare is not None:
            baseline_network = load_model(artifacts[1], checkpoint, head, backbone)
            baseline = _evaluate_model(
                artifacts[1], checkpoint, baseline_network, split_data, options, batch_size
            )
            scores = attach_comparison(scores, baseline.scores, fspath(compare))
            comparison_lines = scores.format_comparison()
        if observer and is_main_process():
            observer(scores)
        if report and analysis:
            path = expand_path(report)
            _write_report(path, artifacts[0], network, evaluation, analysis, comparison_lines)
    return scores


def _check_data_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values by their names within the `data` section."""
    data_fields = {}
    for name, value in overrides.items():
        require_choice("A key of `overrides`", name, DATA_FIELD_TYPES)
        value = fspath(value) if isinstance(value, PathLike) else value
        value_type = DATA_FIELD_TYPES[name]
        require(
            type(value) is value_type, f"`{name}` is {value!r}; expected {value_type.__name__}."
        )
        data_fields[name.removeprefix("data.")] = value
    return data_fields


def _open_split(
    metadata: Metadata,
    data_root: str | PathLike[str] | None,
    data_fields: Mapping[str, Any],
    split_name: str | None,
) -> "Split":
    with report_phase("Importing the data libraries"):
        from attnseg.data.split_cache import open_split
        from attnseg.evaluation.datasets import open_dataset

    stored_fields = metadata.config["data"]
    root = fspath(data_root) if data_root else stored_fields["root"]
    require(
        root or stored_fields["name"] != "folder",
        "A bundle does not store the location of its data. Set `data_root`.",
    )
    dataset = open_dataset(metadata, root, data_fields)
    return open_split(dataset, root, split_name or stored_fields["val_split"])


def _evaluate_model(
    artifact: Run | Bundle,
    checkpoint: str,
    network: "tuple[Segmenter, Variables]",
    split: "Split",
    options: InferenceOptions,
    batch_size: int,
    analysis: "ErrorAnalysis | None" = None,
) -> "Evaluation":
    """Evaluate one model, and append the origin of its weights to the protocol."""
    from attnseg.evaluation.evaluator import evaluate_split

    origin = artifact.describe_weights(checkpoint)
    train_hashes = artifact.read_metadata().train_hashes
    observer = analysis.add_prediction if analysis else None
    evaluation = evaluate_split(*network, split, options, train_hashes, batch_size, observer)
    protocol = f"{evaluation.scores.protocol}; {origin}"
    return evaluation._replace(scores=dataclasses.replace(evaluation.scores, protocol=protocol))


def _make_error_analysis(metadata: Metadata) -> "ErrorAnalysis":
    from attnseg.reports.evaluation import ErrorAnalysis

    return ErrorAnalysis(metadata.label_schema)


def _write_report(
    path: Path,
    artifact: Run | Bundle,
    network: "tuple[Segmenter, Variables]",
    evaluation: "Evaluation",
    analysis: "ErrorAnalysis",
    comparison_lines: Sequence[str],
) -> None:
    from attnseg.reports.evaluation import write_evaluation_report
    from attnseg.runtime.distributed import all_gather_objects, is_main_process

    analysis.merge(all_gather_objects(analysis)[1:])
    if is_main_process():
        with report_phase("Drawing the report"):
            write_evaluation_report(path, artifact, network, evaluation, analysis, comparison_lines)
        report_status(f"Report: {path}")
