"""Times alternative GPU implementations and XLA options in full networks: `make bench-forms`."""

import argparse
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks import results, runner
from benchmarks.parallel_jobs import Deadlines, Job, run_jobs
from benchmarks.runner import Measurement, Participant
from benchmarks.workloads import GPU_REPORT_WORKLOADS, Workload, shrink_workload

HEADER = (
    "| Benchmark | Candidate | Candidate time | Default time | Speedup "
    "| Peak GiB, candidate / default |\n|---|---|--:|--:|--:|--:|"
)
DEFAULT_LABEL = "default"
_COMPILATION_TIMEOUT_SECONDS = 3600  # For all candidates of one group.


class Candidate(NamedTuple):
    """A workload with settings that differ from the defaults."""

    workload: Workload
    implementations: Mapping[str, str] = {}  # For `ops.dispatch.prefer_implementations`.
    compiler_options: Mapping[str, Any] = {}


_APAM_STEP = GPU_REPORT_WORKLOADS["apam step"]
_DAFE_R18_STEP = replace(GPU_REPORT_WORKLOADS["dafe step"], backbone="resnet18")
_DINOV2_STEP = GPU_REPORT_WORKLOADS["dinov2 step"]
_CUDA_GRAPH_OPTIONS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION"
}

GROUPS = {
    "dilated": [
        Candidate(_APAM_STEP, {"conv2d": "row_major_gradient"}),
        Candidate(_APAM_STEP, {"conv2d": "xla"}),
    ],
    "pointwise": [
        Candidate(_APAM_STEP, {"conv2d": "matmul_1x1"}),
        Candidate(_DINOV2_STEP, {"conv2d": "row_major_gradient"}),
    ],
    "normalization": [
        Candidate(_APAM_STEP, {"conv2d_batch_norm": "xla"}),
        Candidate(_DINOV2_STEP, {"batch_norm": "xla"}),
        Candidate(_DINOV2_STEP, {"layer_norm": "xla"}),
    ],
    "attention": [
        Candidate(_DAFE_R18_STEP, {"attention": "cudnn_256"}),
        Candidate(GPU_REPORT_WORKLOADS["dinov2 inference"], {"attention": "xla"}),
    ],
    "loss": [
        Candidate(
            replace(_DINOV2_STEP, dice_weight=1.0),
            {"cross_entropy": "xla", "dice_statistics": "xla"},
        ),
    ],
    "resizing": [
        Candidate(_DINOV2_STEP, {"resize": "xla"}),
        Candidate(_DINOV2_STEP, {"adaptive_avg_pool": "xla"}),
        Candidate(_DAFE_R18_STEP, {"resize_and_conv2d": "xla"}),
    ],
    "gemm": [
        Candidate(_APAM_STEP, compiler_options={"xla_gpu_enable_triton_gemm": True}),
        Candidate(_DINOV2_STEP, compiler_options={"xla_gpu_enable_triton_gemm": True}),
        Candidate(_DINOV2_STEP, compiler_options={"xla_gpu_dot_merger_threshold_mb": 64}),
    ],
    "graphs": [
        Candidate(_APAM_STEP, compiler_options=_CUDA_GRAPH_OPTIONS),
        Candidate(GPU_REPORT_WORKLOADS["apam inference"], compiler_options=_CUDA_GRAPH_OPTIONS),
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.implementations", description=__doc__
    )
    parser.add_argument(
        "--group",
        "--contest",  # A backward-compatible alias.
        dest="groups",
        choices=GROUPS,
        action="append",
        help="a group of candidates to time; repeatable (default: all)",
    )
    groups = parser.parse_args().groups or GROUPS
    failures: list[str] = []
    with runner.open_scratch_directory() as directory:
        machine, has_gpu = runner.describe_machine()
        note = "" if has_gpu else ". Without a GPU, this only checks that the outputs agree."
        print(f"{machine}{note}\n\n{HEADER}", flush=True)
        for group in groups:
            jobs = list_jobs(GROUPS[group], is_small=not has_gpu)
            runner.write_inputs([job.workload for job in jobs], directory)
            deadlines = Deadlines(time.monotonic() + _COMPILATION_TIMEOUT_SECONDS)
            defaults = {}
            for job, result in run_jobs(jobs, directory, deadlines):
                with runner.record_failure(job.label, failures):
                    if isinstance(result, Exception):
                        raise result
                    if job.label == DEFAULT_LABEL:
                        defaults[job.workload] = result.measurement
                    else:
                        default = defaults[job.workload]
                        print(format_row(job, result.measurement, default), flush=True)
                        results.check_agreement(job.workload, result.measurement, default)
    if failures:
        raise SystemExit(f"Failed: {'; '.join(failures)}")


def make_job(candidate: Candidate, is_small: bool) -> Job:
    """Return the candidate's job, labelled with its settings. `is_small` shrinks it for a CPU."""
    settings = {**candidate.implementations, **candidate.compiler_options}
    label = ", ".join(f"{name}={value}" for name, value in settings.items()) or DEFAULT_LABEL
    workload = shrink_workload(candidate.workload) if is_small else candidate.workload
    participant = Participant(
        "attnseg_tasks.prepare_with_overrides",
        arguments=(candidate.implementations, candidate.compiler_options),
    )
    return Job(label, workload, participant)


def list_jobs(candidates: Sequence[Candidate], is_small: bool) -> list[Job]:
    """Return a job with the default settings for each workload, then the candidates' jobs."""
    workloads = dict.fromkeys(candidate.workload for candidate in candidates)
    defaults = [Candidate(workload) for workload in workloads]
    return [make_job(candidate, is_small) for candidate in (*defaults, *candidates)]


def format_row(job: Job, candidate: Measurement, default: Measurement) -> str:
    """Format a row under `HEADER`."""
    cells = results.format_pairwise_cells(candidate, default)
    return results.format_cells(job.workload.name, job.label, *cells)


if __name__ == "__main__":
    main()
