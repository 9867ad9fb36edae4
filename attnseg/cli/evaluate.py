"""Evaluate a model on a split. Omitted options default to the run's config."""

import argparse
from typing import TYPE_CHECKING

from attnseg.cli.arguments import add_inference_arguments, add_model_arguments
from attnseg.cli.process import enable_compilation_cache
from attnseg.cli.process_group import join_process_group
from attnseg.filesystem import expand_path, write_output
from attnseg.storage.outputs import check_distinct_outputs, check_output
from attnseg.workflows.evaluate import DATA_FIELD_TYPES, evaluate

if TYPE_CHECKING:
    from attnseg.evaluation.scores import Scores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments.

    Args:
        parser: the subcommand's parser.
    """
    add = parser.add_argument
    add_model_arguments(parser)
    add("--split", help="the split, such as test (default: the run's validation split)")
    add("--data_root", metavar="DIR", help="the dataset's root directory")
    for name, value_type in DATA_FIELD_TYPES.items():
        description = "overrides the stored value; see `attnseg train --help`"
        add(f"--config.{name}", type=value_type, metavar="VALUE", help=description)
    add_inference_arguments(parser)
    add("--crop", type=int, metavar="SIZE", help="evaluate a centre crop (APAM paper: 512)")
    add("--compare", metavar="RUN", help="also evaluate this model, and test the difference")
    add("--json", type=expand_path, metavar="FILE", help="also write the scores to this file")
    add("--report", type=expand_path, metavar="FILE", help="also write an HTML report")


def run(arguments: argparse.Namespace) -> None:
    """Evaluate the model, and print its scores.

    Args:
        arguments: the parsed command line.
    """
    if arguments.json:
        check_output(arguments.json, "--json", "json")
    check_distinct_outputs({"--json": arguments.json, "--report": arguments.report})
    overrides = {name: getattr(arguments, f"config.{name}") for name in DATA_FIELD_TYPES}

    def print_scores(scores: "Scores") -> None:
        print(scores.format_table(), scores.format_summary(), sep="\n")
        if arguments.json:
            write_output(arguments.json, scores.to_json())

    enable_compilation_cache()
    with join_process_group():
        evaluate(
            arguments.workdir,
            split=arguments.split,
            data_root=arguments.data_root,
            overrides={name: value for name, value in overrides.items() if value is not None},
            checkpoint=arguments.checkpoint,
            head=arguments.head,
            backbone=arguments.backbone,
            scales=arguments.scales,
            flip=arguments.flip,
            window=arguments.window,
            overlap=arguments.overlap,
            crop=arguments.crop,
            tile=arguments.tile,
            batch_size=arguments.batch_size,
            compare=arguments.compare,
            report=arguments.report,
            observer=print_scores,
        )
