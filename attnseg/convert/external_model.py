"""Prepares the classes, metadata and variables of a model that was not trained by attnseg."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from attnseg.configs import base
from attnseg.errors import AttnsegError, require
from attnseg.labels import (
    Colour,
    LabelSchema,
    get_distinct_colour,
    get_ignore_index,
    make_identity_schema,
)
from attnseg.models.factory import get_variable_shapes
from attnseg.models.segmenter import Segmenter, Variables
from attnseg.storage.metadata import Metadata

Classes = Sequence[str] | Mapping[str, Sequence[int]] | LabelSchema

_MAX_LISTED_NAMES = 3


def make_label_schema(classes: Classes, class_count: int) -> LabelSchema:
    """Validate a user's description of the classes, and convert it to a label schema.

    Args:
        classes: names, RGB colours by name, or a label schema, in the order of the logits.
        class_count: the number of classes that the model predicts.

    Returns:
        `classes` itself if it is a label schema. Otherwise, a schema for masks that hold class
        indices and the ignore index.
    """
    names_source = classes.classes if isinstance(classes, LabelSchema) else classes
    require(
        isinstance(names_source, Iterable) and not isinstance(names_source, str | bytes | Set),
        f"`classes` is {classes!r:.100}; expected a list of {class_count} class names in the order "
        "of the logits, a mapping of those names to RGB colours, or the result of load_legend.",
    )
    names = list(names_source)
    for name in names:
        require(
            isinstance(name, str) and name.strip(),
            f"`classes` has the name {name!r:.100}; expected a non-empty string.",
        )
    require(
        len(names) == class_count,
        f"`classes` has {len(names)} names, but the model predicts {class_count} classes. Give one "
        "name for each class, including the background.",
    )
    duplicates = [str(name) for name, count in Counter(names).items() if count > 1]
    require(not duplicates, f"`classes` has duplicate names: {duplicates}. Make each name unique.")
    if isinstance(classes, LabelSchema):
        return classes
    if isinstance(classes, Mapping):
        colours = {str(name): _validate_colour(name, colour) for name, colour in classes.items()}
    else:
        colours = {str(name): get_distinct_colour(index) for index, name in enumerate(names)}
    return make_identity_schema(colours, get_ignore_index(class_count))


def make_metadata(
    model_arguments: dict[str, Any], label_schema: LabelSchema, dataset_name: str = "folder"
) -> Metadata:
    """Create a bundle's metadata for a model that has no training config.

    Args:
        model_arguments: the arguments of `build_model`, as JSON values.
        label_schema: the model's classes.
        dataset_name: the `data.name` with which `evaluate` opens its `data_root`.

    Returns:
        Metadata with the default `data` and `eval` sections.
    """
    defaults = base.get_config().to_dict()
    config = {
        "data": defaults["data"] | {"name": dataset_name},
        "eval": defaults["eval"],
        # Required by the metadata schema. The crop size and step count are placeholders.
        "model": {"scale": model_arguments.get("scale", 1.0)},
        "augment": {"crop": ()},
        "train": {"steps": 0},
    }
    return Metadata(config, model_arguments, label_schema)


def validate_variables(model: Segmenter, variables: Mapping[str, Any]) -> Variables:
    """Check that `variables` are finite and have the model's structure, and copy them to the host.

    Args:
        model: the model that they belong to.
        variables: nested mappings of arrays, with any sharding and floating-point dtype.

    Returns:
        Nested dictionaries of NumPy arrays, with the dtypes that the model initializes.
    """
    shapes = get_variable_shapes(model)
    collections = [name for name in ("params", "batch_stats") if shapes.get(name)]
    structure = "{" + ", ".join(f"{name!r}: {name}" for name in collections) + "}"
    require(
        isinstance(variables, Mapping),
        f"`variables` is a {type(variables).__name__}; expected {structure}.",
    )
    for collection in collections:
        require(collection in variables, f"`variables` has no {collection!r}; pass {structure}.")
    expected_leaves = flatten_dict(shapes, sep="/")
    leaves = flatten_dict(dict(variables), sep="/")
    for problem, names in (
        ("lacks arrays that the model needs", expected_leaves.keys() - leaves.keys()),
        ("has arrays that the model does not use", leaves.keys() - expected_leaves.keys()),
    ):
        require(
            not names,
            f"`variables` {problem} ({len(names)} in total): "
            f"{', '.join(sorted(names)[:_MAX_LISTED_NAMES])}. Pass the model that they belong to.",
        )
    arrays = {
        name: _validate_array(name, leaves[name], expected)
        for name, expected in expected_leaves.items()
    }
    return {"batch_stats": {}, **unflatten_dict(arrays, sep="/")}


def _validate_colour(name: str, colour: Any) -> Colour:
    channels = list(colour) if isinstance(colour, Iterable) else []
    require(
        len(channels) == 3
        and all(isinstance(value, Integral) and 0 <= int(value) <= 255 for value in channels),
        f"`classes` gives {name!r} the colour {colour!r:.100}; expected three integers from 0 to "
        "255.",
    )
    red, green, blue = map(int, channels)
    return red, green, blue


def _validate_array(name: str, leaf: Any, expected: jax.ShapeDtypeStruct) -> np.ndarray:
    try:
        array = np.asarray(leaf, expected.dtype)
    except (TypeError, ValueError):
        raise AttnsegError(
            f"{name} in `variables` is a {type(leaf).__name__}; expected a numeric array."
        ) from None
    require(
        array.shape == expected.shape,
        f"{name} in `variables` has shape {array.shape}; the model expects {expected.shape}.",
    )
    require(
        np.isfinite(array).all(),
        f"{name} in `variables` has NaN or infinite values. Check whether training diverged.",
    )
    return array
