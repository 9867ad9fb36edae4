"""Convert a checkpoint of torchvision or mmsegmentation to a bundle."""

import argparse

from attnseg.cli.process import enable_compilation_cache
from attnseg.filesystem import expand_path
from attnseg.workflows.import_checkpoint import OUTPUT_STRIDES, import_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `attnseg import`.

    Args:
        parser: the command's subparser.
    """
    parser.add_argument("file", metavar="FILE", help="a .pth or safetensors file")
    parser.add_argument(
        "--out", type=expand_path, required=True, metavar="DIR", help="the bundle's directory"
    )
    parser.add_argument(
        "--classes", metavar="FILE", help="a class list file, or comma-separated class names"
    )
    parser.add_argument(
        "--output_stride",
        type=int,
        choices=OUTPUT_STRIDES,
        help="the output stride of a checkpoint that has no config (default: 8)",
    )


def run(arguments: argparse.Namespace) -> None:
    """Import the checkpoint, and print the architecture that was detected.

    Args:
        arguments: the parsed command line.
    """
    enable_compilation_cache()
    imported = import_checkpoint(
        arguments.file,
        arguments.out,
        classes=arguments.classes,
        output_stride=arguments.output_stride,
    )
    architecture = "{head} on {backbone}, at output stride {output_stride}".format(
        **imported.model_arguments
    )
    classes = (
        f"{len(imported.label_schema.classes)} classes"
        if imported.dataset_name == "folder"
        else f"the classes of {imported.dataset_name}"
    )
    print(f"Wrote {arguments.out}: {imported.library}'s {architecture}, with {classes}.")
