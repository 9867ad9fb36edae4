"""The confusion matrix, intersection over union (IoU) and Boundary IoU, in NumPy."""

import math
from typing import Any

import cv2
import numpy as np
from jaxtyping import Float, Int64, Shaped

from attnseg.data.types import Mask
from attnseg.errors import require
from attnseg.labels import get_ignore_index

# The width of Boundary IoU's boundary region, as a fraction of the image's diagonal.
BOUNDARY_WIDTH_FRACTION = 0.02

# Pixel counts, with the true class in the rows and the predicted class in the columns.
ConfusionMatrix = Int64[np.ndarray, "classes classes"]
# Per-class pixel counts of the intersection (row 0) and union (row 1) of truth and prediction.
Overlaps = Shaped[np.ndarray, "... 2 classes"]


def confusion_matrix(truth: Any, prediction: Any, num_classes: int) -> ConfusionMatrix:
    """Count the pixels of each pair of true and predicted class.

    Args:
        truth: ground-truth class indices of any shape. Pixels with the ignore index (255, or 65535
            for over 255 classes) are not counted.
        prediction: predicted class indices of the same shape.
        num_classes: the number of classes `K`. Any other index outside `[0, K)` is an error.

    Returns:
        `[K, K]` int64 counts, with the true class in the rows. Sum them over a dataset.
    """
    truth = np.asarray(truth)
    prediction = np.asarray(prediction)
    require(
        truth.shape == prediction.shape,
        f"truth has shape {truth.shape} and prediction has shape {prediction.shape}; "
        "expected equal shapes.",
    )
    is_labelled = truth != get_ignore_index(num_classes)
    truth = truth[is_labelled]
    prediction = prediction[is_labelled]
    for name, labels in (("truth", truth), ("prediction", prediction)):
        minimum = labels.min(initial=0)
        maximum = labels.max(initial=0)
        require(
            minimum >= 0 and maximum < num_classes,
            f"{name} has values from {minimum} to {maximum}; expected class indices from 0 to "
            f"{num_classes - 1}, since num_classes is {num_classes}.",
        )
        require(
            labels.dtype.kind != "f" or not (labels % 1).any(),
            f"{name} has fractional values; expected integer class indices.",
        )
    flat_indices = truth.astype(np.int64) * num_classes
    np.add(flat_indices, prediction, out=flat_indices, casting="unsafe")
    return np.bincount(flat_indices, minlength=num_classes**2).reshape(num_classes, num_classes)


def mean_iou(confusion: ConfusionMatrix) -> float:
    """Compute the mean IoU over the classes that occur in the ground truth or the prediction.

    Args:
        confusion: a `[K, K]` confusion matrix.

    Returns:
        A percentage, from 0 to 100.
    """
    return float(np.nanmean(compute_class_iou(compute_overlaps(confusion))))


def compute_overlaps(confusion: ConfusionMatrix) -> Overlaps:
    """Reduce a confusion matrix to each class's intersection and union.

    Args:
        confusion: a `[K, K]` confusion matrix.

    Returns:
        `[2, K]` pixel counts: the intersections, then the unions.
    """
    intersections = np.diag(confusion)
    return np.stack([intersections, confusion.sum(0) + confusion.sum(1) - intersections])


def compute_class_iou(overlaps: Overlaps) -> Float[np.ndarray, "... classes"]:
    """Compute each class's IoU.

    Args:
        overlaps: `[..., 2, K]` intersection and union pixel counts.

    Returns:
        `[..., K]` percentages; NaN for a class whose union is empty.
    """
    intersections, unions = np.moveaxis(overlaps, -2, 0)
    return compute_percentages(intersections, unions)


def compute_percentages(counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Divide elementwise, without a warning for a zero total.

    Args:
        counts: the numerators.
        totals: the denominators, of the same shape.

    Returns:
        `100 * counts / totals`, with NaN where `totals` is 0.
    """
    return 100 * counts / np.where(totals, totals, np.nan)


def compute_boundary_overlaps(truth: Mask, prediction: Mask, num_classes: int) -> Overlaps:
    """Count the intersections and unions of Boundary IoU (Cheng et al. 2021).

    Ignored pixels are removed from both masks, so a correct prediction has the true contours.

    Args:
        truth: `[H, W]` ground-truth class indices, which may include the ignore index.
        prediction: `[H, W]` predicted class indices.
        num_classes: the number of classes `K`.

    Returns:
        `[2, K]` pixel counts, within the boundary region along the inside of each contour.
    """
    is_labelled = truth != get_ignore_index(num_classes)
    width = max(1, round(BOUNDARY_WIDTH_FRACTION * math.hypot(*truth.shape)))
    prediction = np.where(is_labelled, prediction, truth)
    true_boundary = _find_boundary_region(truth, width) & is_labelled
    predicted_boundary = _find_boundary_region(prediction, width) & is_labelled
    is_match = true_boundary & predicted_boundary & (truth == prediction)
    intersections = np.bincount(truth[is_match], minlength=num_classes)
    true_counts = np.bincount(truth[true_boundary], minlength=num_classes)
    predicted_counts = np.bincount(prediction[predicted_boundary], minlength=num_classes)
    return np.stack([intersections, true_counts + predicted_counts - intersections])


def _find_boundary_region(labels: Mask, width: int) -> np.ndarray:
    """Select the pixels within `width` pixels of another label or of the image's edge."""
    kernel = np.ones((2 * width + 1,) * 2, np.uint8)
    is_interior = np.zeros(labels.shape, bool)
    centre = np.s_[width:-width, width:-width]
    is_interior[centre] = (cv2.erode(labels, kernel) == cv2.dilate(labels, kernel))[centre]
    return ~is_interior
