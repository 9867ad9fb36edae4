"""Imports custom head and backbone classes, and validates and serializes module options."""

import dataclasses
import pkgutil
from collections.abc import Collection, Mapping
from typing import Any

import flax.linen as nn

from attnseg.errors import AttnsegError, require

_FLAX_FIELDS = ("parent", "name")


def is_custom_reference(reference: str | type) -> bool:
    """Test whether a head or a backbone is specified by its class instead of a registered name.

    Args:
        reference: a registered name, a class, or "module:Class".

    Returns:
        False for a registered name.
    """
    return not isinstance(reference, str) or ":" in reference


def format_reference(reference: str | type) -> str:
    """Convert a reference to a head or a backbone to the string that metadata files store.

    Args:
        reference: a registered name, a class, or "module:Class".

    Returns:
        "module:Class" for a class. A string is returned unchanged.
    """
    if isinstance(reference, type):
        return f"{reference.__module__}:{reference.__qualname__}"
    return str(reference)


def import_module_class(role: str, reference: str | type) -> Any:
    """Import a user's class, and check that it is a Flax linen module.

    Args:
        role: "head" or "backbone", for error messages.
        reference: the class, or "module:Class".

    Returns:
        The class.
    """
    module_class: Any = reference
    if isinstance(reference, str):
        try:
            module_class = pkgutil.resolve_name(reference)
        except (ImportError, AttributeError, ValueError) as error:
            raise AttnsegError(
                f"Cannot import the {role} {reference} ({error}). Check the name, and add the "
                "module's directory to PYTHONPATH."
            ) from None
    require(
        isinstance(module_class, type) and issubclass(module_class, nn.Module),
        f"The {role} is {reference!r:.100}; expected a subclass of flax.linen.Module.",
    )
    return module_class


def get_field_defaults(module_class: Any, excluded: Collection[str] = ()) -> dict[str, Any]:
    """Read the dataclass fields of a module class.

    Args:
        module_class: a subclass of `flax.linen.Module`.
        excluded: the names of fields to omit.

    Returns:
        Each field's default, by name. A required field has `dataclasses.MISSING`.
    """
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(module_class)
        if field.init and field.name not in (*_FLAX_FIELDS, *excluded)
    }


def create_module(
    module_class: Any, name: str, fields: Mapping[str, Any], options: Mapping[str, Any], role: str
) -> Any:
    """Check a user's options against the fields of a module class, and construct the module.

    Args:
        module_class: a subclass of `flax.linen.Module`.
        name: the head's or the backbone's name, for error messages.
        fields: the constructor arguments that attnseg sets, which `options` cannot replace.
        options: the user's constructor arguments. Lists become tuples, which are hashable.
        role: "head" or "backbone", for error messages.

    Returns:
        The module, without a parent.
    """
    defaults = get_field_defaults(module_class, fields)
    valid_options = f"Its options are: {', '.join(defaults)}." if defaults else "It has none."
    for option in options:
        require(option in defaults, f"The {role} {name} has no option {option!r}. {valid_options}")
    for option, default in defaults.items():
        require(
            option in options or default is not dataclasses.MISSING,
            f"The {role} {name} has no default for {option}. Set `model.{role}_options.{option}`.",
        )
    arguments = {key: _convert_lists_to_tuples(value) for key, value in options.items()}
    return module_class(**fields, **arguments, parent=None)


def serialize_options(module: Any, excluded: Collection[str]) -> dict[str, Any]:
    """Convert a module's fields to JSON values.

    Args:
        module: a head or a backbone.
        excluded: the names of fields to omit.

    Returns:
        The values, by field name. A value that JSON cannot represent, such as a function, must
        equal its default, and is omitted.
    """
    options = {}
    for name, default in get_field_defaults(type(module), excluded).items():
        value = getattr(module, name)
        try:
            options[name] = _convert_to_json(value)
        except TypeError:
            require(
                value == default,
                f"Cannot store {type(module).__name__}.{name}, which is {value!r:.100}; expected "
                "its default, a number, a string, a boolean, None or a tuple of these.",
            )
    return options


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if type(value) is list else value


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_convert_to_json, value))
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError
