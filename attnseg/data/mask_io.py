"""Decodes mask files and annotations into mask values, and maps those to class indices and back."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from tifffile import PHOTOMETRIC, TiffFile

from attnseg.data import tiff_io
from attnseg.data.image_io import apply_orientation, is_tiff, open_image, read_image_shape
from attnseg.data.rasterization import rasterize_shapes
from attnseg.data.read_errors import UnreadableFileError, translate_read_errors
from attnseg.data.types import Annotation, Mask, Sample, Shape
from attnseg.errors import AttnsegError, require
from attnseg.labels import (
    COLOUR_FLAG,
    NODATA,
    LabelSchema,
    MaskStyle,
    format_mask_value,
    get_ignore_index,
    get_label_dtype,
)

_MAX_INDEX_COUNT = 32  # A mask with more distinct values holds probabilities, not class indices.


class MaskRuns(NamedTuple):
    """A mask's values, before they are mapped to classes, run-length encoded along the rows."""

    values: np.ndarray  # The mask value or palette index of each run.
    lengths: np.ndarray  # The pixel count of each run.
    shape: tuple[int, ...]  # Height and width.
    style: MaskStyle
    palette: np.ndarray | None = None  # The encoded colour of each palette index.
    is_rgb: bool = False  # Whether the file has colour channels, even if every pixel is grey.
    nodata: int | None = None  # The value of a GeoTIFF's nodata tag.
    empty_shapes: Sequence[Shape] = ()  # Blank, or outside the image.
    hidden_shapes: Sequence[Shape] = ()  # Smaller than a pixel, or covered by later shapes.


def read_mask(sample: Sample, label_schema: LabelSchema) -> Mask:
    """Read the labels of a sample.

    Args:
        sample: its mask files or annotation are read.
        label_schema: maps mask values to class indices. Any other value raises `AttnsegError`.

    Returns:
        `[H, W]` class indices, in the dtype that `get_label_dtype` selects.
    """
    runs = read_mask_runs(sample, label_schema.threshold)
    label_map = label_schema.label_map
    run_values = runs.values * (get_foreground_value(label_map) if runs.style == "bits" else 1)
    if runs.palette is not None and label_schema.style == "colours":
        run_values = runs.palette[runs.values]
    values, value_indices = np.unique(run_values, return_inverse=True)
    pixel_counts = np.bincount(value_indices, runs.lengths).astype(int)
    histogram = dict(zip(values.tolist(), pixel_counts.tolist(), strict=True))
    if unknown_values := {value: histogram[value] for value in histogram if value not in label_map}:
        raise AttnsegError(
            f"{describe_unknown_values(sample.mask, unknown_values)} The valid values are "
            f"{format_value_ranges(label_map)}. Correct the mask."
        )
    class_count = len(label_schema.classes)
    indices = [label_map[value] for value in histogram]
    labels = [get_ignore_index(class_count) if index is None else index for index in indices]
    run_labels = np.array(labels, get_label_dtype(class_count))[value_indices]
    return run_labels.repeat(runs.lengths).reshape(runs.shape)


def get_foreground_value(values: Collection[int]) -> int:
    """Choose the mask value of a 1-bit mask's foreground, consistently with the other masks.

    Args:
        values: the values of the dataset's other masks.

    Returns:
        255 if `values` contains 255 and not 1, and otherwise 1.
    """
    return 255 if 255 in values and 1 not in values else 1


def read_mask_runs(sample: Sample, threshold: int) -> MaskRuns:
    """Read the mask values of a sample, without mapping them to classes.

    Args:
        sample: its mask files or annotation are read.
        threshold: the grey level at which a mask file is binarized, or 0 to keep its values.

    Returns:
        The run-length encoded mask, with its EXIF orientation applied.
    """
    if sample.annotation:
        return _rasterize_annotation(sample, sample.annotation)
    runs = _read_mask_file(sample.mask, threshold)
    for path in sample.extra_masks:
        runs = _merge_binary_masks(
            runs, _read_mask_file(path, threshold), f"{sample.mask} and {path}"
        )
    return runs


def encode_mask_image(labels: Mask, label_schema: LabelSchema) -> Image.Image:
    """Encode class indices as the dataset's mask files do.

    Args:
        labels: `[H, W]` class indices, without the ignore index.
        label_schema: supplies the mask values and the style.

    Returns:
        An image to save as a PNG. Colour masks of up to 256 classes become palette images.
    """
    style = label_schema.style
    values = range(len(label_schema.classes)) if style == "colours" else label_schema.values
    lookup_table: np.ndarray = np.array(values, np.uint8 if max(values) < 2**8 else np.uint16)
    if style == "bits":
        return Image.fromarray(lookup_table.astype(bool)[labels])
    if style == "colours" and lookup_table.dtype != np.uint8:
        return Image.fromarray(label_schema.palette[labels])
    image = Image.fromarray(lookup_table[labels])
    if style != "grey" and lookup_table.dtype == np.uint8:
        palette = np.zeros((256, 3), np.uint8)
        palette[lookup_table] = list(label_schema.classes.values())
        image.putpalette(palette.tobytes())
    return image


def require_same_size(sample: Sample, image_size: Sequence[int], mask_size: Sequence[int]) -> None:
    """Raise `AttnsegError` unless an image and its mask have the same size.

    Args:
        sample: supplies the paths for the message.
        image_size: the image's height and width, with its EXIF orientation applied.
        mask_size: the mask's height and width.
    """
    require(
        tuple(image_size) == tuple(mask_size),
        f"{sample.mask} is {mask_size[1]}x{mask_size[0]}, but its image {sample.image} is "
        f"{image_size[1]}x{image_size[0]} (after EXIF rotation). Export both at the same size.",
    )


def describe_unknown_values(path: Path, histogram: Mapping[int, int]) -> str:
    """Describe mask values that belong to no class, for an error message.

    Args:
        path: the mask file.
        histogram: the pixel count of each such value.

    Returns:
        A sentence that lists the first five.
    """
    descriptions = [
        f"{format_mask_value(value)} in {count:,} pixel{'s' * (count > 1)}"
        for value, count in histogram.items()
    ]
    remainder = f", and {len(descriptions) - 5:,} more" if len(descriptions) > 5 else ""
    return f"{path} has labels out of range: {', '.join(descriptions[:5])}{remainder}."


def format_value_ranges(values: Iterable[int]) -> str:
    """Format mask values as ranges of consecutive values.

    Args:
        values: distinct mask values, in any order.

    Returns:
        The first 12 ranges, as in "0 to 20, 255".
    """
    sorted_values = sorted(values)
    range_starts = np.flatnonzero(np.diff(sorted_values) > 1) + 1
    ranges = np.split(sorted_values, range_starts) if sorted_values else []
    bounds = [dict.fromkeys(map(format_mask_value, (run[0], run[-1]))) for run in ranges]
    return ", ".join(" to ".join(pair) for pair in bounds[:12]) + ", ..." * (len(bounds) > 12)


def _rasterize_annotation(sample: Sample, annotation: Annotation) -> MaskRuns:
    size = read_image_shape(sample.image)
    require_same_size(sample, size, annotation.size or size)
    try:
        instance_map, empty_shapes = rasterize_shapes(annotation.shapes, size)
    except AttnsegError:
        raise
    except ValueError as error:
        raise AttnsegError(f"Cannot draw {sample.mask}, {error}. Correct that shape.") from None
    runs = _encode_runs(instance_map, "grey")
    visible_ids = set(np.unique(runs.values).tolist())
    empty_names = {shape.name for shape in empty_shapes}
    hidden_shapes = [
        shape
        for instance_id, shape in enumerate(annotation.shapes, 1)
        if instance_id not in visible_ids and shape.name not in empty_names
    ]
    values = np.array([0, *(shape.value for shape in annotation.shapes)])[runs.values]
    return runs._replace(values=values, empty_shapes=empty_shapes, hidden_shapes=hidden_shapes)


def _merge_binary_masks(first: MaskRuns, second: MaskRuns, file_names: str) -> MaskRuns:
    """Compute the union of two binary masks, in the encoding of the first non-empty one."""
    require(
        first.shape == second.shape,
        f"{file_names} differ in size: {first.shape} and {second.shape}. Export them again.",
    )
    require(
        all(len(np.unique(runs.values[runs.values != 0])) < 2 for runs in (first, second)),
        f"{file_names} are masks of one image, and are not binary. Merge them into one file.",
    )
    base = first if first.values.any() else second
    foregrounds = [(runs.values != 0).repeat(runs.lengths) for runs in (first, second)]
    union = _encode_runs(np.logical_or(*foregrounds).reshape(base.shape), base.style)
    return base._replace(values=union.values * base.values.max(), lengths=union.lengths)


def _read_mask_file(path: Path, threshold: int) -> MaskRuns:
    with translate_read_errors(path):
        if path.suffix == ".mat":
            # Imported lazily, because it is slow and only SBD needs it.
            from scipy.io import loadmat

            return _encode_runs(loadmat(path)["GTcls"]["Segmentation"][0, 0], "grey")
        if is_tiff(path):
            return _read_tiff_mask(path, threshold)
        with open_image(path) as image:
            require(
                threshold or image.format not in ("JPEG", "MPO"),
                f"{path} is a JPEG, whose compression changes labels. Export the mask again as a "
                "PNG or, for two classes, set `data.threshold=128`.",
            )
            ImageOps.exif_transpose(image, in_place=True)
            return _convert_image(image, threshold)


def _read_tiff_mask(path: Path, threshold: int) -> MaskRuns:
    """Read the stored values. Pillow inverts min-is-white files, and lacks some sample types."""
    with TiffFile(path) as tiff:
        height, width, band_count = tiff_io.read_tiff_shape(tiff)
        page = tiff.pages.first
        is_rgb = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        if band_count - sum(kind != 0 for kind in page.extrasamples) != (3 if is_rgb else 1):
            raise UnreadableFileError(f"it has {band_count} bands", "Save one band of class values")
        pixels = tiff.series[0].asarray(maxworkers=1)
        pixels = np.moveaxis(pixels, 0, -1) if tiff.series[0].axes[0] == "S" else pixels
        pixels = apply_orientation(pixels.reshape(height, width, -1), tiff_io.get_orientation(tiff))
        nodata = float(page.tags.valueof("GDAL_NODATA", "nan"))
        colormap = page.colormap if page.photometric == PHOTOMETRIC.PALETTE else None
    if is_rgb:
        if pixels.dtype != np.uint8:
            raise UnreadableFileError(f"its colours are {pixels.dtype}", "Save it as uint8")
        return _convert_image(Image.fromarray(pixels[..., :4]), threshold)
    levels = pixels[..., 0]
    if colormap is not None and levels.dtype.itemsize == 1:
        image = Image.fromarray(levels.astype(np.uint8))
        colours = colormap >> 8 if colormap.max() > 255 else colormap
        image.putpalette(colours.T[:256].astype(np.uint8).tobytes())
        return _convert_image(image, threshold)
    runs = _convert_levels(levels, threshold, nodata)
    return runs._replace(nodata=int(nodata) if 0 <= nodata < 2**16 else None)


def _convert_image(image: Image.Image, threshold: int) -> MaskRuns:
    is_lossy = image.format in ("JPEG", "MPO")
    if threshold and image.mode[0] not in "IF":
        image = image.convert("RGBA").convert("L")
    if image.mode in ("P", "PA"):
        colours = np.zeros(256 * 3, np.int32)
        stored_colours = image.getpalette("RGB") or []
        colours[: len(stored_colours)] = stored_colours
        runs = _encode_runs(np.asarray(image.getchannel(0)), "palette")
        return runs._replace(palette=_encode_colours(*colours.reshape(-1, 3).T))
    if len(image.getbands()) > 2:
        return _convert_colours(np.asarray(image.convert("RGBA")).view("<u4")[..., 0])
    if image.mode == "1":
        return _encode_runs(np.asarray(image.convert("L")) // 255, "bits")
    levels = np.asarray(image.getchannel(0) if image.mode == "LA" else image)
    return _convert_levels(levels, threshold, np.nan, is_lossy)


def _convert_colours(rgba: np.ndarray) -> MaskRuns:
    """Convert `[H, W]` pixels, each packed into a uint32 as 0xAABBGGRR, to mask values."""
    runs = _encode_runs(rgba, "grey")
    values = _encode_colours(*(runs.values >> shift & 255 for shift in (0, 8, 16)))
    alpha = runs.values >> 24
    if not alpha.all() and np.isin(values[alpha == 0], values[alpha == 255]).any():
        raise UnreadableFileError(
            "a colour is both transparent and opaque in it, and transparency is not a label",
            "Save it without transparency, with a colour for each class",
        )
    style: MaskStyle = "colours" if values.max() > 255 else "grey"
    return runs._replace(values=values, style=style, is_rgb=True)


def _convert_levels(
    levels: np.ndarray, threshold: int, nodata: float, is_lossy: bool = False
) -> MaskRuns:
    """Map NaN, a single negative value and a `nodata` outside the uint16 range to `NODATA`."""
    if levels.dtype == bool:
        return _encode_runs(levels, "bits")
    if threshold:
        is_below_threshold = not is_lossy and 0 < levels.max() < threshold
        if is_below_threshold and len(values := np.unique(levels)) <= _MAX_INDEX_COUNT:
            raise UnreadableFileError(
                f"it holds {values.tolist()}, all below `data.threshold`, which is {threshold}",
                "Save all masks as 0 and 255, or set `data.threshold=0`",
            )
        return _encode_runs((levels >= threshold) * np.uint8(255), "grey")
    if levels.dtype.kind != "u" or levels.dtype.itemsize > 2:
        is_missing = np.isnan(levels) | ((levels == nodata) & (not 0 <= nodata < 2**16))
        levels = np.where(is_missing, 0, levels)
        is_negative = levels < 0
        if len(np.unique(levels[is_negative])) > 1:
            raise UnreadableFileError("it has several negative values", "Number the classes from 0")
        levels[is_negative] = 0
        if levels.max() >= 2**16 or (levels != np.floor(levels)).any():
            raise UnreadableFileError(
                "its values are not integers up to 65,535", "Save one integer value for each class"
            )
        levels = np.where(is_missing | is_negative, NODATA, levels.astype(np.int32))
    return _encode_runs(levels, "grey")


def _encode_runs(values: np.ndarray, style: MaskStyle) -> MaskRuns:
    is_run_start = np.ones(values.shape, bool)
    is_run_start[:, 1:] = values[:, 1:] != values[:, :-1]
    starts = np.flatnonzero(is_run_start)
    lengths = np.diff(starts, append=values.size)
    return MaskRuns(values.ravel()[starts].astype(np.int64), lengths, values.shape, style)


def _encode_colours(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """Apply `attnseg.labels.encode_colour` elementwise."""
    return np.where(
        (red == green) & (red == blue), red, COLOUR_FLAG + (red << 16 | green << 8 | blue)
    )
