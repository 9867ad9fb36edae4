"""Tests of the benchmark harness. They assert nothing about speed."""

import json
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from attnseg import ops
from attnseg.ops.dispatch import OPERATIONS
from benchmarks import attnseg_tasks, flops, implementations, input_pipeline, results
from benchmarks.parallel_jobs import Deadlines, Job, run_jobs
from benchmarks.runner import Measurement, Participant
from benchmarks.workloads import Workload
from tests.arrays import compute_relative_error, make_normal_array

WORKLOAD = Workload("inference", "dafe", "resnet18", "float32", 1, (33, 40), has_reduced_width=True)


def test_speedup_is_relative_to_the_faster_pytorch_mode():
    row = results.make_row("a", {"attnseg": 0.5, "eager": 2.0, "compiled": 1.5}, is_main=True)
    assert results.format_row(row).startswith("| a | 500 ms | 2 s | 1.5 s | **3.00** |")


def test_json_output_keys_are_backward_compatible():
    measurement = Measurement(np.ones(()), 3.0, [2.0], 2**30)
    measurements = {"attnseg": measurement, "eager": measurement}
    row = results.make_comparison_row(WORKLOAD, measurements, 1, measurement, measurement)
    precision_row = results.make_fastest_precision_row(row, None)
    json_row, json_precision_row = json.loads(results.format_json([row, precision_row]))
    assert json_row == {
        "name": "dafe R18 narrow: inference, 1x33x40",
        "ratio": 1,
        "headline": True,
        "seconds": {"ours": 2, "eager": 2},
        "dtype": "float32",
        "calls": {"ours": 1, "eager": 1},
        "peak_gib": {"ours": 1, "eager": 1},
        "compile_seconds": {"ours": 1, "eager": 1},
        "matrix_gflops": 0.5e-9,
        "share_of_matrix_rate": 1,
        "share_of_bare_speed": 1,
        "difference": 0,
    }
    assert json_precision_row["dtype"] == {"ours": "bfloat16", "eager": "bfloat16"}
    assert json_precision_row["bfloat16"] == json_row | {"headline": False}


@pytest.mark.parametrize("incorrect_value", [1.01, np.nan])
def test_check_agreement_rejects_different_outputs(incorrect_value):
    actual = Measurement(np.array([1, incorrect_value]), 0)
    expected = Measurement(np.array([1, 1]), 0)
    with pytest.raises(ValueError, match="differ"):
        results.check_agreement(WORKLOAD, actual, expected)


def test_every_operation_with_a_gpu_implementation_has_a_candidate():
    """One candidate per operation suffices, because each is also timed with the defaults."""
    candidates = [candidate for group in implementations.GROUPS.values() for candidate in group]
    overridden_operations = {name for candidate in candidates for name in candidate.implementations}
    for operation, entries in OPERATIONS.items():
        if any(entry.platform != "cpu" for entry in entries[:-1]):
            assert operation in overridden_operations


@pytest.mark.slow
def test_small_gpu_report_runs_every_section(tmp_path):
    pytest.importorskip("torch")
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--small", f"--out={tmp_path}"]
    subprocess.run([*command, "--minutes=30"], check=True)
    lines = (tmp_path / "results.jsonl").read_text().splitlines()
    records = {record["name"]: record for record in map(json.loads, lines)}
    assert " passed" in records["tests"]["output"]
    assert "mIoU" in records["evaluate"]["output"]
    assert all(f"export_{name}" in records for name in ("bundle", "onnx", "stablehlo"))
    assert records["apam DINOv2-S narrow: training step, 2x56x56, kernels"]["kernels"]
    assert records["apam R18 narrow: inference, 2x56x56, compiled"]["seconds"] > 0
    report = (tmp_path / "report.md").read_text()
    assert sum(name.endswith("agreement") for name in records) == 2
    assert "| xla_gpu_enable_command_buffer=" in report


def test_run_jobs_continues_after_a_failure_and_reports_timeouts(tmp_path):
    failing_job = Job("failing", WORKLOAD, Participant("attnseg_tasks.missing_function"))
    job_results = run_jobs([failing_job] * 2, tmp_path, Deadlines(time.monotonic() + 600))
    assert [type(result) for _, result in job_results] == [AttributeError] * 2
    ((_, result),) = run_jobs([failing_job], tmp_path, Deadlines(0))
    assert isinstance(result, TimeoutError)


def test_input_pipeline_skips_benchmarks_that_do_not_match(tmp_path):
    assert input_pipeline.measure_rows(tmp_path, tmp_path, "apam R50") == []


def test_flop_count_includes_gradients_and_loops():
    x = make_normal_array(1, 5, 7, 8)
    kernel = make_normal_array(1, 1, 8, 3)
    compute_gradients = jax.grad(lambda x, kernel: ops.conv2d(x, kernel).sum(), (0, 1))
    assert flops.count_executed_flops(compute_gradients, x, kernel) == 3 * 2 * 35 * 8 * 3
    queries = make_normal_array(3, 10, 4)
    keys = make_normal_array(3, 1500, 4)
    values = make_normal_array(3, 1500, 6)
    flop_count = flops.count_executed_flops(ops.attend, queries, keys, values)
    assert flop_count == 3 * 2 * 10 * 1500 * (4 + 6)


def test_train_step_has_about_three_times_the_flops_of_inference():
    step_flops, inference_flops = (
        flops.count_workload_flops(
            Workload(task, "apam", "resnet18", "float32", 2, (64, 64), has_reduced_width=True)
        )
        for task in ("train_step", "inference")
    )
    assert 2.5 < step_flops / inference_flops < 3.5


def test_optimized_pytorch_baseline_matches_attnseg_logits(tmp_path):
    pytest.importorskip("torch")
    from benchmarks.pytorch import tasks as pytorch_tasks
    from benchmarks.weights import write_inputs

    write_inputs([WORKLOAD], tmp_path)
    actual = attnseg_tasks.prepare_inference(WORKLOAD, tmp_path)()
    expected = pytorch_tasks.prepare_inference(WORKLOAD, tmp_path, "eager")()
    assert compute_relative_error(actual, expected) < 1e-4


def test_plot_parses_the_results_table():
    pytest.importorskip("matplotlib")
    from benchmarks.plot import read_camvid_runs

    assert "`camvid_apam_r18`" in [name for name, _, _ in read_camvid_runs()]
