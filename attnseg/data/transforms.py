"""Training augmentation (scaling, cropping, flips, rotation, colour jitter) and a centre crop."""

from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np

from attnseg.constants import MEAN_RGB
from attnseg.data.types import Example, Mask, Raster
from attnseg.errors import require
from attnseg.image_format import RGB_FORMAT, ImageFormat, convert_to_levels
from attnseg.labels import get_mask_ignore_index

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601.
_MIN_RARE_CLASS_PIXELS = 64  # Rare-class sampling skips a class with a smaller area in the image.
_MAX_WARP_SIZE = 2**14  # OpenCV 4 asserts that the height and width are below 32,767.
_MEAN_GREY = (sum(MEAN_RGB) / 3,) * 4  # OpenCV repeats this for more than four bands.


@dataclass(frozen=True)
class Augmentation:
    """Turns an example into a random training crop.

    Attributes:
        crop: the output height and width, in pixels.
        scale_range: the bounds of the uniformly sampled scale factor.
        scale_choices: discrete scale factors, which replace `scale_range` unless empty.
        flip: whether to flip horizontally with probability 0.5.
        colour_jitter: brightness, contrast and saturation factors are sampled from 1 ± this.
        rare_crops: the fraction of crops that contain a sampled class, favouring small areas.
        base_scale: multiplies the sampled scale factor.
        vertical_flip: whether to flip vertically with probability 0.5.
        rotate90: whether to rotate by a random multiple of 90 degrees.
        image_format: the format of the input images.
    """

    crop: tuple[int, int]
    scale_range: tuple[float, float] = (1.0, 1.0)
    scale_choices: tuple[float, ...] = ()
    flip: bool = False
    colour_jitter: float = 0.0
    rare_crops: float = 0.0
    base_scale: float = 1.0
    vertical_flip: bool = False
    rotate90: bool = False
    image_format: ImageFormat = RGB_FORMAT

    def __post_init__(self) -> None:
        require(
            len(self.crop) == 2 and min(self.crop) > 0,
            f"`augment.crop` is {self.crop}; it must be (height, width), both above 0.",
        )
        require(
            len(self.scale_range) == 2 and 0 < self.scale_range[0] <= self.scale_range[1],
            f"`augment.scale_range` is {self.scale_range}; it must be (min, max), with "
            "0 < min <= max.",
        )
        require(
            min(self.scale_choices, default=1) > 0,
            f"`augment.scale_choices` is {self.scale_choices}; each must be above 0.",
        )
        require(
            0 <= self.colour_jitter < 1,
            f"`augment.colour_jitter` is {self.colour_jitter}; it must be at least 0 and below 1.",
        )
        require(
            0 <= self.rare_crops <= 1,
            f"`augment.rare_crops` is {self.rare_crops}; it must be from 0 to 1.",
        )

    @classmethod
    def from_config(cls, config: Any, image_format: ImageFormat = RGB_FORMAT) -> Self:
        """Create the augmentation of a training config.

        Args:
            config: supplies the `augment` section, and `model.scale` as `base_scale`. Applying the
                model's input scale here saves the training step from resizing larger crops.
            image_format: the format of the input images.

        Returns:
            The augmentation.
        """
        return cls(**config.augment, base_scale=config.model.scale, image_format=image_format)

    def __call__(self, example: Example, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Sample a crop. Resuming a run relies on the order of the draws from `rng`.

        Args:
            example: an image in `image_format`, and its labels.
            rng: the source of all randomness.

        Returns:
            "image": `[*crop, C]` levels (see `attnseg.image_format`), padded with the mean colour.
            "label": `[*crop]` class indices, padded with the ignore index.
            "size": the int32 height and width without the padding, which is below and to the right.
        """
        rotation_count = int(rng.integers(4)) if self.rotate90 else 0
        choices = self.scale_choices
        scale = rng.choice(choices) if choices else rng.uniform(*self.scale_range)
        scaled_size = _compute_scaled_size(example, scale * self.base_scale)
        crop_size = np.minimum(scaled_size, self.crop[::-1] if rotation_count % 2 else self.crop)
        top_left = rng.integers(scaled_size - crop_size + 1)
        if self.rare_crops and rng.random() < self.rare_crops:
            target = _sample_rare_class_position(example.label, rng) * scaled_size
            offset = rng.uniform(0.1, 0.9, 2) * crop_size
            top_left = np.clip(target - offset, 0, scaled_size - crop_size).astype(int)
        is_flipped = self.flip and rng.random() < 0.5
        image, label = _resize_and_crop(example, scaled_size, top_left, crop_size, is_flipped)
        if self.vertical_flip and rng.random() < 0.5:
            image = image[::-1]
            label = label[::-1]
        image = convert_to_levels(np.rot90(image, rotation_count), self.image_format)
        label = np.rot90(label, rotation_count)
        if self.colour_jitter:
            factors = rng.uniform(1 - self.colour_jitter, 1 + self.colour_jitter, 3)
            image = _jitter_colours(image, *factors)

        valid_size = np.array(label.shape)
        bottom_padding, right_padding = map(int, self.crop - valid_size)
        padding = (0, bottom_padding, 0, right_padding, cv2.BORDER_CONSTANT)
        mean_colour = MEAN_RGB if image.shape[-1] == 3 else _MEAN_GREY
        return {
            "image": np.atleast_3d(cv2.copyMakeBorder(image, *padding, value=mean_colour)),
            "label": cv2.copyMakeBorder(label, *padding, value=(get_mask_ignore_index(label),)),
            "size": valid_size.astype(np.int32),
        }


def crop_centre(example: Example, size: int) -> Example:
    """Resize an example so that its shorter edge is `size`, and crop the central square.

    Args:
        example: an image and its labels.
        size: the output height and width, in pixels.

    Returns:
        The cropped example.
    """
    scaled_size = _compute_scaled_size(example, size / min(example.label.shape))
    top_left = (scaled_size - size) // 2
    crop_size = np.array([size, size])
    image, label = _resize_and_crop(example, scaled_size, top_left, crop_size, is_flipped=False)
    return Example(example.id, image, label)


def _compute_scaled_size(example: Example, scale: float) -> np.ndarray:
    return np.maximum(np.array(example.label.shape) * scale + 0.5, 1).astype(int)


def _sample_rare_class_position(label: Mask, rng: np.random.Generator) -> np.ndarray:
    """Sample a class with probability proportional to 1 / sqrt(area), and then one of its pixels.

    Returns the row and column as fractions of the height and width.
    """
    label = label[::2, ::2]  # Subsampled for speed.
    areas = 4 * np.bincount(label.ravel())[: get_mask_ignore_index(label)]
    classes = np.flatnonzero(areas >= _MIN_RARE_CLASS_PIXELS)
    if not len(classes):
        return rng.random(2)
    weights = areas[classes] ** -0.5
    pixel_indices = np.flatnonzero(label == rng.choice(classes, p=weights / weights.sum()))
    return np.array(np.unravel_index(rng.choice(pixel_indices), label.shape)) / label.shape


def _resize_and_crop(
    example: Example,
    scaled_size: np.ndarray,
    top_left: np.ndarray,
    crop_size: np.ndarray,
    is_flipped: bool,
) -> tuple[Raster, Mask]:
    """Crop the example as if resized to `scaled_size`, computing only the pixels of the crop."""
    step = np.array(example.label.shape) / scaled_size
    start = top_left * step
    if is_flipped:
        start[1] += crop_size[1] * step[1]
        step[1] *= -1
    origin = start + step / 2 - 0.5  # OpenCV's origin is the centre of the first pixel.
    image = _resample_bilinear(example.image, origin, step, crop_size)
    rows, columns = (
        (start[axis] + (np.arange(crop_size[axis]) + 0.5) * step[axis]).astype(int)
        for axis in (0, 1)
    )
    return image, example.label.take(rows, 0).take(columns, 1)


def _resample_bilinear(
    image: Raster, origin: np.ndarray, step: np.ndarray, size: np.ndarray
) -> Raster:
    """Interpolate `image` at `origin + index * step`, for an output of height and width `size`.

    To stay within OpenCV's size limit, a large input is cropped to the sampled region, and then
    the output is computed in halves.
    """
    if max(image.shape[:2]) > _MAX_WARP_SIZE:
        bounds = np.sort([origin, origin + step * (size - 1)], axis=0)
        first, last = np.clip(bounds, 0, np.array(image.shape[:2]) - 1).astype(int)
        image = image[first[0] : last[0] + 2, first[1] : last[1] + 2]
        origin = origin - first
    largest_size = np.maximum(image.shape[:2], size)
    if largest_size.max() > _MAX_WARP_SIZE:
        axis = int(largest_size.argmax())
        offset = size // 2 * (np.arange(2) == axis)
        halves = [
            _resample_bilinear(image, origin, step, np.where(offset, offset, size)),
            _resample_bilinear(image, origin + offset * step, step, size - offset),
        ]
        return np.concatenate(halves, axis)
    resampled = cv2.warpAffine(
        image,
        np.array([[step[1], 0, origin[1]], [0, step[0], origin[0]]]),
        (int(size[1]), int(size[0])),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return np.atleast_3d(resampled)


def _jitter_colours(image: Raster, brightness: float, contrast: float, saturation: float) -> Raster:
    """Apply the factors as one affine map. Contrast pivots on mid grey; only RGB has saturation."""
    channel_count = image.shape[-1]
    saturation_matrix = np.eye(channel_count)
    if channel_count == 3:
        saturation_matrix = saturation * saturation_matrix + (1 - saturation) * _LUMA_WEIGHTS
    offset = np.full((channel_count, 1), brightness * (1 - contrast) * 127.5)
    matrix = np.hstack([brightness * contrast * saturation_matrix, offset])
    return np.atleast_3d(cv2.transform(image, matrix))
