"""Checks that participants agree, builds result rows, and formats them as Markdown or JSON."""

import json
import math
from typing import Any

import numpy as np

from benchmarks.runner import Measurement
from benchmarks.workloads import Workload

Row = dict[str, Any]

# The name of attnseg's participant. Every other participant in a row is a PyTorch mode.
ATTNSEG = "attnseg"
HEADER = (
    "| Benchmark | attnseg | PyTorch eager | `torch.compile` | Speedup "
    "| Peak GiB, attnseg / PyTorch | Compile time in s, attnseg / PyTorch | Notes |\n"
    "|---|--:|--:|--:|--:|--:|--:|---|"
)
_NOTE_TEMPLATES = {
    "gemm_fraction": "{:.0%} of GEMM",
    "model_only_fraction": "{:.0%} of model-only throughput",
    "data_wait": "{:.1%} waiting for data",
    "crops_per_second": "{:.0f} crops/s",
}
# Maps row keys to their names in the `--json` output, which must stay backward compatible.
_JSON_KEYS = {
    ATTNSEG: "ours",
    "speedup": "ratio",
    "is_main": "headline",
    "call_counts": "calls",
    "gemm_gflops": "matrix_gflops",
    "gemm_fraction": "share_of_matrix_rate",
    "model_only_fraction": "share_of_bare_speed",
}
_INFERENCE_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
# The gradients of a network with random weights amplify rounding errors.
_TRAINING_TOLERANCES = {"float32": 0.03, "bfloat16": 0.5}


def make_row(name: str, seconds: dict[str, float], is_main: bool, **details: Any) -> Row:
    """Build a row from each participant's seconds. `is_main` prints its speedup in bold."""
    speedup = seconds[_find_fastest_baseline(seconds)] / seconds[ATTNSEG]
    return {"name": name, "speedup": speedup, "is_main": is_main, "seconds": seconds, **details}


def make_comparison_row(
    workload: Workload,
    measurements: dict[str, Measurement],
    flop_count: int,
    gemm: Measurement,
    model_only: Measurement | None,
) -> Row:
    """Build a row of attnseg against PyTorch, or raise `ValueError` if the outputs disagree.

    Args:
        workload: the workload that was timed.
        measurements: the measurements of attnseg and of each PyTorch mode, by name.
        flop_count: the floating-point operations that attnseg executes in one call.
        gemm: the measurement of a large matrix multiplication, whose output is its FLOP count.
        model_only: the measurement of only the forward passes of an evaluation, or None.
    """
    attnseg_seconds = measurements[ATTNSEG].median_seconds
    gemm_flops_per_second = float(gemm.output) / gemm.median_seconds
    return make_row(
        workload.name,
        {name: x.median_seconds for name, x in measurements.items()},
        is_main=True,
        dtype=workload.dtype,
        call_counts={name: len(x.call_seconds) for name, x in measurements.items()},
        peak_gib={name: x.peak_gib for name, x in measurements.items()},
        compile_seconds={
            name: max(0, x.first_call_seconds - x.median_seconds)
            for name, x in measurements.items()
        },
        gemm_gflops=gemm_flops_per_second / 1e9,
        gemm_fraction=flop_count / attnseg_seconds / gemm_flops_per_second,
        model_only_fraction=model_only.median_seconds / attnseg_seconds if model_only else None,
        difference=max(check_baseline_agreement(workload, measurements).values()),
    )


def make_fastest_precision_row(bfloat16_row: Row, float32_row: Row | None) -> Row:
    """Build a row from each participant's lower time in bfloat16 and, if measured, float32."""
    float32_seconds = float32_row["seconds"] if float32_row else {}
    seconds = {}
    dtypes = {}
    for name, bfloat16_seconds in bfloat16_row["seconds"].items():
        seconds[name] = min(bfloat16_seconds, float32_seconds.get(name, math.inf))
        dtypes[name] = "bfloat16" if seconds[name] == bfloat16_seconds else "float32"
    return make_row(
        f"{bfloat16_row['name']}, fastest precision",
        seconds,
        is_main=False,
        dtype=dtypes,
        bfloat16=bfloat16_row | {"is_main": False},
    )


def check_agreement(workload: Workload, actual: Measurement, expected: Measurement) -> float:
    """Return the relative difference of two outputs, or raise `ValueError` if it is too large.

    The outputs are logits, confusion matrices, or the first step's loss and momentum norm.
    """
    error = np.abs(actual.output - expected.output)
    magnitude = np.abs(expected.output)
    if workload.task == "train_step":
        difference = np.max(error / magnitude)
        tolerance = _TRAINING_TOLERANCES[workload.dtype]
    else:
        reduce = np.sum if workload.task == "evaluation" else np.max
        difference = reduce(error) / reduce(magnitude)
        tolerance = _INFERENCE_TOLERANCES[workload.dtype]
    if not difference < tolerance:  # Also rejects NaN.
        raise ValueError(
            f"{workload.name}: the outputs differ by {difference:.2g}; "
            f"expected a relative difference below {tolerance}."
        )
    return float(difference)


def check_baseline_agreement(
    workload: Workload, measurements: dict[str, Measurement]
) -> dict[str, float]:
    """Apply `check_agreement` to attnseg and each PyTorch mode, and return the differences."""
    return {
        name: check_agreement(workload, measurements[ATTNSEG], measurement)
        for name, measurement in measurements.items()
        if name != ATTNSEG
    }


def format_row(row: Row) -> str:
    """Format a row under `HEADER`. PyTorch's peak memory is that of its faster mode."""
    seconds = row["seconds"]
    baseline = _find_fastest_baseline(seconds)
    notes = [
        template.format(row[key])
        for key, template in _NOTE_TEMPLATES.items()
        if row.get(key) is not None
    ]
    if isinstance(row.get("dtype"), dict):
        notes.append(f"{row['dtype'][ATTNSEG]} / {row['dtype'][baseline]}")
    return format_cells(
        row["name"],
        format_duration(seconds[ATTNSEG]),
        format_duration(seconds.get("eager") or seconds.get("dense")),
        format_duration(seconds.get("compiled")),
        ("**{:.2f}**" if row["is_main"] else "{:.2f}").format(row["speedup"]),
        _format_pair(row.get("peak_gib", {}), baseline, ".2f"),
        _format_pair(row.get("compile_seconds", {}), "compiled", ".0f"),
        ", ".join(notes),
    )


def format_pairwise_cells(candidate: Measurement, baseline: Measurement) -> tuple[str, ...]:
    """Format both times, the candidate's speedup, and the peak memory of both."""
    return (
        format_duration(candidate.median_seconds),
        format_duration(baseline.median_seconds),
        f"{baseline.median_seconds / candidate.median_seconds:.2f}",
        f"{candidate.peak_gib:.2f} / {baseline.peak_gib:.2f}",
    )


def format_cells(*cells: object) -> str:
    """Format one line of a Markdown table."""
    return f"| {' | '.join(map(str, cells))} |"


def format_duration(seconds: float | None) -> str:
    """Format a time with three significant digits, in s or ms."""
    if seconds is None:
        return ""
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def format_json(rows: list[Row]) -> str:
    """Serialize rows as JSON, with the keys renamed by `_JSON_KEYS`."""
    return json.dumps([_rename_json_keys(row) for row in rows], indent=2) + "\n"


def _rename_json_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {_JSON_KEYS.get(key, key): _rename_json_keys(item) for key, item in value.items()}


def _find_fastest_baseline(seconds: dict[str, float]) -> str:
    return min((name for name in seconds if name != ATTNSEG), key=seconds.get)


def _format_pair(values: dict[str, float], baseline: str, format_spec: str) -> str:
    names = [name for name in (ATTNSEG, baseline) if name in values]
    return " / ".join(format(values[name], format_spec) for name in names)
