"""Determines the encoding that all masks have in common, and the histogram of their values."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from attnseg.data.folder.statistics import MaskStatistics
from attnseg.data.folder.types import ClassList, FileError
from attnseg.data.mask_io import format_value_ranges, get_foreground_value
from attnseg.data.types import Sample
from attnseg.labels import (
    COLOUR_FLAG,
    NODATA,
    MaskStyle,
    decode_colour,
    encode_colour,
    format_hex_colour,
)

# The maxima of uint8 and uint16: by convention either the ignore index or the foreground class.
DTYPE_MAX_VALUES = frozenset({255, 65_535})
RARE_PIXEL_COUNT = 100  # A value with fewer pixels in the entire data set may be an artifact.
CLASS_INDEX_LIMIT = 64  # Values at or above this are more likely grey levels than class indices.
_MIN_GREY_LEVEL_GAP = 32  # Between the largest class index and the smallest scaled grey level.
_MAX_SUGGESTED_COLOURS = 64
_MAX_SUGGESTED_CLASSES = 8


class MaskFile(NamedTuple):
    """A sample with the statistics of its mask."""

    sample: Sample
    statistics: MaskStatistics

    @property
    def path(self) -> Path:
        """The mask file or annotation file."""
        return self.sample.mask


@dataclass
class ValueStatistics:
    """The occurrences of one mask value in a data set.

    Attributes:
        pixel_count: the number of pixels in all masks.
        run_count: the number of horizontal runs in all masks.
        pixels_by_mask: the number of pixels in each mask that has the value, by the mask's index.
    """

    pixel_count: int = 0
    run_count: int = 0
    pixels_by_mask: dict[int, int] = field(default_factory=dict)

    @property
    def mean_run_length(self) -> float:
        """The mean length of the horizontal runs in pixels, which estimates the objects' width."""
        return self.pixel_count / self.run_count


ValueHistogram = Mapping[int, ValueStatistics]  # By mask value, in ascending order.


def determine_style(masks: Sequence[MaskFile], class_list: ClassList) -> MaskStyle:
    """Determine how a data set's masks encode classes. An all-zero mask fits any style.

    Args:
        masks: the readable masks.
        class_list: the declared classes. If it has their colours, palette masks are read by colour.

    Returns:
        The style in which to read every mask.

    Raises:
        FileError: if the masks mix colours and class indices, or have conflicting palettes.
    """
    style_counts = Counter(mask.statistics.style for mask in masks if any(mask.statistics.values))
    listed_colours = {encode_colour(entry.colour) for entry in class_list.entries if entry.colour}
    palette_colours = {colour for mask in masks for colour in mask.statistics.colours or ()}
    coloured_pixel_count = sum(
        pixel_count
        for _, statistics in masks
        for value, pixel_count in zip(statistics.values, statistics.pixel_counts, strict=True)
        if value >= COLOUR_FLAG
    )
    if (
        style_counts["colours"] > style_counts["grey"]
        or coloured_pixel_count >= RARE_PIXEL_COUNT
        or (palette_colours and palette_colours <= listed_colours and not style_counts["grey"])
    ):
        _reject_indices_among_colours(masks, listed_colours)
        return "colours"
    has_explicit_indices = class_list.entries and not class_list.path and not listed_colours
    conflict = None if has_explicit_indices else _find_palette_conflict(masks)
    if not class_list.entries and _are_palettes_grey_levels(masks, bool(conflict)):
        return "colours"
    if conflict:
        raise conflict
    if style_counts["palette"] > style_counts["grey"]:
        return "palette"
    return "bits" if set(style_counts) == {"bits"} else "grey"


def build_histogram(
    masks: Sequence[MaskFile], style: MaskStyle, known_values: Collection[int] = ()
) -> ValueHistogram:
    """Aggregate the histograms of all masks.

    Args:
        masks: the readable masks.
        style: the data set's style. With "colours", palette indices are replaced by their colours.
        known_values: the values of an existing label schema. They determine which value a set bit
            in a 1-bit mask has. The default is the values of the other masks.

    Returns:
        The statistics of each mask value, in ascending order.
    """

    def get_values(statistics: MaskStatistics) -> list[int]:
        return (
            statistics.colours if statistics.colours and style == "colours" else statistics.values
        )

    multibit_masks = [statistics for _, statistics in masks if statistics.style != "bits"]
    bit_value = get_foreground_value(known_values or set().union(*map(get_values, multibit_masks)))
    histogram: dict[int, ValueStatistics] = defaultdict(ValueStatistics)
    for index, (_, statistics) in enumerate(masks):
        counts = (statistics.pixel_counts, statistics.run_counts)
        for value, pixel_count, run_count in zip(get_values(statistics), *counts, strict=True):
            item = histogram[value * bit_value if statistics.style == "bits" else value]
            item.pixel_count += pixel_count
            item.run_count += run_count
            item.pixels_by_mask[index] = item.pixels_by_mask.get(index, 0) + pixel_count
    return dict(sorted(histogram.items()))


def reject_mixed_value_ranges(
    masks: Sequence[MaskFile], histogram: ValueHistogram, declared_values: Collection[int]
) -> None:
    """Raise `FileError` if some masks have class indices, and others are binary or scaled.

    For example, masks of 0 and 1 may be mixed with masks of 0 and 255.

    Args:
        masks: the readable masks.
        histogram: their values.
        declared_values: the values that the class list or `data.ignore` defines.
    """
    foreground_values: dict[int, set[int]] = defaultdict(set)  # The non-zero values, by mask index.
    for value, item in histogram.items():
        if value not in (0, NODATA):
            for index in item.pixels_by_mask:
                foreground_values[index].add(value)
    index_masks = {
        index for index, values in foreground_values.items() if min(values) < CLASS_INDEX_LIMIT
    }
    class_indices = {value for index in index_masks for value in foreground_values[index]}
    class_indices -= DTYPE_MAX_VALUES
    if not index_masks or min(class_indices) > 2:
        return  # All masks have grey levels, such as 0, 50 and 100.
    scaled_masks = {
        index
        for index in foreground_values.keys() - index_masks
        if min(foreground_values[index]) >= max(class_indices) + _MIN_GREY_LEVEL_GAP
        and foreground_values[index].isdisjoint(declared_values)
    }
    binary_masks = {index for index in scaled_masks if foreground_values[index] <= DTYPE_MAX_VALUES}
    if len(scaled_masks - binary_masks) < 2:  # A single mask is reported for its unknown values.
        is_ignored = _is_max_value_ignore_index(binary_masks, index_masks, masks)
        scaled_masks = set() if is_ignored else binary_masks
    if len(class_indices) > 1:
        scaled_masks |= {
            index for index in foreground_values if masks[index].statistics.style == "bits"
        }
    index_masks -= scaled_masks
    if not scaled_masks or not index_masks:
        return
    scaled_mask = masks[min(scaled_masks)]
    index_mask = masks[min(index_masks)]
    hint = "Export all masks with the same values."
    if scaled_mask.statistics.style != "bits":
        value = max(foreground_values[min(scaled_masks)])
        items = [
            f"{index}=class{index}" for index in sorted(class_indices)[:_MAX_SUGGESTED_CLASSES]
        ]
        classes = ",".join(["0=background", *items, f"{value}=class{min(class_indices)}"])
        hint += (
            f" Or specify the class of {value}, as in `data.classes={classes}`; or, if it marks "
            f"unlabelled pixels, set `data.ignore={value}`."
        )
    raise _make_encoding_error(
        scaled_mask.path, _describe_values(scaled_mask), _describe_values(index_mask), hint
    )


def _reject_indices_among_colours(masks: Sequence[MaskFile], listed_colours: set[int]) -> None:
    """Reject a greyscale mask with levels that neither a colour mask nor the class list has."""

    def get_colours(mask: MaskFile) -> list[int]:
        statistics = mask.statistics
        scale = 255 if statistics.style == "bits" else 1
        return statistics.colours or [value * scale for value in statistics.values]

    colour_masks = [mask for mask in masks if max(get_colours(mask)) >= COLOUR_FLAG]
    if not colour_masks:
        return
    known_colours = listed_colours.union([0], *map(get_colours, colour_masks))
    for mask in masks:
        unknown_levels = set(get_colours(mask)) - known_colours
        if unknown_levels and (
            not mask.statistics.is_rgb or max(unknown_levels) < CLASS_INDEX_LIMIT
        ):
            raise _make_encoding_error(
                mask.path,
                f"{mask.path} contains {format_value_ranges(mask.statistics.values)}",
                f"{colour_masks[0].path} contains colours",
                "Export all masks as class indices, or all as colours.",
            )


def _are_palettes_grey_levels(masks: Sequence[MaskFile], has_conflict: bool) -> bool:
    """Detect greyscale masks that a GIF encoder or PNG optimizer stored with per-file palettes."""
    palette_masks = [statistics for _, statistics in masks if statistics.colours]
    colours = {colour for statistics in palette_masks for colour in statistics.colours or ()}
    has_bit_masks = any(mask.statistics.style == "bits" for mask in masks)
    if not colours or max(colours) >= COLOUR_FLAG or has_bit_masks:
        return False
    indices = {value for statistics in palette_masks for value in statistics.values}
    grey_levels = {
        value
        for _, statistics in masks
        if statistics.style == "grey"
        for value in statistics.values
    }
    return has_conflict or (colours <= grey_levels and not indices <= grey_levels)


def _find_palette_conflict(masks: Sequence[MaskFile]) -> FileError | None:
    """Find an index with two colours, or a colour with two indices in different palettes."""
    first_paths: dict[tuple[int, int], Path] = {}  # By palette entry: (index, colour).
    repeated_colours = set()  # One palette may give a colour to several indices.
    for mask in masks:
        colours = mask.statistics.colours
        if colours and colours != mask.statistics.values:  # An identity palette has no information.
            repeated_colours |= {colour for colour, count in Counter(colours).items() if count > 1}
            for entry in zip(mask.statistics.values, colours, strict=True):
                first_paths.setdefault(entry, mask.path)
    entries_by_index: dict[int, tuple[int, int]] = {}
    entries_by_colour: dict[int, tuple[int, int]] = {}
    for entry in first_paths:
        index, colour = entry
        earlier_entry = entries_by_index.setdefault(index, entry)
        if earlier_entry == entry and colour not in repeated_colours:
            earlier_entry = entries_by_colour.setdefault(colour, entry)
        if earlier_entry != entry:
            return _make_palette_error(earlier_entry, entry, first_paths)
    return None


def _make_palette_error(
    earlier_entry: tuple[int, int], entry: tuple[int, int], paths: Mapping[tuple[int, int], Path]
) -> FileError:
    hex_colours = {
        colour: format_hex_colour(decode_colour(colour))
        for colour in sorted({colour for _, colour in paths})
    }
    items = [f"{text}={text[1:]}" for text in hex_colours.values()][:_MAX_SUGGESTED_COLOURS]
    first_description, second_description = (
        f"{paths[index, colour]} maps index {index} to {hex_colours[colour]}"
        for index, colour in (earlier_entry, entry)
    )
    return FileError(
        paths[entry],
        f"The masks' palettes disagree: {first_description}, and {second_description}. To read "
        f"them by colour, name the colours, as in `data.classes={','.join(items)}`. To read "
        "them by index, name the indices in that field, as in 0=soil,1=crop.",
    )


def _is_max_value_ignore_index(
    binary_masks: set[int], index_masks: set[int], masks: Sequence[MaskFile]
) -> bool:
    """Test whether 255 in `binary_masks` is the ignore index of `index_masks`.

    It must occur in `index_masks` too. If it forms thin outlines there, but solid regions in many
    `binary_masks`, it is a foreground class in the latter.
    """
    binary_run_lengths, index_run_lengths = (
        [
            statistics.pixel_counts[-1] / statistics.run_counts[-1]
            for statistics in (masks[index].statistics for index in mask_indices)
            if statistics.values[-1] in DTYPE_MAX_VALUES
        ]
        for mask_indices in (binary_masks, index_masks)
    )
    if not binary_run_lengths or not index_run_lengths:
        return False
    is_similar_width = bool(np.median(binary_run_lengths) < 3 * np.median(index_run_lengths))
    return 4 * len(binary_masks) < len(index_masks) or is_similar_width


def _describe_values(mask: MaskFile) -> str:
    if mask.statistics.style == "bits":
        return f"{mask.path} is a 1-bit image"
    return f"{mask.path} contains {format_value_ranges(mask.statistics.values)}"


def _make_encoding_error(
    path: Path, first_description: str, second_description: str, hint: str
) -> FileError:
    return FileError(
        path, f"The masks have two encodings: {first_description}, and {second_description}. {hint}"
    )
