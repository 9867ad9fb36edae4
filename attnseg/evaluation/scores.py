"""The scores of a model on a split: metrics, confidence intervals, JSON files and comparisons."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from attnseg.errors import AttnsegError, require
from attnseg.evaluation.bootstrap import (
    CONFIDENCE_LEVEL,
    BootstrapSamples,
    Interval,
    bootstrap_iou,
    compute_percentile_interval,
)
from attnseg.evaluation.metrics import (
    ConfusionMatrix,
    Overlaps,
    compute_class_iou,
    compute_overlaps,
    compute_percentages,
    mean_iou,
)

TRAINED_ON_WARNING = "TRAINED ON"  # Printed with any score that includes training images.

_RESCORE_HINT = "Delete it, and run the training again to recompute the scores."


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """The result of an evaluation. Every metric is a percentage over all pixels of the split.

    Attributes:
        confusion: `[K, K]` pixel counts, with the true class in the rows.
        classes: the `K` class names.
        protocol: the evaluation protocol as text: the data, inference options and dtype.
        image_overlaps: `[2, K]` intersections and unions by image id, for the images that have a
            labelled pixel.
        trained_on_count: the number of evaluated images that were also training images.
        block_length: the number of consecutive images that the bootstrap draws together.
    """

    confusion: ConfusionMatrix
    classes: Sequence[str]
    protocol: str
    image_overlaps: Mapping[str, Overlaps]
    trained_on_count: int = 0
    block_length: int = 1

    def __repr__(self) -> str:
        warning = f", trained_on_count={self.trained_on_count}" if self.trained_on_count else ""
        return (
            f"Scores(miou={self.miou:.2f}, mean_dice={self.mean_dice:.2f}, "
            f"pixel_accuracy={self.pixel_accuracy:.2f}{warning})"
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Scores):
            return NotImplemented
        return self._get_equality_key() == other._get_equality_key()

    @property
    def miou(self) -> float:
        """The mean of `iou` over the classes for which it is defined."""
        return mean_iou(self.confusion)

    @property
    def mean_dice(self) -> float:
        """The mean of `dice` over the classes for which it is defined."""
        return float(np.mean([dice for dice in self.dice.values() if dice is not None]))

    @property
    def pixel_accuracy(self) -> float:
        """The percentage of labelled pixels that are classified correctly."""
        return float(100 * np.trace(self.confusion) / self.confusion.sum())

    @property
    def iou(self) -> dict[str, float | None]:
        """TP / (TP + FP + FN) by class; None for a class in neither ground truth nor prediction."""
        return self._map_to_classes(compute_class_iou(compute_overlaps(self.confusion)))

    @property
    def dice(self) -> dict[str, float | None]:
        """The Dice coefficient (F1 score), 2 TP / (2 TP + FP + FN), by class; None as in `iou`."""
        totals = self.confusion.sum(0) + self.confusion.sum(1)
        return self._map_to_classes(compute_percentages(2 * np.diag(self.confusion), totals))

    @property
    def precision(self) -> dict[str, float | None]:
        """TP / (TP + FP) by class; None for a class that is never predicted."""
        totals = self.confusion.sum(0)
        return self._map_to_classes(compute_percentages(np.diag(self.confusion), totals))

    @property
    def recall(self) -> dict[str, float | None]:
        """TP / (TP + FN) by class; None for a class that is not in the ground truth."""
        totals = self.confusion.sum(1)
        return self._map_to_classes(compute_percentages(np.diag(self.confusion), totals))

    @cached_property
    def miou_samples(self) -> BootstrapSamples:
        """The mIoU of each bootstrap resample of the images."""
        return np.nanmean(self._iou_samples, -1)

    @property
    def miou_interval(self) -> Interval | None:
        """The 95% bootstrap confidence interval of `miou`; None for a single image."""
        if len(self.image_overlaps) < 2:
            return None
        return compute_percentile_interval(self.miou_samples)

    @property
    def iou_intervals(self) -> dict[str, Interval | None]:
        """The same interval of `iou` by class; None for a class in fewer than two images."""
        image_counts = np.sum([unions > 0 for _, unions in self.image_overlaps.values()], 0)
        columns = zip(self.classes, self._iou_samples.T, image_counts, strict=True)
        return {
            name: compute_percentile_interval(samples[~np.isnan(samples)]) if count > 1 else None
            for name, samples, count in columns
        }

    def has_same_images(self, other: "Scores") -> bool:
        """Test whether two evaluations used the same data.

        Args:
            other: the scores of another model.

        Returns:
            True if the image ids and the ground-truth pixel counts of each class are equal.
        """
        has_same_labels = np.array_equal(self.confusion.sum(1), other.confusion.sum(1))
        return has_same_labels and self.image_overlaps.keys() == other.image_overlaps.keys()

    def to_json(self, **extra_fields: object) -> str:
        """Serialize the scores, with one line per top-level key.

        Args:
            **extra_fields: further keys and their JSON-serializable values.

        Returns:
            The text of a file that `read_scores` reads.
        """
        # `storage.outputs` recognizes these files by their first four keys, in this order.
        fields = {
            "miou": self.miou,
            "miou_interval": self.miou_interval,
            "pixel_accuracy": self.pixel_accuracy,
            "protocol": self.protocol,
            "trained_on": self.trained_on_count,
            "block": self.block_length,
            "iou": self.iou,
            "mean_dice": self.mean_dice,
            "dice": self.dice,
            "precision": self.precision,
            "recall": self.recall,
            **extra_fields,
            "confusion": self.confusion.tolist(),
            "images": self._serialize_image_overlaps(),
        }
        lines = (f'  "{name}": {json.dumps(value)}' for name, value in fields.items())
        return "{\n" + ",\n".join(lines) + "\n}\n"

    def format_summary(self) -> str:
        """Format the overall metrics.

        Returns:
            One line with the mIoU, its confidence interval, the pixel accuracy and the protocol.
        """
        miou = f"mIoU {self.miou:.2f}"
        if interval := self.miou_interval:
            miou += f" ({CONFIDENCE_LEVEL:.0%} interval {interval.low:.2f} to {interval.high:.2f})"
        return f"{miou}, pixel accuracy {self.pixel_accuracy:.2f} ({self.protocol})"

    def format_table(self) -> str:
        """Format the per-class metrics.

        Returns:
            A header, and a row of IoU, Dice, precision and recall for each class. An undefined
            IoU is shown as "absent", and any other undefined value as "-".
        """
        iou_title = f"IoU ({TRAINED_ON_WARNING})" if self.trained_on_count else "IoU"
        metrics = {
            iou_title: self.iou,
            "Dice": self.dice,
            "precision": self.precision,
            "recall": self.recall,
        }
        name_width = max(map(len, ["class", *self.classes]))
        columns = [[name.ljust(name_width) for name in ("class", *self.classes)]]
        for title, values in metrics.items():
            placeholder = "absent" if title == iou_title else "-"
            cells = [placeholder if value is None else f"{value:.2f}" for value in values.values()]
            columns.append([cell.rjust(max(len(title), len("100.00"))) for cell in (title, *cells)])
        return "\n".join("  ".join(row) for row in zip(*columns, strict=True))

    @cached_property
    def _iou_samples(self) -> np.ndarray:
        overlaps = [self.image_overlaps[image_id] for image_id in sorted(self.image_overlaps)]
        return bootstrap_iou(np.array(overlaps), self.block_length)

    def _map_to_classes(self, values: np.ndarray) -> dict[str, float | None]:
        pairs = zip(self.classes, values, strict=True)
        return {name: None if np.isnan(value) else float(value) for name, value in pairs}

    def _serialize_image_overlaps(self) -> dict[str, list[list[int]]]:
        overlaps = self.image_overlaps
        return {image_id: overlaps[image_id].tolist() for image_id in sorted(overlaps)}

    def _get_equality_key(self) -> tuple[Any, ...]:
        return (
            self.confusion.tolist(),
            list(self.classes),
            self.protocol,
            self._serialize_image_overlaps(),
            self.trained_on_count,
            self.block_length,
        )


class Comparison(NamedTuple):
    """The mIoU of one model minus that of another, with its confidence interval."""

    difference: float
    interval: Interval

    @property
    def verdict(self) -> str:
        """The text "better" or "worse" if the interval excludes 0, otherwise "within noise"."""
        low, high = self.interval
        return "better" if low > 0 else "worse" if high < 0 else "within noise"

    def format_summary(self, includes_training_images: bool) -> str:
        """Format the comparison of two single runs.

        Args:
            includes_training_images: whether either model was trained on an evaluated image.

        Returns:
            One line with the difference, its interval and the verdict.
        """
        low, high = self.interval
        warning = f", on images {TRAINED_ON_WARNING}" if includes_training_images else ""
        return (
            f"Difference {self.difference:+.2f} ({CONFIDENCE_LEVEL:.0%} interval {low:+.2f} to "
            f"{high:+.2f}{warning}): {self.verdict}. The interval covers the variation between "
            "images, not between training seeds."
        )


def read_scores(path: Path) -> Scores:
    """Read a file that `Scores.to_json` wrote.

    Args:
        path: the JSON file. It must have the per-image counts.

    Returns:
        The scores.
    """
    try:
        fields = json.loads(path.read_bytes())
        return Scores(
            confusion=np.array(fields["confusion"]),
            classes=list(fields["iou"]),
            protocol=fields["protocol"],
            image_overlaps={name: np.array(counts) for name, counts in fields["images"].items()},
            trained_on_count=fields["trained_on"],
            block_length=fields["block"],
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise AttnsegError(
            f"{path} has no valid per-image scores ({error!r}). {_RESCORE_HINT}"
        ) from None


def compare_scores(pairs: Sequence[tuple[Scores, Scores]], seed_margin: float = 0.0) -> Comparison:
    """Compare the mIoU of two models with a paired bootstrap over images.

    Args:
        pairs: the scores of the first and the second model, for each training seed.
        seed_margin: the margin of error of one pair's difference that is due to the seed, in mIoU
            points; see `compute_seed_margin`.

    Returns:
        The mean of first minus second, with an interval that combines both sources of variance.
    """
    for first, second in pairs:
        require(
            first.has_same_images(second),
            f"Scores of different images or labels cannot be compared: ({first.protocol}) and "
            f"({second.protocol}). Evaluate both models on the same data.",
        )
        image_count = len(first.image_overlaps)
        require(
            image_count > 1,
            f"A comparison needs two or more labelled images, but the split has {image_count}.",
        )
    difference = float(np.mean([first.miou - second.miou for first, second in pairs]))
    samples = np.mean([first.miou_samples - second.miou_samples for first, second in pairs], 0)
    low, high = compute_percentile_interval(samples)
    image_margins = np.maximum([difference - low, high - difference], 0)
    # Images and seeds vary independently, so their margins add in quadrature.
    lower_margin, upper_margin = np.hypot(image_margins, seed_margin / len(pairs) ** 0.5).tolist()
    return Comparison(difference, Interval(difference - lower_margin, difference + upper_margin))


def compute_seed_margin(miou: Float[np.ndarray, "models seeds"]) -> float:
    """Estimate the margin of error that the training seed adds to a difference of two models.

    Uses the residual variance of a two-way ANOVA. A seed gives every model the same batches, so
    its main effect cancels in a difference.

    Args:
        miou: `[models, seeds]` scores of two or more models, each trained with the same seeds.

    Returns:
        The half-width of the Student's t interval for one seed's difference, in mIoU points.
    """
    residuals = miou - miou.mean(0) - miou.mean(1, keepdims=True) + miou.mean()
    degrees_of_freedom = (miou.shape[0] - 1) * (miou.shape[1] - 1)
    variance = np.square(residuals).sum() / degrees_of_freedom
    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2) * np.sqrt(2 * variance))
