"""Loads a config from a file or a recipe's name, and applies overrides to it."""

import ast
import difflib
import math
import os
import runpy
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from attnseg.configs import base
from attnseg.errors import AttnsegError, require
from attnseg.filesystem import expand_path

Overrides = Mapping[str, Any]  # Values by dotted field name, such as "data.root".

_RECIPE_DIRECTORY = Path(base.__file__).parent
_TYPE_DESCRIPTIONS = {bool: "True or False", int: "an integer", float: "a number", str: "a string"}
# These hold the options of a user's own classes, so their fields are not declared in base.py.
_OPEN_SECTIONS = ("model.head_options.", "model.backbone_options.", "loss.objective_options.")
# Abbreviations and other libraries' names, for suggestions.
_SYNONYMS = {
    "lr": "optimizer.learning_rate",
    "base_lr": "optimizer.learning_rate",
    "wd": "optimizer.weight_decay",
    "warmup": "optimizer.warmup_steps",
    "bs": "train.batch_size",
    "batch": "train.batch_size",
    "batch_size": "train.batch_size",
    "epochs": "train.steps",
    "num_epochs": "train.steps",
    "max_epochs": "train.steps",
    "iterations": "train.steps",
    "max_iters": "train.steps",
    "num_workers": "data.workers",
    "data_root": "data.root",
    "encoder": "model.backbone",
    "encoder_name": "model.backbone",
    "decoder": "model.head",
    "imgsz": "augment.crop",
    "image_size": "augment.crop",
    "crop_size": "augment.crop",
    "ignore_index": "data.ignore",
    "color_jitter": "augment.colour_jitter",
    "rematerialize": "model.rematerialise",
    "gradient_checkpointing": "model.rematerialise",
    "gradient_accumulation": "train.accumulate",
    "ohem": "loss.hard_pixels",
    "precision": "model.dtype",
}


def list_recipes() -> list[str]:
    """List the built-in configs.

    Returns:
        The names that `load_config` accepts, sorted.
    """
    return sorted(path.stem for path in _RECIPE_DIRECTORY.glob("[!_]*.py") if path.stem != "base")


def load_config(source: str | os.PathLike[str], overrides: Overrides | None = None) -> ConfigDict:
    """Load a config, and check the name and type of every field against `configs/base.py`.

    Args:
        source: a recipe's name, such as "folder", or a Python file that defines `get_config()`.
        overrides: values by dotted field name, such as `{"data.root": "my_data"}`. A string is
            parsed if the field has another type, as it is on the command line.

    Returns:
        The complete config, in which paths are absolute.
    """
    config = base.get_config()
    for name, value in flatten_config(_run_config_file(os.fspath(source))):
        _set_field(config, name, value)
    defaults = get_default_fields()
    for name, value in flatten_config(overrides or {}):
        is_literal = isinstance(value, str) and not isinstance(defaults.get(name), str)
        _set_field(config, name, _parse_literal(value) if is_literal else value)
    _make_paths_absolute(config)
    return config


def normalize_config(config: ConfigDict) -> ConfigDict:
    """Check a config that was built or edited in Python, as `load_config` would.

    Args:
        config: a complete or partial config. It is not modified.

    Returns:
        A complete copy, in which paths are absolute.
    """
    require(
        isinstance(config, ConfigDict),
        f"`config` is {config!r:.100}; expected the result of attnseg.load_config.",
    )
    normalized = base.get_config()
    for name, value in flatten_config(config):
        _set_field(normalized, name, value)
    _make_paths_absolute(normalized)
    return normalized


def get_default_fields() -> dict[str, Any]:
    """Read the fields of `configs/base.py`.

    Returns:
        The default values, by dotted field name.
    """
    return dict(flatten_config(base.get_config()))


def flatten_config(config: ConfigDict | Overrides, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Iterate over the fields of nested sections.

    Args:
        config: a config, or a mapping of the same structure.
        prefix: the dotted name of `config` itself, with a trailing dot.

    Yields:
        The dotted name and the value of each field.
    """
    for name, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            yield from flatten_config(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def require_field(name: str) -> None:
    """Raise `AttnsegError`, with a suggestion, unless the config has the field `name`.

    Args:
        name: a dotted field name.
    """
    field_names = list(get_default_fields())
    if name in field_names or name.startswith(_OPEN_SECTIONS):
        return
    suggestion = _suggest_field(name, field_names)
    hint = f"Did you mean {suggestion}?" if suggestion else f"The fields are in {base.__file__}."
    raise AttnsegError(f"The config has no field {name}. {hint}")


def _suggest_field(name: str, field_names: list[str]) -> str | None:
    """Find the most similar field name, ranked by its last component and then by its section."""
    section, _, leaf = name.lower().replace("-", "_").rpartition(".")
    if leaf in _SYNONYMS:
        return _SYNONYMS[leaf]
    if name.count(".") == 2 and name.startswith("model."):  # The options of a built-in head.
        prefix = name.rpartition(".")[0] + "."
        field_names = [field for field in field_names if field.startswith(prefix)] or field_names

    def score_similarity(field: str) -> tuple[float, float]:
        field_section, _, field_leaf = field.rpartition(".")
        return (
            difflib.SequenceMatcher(None, leaf, field_leaf).ratio(),
            difflib.SequenceMatcher(None, section, field_section).ratio(),
        )

    best_field = max(field_names, key=score_similarity)
    return best_field if score_similarity(best_field)[0] >= 0.7 else None


def _run_config_file(source: str) -> ConfigDict:
    path = expand_path(source)
    if not path.is_file():
        require(
            source in list_recipes(),
            f"{source} is neither a file nor a recipe. "
            f"The recipes are: {', '.join(list_recipes())}.",
        )
        path = _RECIPE_DIRECTORY / f"{source}.py"
    try:
        config = runpy.run_path(str(path)).get("get_config", lambda: None)()
    except Exception as error:  # The file is the user's own code.
        frames = traceback.extract_tb(error.__traceback__)
        locations = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise AttnsegError(f"{path}{''.join(locations[-1:])}: {cause}") from None
    require(
        isinstance(config, ConfigDict),
        f"{path} must define a function get_config() that returns a ConfigDict.",
    )
    return config


def _set_field(config: ConfigDict, name: str, value: Any) -> None:
    *section_names, leaf = name.split(".")
    if name.startswith(_OPEN_SECTIONS):
        require(len(section_names) == 2, f"{name} is nested; an option must be a single value.")
        options = config[section_names[0]][section_names[1]]
        with options.unlocked(), options.ignore_type():
            options[leaf] = _convert_option(name, value)
        return
    section = config
    try:
        for section_name in section_names:
            section = section[section_name]
        current_value = section[leaf]
    except (KeyError, TypeError):
        current_value = None
    if current_value is None or isinstance(current_value, ConfigDict):
        require_field(name)
    section[leaf] = _convert_value(name, value, current_value)


def _parse_literal(text: str) -> Any:
    """Parse a Python literal, `true` or `false`, or the empty tuple. Return other text as it is."""
    try:
        return ast.literal_eval(text.title() if text.lower() in ("true", "false") else text or "()")
    except (ValueError, SyntaxError):
        return text


def _convert_value(name: str, value: Any, default: Any) -> Any:
    """Convert `value` to the type of `default`, or raise `AttnsegError`."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(default, tuple):
        item_default = 1.0 if "scale" in name else 1  # The other tuples hold integers.
        items = value if isinstance(value, tuple | list) else [value]
        return tuple(_convert_value(f"Each item of {name}", item, item_default) for item in items)
    if isinstance(default, float) and type(value) is int:
        value = float(value)
    require(
        type(value) is type(default) and (not isinstance(value, float) or math.isfinite(value)),
        f"{name} must be {_TYPE_DESCRIPTIONS[type(default)]}, not {value!r}.",
    )
    return value


def _convert_option(name: str, value: Any) -> Any:
    """Convert a custom option's lists to tuples, and reject types that run.json cannot store."""
    if isinstance(value, tuple | list):
        return tuple(_convert_option(name, item) for item in value)
    require(
        value is None or type(value) in _TYPE_DESCRIPTIONS,
        f"{name} is {value!r}; expected a number, a string, a boolean, None or a tuple of these.",
    )
    return value if value is None else _convert_value(name, value, value)


def _make_paths_absolute(config: ConfigDict) -> None:
    """Make the config's paths absolute, so that a run works from any working directory."""
    for section, name in ((config.data, "root"), (config.model, "start_from")):
        if section[name]:
            section[name] = str(expand_path(section[name]).absolute())
    class_file = expand_path(config.data.classes)
    if os.path.isfile(class_file):  # noqa: PTH113 (Path.is_file raises for a long list of names.)
        config.data.classes = str(class_file.absolute())
