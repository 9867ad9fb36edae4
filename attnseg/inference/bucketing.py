"""Shape buckets: images of many sizes are padded to a few shapes, since XLA compiles each shape."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from attnseg.models.layers import PADDING_MULTIPLE, round_up_to_padding

Shape = tuple[int, ...]  # Height and width in pixels.

# The padding that an extra bucket must save, as a fraction of the pixels of all images.
_DEFAULT_SAVING_FRACTION = 0.01
_MIN_SAVING_FRACTION = 0.002  # Applies even if compiling is cheap, since executables use memory.
_MAX_AREA_RATIO = 2  # Bounds the memory and time that padding can add.
_NEGLIGIBLE_PIXELS = 2**16  # Predicting this much padding takes far less time than compiling.
_MIN_BUCKET_STEP = 4 * PADDING_MULTIPLE


class Bucket(NamedTuple):
    """The spatial shape of a batch.

    Attributes:
        shape: the height and width.
        is_padded: whether images may be smaller than `shape`, so the model needs their sizes.
    """

    shape: Shape
    is_padded: bool = True


class OnlineBucketSelector:
    """Assigns buckets to image shapes that are not known in advance.

    A shape keeps its bucket, so repeated predictions of one image are identical.
    """

    def __init__(self, allows_unpadded: bool) -> None:
        self._allows_unpadded = allows_unpadded
        self._bucket_by_shape: dict[Shape, Bucket] = {}

    def select_bucket(self, shape: Shape) -> Bucket:
        """Select a bucket for `shape`, preferring one that is already in use.

        Args:
            shape: an image's height and width.

        Returns:
            An unpadded bucket for the first shape, since many callers have only one. For another
            shape, the smallest earlier bucket that fits without excessive padding, or a new one.
        """
        if shape not in self._bucket_by_shape:
            self._bucket_by_shape[shape] = self._choose_bucket(shape)
        return self._bucket_by_shape[shape]

    def _choose_bucket(self, shape: Shape) -> Bucket:
        if self._allows_unpadded and not self._bucket_by_shape:
            return Bucket(shape, is_padded=False)
        max_pixels = _MAX_AREA_RATIO * math.prod(shape) + _NEGLIGIBLE_PIXELS
        candidates = [
            bucket.shape
            for bucket in set(self._bucket_by_shape.values())
            if bucket.is_padded
            and math.prod(bucket.shape) <= max_pixels
            and bucket.shape[0] >= shape[0]
            and bucket.shape[1] >= shape[1]
        ]
        new_shape = tuple(map(_round_up_geometrically, shape))
        return Bucket(min(candidates, key=math.prod, default=new_shape))


def choose_shape_buckets(shapes: Sequence[Shape], compilation_cost: int = 0) -> dict[Shape, Shape]:
    """Choose buckets for known images, by greedily merging the pair that adds the least padding.

    Args:
        shapes: the height and width of every image, with repetitions.
        compilation_cost: the cost of one compilation, in pixels predicted in the same time. Use 0
            if the images are predicted many times, which amortizes compilation.

    Returns:
        The padded shape for each distinct shape.
    """
    rounded_shapes = {shape: tuple(map(round_up_to_padding, shape)) for shape in shapes}
    histogram = Counter(rounded_shapes[shape] for shape in shapes)
    bucket_shapes = np.array(list(histogram), float).reshape(-1, 2)
    image_counts = np.array(list(histogram.values()))
    indices = np.arange(len(histogram))
    assignments = indices.copy()  # The bucket index of each rounded shape.
    total_pixels = sum(map(math.prod, shapes))
    if compilation_cost:
        max_merge_cost = max(compilation_cost, _MIN_SAVING_FRACTION * total_pixels)
    else:
        max_merge_cost = _DEFAULT_SAVING_FRACTION * total_pixels
    max_area = _MAX_AREA_RATIO * bucket_shapes.prod(1).max(initial=0)

    def compute_merge_costs(index: int) -> np.ndarray:
        """Count the pixels of padding that merging bucket `index` with each other one adds."""
        merged_areas = np.maximum(bucket_shapes, bucket_shapes[index]).prod(1)
        merged_pixels = merged_areas * (image_counts + image_counts[index])
        pixels = image_counts * bucket_shapes.prod(1)
        can_merge = (merged_areas <= max_area) & (image_counts > 0) & (indices != index)
        return np.where(can_merge, merged_pixels - pixels - pixels[index], np.inf)

    costs = np.array([compute_merge_costs(index) for index in range(len(histogram))])
    while costs.min(initial=np.inf) < max_merge_cost:
        target, source = divmod(int(costs.argmin()), len(costs))
        bucket_shapes[target] = bucket_shapes[[target, source]].max(0)
        assignments[assignments == source] = target
        image_counts[target] += image_counts[source]
        image_counts[source] = 0
        for index, row in ((target, compute_merge_costs(target)), (source, np.inf)):
            costs[index] = row
            costs[:, index] = row
    padded_shapes = map(tuple, bucket_shapes[assignments].astype(int).tolist())
    padded_by_rounded = dict(zip(histogram, padded_shapes, strict=True))
    return {shape: padded_by_rounded[rounded] for shape, rounded in rounded_shapes.items()}


def pad_to_bucket(
    images: Sequence[np.ndarray], padded_shape: Shape, batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Stack images into a zero-padded batch, each at the top left.

    Args:
        images: `[h, w, C]` arrays of one dtype.
        padded_shape: the batch's height `H` and width `W`.
        batch_size: `N`, at least `len(images)`. The remaining entries are blank 1x1 images.

    Returns:
        The `[N, H, W, C]` batch, and the `[N, 2]` unpadded heights and widths.
    """
    batch = np.zeros((batch_size, *padded_shape, images[0].shape[-1]), images[0].dtype)
    sizes = np.ones((batch_size, 2), np.int32)
    for index, image in enumerate(images):
        height, width = image.shape[:2]
        batch[index, :height, :width] = image
        sizes[index] = (height, width)
    return batch, sizes


def _round_up_geometrically(size: int) -> int:
    """Round up to a multiple of 128 up to 1024, of 256 up to 2048, and so on."""
    step = max(_MIN_BUCKET_STEP, 2 ** (size - 1).bit_length() // 8)
    return math.ceil(size / step) * step
