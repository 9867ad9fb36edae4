"""Parses the command line, runs a subcommand, and converts errors to messages and exit codes."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import attnseg
from attnseg.cli import check, evaluate, export, import_checkpoint, predict, profile, table, train
from attnseg.cli.arguments import parse_overrides
from attnseg.cli.config_help import format_config_help
from attnseg.cli.flags import format_flags
from attnseg.cli.process import configure_process, print_warnings
from attnseg.cli.process_group import exit_without_cleanup, is_in_process_group
from attnseg.errors import StoppedBySignal, require
from attnseg.filesystem import expand_path
from attnseg.progress import show_progress, use_status_formatter
from attnseg.training.config_checks import check_command_fields

_COMMANDS = {
    "check": check,
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "export": export,
    "import": import_checkpoint,
    "profile": profile,
    "table": table,
}
_MODEL_COMMANDS = ("train", "evaluate", "predict", "export", "profile", "table")


def launch(*command: str) -> NoReturn:
    """Configure the process, run the command line, and exit.

    Args:
        *command: arguments to insert before `sys.argv[1:]`, such as "train" in `train.py`.
    """
    argv = [*command, *sys.argv[1:]]
    configure_process(runs_model=bool(argv) and argv[0] in _MODEL_COMMANDS and not _has_help(argv))
    exit_code = 1
    try:
        sys.exit(exit_code := main(argv))
    finally:
        if exit_code and is_in_process_group():
            exit_without_cleanup(exit_code)


def main(argv: Sequence[str]) -> int:
    """Run a subcommand in this process.

    Args:
        argv: the command line, without the program's name.

    Returns:
        The exit code: 0, 1 after an error, or 128 plus the number of a signal.
    """
    try:
        arguments = parse_arguments(argv)
        with print_warnings(), show_progress(), use_status_formatter(format_flags):
            _COMMANDS[arguments.command].run(arguments)
    except (attnseg.AttnsegError, OSError) as error:
        print(f"error: {format_flags(str(error))}", file=sys.stderr)
        return 1
    except StoppedBySignal as stop:
        return 128 + stop.args[0]
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line.

    Args:
        argv: the command line, without the program's name.

    Returns:
        The arguments. For a subcommand with `--config`, `overrides` maps field names to strings.
    """
    parser = argparse.ArgumentParser(prog="attnseg", description=attnseg.__doc__)
    parser.add_argument("--version", action="version", version=attnseg.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(subparser)
        if name == "train" and _has_help(argv):
            subparser.formatter_class = argparse.RawDescriptionHelpFormatter
            subparser.epilog = format_config_help()

    # argparse would parse an undeclared option whose value contains a space as a positional.
    spaced_overrides = [word for word in argv if word.startswith("--config.") and " " in word]
    if "evaluate" in argv[:1]:  # This subcommand declares its `--config.data.*` options.
        spaced_overrides = []
    arguments, extra_words = parser.parse_known_args(
        [word for word in argv if word not in spaced_overrides]
    )
    extra_words += spaced_overrides
    if "config" in arguments:
        arguments.overrides = parse_overrides(extra_words)
        mode = " --target" if getattr(arguments, "target", None) else ""
        check_command_fields(arguments.command + mode, arguments.overrides)
    elif "inputs" in arguments and not any(word.startswith("-") for word in extra_words):
        arguments.inputs += map(expand_path, extra_words)  # Positionals that follow an option.
    else:
        require(not extra_words, f"Unknown arguments: {' '.join(extra_words)}. See --help.")
    return arguments


def _has_help(argv: Sequence[str]) -> bool:
    return "-h" in argv or "--help" in argv
