"""Validate a directory of images and labels, and write an HTML contact sheet of them."""

import argparse
from pathlib import Path

from attnseg.cli.arguments import add_config_argument
from attnseg.cli.flags import format_flags
from attnseg.config_loader import load_config
from attnseg.errors import require
from attnseg.filesystem import expand_path, get_cache_directory
from attnseg.storage.outputs import check_distinct_outputs, check_output, write_json
from attnseg.workflows.check import inspect_dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments.

    Args:
        parser: the subcommand's parser.
    """
    add = parser.add_argument
    add("root", metavar="DIR", help="the dataset's root directory")
    add(
        "--sheet", type=expand_path, metavar="FILE", help="the HTML page (default: runs/check.html)"
    )
    add("--json", type=expand_path, metavar="FILE", help="also write the summary to this file")
    add_config_argument(parser, required=False)


def run(arguments: argparse.Namespace) -> None:
    """Check the dataset, and print its summary.

    Args:
        arguments: the parsed command line.
    """
    overrides = {**arguments.overrides, "data.root": arguments.root}
    config = load_config(arguments.config or "folder", overrides)
    root = Path(config.data.root)
    sheet = arguments.sheet or _choose_sheet_path(root)
    if arguments.json:
        check_output(arguments.json, "--json", "json")
    check_distinct_outputs({"--json": arguments.json, "--sheet": sheet})

    summary = inspect_dataset(config, sheet)
    if arguments.json:
        write_json(arguments.json, summary.to_dict())
    require(root.exists(), " ".join(error["message"] for error in summary.errors))
    print(format_flags(summary.text), f"Contact sheet: {sheet}", sep="\n", flush=True)
    require(not summary.errors, f"{summary.error_summary}.")
    print("No errors.")


def _choose_sheet_path(root: Path) -> Path:
    """Use the cache if the working directory is inside the dataset."""
    is_inside = Path.cwd().resolve().is_relative_to(root.resolve())
    return (get_cache_directory("sheets") if is_inside else Path("runs")) / "check.html"
