"""Converts a config's `model` section to the arguments of `build_model`."""

from dataclasses import asdict
from typing import Any

from ml_collections import ConfigDict

from attnseg.errors import require
from attnseg.image_format import RGB_FORMAT, ImageFormat
from attnseg.models.factory import reset_ignored_arguments
from attnseg.models.heads import get_default_output_stride

# The fields that are passed to `build_model` under the same name.
_ARGUMENT_FIELDS = (
    "head",
    "backbone",
    "deep_stem",
    "multi_grid",
    "dilate_second",
    "patch_stride",
    "scale",
    "dtype",
    "frozen",
    "rematerialise",
)


def get_model_arguments(
    config: ConfigDict, num_classes: int, image_format: ImageFormat = RGB_FORMAT
) -> dict[str, Any]:
    """Collect the arguments of `build_model`, which a run stores in its run.json.

    Args:
        config: a complete config.
        num_classes: the number of classes in the dataset.
        image_format: the format of the dataset's images.

    Returns:
        JSON-serializable values, by argument name.
    """
    model = config.model.to_dict()
    head = model["head"]
    for option in model.get("head_options", {}):
        require(
            head not in model,
            f"`model.head_options.{option}` applies only to a custom head. The options of {head} "
            f"are the fields of the section model.{head}.",
        )
    arguments = {
        "num_classes": num_classes,
        "output_stride": model["output_stride"] or get_default_output_stride(head),
        **{name: model[name] for name in _ARGUMENT_FIELDS},
        **model.get(head, {}),
        **{name: model[name] for name in ("head_options", "backbone_options") if model.get(name)},
    }
    if image_format != RGB_FORMAT:
        arguments["image_format"] = asdict(image_format)
    return reset_ignored_arguments(arguments)
