"""`attnseg.predict`: from image files to mask files."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnseg.errors import AttnsegError, require
from attnseg.filesystem import expand_path
from attnseg.image_format import reset_warnings
from attnseg.inference.options import resolve_inference_options
from attnseg.progress import report_phase, report_status, show_progress, track_progress
from attnseg.storage.artifacts import open_artifact
from attnseg.workflows.model_loading import check_custom_classes, load_model

if TYPE_CHECKING:
    from attnseg.inference.files.jobs import PredictionJob
    from attnseg.inference.files.outputs import OutputWriter


def predict(
    workdir: str | PathLike[str],
    inputs: str | PathLike[str] | Iterable[str | PathLike[str]],
    output_directory: str | PathLike[str],
    *,
    overlays: bool = False,
    confidence: bool = False,
    list_file: str | PathLike[str] | None = None,
    submission: str | None = None,
    checkpoint: str = "latest",
    head: str | type | None = None,
    backbone: str | type | None = None,
    scales: Sequence[float] | None = None,
    flip: bool | None = None,
    window: int | Sequence[int] | None = None,
    overlap: float | None = None,
    tile: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> list[Path]:
    """Write a mask file for each image, in the format of the training masks.

    Inference options that are None come from the model's `eval` config. To get masks as arrays,
    use `Predictor`.

    Args:
        workdir: a run directory or a bundle.
        inputs: one or more image files, or directories to search recursively.
        output_directory: where to write. Only earlier predictions in it are replaced.
        overlays: whether to also write each mask blended with its image, to `overlays/`.
        confidence: whether to also write each predicted class's probability, scaled to 0 to 255,
            to `confidence/`.
        list_file: a text file with one image name per line. Other inputs are skipped.
        submission: "voc" or "cityscapes", to also pack the masks for that evaluation server.
        checkpoint: "latest" or "best".
        head: the class of a bundle's custom head, or its "module:Class".
        backbone: the same for a custom backbone.
        scales: the resize factors of multi-scale test-time augmentation.
        flip: whether to average with the prediction for the horizontally flipped image.
        window: a sliding window's `(height, width)` or square size in pixels; 0 for none.
        overlap: the fraction of a window that overlaps the next one.
        tile: the maximum size, in pixels, of the tiles that large images are split into.
        batch_size: the batch size per device; 0 for automatic.
        progress: whether to show status lines and progress bars on standard error.

    Returns:
        The paths of the PNG masks, in input order. A directory's images are sorted by path.

    Raises:
        AttnsegError: if an argument is invalid, or, after writing the other masks, if any image
            could not be read.
    """
    input_paths = _expand_input_paths(inputs)
    artifact = open_artifact(workdir)
    metadata = artifact.read_metadata()
    check_custom_classes([artifact], head, backbone)
    options, batch_size = resolve_inference_options(
        metadata.config["eval"],
        scales=scales,
        flip=flip,
        window=window,
        overlap=overlap,
        crop=0,
        tile=tile,
        batch_size=batch_size,
    )
    reset_warnings()
    with show_progress(progress):
        with report_phase("Finding the images"):
            # The image libraries and JAX are slow to import, so the cheap checks come first.
            from attnseg.inference.files.outputs import OutputWriter
            from attnseg.inference.files.submissions import check_submission, write_submission

            writer = OutputWriter(
                expand_path(output_directory),
                metadata.label_schema,
                overlays,
                confidence,
                metadata.image_format,
            )
            jobs = _collect_jobs(input_paths, writer, metadata.band_file_count, list_file)
            if submission:
                check_submission(submission, jobs, writer)
            writer.prepare_output_directory(jobs)

        shapes, error_messages = _read_shapes(jobs)
        if shapes:
            model, variables = load_model(artifact, checkpoint, head, backbone)
            from attnseg.inference.files.pipeline import predict_files

            error_messages += predict_files(model, variables, shapes, options, writer, batch_size)
        mask_count = len(jobs) - len(error_messages)
        report_status(f"Wrote {mask_count} of {len(jobs)} masks to {writer.output_directory}")
        heading = "No mask was written for these inputs:"
        require(not error_messages, "\n  ".join([heading, *error_messages]))
        if submission:
            report_status(
                f"Wrote the archive to upload: {write_submission(submission, jobs, writer)}"
            )
    return [writer.get_mask_path(job) for job in jobs]


def _expand_input_paths(inputs: Any) -> list[Path]:
    is_collection = isinstance(inputs, Iterable) and not isinstance(inputs, str)
    paths = list(inputs) if is_collection else [inputs]
    require(paths, "`inputs` is empty; expected image files or directories.")
    require(
        all(isinstance(path, str | PathLike) for path in paths),
        "`inputs` must hold paths of image files or directories. For images in memory, use "
        "attnseg.Predictor.",
    )
    return [expand_path(path) for path in paths]


def _collect_jobs(
    input_paths: Sequence[Path],
    writer: "OutputWriter",
    band_file_count: int,
    list_file: str | PathLike[str] | None,
) -> list["PredictionJob"]:
    from attnseg.inference.files.jobs import (
        deduplicate_output_names,
        find_jobs,
        group_band_files,
        select_listed_jobs,
    )

    jobs = [job for job in find_jobs(input_paths) if not writer.is_earlier_output(job.image)]
    jobs = group_band_files(jobs, band_file_count)
    if list_file:
        jobs = select_listed_jobs(jobs, expand_path(list_file))
    require(jobs, "The inputs contain only earlier predictions. Pass the original images.")
    return deduplicate_output_names(jobs)


def _read_shapes(
    jobs: Sequence["PredictionJob"],
) -> tuple[dict["PredictionJob", tuple[int, ...]], list[str]]:
    """Return the shape of each readable image, and the error messages of the others."""
    from attnseg.data.image_io import read_image_shape

    shapes: dict[PredictionJob, tuple[int, ...]] = {}
    error_messages = []
    for job in track_progress(jobs, "Reading image headers", len(jobs)):
        try:
            shapes[job] = read_image_shape(job.image)
        except AttnsegError as error:
            error_messages.append(str(error))
    return shapes, error_messages
