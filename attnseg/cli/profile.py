"""Count a model's parameters and MACs, and measure its memory and latency."""

import argparse
import os

from attnseg.cli.arguments import add_config_argument
from attnseg.cli.process import GPU_MEMORY_FRACTION, enable_compilation_cache
from attnseg.config_loader import load_config
from attnseg.errors import require
from attnseg.filesystem import expand_path
from attnseg.runtime.gpu_specs import GPU_SPECS
from attnseg.storage.outputs import check_output, write_json
from attnseg.training.config_checks import check_overrides
from attnseg.workflows.profile import profile_for_gpu, profile_on_device

_HEADING = "{head} on {backbone}, {num_classes} classes, {size[0]}x{size[1]}, {dtype} on {device}\n"
_DEVICE_REPORT = """\
Parameters, trainable            {params_m:10.3f} M
  frozen                         {frozen_params_m:10.3f} M
  used in inference              {prediction_params_m:10.3f} M
  as counted in the APAM paper   {table4_params_m:10.3f} M
MACs for one image               {gmacs:10.2f} G
  in convolutions only           {conv_gmacs:10.2f} G
Memory for a batch of {batch_size:<10} {memory_gib:10.2f} GiB
Latency for that batch           {latency_ms:10.1f} ms"""
_TARGET_REPORT = """\
                      Training step     Inference
Batch size            {train_step[batch_size]:13} {inference[batch_size]:13}
Peak memory, GiB      {train_step[memory_gib]:13.2f} {inference[memory_gib]:13.2f}
Fits in {available_gib:4.1f} GiB      {train_step[fits]!s:>13} {inference[fits]!s:>13}
Kernels               {train_step[kernels]:13} {inference[kernels]:13}
Memory traffic, GB    {train_step[traffic_gb]:13.2f} {inference[traffic_gb]:13.2f}

These are counts from the compiled programs. Nothing was run or timed."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments.

    Args:
        parser: the subcommand's parser.
    """
    add_config_argument(parser, required=True)
    add = parser.add_argument
    add("--batch_size", type=int, default=1, help="images per inference call (default: 1)")
    add("--target", choices=GPU_SPECS, help="compile training and inference for this GPU instead")
    add("--hlo", type=expand_path, metavar="DIR", help="with --target, write the optimized HLO")
    add("--json", type=expand_path, metavar="FILE", help="also write the results to this file")


def run(arguments: argparse.Namespace) -> None:
    """Profile the model, and print the results.

    Args:
        arguments: the parsed command line.
    """
    config = load_config(arguments.config, arguments.overrides)
    require(
        arguments.target or not arguments.hlo,
        f"--hlo needs --target, one of: {', '.join(GPU_SPECS)}.",
    )
    if arguments.json:
        check_output(arguments.json, "--json", "json")
    if arguments.target:  # Load the CUDA plugin without opening or requiring a GPU.
        os.environ["JAX_PLATFORMS"] = "cpu"
    check_overrides(config, arguments.overrides)  # This may import JAX.

    if arguments.target:
        results = profile_for_gpu(
            config, arguments.batch_size, arguments.target, GPU_MEMORY_FRACTION, arguments.hlo
        )
    else:
        enable_compilation_cache()
        results = profile_on_device(config, arguments.batch_size)
    report = _TARGET_REPORT if arguments.target else _DEVICE_REPORT
    print(_HEADING.format(**results), report.format(**results), sep="\n")
    if arguments.json:
        write_json(arguments.json, results)
