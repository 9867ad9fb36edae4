"""The command-line arguments that several subcommands share, and their parsers."""

import argparse
from collections.abc import Sequence

from attnseg.config_loader import get_default_fields, require_field
from attnseg.errors import require

_OVERRIDE_PREFIX = "--config."


def add_config_argument(parser: argparse.ArgumentParser, required: bool) -> None:
    """Declare `--config`, which also enables `--config.FIELD=VALUE` overrides.

    Args:
        parser: a subcommand's parser.
        required: whether the subcommand has no default config.
    """
    parser.add_argument("--config", required=required, help="a config file, or a recipe's name")
    parser.epilog = (
        "Override a config field with --config.FIELD=VALUE, as in --config.data.root=DIR. "
        "`attnseg train --help` lists the recipes and the fields."
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments that select a trained model.

    Args:
        parser: a subcommand's parser.
    """
    add = parser.add_argument
    add("--workdir", required=True, help="a run directory, or a bundle")
    add("--checkpoint", choices=("latest", "best"), default="latest", help="default: latest")
    add("--head", metavar="MODULE:CLASS", help="the class of a bundle's custom head")
    add("--backbone", metavar="MODULE:CLASS", help="the class of a bundle's custom backbone")


def add_inference_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments for test-time augmentation (TTA), sliding windows and tiling.

    Args:
        parser: a subcommand's parser.
    """
    add = parser.add_argument
    add(
        "--scales", type=parse_scales, metavar="0.75,1,1.25", help="multi-scale TTA at these scales"
    )
    add("--flip", action=argparse.BooleanOptionalAction, help="horizontal-flip TTA")
    add("--window", type=parse_size, metavar="HxW", help="sliding-window size; 0 disables it")
    add("--overlap", type=float, help="the fraction by which adjacent windows overlap")
    add("--tile", type=int, metavar="SIZE", help="the maximum tile size for large images")
    add("--batch_size", type=int, help="images per device")


def parse_scales(text: str) -> tuple[float, ...]:
    """Parse the value of `--scales`.

    Args:
        text: comma-separated numbers.

    Returns:
        The scale factors.
    """
    try:
        return tuple(float(scale) for scale in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected, for example, 0.5,1") from None


def parse_size(text: str) -> tuple[int, ...]:
    """Parse the value of `--size` or `--window`.

    Args:
        text: "HxW", one number for a square, or "0".

    Returns:
        The height and the width in pixels, or an empty tuple for "0".
    """
    try:
        size = tuple(int(length) for length in text.lower().split("x"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected, for example, 480x640") from None
    if size == (0,):
        return ()
    return size * 2 if len(size) == 1 else size


def parse_overrides(words: Sequence[str]) -> dict[str, str]:
    """Parse `--config.FIELD=VALUE`, `--config.FIELD VALUE` and, for a boolean, `--config.FIELD`.

    Args:
        words: the command-line arguments that argparse did not recognize.

    Returns:
        The unparsed values, by dotted field name.
    """
    overrides = {}
    remaining_words = list(words)
    while remaining_words:
        word = remaining_words.pop(0)
        require(
            word.startswith(_OVERRIDE_PREFIX), f"Unknown argument {word}. Use --config.FIELD=VALUE."
        )
        name, equals_sign, text = word.removeprefix(_OVERRIDE_PREFIX).partition("=")
        require_field(name)
        if not equals_sign and remaining_words and not remaining_words[0].startswith("--"):
            text = remaining_words.pop(0)
        elif not equals_sign:
            is_boolean = isinstance(get_default_fields().get(name, True), bool)
            require(is_boolean, f"{word} needs a value: {word}=VALUE.")
            text = "True"
        overrides[name] = text
    return overrides
