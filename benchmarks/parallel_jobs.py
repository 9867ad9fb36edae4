"""Compiles many benchmark participants in parallel processes, and then times them one at a time."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import runner
from benchmarks.runner import Measurement, Participant
from benchmarks.workloads import Workload

_WARM_UP_CALL_COUNT = 2  # torch.compile records its CUDA graph in the second call.
_MIN_TIMING_SECONDS = 0.7
_CALL_TIMEOUT_SECONDS = 60  # Applies separately to a job's timing and to its profiling.
_GPU_STEPS_PER_CALL = 5  # These are queued without synchronizing, as in a training loop.


class Job(NamedTuple):
    """A participant to compile and time on a workload."""

    label: str
    workload: Workload
    participant: Participant
    with_profile: bool = False


class JobResult(NamedTuple):
    """The measurement and kernel profile of a job."""

    measurement: Measurement  # `first_call_seconds` is the time to build and compile the task.
    kernels: list[dict[str, Any]] | Exception  # Empty unless `Job.with_profile` is set.


class Deadlines(NamedTuple):
    """The values of `time.monotonic()` at which a job is killed in each phase."""

    compilation: float
    timing: float = math.inf


def run_jobs(
    jobs: list[Job],
    directory: Path,
    deadlines: Deadlines,
    wait_until_idle: Callable[[], object] = lambda: None,
) -> Iterator[tuple[Job, JobResult | Exception]]:
    """Yield each job with its result or exception, as soon as it is timed.

    Args:
        jobs: the jobs, in the order in which to time them.
        directory: the directory that contains their weights.
        deadlines: the deadlines that all jobs share.
        wait_until_idle: blocks until other work on the machine has ended.
    """
    stacks = [ExitStack() for _ in jobs]
    with ThreadPoolExecutor(max(len(jobs), 1)) as pool:
        futures = [
            pool.submit(_prepare_job, job, directory, stack, deadlines)
            for job, stack in zip(jobs, stacks, strict=True)
        ]
    wait_until_idle()
    for job, stack, future in zip(jobs, stacks, futures, strict=True):
        try:
            with stack:  # Ends the process, which frees its device memory.
                measure_job = future.result()
                result = measure_job()
        except Exception as error:
            result = error
        yield job, result


def _prepare_job(
    job: Job, directory: Path, stack: ExitStack, deadlines: Deadlines
) -> Callable[[], JobResult]:
    """Compile the job in a process that ends with `stack`, and return the function to time it."""
    call_in_process = stack.enter_context(runner.start_process(job.participant.environment))
    process_id = call_in_process(os.getpid)
    stack.callback(_kill_process, process_id)  # This is faster than the interpreter's shutdown.
    with _kill_on_timeout(process_id, deadlines.compilation - time.monotonic()):
        call_in_process(_compile_task, job, directory)

    def call_with_timeout(function: Callable[..., Any], *arguments: Any) -> Any:
        timeout_seconds = min(_CALL_TIMEOUT_SECONDS, deadlines.timing - time.monotonic())
        with _kill_on_timeout(process_id, timeout_seconds):
            return call_in_process(function, *arguments)

    def measure_job() -> JobResult:
        measurement = call_with_timeout(_time_task, job)
        try:
            kernels = call_with_timeout(_profile_task) if job.with_profile else []
        except Exception as error:
            kernels = error
        return JobResult(measurement, kernels)

    return measure_job


@contextmanager
def _kill_on_timeout(process_id: int, timeout_seconds: float) -> Iterator[None]:
    timer = threading.Timer(timeout_seconds, _kill_process, [process_id])
    start_time = time.monotonic()
    timer.start()
    try:
        yield
    except Exception:
        if time.monotonic() - start_time >= timeout_seconds:
            raise TimeoutError(f"The job timed out after {timeout_seconds:.0f} s.") from None
        raise
    finally:
        timer.cancel()


def _kill_process(process_id: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(process_id, signal.SIGKILL)


def _compile_task(job: Job, directory: Path) -> None:
    """Build and compile the task.

    torch.compile compiles during the first call, so that call's GPU memory is released afterwards.
    """
    start_time = time.perf_counter()
    task = runner.load_task(job.participant, job.workload, directory)
    if "compiled" in job.participant.arguments:
        task.first_measurement = runner.measure_first_call(task)
        task.module.release_memory()
    task.compile_seconds = time.perf_counter() - start_time


def _time_task(job: Job) -> Measurement:
    task = runner.get_current_task()
    measurement = task.first_measurement or runner.measure_first_call(task)
    for _ in range(_WARM_UP_CALL_COUNT):
        task.call()
    if job.workload.is_training and job.workload.dtype == "bfloat16":  # A full-size GPU workload.
        call_seconds = runner.time_calls(
            lambda: task.call(_GPU_STEPS_PER_CALL), _MIN_TIMING_SECONDS
        )
        measurement.call_seconds = [seconds / _GPU_STEPS_PER_CALL for seconds in call_seconds]
    else:
        measurement.call_seconds = runner.time_calls(task.call, _MIN_TIMING_SECONDS)
    measurement.first_call_seconds = task.compile_seconds
    measurement.peak_bytes = task.module.get_peak_bytes()
    return measurement


def _profile_task() -> list[dict[str, Any]]:
    task = runner.get_current_task()
    return task.module.profile_kernels(task.call)
