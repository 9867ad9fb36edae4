"""Loads a config for a Python caller, with the checks that `attnseg train` applies to its flags."""

from os import PathLike

from ml_collections import ConfigDict

from attnseg import config_loader
from attnseg.training.config_checks import check_frozen_encoder, check_overrides


def load_config(
    source: str | PathLike[str], overrides: config_loader.Overrides | None = None
) -> ConfigDict:
    """Load a recipe or a config file, and apply overrides to it.

    Args:
        source: a recipe's name, such as "folder", or a Python file that defines `get_config()`.
        overrides: values by dotted field name, such as `{"data.root": "my_data"}`.

    Returns:
        The complete config, whose fields can be read and assigned as attributes.

    Raises:
        AttnsegError: for an unknown field, a value of the wrong type, or an override that has no
            effect, such as an option of a head that the config does not use.
    """
    config = config_loader.load_config(source, overrides)
    field_names = [name for name, _ in config_loader.flatten_config(overrides or {})]
    check_overrides(config, field_names)
    check_frozen_encoder(config, field_names, is_resuming=False)
    return config
