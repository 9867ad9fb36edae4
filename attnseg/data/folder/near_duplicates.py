"""Finds near-duplicates: neighbouring video frames, and mirrored, rotated or resized copies."""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from attnseg.data.files import compute_short_hash
from attnseg.data.folder.cache import read_cache_entry, write_cache_entry
from attnseg.progress import track_progress

DESCRIPTOR_SIZE = 16
# Cosine similarities of descriptors. docs/annotations.md has the measurements behind them.
SAME_SCENE_THRESHOLD = 0.75
SAME_IMAGE_THRESHOLD = 0.97
_BLOCK_SIZE = 128  # Descriptors per matrix product.
_MAX_SAMPLED_PIXELS = 2**22  # Keeps the sum of 8-bit pixels within 32 bits.
_CACHE_VERSION = 1  # Increment this when the similarity measure changes.


def compute_descriptor(image: np.ndarray) -> np.ndarray:
    """Compute a high-pass filtered thumbnail, for comparison by cosine similarity.

    A cube root amplifies faint texture, so that a few strong edges do not make two images similar.

    Args:
        image: `[H, W, C]`, of any sample type.

    Returns:
        The int8 `[DESCRIPTOR_SIZE, DESCRIPTOR_SIZE]` descriptor.
    """
    step = math.ceil(math.sqrt(math.prod(image.shape[:2]) / _MAX_SAMPLED_PIXELS))
    sampled = image[step // 2 :: step, step // 2 :: step] if min(image.shape[:2]) > step else image
    if image.dtype == np.uint8 and image.shape[2] == 3:
        grey = cv2.cvtColor(sampled, cv2.COLOR_RGB2GRAY)
    else:
        grey = np.nan_to_num(sampled.astype(np.float64)).clip(-1e9, 1e9).sum(2)
    thumbnail = _downsample_by_area(grey)
    high_pass = thumbnail - cv2.blur(thumbnail, (3, 3), borderType=cv2.BORDER_REPLICATE)
    # The cube root would amplify the rounding errors of a uniform image.
    high_pass[np.abs(high_pass) < 1e-9 * np.abs(thumbnail).max()] = 0
    high_pass = np.cbrt(high_pass)
    return np.round(127 * high_pass / max(np.abs(high_pass).max(), 1e-30)).astype(np.int8)


def label_components(descriptors: np.ndarray, threshold: float) -> list[int]:
    """Label the connected components of the similarity graph.

    The time is quadratic in the number of descriptors, so the result is cached.

    Args:
        descriptors: `[N, DESCRIPTOR_SIZE, DESCRIPTOR_SIZE]`.
        threshold: the minimum cosine similarity of an edge.

    Returns:
        The component label of each descriptor.
    """
    key = f"components-{_CACHE_VERSION}-{threshold}-{compute_short_hash(descriptors)}"
    if cached_labels := next(read_cache_entry(key), None):
        return cached_labels
    labels = np.arange(len(descriptors))
    for start, similarities in _compare_blocks(descriptors, descriptors, is_symmetric=True):
        is_similar = similarities >= threshold
        for row in np.flatnonzero(is_similar.sum(1) > 1):
            connected_labels = np.unique(labels[start:][is_similar[row]])
            if len(connected_labels) > 1:
                labels[np.isin(labels, connected_labels)] = connected_labels[0]
    write_cache_entry(key, [labels.tolist()])
    return labels.tolist()


def match_descriptors(
    descriptors: np.ndarray, references: np.ndarray, threshold: float
) -> np.ndarray:
    """Test which descriptors are similar to at least one reference.

    Args:
        descriptors: `[N, DESCRIPTOR_SIZE, DESCRIPTOR_SIZE]`.
        references: `[M, DESCRIPTOR_SIZE, DESCRIPTOR_SIZE]`.
        threshold: the minimum cosine similarity of a match.

    Returns:
        A boolean `[N]` array.
    """
    blocks = _compare_blocks(descriptors, references, is_symmetric=False)
    return np.concatenate([(similarities >= threshold).any(1) for _, similarities in blocks])


def _downsample_by_area(grey: np.ndarray) -> np.ndarray:
    """Sum the pixels in each cell of the descriptor's grid, by interpolating an integral image."""
    sums: np.ndarray = cv2.integral(
        grey, sdepth=cv2.CV_32S if grey.dtype == np.uint8 else cv2.CV_64F
    )
    for size in grey.shape:
        bounds = np.arange(DESCRIPTOR_SIZE + 1) * (size / DESCRIPTOR_SIZE)
        indices = np.minimum(bounds.astype(int), size - 1)
        lower_sums = sums[indices]
        interpolated = lower_sums + (bounds - indices)[:, None] * (sums[indices + 1] - lower_sums)
        sums = (interpolated[1:] - interpolated[:-1]).T
    return np.ascontiguousarray(sums)


def _compare_blocks(
    descriptors: np.ndarray, references: np.ndarray, is_symmetric: bool
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each block's start index, and its maximum similarities over 8 flips and rotations.

    With `is_symmetric`, a block is compared only with the references from its start index on.
    """
    reference_vectors = _normalize_descriptors(references).reshape(len(references), -1)
    starts = range(0, len(descriptors), _BLOCK_SIZE)
    for start in track_progress(starts, "Searching for near-duplicates", len(starts)):
        block = _normalize_descriptors(descriptors[start : start + _BLOCK_SIZE])
        views = [
            np.rot90(view, rotation_count, (1, 2))
            for view in (block, block[:, ::-1])
            for rotation_count in range(4)
        ]
        block_references = reference_vectors[start:] if is_symmetric else reference_vectors
        products = np.reshape(views, (8 * len(block), -1)) @ block_references.T
        yield start, products.reshape(8, len(block), -1).max(0)


def _normalize_descriptors(descriptors: np.ndarray) -> np.ndarray:
    centred = descriptors.astype(np.float32)
    centred -= centred.mean((1, 2), keepdims=True)
    return centred / np.maximum(np.linalg.norm(centred, axis=(1, 2), keepdims=True), 1e-6)
