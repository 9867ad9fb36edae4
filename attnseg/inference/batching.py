"""Groups the tiles of images into padded batches, and reassembles their predictions."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from attnseg.data.types import Mask, Raster
from attnseg.inference.bucketing import Bucket, Shape, choose_shape_buckets
from attnseg.inference.tiling import Tile, split_into_tiles
from attnseg.labels import get_mask_ignore_index
from attnseg.runtime.devices import is_cpu_target

SMALL_BATCH_PIXELS = 2**20  # Up to this size, a batch neither saturates a CPU nor fills its memory.
_GPU_BATCH_PIXELS = 2**21
_MAX_GPU_BATCH_SIZE = 16


class Prediction(NamedTuple):
    """The result for one image.

    Attributes:
        labels: `[H, W]` class indices.
        confidence: if requested, the `[H, W]` probability of each label, scaled to 0 to 255.
        confusion: if the ground truth was given, the `[K, K]` confusion matrix.
    """

    labels: np.ndarray
    confidence: np.ndarray | None = None
    confusion: np.ndarray | None = None


class BatchPlan(NamedTuple):
    """How tiles are batched.

    Attributes:
        buckets: the bucket for each expected tile shape.
        batch_sizes: the batch size of each bucket, over all local devices.
        stream_count: the number of batches that run concurrently; 0 to use the calling thread.
    """

    buckets: Mapping[Shape, Bucket]
    batch_sizes: Mapping[Bucket, int]
    stream_count: int


class PendingImage:
    """An image whose prediction is assembled from those of its tiles.

    Attributes:
        key: the caller's identifier of the image.
        pixels: the `[H, W, C]` image.
        tiles: its tiles; one for an image that is small enough.
    """

    def __init__(self, key: Any, pixels: Raster, tile_size: int) -> None:
        self.key = key
        self.pixels = pixels
        self.tiles = split_into_tiles(pixels.shape[:2], tile_size)
        self._remaining_tile_count = len(self.tiles)
        self._maps: list[np.ndarray] = []
        self._confusion: np.ndarray | None = None

    def add_tile(
        self, tile: Tile, maps: Sequence[np.ndarray], confusion: np.ndarray | None
    ) -> Prediction | None:
        """Store the prediction of one tile.

        Args:
            tile: one of `tiles`.
            maps: its padded `[h, w]` class indices, and optionally its confidence.
            confusion: its `[K, K]` confusion matrix, or None.

        Returns:
            The image's prediction if this was the last tile, and otherwise None.
        """
        self._maps = self._maps or [np.empty(self.pixels.shape[:2], x.dtype) for x in maps]
        for image_map, tile_map in zip(self._maps, maps, strict=True):
            image_map[tile.output_slices] = tile_map[tile.local_output_slices]
        if confusion is not None:
            previous = 0 if self._confusion is None else self._confusion
            self._confusion = previous + confusion.astype(np.int64)
        self._remaining_tile_count -= 1
        if self._remaining_tile_count:
            return None
        return Prediction(*self._maps)._replace(confusion=self._confusion)


class TileBatch(NamedTuple):
    """Up to `size` tiles that have the same bucket, each with its image."""

    tiles: list[tuple[PendingImage, Tile]]
    bucket: Bucket
    size: int


def choose_batch_size(shape: Shape, image_count: int, max_batch_size: int) -> int:
    """Choose the smallest batch size that needs no more batches than the maximum size does.

    Args:
        shape: the bucket's height and width.
        image_count: the number of images in the bucket.
        max_batch_size: the maximum per device; 0 to derive it from the device and `shape`.

    Returns:
        The batch size over all local devices.
    """
    if not max_batch_size:
        gpu_batch_size = min(_MAX_GPU_BATCH_SIZE, max(1, _GPU_BATCH_PIXELS // math.prod(shape)))
        max_batch_size = 1 if is_cpu_target() else gpu_batch_size
    images_per_device = math.ceil(image_count / jax.local_device_count())
    batch_count = math.ceil(images_per_device / max_batch_size)
    return math.ceil(images_per_device / batch_count) * jax.local_device_count()


def choose_stream_count(shapes: Sequence[Shape], batch_size: int) -> int:
    """Choose how many batches run concurrently.

    A small batch leaves CPU cores idle, and a second one uses them. Several devices must receive
    their batches in the same order, so they use one stream.

    Args:
        shapes: the height and width of the images.
        batch_size: the batch size per device, or 0 for automatic.

    Returns:
        1 or 2.
    """
    batch_pixels = max(map(math.prod, shapes), default=0) * max(batch_size, 1)
    is_single_cpu = is_cpu_target() and jax.local_device_count() == 1
    return 2 if is_single_cpu and batch_pixels <= SMALL_BATCH_PIXELS else 1


def group_into_batches(images: Iterable[PendingImage], plan: BatchPlan) -> Iterator[TileBatch]:
    """Group tiles by bucket, holding at most one incomplete batch per bucket.

    Args:
        images: the images, which are consumed lazily.
        plan: the buckets and batch sizes.

    Yields:
        Each batch as soon as it is full, and the incomplete ones at the end.
    """
    batch_sizes = defaultdict(jax.local_device_count, plan.batch_sizes)
    incomplete_batches: dict[Bucket, list[tuple[PendingImage, Tile]]] = defaultdict(list)
    for image in images:
        for tile in image.tiles:
            shape = tile.shape
            # The plan lacks the shape if a file's header disagrees with its pixels.
            bucket = plan.buckets.get(shape) or Bucket(choose_shape_buckets([shape])[shape])
            incomplete_batches[bucket].append((image, tile))
            if len(incomplete_batches[bucket]) == batch_sizes[bucket]:
                yield TileBatch(incomplete_batches.pop(bucket), bucket, batch_sizes[bucket])
    for bucket, tiles in incomplete_batches.items():
        yield TileBatch(tiles, bucket, batch_sizes[bucket])


def pad_ground_truth(batch: TileBatch, masks: Sequence[Mask]) -> np.ndarray:
    """Stack the ground truth of a batch's tiles.

    Args:
        batch: the tiles.
        masks: for each tile, the `[H, W]` class indices of its whole image.

    Returns:
        `[N, h, w]` class indices. The padding has the ignore index, and so does each tile's
        margin, which another tile predicts.
    """
    shape = (batch.size, *batch.bucket.shape)
    labels = np.full(shape, get_mask_ignore_index(masks[0]), masks[0].dtype)
    for index, (_, tile) in enumerate(batch.tiles):
        labels[index][tile.local_output_slices] = masks[index][tile.output_slices]
    return labels
