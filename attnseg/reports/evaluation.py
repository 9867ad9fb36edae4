"""The HTML report of an evaluation: scores, confusion matrix, training curves and worst images."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from attnseg.data.types import Example, Mask, RGBImage
from attnseg.data.visualization import draw_overlay, resize_to_fit
from attnseg.evaluation.evaluator import Evaluation
from attnseg.evaluation.metrics import (
    BOUNDARY_WIDTH_FRACTION,
    compute_boundary_overlaps,
    compute_class_iou,
)
from attnseg.labels import LabelSchema, get_ignore_index
from attnseg.models.factory import get_backbone_name
from attnseg.models.segmenter import Segmenter, Variables
from attnseg.reports.attention import draw_attention_panels
from attnseg.reports.rendering import write_page
from attnseg.storage.artifacts import Bundle, Run

_CHART_TITLES = {  # By TensorBoard tag.
    "loss/total": "Training loss",
    "val/miou": "Validation mIoU",
    "trained_on_val/miou": "Validation mIoU, with images TRAINED ON",
    "learning_rate": "Learning rate",
}
_MAX_CHART_POINTS = 300
_MAX_MATRIX_CLASSES = 30
_CONFUSED_PAIR_COUNT = 8
_WORST_IMAGE_COUNT = 6
_THUMBNAIL_SIZE = 420
_ERROR_COLOUR = np.array((230, 40, 70), np.uint8)


class _WorstImage(NamedTuple):
    error_rate: float  # The fraction of labelled pixels that are misclassified.
    id: str
    thumbnails: dict[str, RGBImage]  # By caption.
    class_indices: list[int]  # The classes in its ground truth or its prediction.


class _ConfusedPair(NamedTuple):
    true_class: str
    predicted_class: str
    percentage: float  # Relative to the pixels of the true class.


class _Chart(NamedTuple):
    """Coordinates are fractions of the chart's width and height."""

    title: str
    points: list[tuple[float, float]]
    x_ticks: dict[str, float]  # By label.
    y_ticks: dict[str, float]
    last_value: float


class ErrorAnalysis:
    """Accumulates the boundary IoU and the worst images during an evaluation.

    Attributes:
        boundary_overlaps: `[2, K]` intersection and union of each class's boundary region.
        worst_images: the images with the highest error rates, in descending order.
    """

    def __init__(self, label_schema: LabelSchema) -> None:
        self._label_schema = label_schema
        self.boundary_overlaps = np.zeros((2, len(label_schema.classes)), np.int64)
        self.worst_images: list[_WorstImage] = []

    def add_prediction(self, example: Example, prediction: Mask) -> None:
        """Include one image.

        Args:
            example: the RGB image and its ground truth.
            prediction: `[H, W]` predicted class indices.
        """
        class_count = len(self._label_schema.classes)
        self.boundary_overlaps += compute_boundary_overlaps(example.label, prediction, class_count)
        is_labelled = example.label != get_ignore_index(class_count)
        is_error = is_labelled & (example.label != prediction)
        error_rate = is_error.sum() / max(is_labelled.sum(), 1)
        worst = self.worst_images
        if len(worst) < _WORST_IMAGE_COUNT or error_rate > worst[-1].error_rate:
            self._update_worst_images(
                [self._draw_errors(error_rate, example, prediction, is_error)]
            )

    def merge(self, analyses: Iterable[Self]) -> None:
        """Include the images that other processes have evaluated.

        Args:
            analyses: the other processes' instances.
        """
        for analysis in analyses:
            self.boundary_overlaps += analysis.boundary_overlaps
            self._update_worst_images(analysis.worst_images)

    def _update_worst_images(self, candidates: list[_WorstImage]) -> None:
        images = sorted(self.worst_images + candidates, key=lambda x: (-x.error_rate, x.id))
        self.worst_images = images[:_WORST_IMAGE_COUNT]

    def _draw_errors(
        self, error_rate: float, example: Example, prediction: Mask, is_error: np.ndarray
    ) -> _WorstImage:
        image, labels, prediction, error_mask = (
            resize_to_fit(array, _THUMBNAIL_SIZE)
            for array in (example.image, example.label, prediction, is_error.view(np.uint8))
        )
        faded_image = (150 + 0.4 * image.mean(-1, keepdims=True)).astype(np.uint8)
        thumbnails = {
            "Image": image,
            "Ground truth": draw_overlay(image, labels, self._label_schema),
            "Prediction": draw_overlay(image, prediction, self._label_schema),
            "Errors": np.where(error_mask[..., None], _ERROR_COLOUR, faded_image),
        }
        indices = np.union1d(labels, prediction)
        class_indices = indices[indices < len(self._label_schema.classes)].tolist()
        return _WorstImage(error_rate, example.id, thumbnails, class_indices)


def write_evaluation_report(
    path: Path,
    artifact: Run | Bundle,
    network: tuple[Segmenter, Variables],
    evaluation: Evaluation,
    analysis: ErrorAnalysis,
    comparison_lines: Sequence[str] = (),
) -> None:
    """Write the report as one HTML file.

    Args:
        path: the output file.
        artifact: the evaluated run or bundle. A run also provides the training curves.
        network: its model and variables, for the attention maps.
        evaluation: the result of `evaluate_split`.
        analysis: the accumulator that received that evaluation's predictions.
        comparison_lines: the result of a comparison with another model, as text.
    """
    metadata = artifact.read_metadata()
    scores = evaluation.scores
    head = metadata.model["head"]
    backbone = metadata.model["backbone"]
    if ":" not in head:  # A custom head may not be importable by name.
        backbone = get_backbone_name(head, backbone)
    curves = artifact.read_curves()
    examples = [example for example, _ in evaluation.samples]
    most_diverse_example = max(examples, key=lambda example: len(np.unique(example.label)))
    true_counts = scores.confusion.sum(1)
    row_percentages = 100 * scores.confusion / np.maximum(true_counts, 1)[:, None]
    class_areas = true_counts + scores.confusion.sum(0)
    present_count = np.count_nonzero(class_areas)
    largest_classes = np.argsort(-class_areas, kind="stable")[:present_count][:_MAX_MATRIX_CLASSES]
    boundary_iou = compute_class_iou(analysis.boundary_overlaps)
    write_page(
        path,
        "evaluation.html",
        title=f"{artifact.directory.name}: {head} on {backbone}",
        scores=scores,
        comparison_lines=comparison_lines,
        classes=list(metadata.label_schema.classes.items()),
        pixel_percentages=100 * true_counts / true_counts.sum(),
        boundary_iou=boundary_iou,
        boundary_miou=np.nanmean(boundary_iou),
        boundary_width_fraction=BOUNDARY_WIDTH_FRACTION,
        row_percentages=row_percentages,
        matrix_classes=sorted(largest_classes.tolist()),
        omitted_class_count=present_count - len(largest_classes),
        confused_pairs=_list_confused_pairs(row_percentages, scores.classes),
        charts=[
            _make_chart(title, curves[tag]) for tag, title in _CHART_TITLES.items() if tag in curves
        ],
        worst_images=analysis.worst_images,
        panels=draw_attention_panels(*network, most_diverse_example, metadata.label_schema),
    )


def _list_confused_pairs(percentages: np.ndarray, names: Sequence[str]) -> list[_ConfusedPair]:
    off_diagonal = np.where(np.eye(len(names)), 0, percentages)
    flat_indices = np.argsort(-off_diagonal, None)[:_CONFUSED_PAIR_COUNT].tolist()
    return [
        _ConfusedPair(names[row], names[column], off_diagonal[row, column])
        for row, column in (divmod(index, len(names)) for index in flat_indices)
        if off_diagonal[row, column]
    ]


def _make_chart(title: str, values_by_step: Mapping[int, float]) -> _Chart:
    """Scale a curve to the axes. A long curve is averaged over bins of consecutive steps."""
    steps, values = np.array(list(values_by_step.items())).T
    bins = np.array_split(np.arange(len(steps)), min(len(steps), _MAX_CHART_POINTS))
    x_max = max(steps)
    x_ticks = [x for x in _choose_ticks(0, x_max) if x <= x_max and x == int(x)]
    y_ticks = _choose_ticks(min(0, *values), max(0, *values))  # A custom loss may be negative.
    y_min = y_ticks[0]
    y_range = y_ticks[-1] - y_min
    return _Chart(
        title,
        [(steps[i].mean() / x_max, (values[i].mean() - y_min) / y_range) for i in bins],
        {f"{x:,.0f}": x / x_max for x in x_ticks},
        {f"{y:g}": (y - y_min) / y_range for y in y_ticks},
        values[-1],
    )


def _choose_ticks(minimum: float, maximum: float) -> list[float]:
    """Return up to seven evenly spaced round numbers that span the range."""
    span = maximum - minimum or 1
    unit = 10.0 ** math.floor(math.log10(span / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 5.000001)
    indices = range(math.floor(minimum / step), math.ceil((minimum + span) / step - 1e-6) + 1)
    return [round(index * step, 12) for index in indices]
