"""Write a mask for each image. Omitted options come from the run's config."""

import argparse

from attnseg.cli.arguments import add_inference_arguments, add_model_arguments
from attnseg.cli.process import enable_compilation_cache
from attnseg.workflows.predict import predict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `attnseg predict`.

    Args:
        parser: the subcommand's parser.
    """
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="image files, or directories of them")
    add_model_arguments(parser)
    add("--out", required=True, metavar="DIR", help="the output directory")
    add("--overlays", action="store_true", help="also write each mask blended with its image")
    add("--confidence", action="store_true", help="also write each label's probability, 0 to 255")
    add("--list", metavar="FILE", help="predict only the images that this file lists")
    add(
        "--submission",
        choices=("voc", "cityscapes"),
        help="also pack the masks for this evaluation server",
    )
    add_inference_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    """Run `attnseg predict`.

    Args:
        arguments: the parsed command line.
    """
    enable_compilation_cache()
    predict(
        arguments.workdir,
        arguments.inputs,
        arguments.out,
        overlays=arguments.overlays,
        confidence=arguments.confidence,
        list_file=arguments.list,
        submission=arguments.submission,
        checkpoint=arguments.checkpoint,
        head=arguments.head,
        backbone=arguments.backbone,
        scales=arguments.scales,
        flip=arguments.flip,
        window=arguments.window,
        overlap=arguments.overlap,
        tile=arguments.tile,
        batch_size=arguments.batch_size,
    )
