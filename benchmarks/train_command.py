"""Times `train.py` and the PyTorch training script from the arrival times of their log lines."""

import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import inputs
from benchmarks.results import ATTNSEG, Row, make_row
from benchmarks.runner import CHECKOUT, HUGE_PAGES_ENVIRONMENT, make_cache_environment
from benchmarks.workloads import LEARNING_RATE, TOTAL_STEPS, WEIGHT_DECAY, Workload


class LogLine(NamedTuple):
    """The line that a training script prints after a step."""

    seconds: float  # Since the start of the process.
    text: str


def measure_rows(
    workload: Workload, directory: Path, pytorch_modes: tuple[str, ...], step_count: int
) -> list[Row]:
    """Measure the time per step, and the time to the first step with a cold and a warm cache.

    The `step_count` timed steps follow half as many warm-up steps.
    """
    log_interval = step_count // 2
    last_step = 3 * log_interval
    cache_environment = make_cache_environment(Path(tempfile.mkdtemp(dir=directory)))
    inputs.get_workload_path(directory).write_bytes(pickle.dumps(workload))

    def run_script(name: str, step: int) -> dict[int, LogLine]:
        if name == ATTNSEG:
            arguments = _make_attnseg_arguments(workload, directory, log_interval)
        else:
            arguments = ["-m", "benchmarks.pytorch.train", str(directory), name, str(log_interval)]
        return _run_until_step(arguments, cache_environment, step)

    logs = {}
    step_seconds = {}
    cold_seconds = {}
    warm_seconds = {}
    for name in (ATTNSEG, *pytorch_modes):
        log = run_script(name, last_step)
        logs[name] = log
        step_seconds[name] = (log[last_step].seconds - log[log_interval].seconds) / step_count
        cold_seconds[name] = log[1].seconds
        # Eager PyTorch has no compilation cache, so a second run would take the same time.
        warm_log = log if name == "eager" else run_script(name, 1)
        warm_seconds[name] = warm_log[1].seconds
    data_wait = statistics.mean(
        _parse_data_wait(logs[ATTNSEG][step].text) for step in (2 * log_interval, last_step)
    )
    label = workload.name
    return [
        make_row(label, step_seconds, is_main=True, dtype=workload.dtype, data_wait=data_wait),
        make_row(f"{label}, time to first step, cold cache", cold_seconds, is_main=False),
        make_row(f"{label}, time to first step, warm cache", warm_seconds, is_main=False),
    ]


def _make_attnseg_arguments(workload: Workload, directory: Path, log_interval: int) -> list[str]:
    overrides = {}
    for name, value in workload.model_arguments.items():
        if name in ("head", "backbone", "output_stride"):
            overrides[f"model.{name}"] = value
        elif name != "num_classes":
            overrides[f"model.{workload.head}.{name}"] = value
    overrides |= {
        "model.pretrained": False,
        "model.dtype": workload.dtype,
        "data.root": inputs.ensure_voc_dataset(workload, directory),
        "augment.crop": workload.size,
        "optimizer.learning_rate": LEARNING_RATE,
        "optimizer.weight_decay": WEIGHT_DECAY,
        "train.steps": TOTAL_STEPS,
        "train.batch_size": workload.image_count,
        "train.log_every": log_interval,
    }
    return [
        "train.py",
        "--config=voc_apam_r101",
        f"--workdir={tempfile.mkdtemp(dir=directory)}",
        *(f"--config.{name}={value}" for name, value in overrides.items()),
    ]


def _run_until_step(
    arguments: list[str], cache_environment: dict[str, str], last_step: int
) -> dict[int, LogLine]:
    """Run Python with `arguments` until it logs `last_step`, and return its log lines by step."""
    log = {}
    stderr_lines = []
    start_time = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=CHECKOUT,
        env=os.environ | HUGE_PAGES_ENVIRONMENT | cache_environment,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        for line in process.stderr:
            stderr_lines.append(line)
            if match := re.match(r"step (\d+)/", line):
                log[int(match[1])] = LogLine(time.perf_counter() - start_time, line)
            if last_step in log:
                process.terminate()
                return log
    raise RuntimeError(
        f"{' '.join(arguments[:2])} exited before step {last_step}:\n{''.join(stderr_lines)}"
    )


def _parse_data_wait(line: str) -> float:
    """Return the fraction of the time that attnseg's log line reports as waiting for data."""
    return float(re.search(r"([\d.]+)% waiting for data", line)[1]) / 100
