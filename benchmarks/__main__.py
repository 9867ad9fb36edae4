"""Compares attnseg with PyTorch: `make bench`. docs/performance.md describes the method."""

import argparse
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import input_pipeline, results, runner, train_command
from benchmarks.results import ATTNSEG, Row
from benchmarks.runner import Participant
from benchmarks.workloads import Workload, list_workloads

SUITES = ("training", "inference", "commands", "pipeline", "memory", "precision")
# The number of timed steps of train.py.
_CPU_STEP_COUNT = 16
_GPU_STEP_COUNT = 100


def main() -> None:
    arguments = _parse_arguments()
    if arguments.json:  # An unwritable path should fail before the benchmarks run.
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.touch()

    rows: list[Row] = []
    failures: list[str] = []
    with runner.open_scratch_directory() as directory:
        for row in _run_benchmarks(arguments, directory, rows, failures):
            rows.append(row | {"is_main": row["is_main"] and not arguments.eager})
            print(results.format_row(rows[-1]), flush=True)
            if arguments.json:
                arguments.json.write_text(results.format_json(rows))
    if failures:
        raise SystemExit(f"Failed: {'; '.join(failures)}")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--part",
        dest="suites",
        choices=("quick", *SUITES),
        action="append",
        help="a benchmark suite to run; repeatable (default: all except quick)",
    )
    parser.add_argument(
        "--match", default="", metavar="REGEX", help="run only the benchmarks whose name matches"
    )
    parser.add_argument(
        "--together",
        dest="parallel_count",
        type=int,
        default=0,
        metavar="N",
        help="compile N benchmarks in parallel, and omit the compile times",
    )
    parser.add_argument(
        "--eager", action="store_true", help="skip torch.compile, and print no speedup in bold"
    )
    parser.add_argument(
        "--voc", type=Path, metavar="VOC2012", help="time the input pipeline on real images"
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write the results to FILE after each benchmark"
    )
    return parser.parse_args()


def _run_benchmarks(
    arguments: argparse.Namespace, directory: Path, earlier_rows: list[Row], failures: list[str]
) -> Iterator[Row]:
    """Yield each row. The precision suite looks up its float32 times in `earlier_rows`."""
    machine, has_gpu = runner.describe_machine()
    print(f"{machine}\n\n{results.HEADER}", flush=True)
    pytorch_modes = ("eager",) if arguments.eager else ("eager", "compiled")
    suites = arguments.suites or SUITES
    is_parallel = arguments.parallel_count > 0
    selected = [
        (suite, workload)
        for suite in suites
        for workload in list_workloads(suite, has_gpu)
        if re.search(arguments.match, workload.name)
    ]
    runner.write_inputs([workload for _, workload in selected], directory)

    def prepare_benchmark(suite: str, workload: Workload) -> Callable[[], list[Row]]:
        if workload.task == "train.py":
            step_count = _GPU_STEP_COUNT if has_gpu else _CPU_STEP_COUNT
            return partial(
                train_command.measure_rows, workload, directory, pytorch_modes, step_count
            )
        modes = ("dense",) if suite == "memory" else pytorch_modes
        measure_row = _prepare_comparison(workload, directory, modes, is_parallel)
        return lambda: [finalize_row(suite, workload, measure_row())]

    def finalize_row(suite: str, workload: Workload, row: Row) -> Row:
        if is_parallel:  # Parallel compilations compete for the CPU, which inflates their times.
            del row["compile_seconds"]
        if suite == "precision":
            float32_row = next((x for x in earlier_rows if x["name"] == workload.name), None)
            return results.make_fastest_precision_row(row, float32_row)
        if suite == "memory":
            return row | {"name": f"{row['name']}, against dense attention", "is_main": False}
        return row

    chunk_size = max(arguments.parallel_count, 1)
    for start in range(0, len(selected), chunk_size):
        chunk = selected[start : start + chunk_size]
        with ThreadPoolExecutor(chunk_size) as pool:
            futures = [pool.submit(prepare_benchmark, suite, workload) for suite, workload in chunk]
        for (_, workload), future in zip(chunk, futures, strict=True):
            with runner.record_failure(workload.name, failures):
                measure_rows = future.result()
                yield from measure_rows()
    if "pipeline" in suites:
        with runner.record_failure("pipeline", failures):
            yield from input_pipeline.measure_rows(directory, arguments.voc, arguments.match)


def _prepare_comparison(
    workload: Workload, directory: Path, pytorch_modes: tuple[str, ...], is_parallel: bool
) -> Callable[[], Row]:
    """Start and compile all participants, and return the function that times them."""
    function_name = f"prepare_{workload.task}"
    environment = {} if workload.task == "inference" else runner.HUGE_PAGES_ENVIRONMENT
    participants = {ATTNSEG: Participant(f"attnseg_tasks.{function_name}", environment)}
    for mode in pytorch_modes:
        participants[mode] = Participant(f"pytorch.tasks.{function_name}", arguments=(mode,))
    participants["gemm"] = Participant("attnseg_tasks.prepare_gemm")
    if workload.task == "evaluation" and not workload.uses_tta:
        participants["model_only"] = Participant("attnseg_tasks.prepare_model_only_evaluation")
    with ThreadPoolExecutor(2 if is_parallel else 1) as pool:
        flop_future = pool.submit(runner.call_in_subprocess, "flops.count_workload_flops", workload)
        group_future = pool.submit(
            runner.BenchmarkGroup, workload, directory, participants, is_parallel
        )
    group = group_future.result()

    def measure_row() -> Row:
        measurements = group.measure_participants()
        gemm = measurements.pop("gemm")
        model_only = measurements.pop("model_only", None)
        return results.make_comparison_row(
            workload, measurements, flop_future.result(), gemm, model_only
        )

    return measure_row


if __name__ == "__main__":
    main()
