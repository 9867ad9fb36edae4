"""Overlaps the reading of images, their prediction and the writing of masks."""

from collections.abc import Mapping

from attnseg.data.prefetch import choose_prefetch_count, prefetch_map
from attnseg.data.types import Raster
from attnseg.errors import AttnsegError
from attnseg.inference.batching import Prediction
from attnseg.inference.bucketing import Shape
from attnseg.inference.files.jobs import PredictionJob
from attnseg.inference.files.outputs import OutputWriter
from attnseg.inference.image_sources import read_job_image
from attnseg.inference.options import InferenceOptions
from attnseg.inference.predictor import Predictor
from attnseg.models.segmenter import Segmenter, Variables
from attnseg.progress import track_progress

_LoadedJob = tuple[PredictionJob, Raster]


def predict_files(
    model: Segmenter,
    variables: Variables,
    shapes: Mapping[PredictionJob, Shape],
    options: InferenceOptions,
    writer: OutputWriter,
    batch_size: int,
) -> list[str]:
    """Predict image files and write their outputs. An unreadable file does not stop the others.

    Args:
        model: the network.
        variables: its parameters and batch statistics.
        shapes: the jobs, each with the height and width from its file's header.
        options: the inference options.
        writer: writes each job's outputs.
        batch_size: the batch size per device; 0 for automatic.

    Returns:
        The sorted error messages of the files that could not be read.
    """
    error_messages = []

    def read_job(job: PredictionJob) -> tuple[_LoadedJob, Raster] | None:
        try:
            image = read_job_image(job, model.image_format)
        except AttnsegError as error:
            error_messages.append(str(error))
            return None
        return (job, image), image  # The key carries the image, which overlays need.

    def write_result(result: tuple[_LoadedJob, Prediction]) -> None:
        (job, image), prediction = result
        writer.write(job, image, prediction.labels, prediction.confidence)

    prefetch_count = choose_prefetch_count(shapes.values())
    results = Predictor(model, variables, options, batch_size=batch_size).predict_unordered(
        filter(None, prefetch_map(read_job, shapes, prefetch_count)),
        list(shapes.values()),
        with_confidence=writer.confidence,
        prefer_fewer_buckets=True,
    )
    completed_writes = prefetch_map(write_result, results, prefetch_count)
    for _ in track_progress(completed_writes, "Predicting", len(shapes)):
        pass
    return sorted(error_messages)
