"""The types of the input pipeline: arrays, annotations, samples, examples and datasets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from jaxtyping import Real, UInt, UInt8
from numpy import ndarray

from attnseg.image_format import ImageFormat
from attnseg.labels import LabelSchema

Raster = Real[ndarray, "_height _width _bands"]  # An image in its file's sample type.
RGBImage = UInt8[ndarray, "_height _width 3"]  # An image for display.
Mask = UInt[ndarray, "_height _width"]  # Class indices. The dtype's maximum is the ignore index.


class Shape(NamedTuple):
    """A polygon, RLE mask or bitmap of one class."""

    label: str  # The class name.
    name: str  # Identifies the shape in messages, as in "annotation 12".
    kind: str  # Selects the rasterizer in `attnseg.data.rasterization`.
    geometry: Any  # The rasterizer's input, whose structure depends on `kind`.
    value: int = 0  # The mask value of `label`.


class Annotation(NamedTuple):
    """A mask that is defined by shapes, on a background of 0."""

    size: tuple[int, int] | None  # The height and width, if the annotation file states them.
    shapes: list[Shape]  # In drawing order: later shapes cover earlier ones.


class Sample(NamedTuple):
    """The files of an image and of its labels."""

    id: str  # Unique within the split.
    image: Path
    mask: Path  # A mask file or an annotation file.
    annotation: Annotation | None = None  # This image's shapes, if `mask` is an annotation file.
    extra_masks: tuple[Path, ...] = ()  # Binary masks that are merged with `mask` by logical OR.
    extra_bands: tuple[Path, ...] = ()  # The bands after the first, if there is one file per band.

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of `annotation`, or none for a mask file."""
        return self.annotation.shapes if self.annotation else []

    @property
    def files(self) -> list[Path]:
        """Every file that the image and the labels are read from."""
        bitmaps = [shape.geometry[0] for shape in self.shapes if shape.kind == "bitmap_file"]
        return [self.image, self.mask, *self.extra_masks, *self.extra_bands, *bitmaps]


class Example(NamedTuple):
    """A decoded sample."""

    id: str
    image: Raster  # `[H, W, C]`.
    label: Mask  # `[H, W]`.


@dataclass(frozen=True)
class Dataset:
    """The definition of a dataset.

    Attributes:
        name: the value of `data.name`.
        label_schema: the classes, and their values in mask files.
        splits: the names of the splits.
        list_samples: lists a split, given the data root (None if unset) and the split's name.
        is_video: whether consecutive ids are consecutive video frames, and so correlated.
        generated_split: the split assigned to each image, if the dataset came without splits.
        image_format: the bands, sample type and intensity ranges of the images.
    """

    name: str
    label_schema: LabelSchema
    splits: tuple[str, ...]
    list_samples: Callable[[Path | None, str], list[Sample]]
    is_video: bool = False
    generated_split: Mapping[str, str] = field(default_factory=dict)
    image_format: ImageFormat = field(default_factory=ImageFormat)
