"""Runs the GPU tests, the demo, benchmarks and kernel profiles, offline: `make gpu-report`."""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks import implementations, results, runner
from benchmarks.implementations import DEFAULT_LABEL, Candidate
from benchmarks.parallel_jobs import Deadlines, Job, JobResult, run_jobs
from benchmarks.results import ATTNSEG
from benchmarks.runner import Measurement, Participant
from benchmarks.workloads import GPU_REPORT_WORKLOADS, Workload

SECTIONS = ("tests", "demo", "pytorch", "implementations")
# Deadlines, as fractions of the time limit.
_COMPARISON_DEADLINE_FRACTION = 0.47  # For the tests, the demo, and compiling the comparison.
_CANDIDATE_DEADLINE_FRACTION = 0.86  # For compiling the alternative implementations.
_TIMING_DEADLINE_FRACTION = 0.98
_PROFILE_ROW_COUNT = 15
_SMALL_DEMO_OVERRIDES = ("train.steps=2", "train.batch_size=4", "augment.crop=64,64")

_JobResults = Iterator[tuple[Job, JobResult | Exception]]


class Report:
    """Appends each result to `report.md` and `results.jsonl`, and prints it."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.failures: list[str] = []
        self._start_time = time.monotonic()
        self._lock = threading.Lock()
        for name in ("report.md", "results.jsonl"):
            (directory / name).write_text("")

    def add_text(self, text: str) -> None:
        """Print Markdown text, and append it to `report.md`."""
        print(text, flush=True)
        self._append_line("report.md", text)

    def add_record(self, name: str, **fields: Any) -> None:
        """Append a JSON object to `results.jsonl`, with the seconds since the report started."""
        elapsed_seconds = round(time.monotonic() - self._start_time, 1)
        record = {"name": name, "elapsed": elapsed_seconds, **fields}
        self._append_line("results.jsonl", json.dumps(record))

    @contextmanager
    def record_failure(self, name: str) -> Iterator[None]:
        """Record an exception instead of raising it, so that the remaining jobs still run."""
        try:
            yield
        except Exception as error:
            self.failures.append(name)
            self.add_record(name, failure="".join(traceback.format_exception(error)))
            self.add_text(f"FAILED {name}: {error!r:.300}")

    def _append_line(self, file_name: str, line: str) -> None:
        with self._lock, (self.directory / file_name).open("a") as file:
            print(line, file=file)


def main() -> None:
    arguments = _parse_arguments()
    start_time = time.monotonic()
    comparison_deadline, candidate_deadline, timing_deadline = (
        start_time + 60 * arguments.minutes * fraction
        for fraction in (
            _COMPARISON_DEADLINE_FRACTION,
            _CANDIDATE_DEADLINE_FRACTION,
            _TIMING_DEADLINE_FRACTION,
        )
    )
    sections = arguments.sections or SECTIONS
    is_small = arguments.small
    report = Report(arguments.out.absolute())
    with runner.open_scratch_directory() as directory, ThreadPoolExecutor() as pool:
        # The processes share XLA's autotuning results, so that all select the same kernels.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory / "compiled")
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
        machine, has_gpu = runner.describe_machine()
        if not (has_gpu or is_small):
            raise SystemExit(f"JAX found no GPU ({machine}). On a CPU, use --small.")
        report.add_text(f"# GPU report\n\n{machine}\n")

        command_futures = [
            pool.submit(_run_commands, report, commands, comparison_deadline)
            for section, commands in _list_commands(directory, is_small).items()
            if section in sections
        ]
        comparison_jobs = _list_comparison_jobs(is_small) if "pytorch" in sections else []
        candidate_jobs = _list_candidate_jobs(is_small) if "implementations" in sections else []
        with report.record_failure("weights"):
            workloads = [job.workload for job in (*comparison_jobs, *candidate_jobs)]
            runner.write_inputs(list(dict.fromkeys(workloads)), directory)

        def wait_for_commands() -> None:
            for future in command_futures:
                future.result()

        deadlines = Deadlines(comparison_deadline, timing_deadline)
        job_results = run_jobs(comparison_jobs, directory, deadlines, wait_for_commands)
        defaults = _report_comparisons(report, job_results)
        # The comparison has already timed some workloads with the default settings.
        remaining_jobs = [
            job
            for job in candidate_jobs
            if job.label != DEFAULT_LABEL or job.workload not in defaults
        ]
        deadlines = Deadlines(candidate_deadline, timing_deadline)
        _report_candidates(report, run_jobs(remaining_jobs, directory, deadlines), defaults)
    report.add_text(f"\nFinished in {time.monotonic() - start_time:.0f} s.")
    if report.failures:
        raise SystemExit(f"Failed: {'; '.join(report.failures)}. See {report.directory}.")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/gpu_report"),
        help="the output directory (default: runs/gpu_report)",
    )
    parser.add_argument(
        "--part",
        dest="sections",
        choices=SECTIONS,
        action="append",
        help="a section of the report to run; repeatable (default: all)",
    )
    parser.add_argument("--minutes", type=float, default=9, help="the time limit (default: 9)")
    parser.add_argument(
        "--small", action="store_true", help="run a few tiny workloads, which also works on a CPU"
    )
    return parser.parse_args()


def _list_commands(directory: Path, is_small: bool) -> dict[str, dict[str, list[str]]]:
    """Return each section's commands by name, in execution order, as arguments to Python."""
    test_arguments = ["tests/test_gpu.py", "tests/ops/test_dispatch.py", "-p", "no:cacheprovider"]
    test_arguments += ["-k", "layer_norm"] if is_small else ["-k", "gpu or cuda", "-n", "4"]
    workdir_flag = f"--workdir={directory / 'demo'}"
    overrides = [f"--config.{field}" for field in _SMALL_DEMO_OVERRIDES] if is_small else []
    export_commands = {
        f"export_{export_format}": [
            *("-m", "attnseg", "export", workdir_flag, f"--format={export_format}"),
            *([] if export_format == "bundle" else ["--size=64x64"]),
            f"--out={directory / f'demo.{export_format}'}",
        ]
        for export_format in ("bundle", "onnx", "stablehlo")
    }
    return {
        "tests": {"tests": ["-m", "pytest", "-q", *test_arguments]},
        "demo": {
            "train": ["train.py", "--config=configs/demo.py", workdir_flag, *overrides],
            "evaluate": ["evaluate.py", workdir_flag, "--split=test"],
            **export_commands,
        },
    }


def _run_commands(report: Report, commands: dict[str, list[str]], deadline: float) -> None:
    """Write each command's output to `<name>.log`, and report its last line."""
    environment = {"JAX_PLATFORMS": ""} | os.environ  # The tests would default to the CPU.
    for name, arguments in commands.items():
        log_path = report.directory / f"{name}.log"
        with report.record_failure(name), log_path.open("w") as log_file:
            start_time = time.monotonic()
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=runner.CHECKOUT,
                env=environment,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
            try:
                exit_status = process.wait(deadline - start_time)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
            seconds = time.monotonic() - start_time
            last_line = log_path.read_text().strip().rpartition("\n")[2]
            if exit_status:
                raise RuntimeError(f"Exit status {exit_status}; see {log_path.name}: {last_line}")
            report.add_record(name, seconds=seconds, output=last_line)
            report.add_text(f"- {name}, {seconds:.0f} s: {last_line}")


def _list_comparison_jobs(is_small: bool) -> list[Job]:
    """Return attnseg's job for each workload, followed by a job for each PyTorch mode."""
    jobs = []
    for name in ("dinov2 step", "apam inference") if is_small else GPU_REPORT_WORKLOADS:
        attnseg_job = implementations.make_job(Candidate(GPU_REPORT_WORKLOADS[name]), is_small)
        jobs.append(attnseg_job._replace(label=ATTNSEG, with_profile=True))
        workload = attnseg_job.workload
        for mode in ("eager",) if is_small and workload.is_training else ("eager", "compiled"):
            participant = Participant(f"pytorch.tasks.prepare_{workload.task}", arguments=(mode,))
            jobs.append(Job(mode, workload, participant))
    return jobs


def _list_candidate_jobs(is_small: bool) -> list[Job]:
    candidates = [candidate for group in implementations.GROUPS.values() for candidate in group]
    return implementations.list_jobs(candidates[-1:] if is_small else candidates, is_small)


def _record_result(report: Report, job: Job, result: JobResult | Exception) -> Measurement | None:
    """Record the job's measurement and return it, or record its failure and return None."""
    name = f"{job.workload.name}, {job.label}"
    with report.record_failure(name):
        if isinstance(result, Exception):
            raise result
        measurement = result.measurement
        report.add_record(
            name,
            seconds=measurement.median_seconds,
            call_seconds=measurement.call_seconds,
            compile_seconds=measurement.first_call_seconds,
            peak_bytes=measurement.peak_bytes,
        )
        return measurement
    return None


def _report_comparisons(report: Report, job_results: _JobResults) -> dict[Workload, Measurement]:
    """Report the comparison with PyTorch and the kernel profiles. Return attnseg's measurements."""
    attnseg_measurements = {}
    profiles = {}
    groups = groupby(job_results, lambda job_and_result: job_and_result[0].workload)
    for index, (workload, workload_results) in enumerate(groups):
        if index == 0:
            report.add_text(f"\n## Comparison with PyTorch\n\n{results.HEADER}")
        measurements = {}
        for job, result in workload_results:
            if measurement := _record_result(report, job, result):
                measurements[job.label] = measurement
                if job.label == ATTNSEG:
                    attnseg_measurements[workload] = measurement
                    profiles[workload] = result.kernels
        with report.record_failure(workload.name):
            _report_comparison(report, workload, measurements)
    for workload, kernels in profiles.items():
        with report.record_failure(f"{workload.name}, kernels"):
            if isinstance(kernels, Exception):
                raise kernels
            report.add_record(f"{workload.name}, kernels", kernels=kernels)
            report.add_text(_format_profile(workload, kernels))
    return attnseg_measurements


def _report_comparison(
    report: Report, workload: Workload, measurements: dict[str, Measurement]
) -> None:
    """Write the workload's row, and then raise `ValueError` if the outputs disagree."""
    row = results.make_row(
        workload.name,
        {label: x.median_seconds for label, x in measurements.items()},
        is_main="compiled" in measurements,
        peak_gib={label: x.peak_gib for label, x in measurements.items()},
        compile_seconds={label: x.first_call_seconds for label, x in measurements.items()},
    )
    report.add_text(results.format_row(row))
    differences = results.check_baseline_agreement(workload, measurements)
    report.add_record(f"{workload.name}, agreement", relative_differences=differences)


def _report_candidates(
    report: Report, job_results: _JobResults, defaults: dict[Workload, Measurement]
) -> None:
    """Compare each candidate with its workload's default, adding new defaults to `defaults`."""
    for index, (job, result) in enumerate(job_results):
        if index == 0:
            report.add_text(f"\n## Alternative implementations\n\n{implementations.HEADER}")
        measurement = _record_result(report, job, result)
        if measurement and job.label == DEFAULT_LABEL:
            defaults[job.workload] = measurement
        elif measurement:
            with report.record_failure(f"{job.workload.name}, {job.label}"):
                default = defaults[job.workload]
                report.add_text(implementations.format_row(job, measurement, default))
                results.check_agreement(job.workload, measurement, default)


def _format_profile(workload: Workload, kernels: list[dict[str, Any]]) -> str:
    launch_count = sum(kernel["count"] for kernel in kernels)
    total_time = results.format_duration(sum(kernel["seconds"] for kernel in kernels))
    lines = [
        f"\n## Kernels of {workload.name}\n\n{launch_count} launches take {total_time}.\n",
        "| Kernel | Launches | Time |\n|---|--:|--:|",
    ]
    for kernel in kernels[:_PROFILE_ROW_COUNT]:
        kernel_time = results.format_duration(kernel["seconds"])
        lines.append(results.format_cells(f"`{kernel['name']:.80}`", kernel["count"], kernel_time))
    return "\n".join(lines)


if __name__ == "__main__":
    main()
