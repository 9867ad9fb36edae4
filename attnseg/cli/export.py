"""Export a model as a bundle, ONNX or StableHLO, and verify the result by running it."""

import argparse

from attnseg.cli.arguments import add_model_arguments, parse_size
from attnseg.cli.process import enable_compilation_cache
from attnseg.workflows.export import FORMATS, export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `attnseg export`.

    Args:
        parser: the command's subparser.
    """
    add_model_arguments(parser)
    parser.add_argument(
        "--format", choices=FORMATS, help="default: given by the suffix of --out, or else bundle"
    )
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="the bundle's directory, or the graph's file"
    )
    parser.add_argument(
        "--size", type=parse_size, metavar="HxW", help="a graph's input size (default: 512x512)"
    )
    parser.add_argument(
        "--batch_size", type=int, default=0, help="a graph's batch size (default: dynamic)"
    )


def run(arguments: argparse.Namespace) -> None:
    """Export the model, and print the result of the verification.

    Args:
        arguments: the parsed command line.
    """
    enable_compilation_cache()
    result = export(
        arguments.workdir,
        arguments.out,
        format=arguments.format,
        size=arguments.size,
        batch_size=arguments.batch_size,
        checkpoint=arguments.checkpoint,
        head=arguments.head,
        backbone=arguments.backbone,
    )
    print(
        f"Wrote {result.path}. On generated images, it predicts the same class as the model for "
        f"{result.pixel_agreement:.3%} of pixels, with a relative logit error of "
        f"{result.relative_error:.1e}."
    )
