"""Reproduce the papers' tables. Runs that have already finished are reused."""

import argparse

from attnseg.cli.arguments import add_config_argument
from attnseg.cli.process import enable_compilation_cache
from attnseg.errors import require
from attnseg.studies.catalogue import STUDIES
from attnseg.workflows.tables import DEFAULT_WORKDIR, run_studies


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `attnseg table`.

    Args:
        parser: the command's subparser.
    """
    titles = "; ".join(f"{name}: {study.title}" for name, study in STUDIES.items())
    parser.add_argument("studies", nargs="+", choices=STUDIES, metavar="STUDY", help=titles)
    add_config_argument(parser, required=False)
    parser.add_argument(
        "--workdir",
        default=DEFAULT_WORKDIR,
        help="the directory for the runs and the tables (default: %(default)s)",
    )
    parser.add_argument(
        "--seeds",
        type=_parse_seeds,
        metavar="0,1,2",
        help="train each row with these seeds (default: the config's seed)",
    )
    parser.add_argument(
        "--no_training", action="store_true", help="only tabulate the runs that have finished"
    )
    parser.add_argument(
        "--trained_on",
        action="store_true",
        help="evaluate on training images, as the DAFE paper does",
    )


def run(arguments: argparse.Namespace) -> None:
    """Run the studies and print their tables. Raise `AttnsegError` if any run failed.

    Args:
        arguments: the parsed command line.
    """
    enable_compilation_cache()
    results = run_studies(
        arguments.studies,
        arguments.workdir,
        config_source=arguments.config,
        overrides=arguments.overrides,
        seeds=arguments.seeds,
        train_missing=not arguments.no_training,
        trained_on=arguments.trained_on,
        handle_signals=True,
    )
    print(results.markdown, end="")
    require(
        not results.failures,
        "\n  ".join(["These runs failed, and are missing from the tables:", *results.failures]),
    )


def _parse_seeds(text: str) -> list[int]:
    try:
        return sorted({int(seed) for seed in text.split(",")})
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected comma-separated integers, not {text!r}"
        ) from None
