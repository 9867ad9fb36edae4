"""Maps a data set's mask values to the classes of a trained model, for evaluation."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from attnseg.data.files import normalize_name
from attnseg.data.folder.class_parsers import BACKGROUND_NAMES
from attnseg.data.folder.label_inference import (
    get_ignored_values,
    get_palette_colours,
    has_generated_names,
    infer_label_schema,
)
from attnseg.data.folder.mask_encoding import MaskFile, ValueHistogram
from attnseg.data.folder.types import ClassEntry, ClassList, DataSettings, FileError, format_setting
from attnseg.data.mask_io import format_value_ranges
from attnseg.errors import AttnsegError, require
from attnseg.labels import NODATA, LabelSchema, format_hex_colour, format_mask_value

_MIN_MINORITY_RATIO = 0.01  # The ratio of pixels outside the largest class to ignored pixels.
_MAX_PRINTED_CLASSES = 20


def match_by_name(
    data_schema: LabelSchema, histogram: ValueHistogram, model_schema: LabelSchema
) -> LabelSchema:
    """Map the data's classes to the model's classes of the same names.

    Args:
        data_schema: the schema inferred from the data.
        histogram: the values of the data's masks.
        model_schema: the model's schema.

    Returns:
        A schema with the model's classes and the data's mask values.

    Raises:
        AttnsegError: if the model lacks a class that has pixels in the data.
    """
    model_indices = _map_class_indices(data_schema, model_schema)
    present_indices = {data_schema.label_map.get(value) for value in histogram}
    missing_names = [
        name
        for index, name in enumerate(data_schema.classes)
        if index in present_indices and index not in model_indices
    ]
    hint = "Correct the names, or set them in `data.classes`."
    if set(map(normalize_name, missing_names)).isdisjoint(BACKGROUND_NAMES):
        setting = format_setting("data.ignore", ",".join(missing_names))
        hint += f" To exclude them from the scores, set {setting}."
    require(
        not missing_names,
        f"The data has the classes {missing_names}, which the model lacks; it has "
        f"{list(model_schema.classes)[:_MAX_PRINTED_CLASSES]}. {hint}",
    )
    label_map = {
        value: None if index is None else model_indices[index]
        for value, index in data_schema.label_map.items()
        if index is None or index in model_indices
    }
    return dataclasses.replace(data_schema, classes=model_schema.classes, label_map=label_map)


def match_by_value(
    masks: Sequence[MaskFile],
    histogram: ValueHistogram,
    class_list: ClassList,
    settings: DataSettings,
    model_schema: LabelSchema,
) -> LabelSchema:
    """Interpret the data's mask values as the model's training data did.

    Args:
        masks: the data's readable masks.
        histogram: their values.
        class_list: the data's declared classes.
        settings: the `data` fields for this evaluation.
        model_schema: the model's schema.

    Returns:
        `model_schema`, with `data.ignore` and `data.threshold` applied.

    Raises:
        AttnsegError: if the data's class list or palette contradicts the model's schema.
    """
    names = [normalize_name(name) for name in model_schema.classes]
    ignored_values = get_ignored_values(settings) | (histogram.keys() & {NODATA})
    ignored_values |= {
        value
        for value, index in model_schema.label_map.items()
        if index is not None and names[index] in settings.ignore_items
    }
    label_map = dict(model_schema.label_map) | dict.fromkeys(ignored_values)
    schema = dataclasses.replace(model_schema, label_map=label_map, threshold=settings.threshold)
    is_same_list = [ClassEntry(name) for name in model_schema.classes] == class_list.entries
    if class_list.entries and not is_same_list:
        data_schema = infer_label_schema(masks, histogram, schema.style, class_list, settings)
        _reject_conflicting_list(data_schema, histogram, schema, class_list)
    elif not class_list.entries and schema.style == "palette":
        _reject_permuted_palette(masks, schema)
    return schema


def reject_ignored_foreground(histogram: ValueHistogram, schema: LabelSchema) -> None:
    """Raise `AttnsegError` if nearly all pixels are either one class or ignored.

    This happens when masks of 0 and 255 are read with a schema of 0 and 1. The foreground is then
    ignored, and a model that predicts only background would score 100.

    Args:
        histogram: the values of the data's masks.
        schema: the schema with which they would be read.
    """
    ignored_values = [
        value for value in histogram if value != NODATA and schema.label_map.get(value, 0) is None
    ]
    pixel_counts: Counter[int | None] = Counter()
    for value in histogram.keys() & schema.label_map.keys() - {NODATA}:
        pixel_counts[schema.label_map[value]] += histogram[value].pixel_count
    ignored_count = pixel_counts.pop(None, 0)
    minority_count = pixel_counts.total() - max(pixel_counts.values(), default=0)
    if minority_count < _MIN_MINORITY_RATIO * ignored_count and len(schema.classes) > 1:
        first_name, second_name = list(schema.classes)[:2]
        ignored_value = format_mask_value(ignored_values[-1])
        setting = format_setting("data.classes", f"0={first_name},{ignored_value}={second_name}")
        raise AttnsegError(
            f"The masks contain {format_value_ranges(histogram)}: nearly all pixels are one class, "
            f"or are ignored as {format_value_ranges(ignored_values)}. Specify each value's class, "
            f"as in {setting}; or, if those pixels are unlabelled, set "
            f"`data.ignore={ignored_value}`."
        )


def _map_class_indices(data_schema: LabelSchema, model_schema: LabelSchema) -> dict[int, int]:
    """Map the data's class indices to the model's, by name.

    The data's background maps to the model's background or else to the class of its value 0.
    """
    indices_by_name = {
        normalize_name(name): index for index, name in enumerate(model_schema.classes)
    }
    names = list(map(normalize_name, data_schema.classes))
    model_indices = {
        index: indices_by_name[name] for index, name in enumerate(names) if name in indices_by_name
    }
    background_index = next(
        (indices_by_name[name] for name in BACKGROUND_NAMES if name in indices_by_name),
        model_schema.label_map.get(0),
    )
    if background_index is not None:
        for index, name in enumerate(names):
            if name in BACKGROUND_NAMES and background_index not in model_indices.values():
                model_indices[index] = background_index
    return model_indices


def _reject_conflicting_list(
    data_schema: LabelSchema,
    histogram: ValueHistogram,
    model_schema: LabelSchema,
    class_list: ClassList,
) -> None:
    """Reject a class list that maps a mask value to a different class than the model does."""
    model_indices = _map_class_indices(data_schema, model_schema)
    accepts_any_name = has_generated_names(model_schema)
    for value in histogram.keys() & data_schema.label_map.keys() & model_schema.label_map.keys():
        index = data_schema.label_map[value]
        model_index = model_schema.label_map[value]
        if index is None or model_index is None:
            is_consistent = index == model_index
        else:
            is_consistent = accepts_any_name or model_indices.get(index) == model_index
        if is_consistent:
            continue
        message = (
            f"In {class_list.path or 'the class list'}, the value {format_mask_value(value)} is "
            f"{_describe_class(data_schema, index)}, but for the model it is "
            f"{_describe_class(model_schema, model_index)}. To match the classes by name, set "
            f"{format_setting('data.classes', class_list.path or 'FILE')}."
        )
        raise FileError(class_list.path, message) if class_list.path else AttnsegError(message)


def _describe_class(schema: LabelSchema, index: int | None) -> str:
    return "ignored" if index is None else repr(list(schema.classes)[index])


def _reject_permuted_palette(masks: Sequence[MaskFile], model_schema: LabelSchema) -> None:
    model_colours = list(model_schema.classes.values())
    for value, colour in get_palette_colours(masks).items():
        index = model_schema.label_map.get(value)
        require(
            index is None or colour == model_colours[index] or colour not in model_colours,
            f"The masks' palette maps index {value} to {format_hex_colour(colour)}, which is the "
            "colour of another of the model's classes. Specify each index's class, as in "
            "`data.classes=0=soil,1=crop`.",
        )
