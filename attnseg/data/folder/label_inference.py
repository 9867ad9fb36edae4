"""Infers the label schema from the masks' values and the class list."""

import re
from collections.abc import Collection, Mapping, Sequence, Set
from pathlib import Path

import numpy as np

from attnseg.data.files import normalize_name
from attnseg.data.folder.class_parsers import BACKGROUND_NAMES
from attnseg.data.folder.mask_encoding import (
    CLASS_INDEX_LIMIT,
    DTYPE_MAX_VALUES,
    RARE_PIXEL_COUNT,
    MaskFile,
    ValueHistogram,
)
from attnseg.data.folder.types import MAX_CLASSES, ClassEntry, ClassList, DataSettings, FileError
from attnseg.data.mask_io import format_value_ranges
from attnseg.errors import require
from attnseg.labels import (
    COLOUR_FLAG,
    NODATA,
    Colour,
    LabelSchema,
    MaskStyle,
    decode_colour,
    encode_colour,
    format_hex_colour,
    format_mask_value,
    get_distinct_colour,
    get_voc_colour,
    parse_mask_value,
)

_IGNORED_CLASS_NAMES = frozenset({"void", "ignore", "ignored", "_ignore_", "__ignore__"})
_IGNORE_KEYWORDS = frozenset({"none", "unknown"})
_VALUE_PATTERN = re.compile(r"-?[0-9]{1,9}|#[0-9a-f]{6}")
_VOC_IGNORE_COLOUR = encode_colour(get_voc_colour(255))
_ANTI_ALIASING_WIDTH = 2.5  # A value with a shorter mean run, in pixels, is an edge artifact.
_MIN_MASKS_FOR_OUTLIERS = 5  # With fewer masks, a value that occurs in only one is normal.


def get_ignored_values(settings: DataSettings) -> set[int]:
    """Parse the numbers and colours in `data.ignore`.

    Args:
        settings: the config's `data` fields.

    Returns:
        Their mask values. Every negative number becomes `NODATA`.
    """
    items = filter(_VALUE_PATTERN.fullmatch, settings.ignore_items)
    return {max(parse_mask_value(item), NODATA) for item in items}


def infer_label_schema(
    masks: Sequence[MaskFile],
    histogram: ValueHistogram,
    style: MaskStyle,
    class_list: ClassList,
    settings: DataSettings,
) -> LabelSchema:
    """Decide which mask values are classes and which are ignored, and name the classes.

    Args:
        masks: the readable masks.
        histogram: their values.
        style: their encoding.
        class_list: the declared classes. If it is empty, names are generated from the values.
        settings: the config's `data` fields.

    Returns:
        The schema. It omits values that appear to be artifacts or that the class list lacks, so
        that the caller reports the masks that contain them.
    """
    ignore_items = settings.ignore_items
    uses_defaults = "none" not in ignore_items
    listed_entries = index_entries_by_value(class_list.entries, style)
    spurious_values = _find_spurious_values(histogram, style) - listed_entries.keys()
    values = histogram.keys() - spurious_values - {NODATA}
    ignored_values = get_ignored_values(settings) | (histogram.keys() & {NODATA})
    if uses_defaults:
        nodata_values = {mask.statistics.nodata for mask in masks} - {0, *listed_entries}
        if len(values - nodata_values - ignored_values) > 1:
            ignored_values |= values & nodata_values
        ignored_values |= _find_default_ignore_values(
            values, histogram, style, listed_entries, ignored_values
        )
    if listed_entries:
        entries = _align_class_list(listed_entries, values - ignored_values, histogram)
    else:
        entries = _generate_names(values - ignored_values, style)

    _check_ignore_items(ignore_items, entries.values())
    ignored_names = (
        ignore_items | _IGNORED_CLASS_NAMES if uses_defaults else ignore_items - {"none"}
    )
    ignored_values |= {
        value
        for value, entry in entries.items()
        if value == NODATA or normalize_name(entry.name) in ignored_names
    }
    entries = {value: entry for value, entry in entries.items() if value not in ignored_values}
    classes, label_map = _merge_by_name(entries, _get_display_colours(entries, style, masks))
    require(
        len(classes) <= MAX_CLASSES,
        f"There are {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. Merge classes in "
        "`data.classes`, or exclude some with `data.ignore`.",
    )
    label_map |= dict.fromkeys(sorted(ignored_values))
    return LabelSchema(classes, label_map, style, settings.threshold)


def index_entries_by_value(
    entries: Sequence[ClassEntry], style: MaskStyle
) -> dict[int, ClassEntry]:
    """Compute the mask value of each entry of a class list.

    As in labelme, an entry without a colour has the VOC colour of its id, and `__ignore__` is
    skipped when entries are numbered by position.

    Args:
        entries: the class list.
        style: the masks' encoding. With "colours", the values are encoded colours instead of ids.

    Returns:
        The entries by mask value.

    Raises:
        AttnsegError: if two different names have the same value.
    """
    entries_by_value: dict[int, ClassEntry] = {}
    numbered_entries = [
        entry
        for entry in entries
        if entry.value is not None or normalize_name(entry.name) != "__ignore__"
    ]
    for index, entry in enumerate(numbered_entries):
        value = index if entry.value is None else entry.value
        if style == "colours" and value != NODATA:
            value = encode_colour(entry.colour or get_voc_colour(value))
        first_name = entries_by_value.setdefault(value, entry).name
        require(
            normalize_name(first_name) == normalize_name(entry.name),
            f"The class list gives {format_mask_value(value)} to both {first_name!r} and "
            f"{entry.name!r}. Correct it.",
        )
    return entries_by_value


def reject_shifted_list(class_list: ClassList, histogram: ValueHistogram, style: MaskStyle) -> None:
    """Raise `FileError` if the ids of a class list file appear to be off by one.

    Args:
        class_list: the declared classes.
        histogram: the masks' values.
        style: the masks' encoding.
    """
    entries, path = class_list
    if not path or len(entries) < 3:
        return
    if all(entry.has_only_name for entry in entries):
        _reject_title_line(entries, path, histogram, style)
    ids = {entry.value or 0 for entry in entries}
    if min(ids) == 1 and {class_id - 1 for class_id in ids} == histogram.keys() - DTYPE_MAX_VALUES:
        raise FileError(
            path,
            f"{path} has the ids {format_value_ranges(ids)}, but the masks contain "
            f"{format_value_ranges(histogram)}. Number the list from 0 or, if 0 is a background "
            "class that it lacks, add that class.",
        )


def has_generated_names(label_schema: LabelSchema) -> bool:
    """Test whether a schema's class names were generated because there was no class list.

    Args:
        label_schema: any schema.

    Returns:
        True if the names are the mask values, or "background" and "foreground".
    """
    generated_entries = _generate_names(set(label_schema.values), label_schema.style)
    return [entry.name for entry in generated_entries.values()] == list(label_schema.classes)


def get_palette_colours(masks: Sequence[MaskFile]) -> dict[int, Colour]:
    """Merge the masks' palettes.

    Args:
        masks: the readable masks.

    Returns:
        The colour of each palette index in use, or {} if the colours are all grey or not distinct.
    """
    palette = {
        index: colour
        for _, statistics in masks
        for index, colour in zip(statistics.values, statistics.colours or (), strict=False)
    }
    colours = set(palette.values())
    if max(colours, default=0) < COLOUR_FLAG or len(colours) < len(palette):
        return {}
    return {index: decode_colour(colour) for index, colour in palette.items()}


def _check_ignore_items(ignore_items: set[str], entries: Collection[ClassEntry]) -> None:
    valid_names = {normalize_name(entry.name) for entry in entries} | _IGNORE_KEYWORDS
    invalid_items = [
        item for item in ignore_items - valid_names if not _VALUE_PATTERN.fullmatch(item)
    ]
    require(
        not invalid_items,
        f"`data.ignore` has {sorted(invalid_items)}; expected mask values, #rrggbb colours, class "
        "names, 'unknown' or 'none'.",
    )


def _reject_title_line(
    entries: Sequence[ClassEntry], path: Path, histogram: ValueHistogram, style: MaskStyle
) -> None:
    """Reject a list of names whose first line may be a title, which would shift every id."""
    names = [normalize_name(entry.name) for entry in entries]
    *values, last_value = index_entries_by_value(entries, style) or [0]
    is_first_a_class = names[0] in (
        *BACKGROUND_NAMES,
        *_IGNORED_CLASS_NAMES,
        "unlabeled",
        "unlabelled",
    )
    if is_first_a_class or last_value in histogram:
        return
    is_only_last_unused = all(value in histogram for value in values)
    if names[1] in BACKGROUND_NAMES or (
        is_only_last_unused and names[-1] not in _IGNORED_CLASS_NAMES
    ):
        first_name = entries[0].name
        raise FileError(
            path,
            f"{path} has {len(entries)} lines, but the masks contain "
            f"{format_value_ranges(histogram)}. If {first_name!r} is a title, remove that line. If "
            f"it is a class, number the lines, as in {f'0={first_name}'!r}.",
        )


def _find_spurious_values(histogram: ValueHistogram, style: MaskStyle) -> set[int]:
    """Find anti-aliasing artifacts, rare values, and a value that breaks an even spacing."""
    histogram = {value: item for value, item in histogram.items() if value != NODATA}
    if len(histogram) <= 2:
        return set()
    thin_values = {
        value for value, item in histogram.items() if item.mean_run_length < _ANTI_ALIASING_WIDTH
    }
    is_consecutive = max(histogram) <= len(histogram)
    if is_consecutive and 2 * len(thin_values) < len(histogram):
        return set()
    mask_count = len({index for item in histogram.values() for index in item.pixels_by_mask})
    single_mask_values = {
        value
        for value, item in histogram.items()
        if mask_count >= _MIN_MASKS_FOR_OUTLIERS and len(item.pixels_by_mask) == 1
    }
    rare_values = {
        value for value in single_mask_values if histogram[value].pixel_count < RARE_PIXEL_COUNT
    }
    common_values = sorted(histogram.keys() - single_mask_values - DTYPE_MAX_VALUES)
    steps = set(np.diff(common_values).tolist())
    outliers = set()
    if style != "colours" and len(steps) <= 1 and len(single_mask_values) == 1:
        step = max(steps, default=1)
        next_value = max(common_values, default=0) + step
        outliers = {value for value in single_mask_values if value > next_value or value % step}
    return (thin_values | rare_values | outliers) - DTYPE_MAX_VALUES - {0, _VOC_IGNORE_COLOUR}


def _find_default_ignore_values(
    values: set[int],
    histogram: ValueHistogram,
    style: MaskStyle,
    listed_values: Collection[int],
    ignored_values: set[int],
) -> set[int]:
    """Return 255, 65,535 or VOC's ignore colour, unless the list or the masks make it a class."""
    if style == "colours" and (listed_values or max(histogram) >= COLOUR_FLAG):
        return {_VOC_IGNORE_COLOUR} - set(listed_values)
    candidates = ({255} | (DTYPE_MAX_VALUES & values)) - set(listed_values)
    present_candidates = candidates & values
    if present_candidates <= ignored_values:
        return candidates
    other_values = sorted(values - candidates)
    is_class = _is_max_value_a_class(max(present_candidates), other_values, style, listed_values)
    return set() if is_class else candidates


def _is_max_value_a_class(
    max_value: int, other_values: list[int], style: MaskStyle, listed_values: Collection[int]
) -> bool:
    """Test whether 255 or 65,535 is a class, and raise `AttnsegError` if that is ambiguous."""
    is_binary = len(other_values) < 2  # For example, 0 and 255.
    # For example, 0, 255 and 1000.
    has_larger_value = max(other_values, default=0) > max_value and 65_535 not in other_values
    # For example, a list of three names for the values 0, 50 and 255.
    is_last_listed_class = len(other_values) + 1 == len(listed_values) and set(
        other_values[1:]
    ).isdisjoint(listed_values)
    if is_binary or has_larger_value or is_last_listed_class:
        return True
    # For example, 0, 1, 2 and 255.
    are_indices = max(other_values) < max(CLASS_INDEX_LIMIT, 2 * len(other_values))
    if are_indices or set(other_values) <= set(listed_values) or style == "palette":
        return False
    values = [*other_values, max_value]
    is_evenly_spaced = np.ptp(np.diff(values)) <= 2  # For example, 0, 128 and 255.
    require(
        is_evenly_spaced,
        f"The masks contain {format_value_ranges(values)}, and {max_value} is ambiguous. If it is "
        f"a class, set `data.ignore=none`. If it marks unlabelled pixels, set "
        f"`data.ignore={max_value}`.",
    )
    return True


def _align_class_list(
    listed_entries: dict[int, ClassEntry], values: set[int], histogram: ValueHistogram
) -> dict[int, ClassEntry]:
    """Key the list's entries by the values that the masks use for them, such as 255 for id 1."""
    entries = list(listed_entries.values())
    has_only_names = all(entry.has_only_name for entry in entries)
    is_binary = values in ({0, 255}, {0, 65_535}) and len(entries) == 2
    if is_binary and listed_entries.keys() == {0, 1} and not has_only_names:
        return {value * max(values): entry for value, entry in listed_entries.items()}
    if has_only_names and (
        is_binary or _can_assign_names_in_order(values, listed_entries.keys(), histogram)
    ):
        if 0 in values and values != listed_entries.keys():
            entries.sort(key=lambda entry: normalize_name(entry.name) not in BACKGROUND_NAMES)
        return dict(zip(sorted(values), entries, strict=True))
    if 0 in values and 0 not in listed_entries:
        return {0: ClassEntry("background")} | listed_entries
    return listed_entries


def _can_assign_names_in_order(
    values: set[int], listed_values: Set[int], histogram: ValueHistogram
) -> bool:
    """Test whether names without ids map one-to-one to the sorted `values`, such as 0, 10, 20."""
    if len(values) != len(listed_values) or max(values) >= 2**16:
        return False
    mask_counts = {value: len(histogram[value].pixels_by_mask) for value in values}
    has_outlier = mask_counts[min(values)] >= _MIN_MASKS_FOR_OUTLIERS and any(
        mask_counts[value] == 1 for value in values - listed_values
    )
    is_uneven = len(set(np.diff(sorted(values)))) != 1
    has_gap = is_uneven and not values.isdisjoint(listed_values - {0})  # For example, 0, 1 and 3.
    return not has_outlier and not has_gap


def _generate_names(values: set[int], style: MaskStyle) -> dict[int, ClassEntry]:
    if len(values) == 2 and 0 in values:
        return {0: ClassEntry("background"), max(values): ClassEntry("foreground")}
    has_colours = style == "colours" and max(values, default=0) >= COLOUR_FLAG
    return {
        value: ClassEntry(format_hex_colour(decode_colour(value)) if has_colours else str(value))
        for value in sorted(values)
    }


def _get_display_colours(
    entries: Mapping[int, ClassEntry], style: MaskStyle, masks: Sequence[MaskFile]
) -> dict[int, Colour]:
    if style == "colours":
        return {value: decode_colour(value) for value in entries}
    listed_colours = {value: entry.colour for value, entry in entries.items() if entry.colour}
    return get_palette_colours(masks) | listed_colours


def _merge_by_name(
    entries: Mapping[int, ClassEntry], colours: Mapping[int, Colour]
) -> tuple[dict[str, Colour], dict[int, int | None]]:
    """Return the classes and the label map. Values with the same name become one class."""
    classes: dict[str, Colour] = {}
    indices: dict[str, int] = {}
    for value, entry in entries.items():
        if normalize_name(entry.name) not in indices:
            indices[normalize_name(entry.name)] = len(classes)
            classes[entry.name] = colours.get(value, get_distinct_colour(len(classes)))
    return classes, {value: indices[normalize_name(entry.name)] for value, entry in entries.items()}
