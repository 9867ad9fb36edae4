"""Train a model. Repeat the command to resume the run, or increase train.steps to extend it."""

import argparse
from pathlib import Path

from attnseg.cli.arguments import add_config_argument
from attnseg.cli.process import enable_compilation_cache
from attnseg.cli.process_group import join_process_group
from attnseg.config_loader import load_config
from attnseg.storage.artifacts import Run
from attnseg.training.config_checks import check_frozen_encoder, check_overrides
from attnseg.workflows.train import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments.

    Args:
        parser: the subcommand's parser.
    """
    add_config_argument(parser, required=True)
    parser.add_argument("--workdir", help="the run directory (default: runs/<the config's name>)")


def run(arguments: argparse.Namespace) -> None:
    """Start or resume the training run.

    Args:
        arguments: the parsed command line.
    """
    config = load_config(arguments.config, arguments.overrides)
    workdir = arguments.workdir or Path("runs", Path(arguments.config).stem)
    is_resuming = Run(workdir).has_results()
    check_overrides(config, arguments.overrides, is_resuming)
    check_frozen_encoder(config, arguments.overrides, is_resuming)
    enable_compilation_cache()
    with join_process_group():
        train(config, workdir, handle_signals=True)
