"""Counts the communication between devices in one training step: `make bench-scaling`.

It compiles the reference XLA implementations for simulated CPU devices, and runs nothing.
"""

import argparse
import re
from collections import Counter

import jax

from attnseg.cli.arguments import parse_overrides
from attnseg.config_loader import load_config
from attnseg.models.factory import build_model
from attnseg.runtime.devices import PORTABLE, use_target
from attnseg.runtime.hlo_counts import count_bytes
from attnseg.training.builders import build_train_step
from attnseg.training.model_config import get_model_arguments
from benchmarks.results import format_cells
from benchmarks.workloads import CLASS_COUNT

# Captures the result shapes and the opcode of a collective in HLO text.
_COLLECTIVE_PATTERN = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\("
)
_SMALL_COLLECTIVE_KIB = 64
_IMAGES_PER_DEVICE = 2


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--config", default="voc_apam_r101", help="a recipe or config file")
    parser.add_argument("--devices", type=int, default=8, help="the number of devices (default: 8)")
    arguments, override_flags = parser.parse_known_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", arguments.devices)

    config = load_config(arguments.config, parse_overrides(override_flags))
    with use_target(PORTABLE):
        model = build_model(**get_model_arguments(config, CLASS_COUNT))
        train_step = build_train_step(config, model, [1] * CLASS_COUNT)
        lowered = train_step.lower((_IMAGES_PER_DEVICE * arguments.devices, *config.augment.crop))
    hlo_text = lowered.compile({"xla_backend_optimization_level": 0}).as_text()

    collective_counts = Counter()
    total_bytes = Counter()
    for shapes, opcode in _COLLECTIVE_PATTERN.findall(hlo_text):
        byte_count = count_bytes(shapes)
        comparison = "over" if byte_count > 1024 * _SMALL_COLLECTIVE_KIB else "up to"
        label = f"{opcode}, {comparison} {_SMALL_COLLECTIVE_KIB} KiB"
        collective_counts[label] += 1
        total_bytes[label] += byte_count
    print("| Collective | Count | MB |\n|---|--:|--:|")
    for label in sorted(collective_counts):
        print(format_cells(label, collective_counts[label], f"{total_bytes[label] / 1e6:.2f}"))


if __name__ == "__main__":
    main()
