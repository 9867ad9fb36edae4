"""Bootstrap confidence intervals of IoU, by resampling the evaluated images."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from attnseg.evaluation.metrics import Overlaps, compute_class_iou

BootstrapSamples = Float[np.ndarray, " resamples"]

CONFIDENCE_LEVEL = 0.95  # The confidence level of every interval.
_RESAMPLE_COUNT = 10_000
_RESAMPLES_PER_CHUNK = 500  # Bounds the size of temporary arrays.


class Interval(NamedTuple):
    """The lower and upper bound of a confidence interval."""

    low: float
    high: float


def choose_block_length(frame_count: int) -> int:
    """Choose the block length of a block bootstrap over video frames.

    Consecutive frames are correlated, so resampling single frames gives too narrow an interval.

    Args:
        frame_count: the number of evaluated frames.

    Returns:
        `floor(sqrt(frame_count))`.
    """
    return math.isqrt(frame_count)


def bootstrap_iou(
    image_overlaps: Overlaps, block_length: int = 1
) -> Float[np.ndarray, "resamples classes"]:
    """Compute the per-class IoU of each resample of a circular block bootstrap.

    The resamples depend only on `N` and `block_length`, so two models' results are paired.

    Args:
        image_overlaps: `[N, 2, K]` intersection and union pixel counts of each image.
        block_length: the number of consecutive images that are drawn together.

    Returns:
        `[resamples, K]` percentages; NaN where a class is absent from a resample.
    """
    overlaps = image_overlaps.astype(float)
    chunks = _draw_resample_counts(len(overlaps), block_length)
    totals = [np.tensordot(counts, overlaps, 1) for counts in chunks]
    return compute_class_iou(np.concatenate(totals))


def compute_percentile_interval(values: BootstrapSamples) -> Interval:
    """Compute the percentile bootstrap interval at the level `CONFIDENCE_LEVEL`.

    Args:
        values: `[resamples]` values of a statistic.

    Returns:
        The interval, in the units of `values`.
    """
    return Interval(
        *np.quantile(values, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2]).tolist()
    )


@lru_cache(maxsize=1)  # `attnseg table` resamples the same images hundreds of times.
def _draw_resample_counts(image_count: int, block_length: int) -> list[np.ndarray]:
    """Count how often each resample contains each image, in `[resamples, images]` chunks."""
    rng = np.random.default_rng(0)
    block_count = math.ceil(image_count / block_length)

    def draw_chunk() -> np.ndarray:
        starts = rng.integers(image_count, size=(_RESAMPLES_PER_CHUNK, block_count, 1))
        indices = (starts + np.arange(block_length)).reshape(_RESAMPLES_PER_CHUNK, -1)
        indices = indices[:, :image_count] % image_count
        # The counts are about Poisson(1), so uint8 does not overflow.
        return np.array([np.bincount(row, minlength=image_count) for row in indices], np.uint8)

    return [draw_chunk() for _ in range(_RESAMPLE_COUNT // _RESAMPLES_PER_CHUNK)]
