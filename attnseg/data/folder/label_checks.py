"""Determines a scan's label schema, counts each class's pixels, and reports invalid masks."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence

from attnseg.data.folder import label_inference, label_matching
from attnseg.data.folder.mask_encoding import (
    DTYPE_MAX_VALUES,
    MaskFile,
    ValueHistogram,
    build_histogram,
    determine_style,
    reject_mixed_value_ranges,
)
from attnseg.data.folder.types import (
    ClassEntry,
    ClassList,
    DatasetScan,
    DataSettings,
    TrainedModel,
    format_setting,
)
from attnseg.data.mask_io import describe_unknown_values, format_value_ranges
from attnseg.errors import require
from attnseg.labels import LabelSchema, MaskStyle, decode_colour

_MAX_UNKNOWN_FRACTION = 0.01  # If more pixels have unknown values, those may be a class.


def check_labels(
    scan: DatasetScan,
    masks: Sequence[MaskFile],
    class_list: ClassList,
    settings: DataSettings,
    model: TrainedModel | None,
) -> None:
    """Set the label schema, mask shapes and class statistics of a scan.

    Args:
        scan: the scan to update. Its diagnostics receive an error for each invalid mask.
        masks: the readable masks. There must be at least one.
        class_list: the declared classes.
        settings: the config's `data` fields.
        model: if set, the schema has this model's classes.

    Raises:
        AttnsegError: for an error that concerns the entire data set, such as mixed encodings.
    """
    has_only_shapes = all(mask.sample.annotation for mask in masks)
    style = determine_style(
        masks, class_list if class_list.entries else _make_model_colour_list(model)
    )
    if model and not has_only_shapes and "classes" not in model.overridden_fields:
        model_schema = model.label_schema
        histogram = build_histogram(masks, model_schema.style, model_schema.label_map)
        schema = label_matching.match_by_value(masks, histogram, class_list, settings, model_schema)
        class_values = {value for value, index in schema.label_map.items() if index is not None}
        _check_value_ranges(masks, histogram, schema.style, class_values, settings)
    else:
        histogram = build_histogram(masks, style)
        class_values = set(label_inference.index_entries_by_value(class_list.entries, style))
        _check_value_ranges(masks, histogram, style, class_values, settings)
        label_inference.reject_shifted_list(class_list, histogram, style)
        schema = label_inference.infer_label_schema(masks, histogram, style, class_list, settings)
        if model:
            schema = label_matching.match_by_name(schema, histogram, model.label_schema)
    is_ignore_unverified = (
        model and not model.is_training_root and "ignore" not in model.overridden_fields
    )
    if is_ignore_unverified and not has_only_shapes:
        label_matching.reject_ignored_foreground(histogram, schema)
    schema = _resolve_unknown_values(
        scan, masks, histogram, schema, bool(class_list.entries), settings, model
    )
    scan.label_schema = schema
    _count_class_pixels(scan, masks, histogram, schema)
    _check_background_class(masks, histogram, schema)
    if not model:
        _check_class_coverage(scan, histogram, schema)


def _make_model_colour_list(model: TrainedModel | None) -> ClassList:
    """Return the mask colours of a model that was trained on colour masks, as a class list."""
    schema = model.label_schema if model else None
    values = schema.label_map if schema and schema.style == "colours" else {}
    return ClassList([ClassEntry("", None, decode_colour(value)) for value in values if value >= 0])


def _check_value_ranges(
    masks: Sequence[MaskFile],
    histogram: ValueHistogram,
    style: MaskStyle,
    class_values: set[int],
    settings: DataSettings,
) -> None:
    if style == "colours":
        return
    declared_values = class_values | label_inference.get_ignored_values(settings)
    if "none" in settings.ignore_items:
        declared_values |= DTYPE_MAX_VALUES
    reject_mixed_value_ranges(masks, histogram, declared_values)


def _resolve_unknown_values(
    scan: DatasetScan,
    masks: Sequence[MaskFile],
    histogram: ValueHistogram,
    schema: LabelSchema,
    has_class_list: bool,
    settings: DataSettings,
    model: TrainedModel | None,
) -> LabelSchema:
    """Ignore the values that `schema` lacks if `data.ignore` has "unknown", or else report them."""
    unknown_values = [value for value in histogram if value not in schema.label_map]
    unknown_count = sum(histogram[value].pixel_count for value in unknown_values)
    total_count = sum(item.pixel_count for item in histogram.values())
    is_rare = unknown_count < _MAX_UNKNOWN_FRACTION * total_count
    # If `data.ignore` is inherited from training, it must not ignore an entire class of new data.
    is_inherited = model and "ignore" not in model.overridden_fields
    if "unknown" in settings.ignore_items and (is_rare or not is_inherited):
        label_map = dict(schema.label_map) | dict.fromkeys(unknown_values)
        return dataclasses.replace(schema, label_map=label_map)
    hint = _make_unknown_value_hint(schema, has_class_list, bool(model))
    if is_rare:
        items = ",".join(sorted({*settings.ignore_items, "unknown"}))
        hint = f"To ignore those pixels, set {format_setting('data.ignore', items)}. {hint}"
    counts_by_mask: dict[int, dict[int, int]] = defaultdict(dict)
    for value in unknown_values:
        for index, pixel_count in histogram[value].pixels_by_mask.items():
            counts_by_mask[index][value] = pixel_count
    for index, pixel_counts in sorted(counts_by_mask.items()):
        path = masks[index].path
        scan.diagnostics.add_error(path, f"{describe_unknown_values(path, pixel_counts)} {hint}")
    return schema


def _make_unknown_value_hint(schema: LabelSchema, has_class_list: bool, has_model: bool) -> str:
    known_values = format_value_ranges(schema.label_map)
    if has_model:
        return (
            f"The model's mask values are {known_values}. If this data uses another numbering, "
            "specify each value's class in `data.classes`, as in 0=soil,1=crop."
        )
    if has_class_list and schema.style == "colours":
        return "If they are classes, add their colours to the class list, as in #ff0000=car."
    if has_class_list:
        return (
            f"The class list allows {known_values}. If they are classes, add them to the list, "
            "whose first class is the background."
        )
    if set(schema.values) == {0, 255}:
        return "If the edges are anti-aliased, set `data.threshold=128`."
    return "If they are classes, list all classes in `data.classes`, as in 0=soil,7=crop."


def _count_class_pixels(
    scan: DatasetScan, masks: Sequence[MaskFile], histogram: ValueHistogram, schema: LabelSchema
) -> None:
    scan.shapes = {sample.id: tuple(statistics.shape) for sample, statistics in masks}
    scan.class_pixels = {sample.id: defaultdict(int) for sample, _ in masks}
    for value in histogram.keys() & schema.label_map.keys():
        class_index = schema.label_map[value]
        for mask_index, pixel_count in histogram[value].pixels_by_mask.items():
            scan.class_pixels[masks[mask_index].sample.id][class_index] += pixel_count
        if class_index is not None:
            scan.mean_run_lengths.append(histogram[value].mean_run_length)


def _check_background_class(
    masks: Sequence[MaskFile], histogram: ValueHistogram, schema: LabelSchema
) -> None:
    """Require 0 to be a class in the user's masks, if `data.unpaired` added all-zero masks."""
    added_mask_indices = {
        index for index, (sample, _) in enumerate(masks) if sample.mask == sample.image
    }
    if added_mask_indices:
        require(
            schema.label_map.get(0) is not None
            and histogram[0].pixels_by_mask.keys() - added_mask_indices,
            "`data.unpaired` is 'background', but the masks have no class with the value 0. Add "
            "the missing masks, or set `data.unpaired=skip`.",
        )


def _check_class_coverage(
    scan: DatasetScan, histogram: ValueHistogram, schema: LabelSchema
) -> None:
    """Require two classes with pixels, and add a note for the classes without training pixels."""
    present_indices = {index for counts in scan.class_pixels.values() for index in counts} - {None}
    has_unknown_values = histogram.keys() - schema.label_map.keys()
    require(
        len(present_indices) > 1 or has_unknown_values,
        f"The masks in {scan.root} have fewer than two classes; their values are "
        f"{format_value_ranges(histogram)}. Check the exported masks, `data.ignore` and "
        "`data.threshold`. A mask's alpha channel is not read.",
    )
    train_indices = {
        index
        for sample in scan.splits.get("train", ())
        for index in scan.class_pixels.get(sample.id, ())
    }
    absent_indices: dict[str, Collection[int | None]] = {
        "any split": set(range(len(schema.classes))) - present_indices,
        "the training split": present_indices - train_indices,
    }
    for scope, indices in absent_indices.items():
        if names := [name for index, name in enumerate(schema.classes) if index in indices]:
            scan.diagnostics.notes.append(f"These classes have no pixels in {scope}: {names}")
