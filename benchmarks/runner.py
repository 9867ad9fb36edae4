"""Runs each participant of a benchmark in a separate process, and times them in alternation.

A participant is one implementation under comparison, such as attnseg or eager PyTorch.

This module imports neither JAX nor PyTorch, so that the parent process never holds a device and
each participant loads only one framework. Functions are therefore passed to a subprocess by name,
as "module.function" relative to the `benchmarks` package.
"""

import importlib
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks.workloads import Workload

CHECKOUT = Path(__file__).parents[1]
# glibc reads this at process start-up, so attnseg's commands can enable huge pages but the library
# cannot. PyTorch is always timed with them, and `attnseg.apply` without them.
HUGE_PAGES_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_MAX_ROUND_COUNT = 5
_TIME_BUDGET_SECONDS = 20  # No further round starts after this time.
_MIN_ROUND_SECONDS = 0.3  # The minimum timed duration of one participant in one round.
_SLOW_CALL_SECONDS = 6  # A slower call is timed without a warm-up call.
_LOGIT_SAMPLING_STRIDE = 5  # Logits are subsampled before they are sent to the parent process.

_environment_lock = threading.Lock()


class Participant(NamedTuple):
    """One implementation in a benchmark.

    Attributes:
        function_name: names a function of `(workload, directory, *arguments)` that returns the
            call to time. That call blocks until its work is complete, and returns its output, or
            a function that computes the output after timing. The function's module must also
            define `convert_to_numpy` and `get_peak_bytes`.
        environment: additional environment variables of the participant's process.
        arguments: additional arguments of the function.
    """

    function_name: str
    environment: dict[str, str] = HUGE_PAGES_ENVIRONMENT
    arguments: tuple[Any, ...] = ()


@dataclass
class Measurement:
    """A participant's output, times and peak memory."""

    output: np.ndarray  # From the first call, to compare with the other participants.
    first_call_seconds: float  # Includes compilation.
    call_seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.call_seconds)

    @property
    def peak_gib(self) -> float:
        return self.peak_bytes / 2**30


@dataclass
class Task:
    """The state of a participant, which stays in its process between timing rounds."""

    module: ModuleType
    call: Callable[..., Any]
    # Only `parallel_jobs` sets these two.
    first_measurement: Measurement | None = None
    compile_seconds: float = 0.0


_current_task: Task | None = None


class BenchmarkGroup:
    """The processes of a workload's participants. The constructor makes their first calls."""

    def __init__(
        self,
        workload: Workload,
        directory: Path,
        participants: dict[str, Participant],
        is_parallel: bool,
    ) -> None:
        thread_count = len(participants) if is_parallel else 1
        with ExitStack() as stack, ThreadPoolExecutor(thread_count) as pool:
            self._callers = {
                name: stack.enter_context(start_process(participant.environment))
                for name, participant in participants.items()
            }

            def start_participant(name: str) -> Measurement:
                return self._callers[name](_start_task, participants[name], workload, directory)

            first_measurements = pool.map(start_participant, participants)
            self._measurements = dict(zip(participants, first_measurements, strict=True))
            self._processes = stack.pop_all()

    def measure_participants(self) -> dict[str, Measurement]:
        """Time the participants in rounds and end their processes. The machine must be idle."""
        with self._processes:
            deadline = time.monotonic() + _TIME_BUDGET_SECONDS
            for _ in range(_MAX_ROUND_COUNT):
                for name, call_in_process in self._callers.items():
                    call_seconds, peak_bytes = call_in_process(_run_round)
                    self._measurements[name].call_seconds += call_seconds
                    self._measurements[name].peak_bytes = peak_bytes
                if time.monotonic() > deadline:
                    break
        return self._measurements


def time_calls(call: Callable[[], object], min_total_seconds: float = 0) -> list[float]:
    """Return the seconds of each call: at least one, and enough to total `min_total_seconds`."""
    call_seconds: list[float] = []
    while not call_seconds or sum(call_seconds) < min_total_seconds:
        start_time = time.perf_counter()
        call()
        call_seconds.append(time.perf_counter() - start_time)
    return call_seconds


def select_fastest(
    candidates: Iterable[str],
    make_call: Callable[[str], Callable[[], object]],
    seconds_per_candidate: float,
) -> str:
    """Autotune: return the candidate with the lowest median time after one warm-up call."""

    def time_candidate(candidate: str) -> float:
        call = make_call(candidate)
        call()
        return statistics.median(time_calls(call, seconds_per_candidate))

    return min(candidates, key=time_candidate)


def read_peak_resident_bytes(process_id: int | str = "self") -> int:
    """Return a process's peak resident set size, or 0 if it has exited but was not yet reaped.

    `getrusage` is unsuitable, because it includes the parent's memory at the time of the fork.
    """
    _, has_peak, text = Path(f"/proc/{process_id}/status").read_text().partition("VmHWM:")
    return int(text.split()[0]) * 1024 if has_peak else 0


def make_cache_environment(directory: Path) -> dict[str, str]:
    """Return the environment variables that put both frameworks' caches in `directory`."""
    names = ("ATTNSEG_CACHE", "TORCHINDUCTOR_CACHE_DIR")
    return {name: str(directory / name.lower()) for name in names}


@contextmanager
def open_scratch_directory() -> Iterator[Path]:
    """Create a temporary directory for inputs and caches, and set the subprocesses' environment."""
    with tempfile.TemporaryDirectory(prefix="attnseg-bench-") as name:
        os.environ.update(make_cache_environment(Path(name)), XLA_PYTHON_CLIENT_PREALLOCATE="false")
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        # Without cached bytecode, start-up times would include compiling Python source.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        yield Path(name)


@contextmanager
def record_failure(name: str, failures: list[str]) -> Iterator[None]:
    """Print an exception and append `name` to `failures`, so that later benchmarks still run."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        failures.append(name)


@contextmanager
def start_process(environment: dict[str, str]) -> Iterator[Callable[..., Any]]:
    """Start a process, and yield `call_in_process(function, *arguments)`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with _environment_lock, mock.patch.dict(os.environ, environment):
            pool.submit(int)  # The pool starts its process on the first submission.
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def call_in_subprocess(function_name: str, *arguments: Any) -> Any:
    """Call the named function in a new process, and return its result."""
    with start_process(HUGE_PAGES_ENVIRONMENT) as call_in_process:
        return call_in_process(_call_by_name, function_name, *arguments)


def describe_machine() -> tuple[str, bool]:
    """Return a description of the hardware and library versions, and whether JAX has a GPU."""
    return call_in_subprocess("attnseg_tasks.describe_machine")


def write_inputs(workloads: list[Workload], directory: Path) -> None:
    """Write the weights and datasets that the participants of `workloads` read."""
    call_in_subprocess("weights.write_inputs", workloads, directory)


def load_task(participant: Participant, workload: Workload, directory: Path) -> Task:
    """Build the participant's task without calling it, and make it this process's current task."""
    global _current_task
    call = _call_by_name(participant.function_name, workload, directory, *participant.arguments)
    _current_task = Task(_import_parent_module(participant.function_name), call)
    return _current_task


def get_current_task() -> Task:
    """Return the task that `load_task` built in this process."""
    return _current_task


def measure_first_call(task: Task) -> Measurement:
    """Time one call, and keep its output."""
    start_time = time.perf_counter()
    result = task.call()
    seconds = time.perf_counter() - start_time
    output = task.module.convert_to_numpy(result() if callable(result) else result)
    if output.ndim == 4:
        output = output[:, ::_LOGIT_SAMPLING_STRIDE, ::_LOGIT_SAMPLING_STRIDE]
    return Measurement(np.array(output), seconds)


def _import_parent_module(function_name: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.{function_name.rpartition('.')[0]}")


def _call_by_name(function_name: str, *arguments: Any) -> Any:
    function = getattr(_import_parent_module(function_name), function_name.rpartition(".")[2])
    return function(*arguments)


def _start_task(participant: Participant, workload: Workload, directory: Path) -> Measurement:
    return measure_first_call(load_task(participant, workload, directory))


def _run_round() -> tuple[list[float], int]:
    """Return the seconds of this round's calls, and the peak memory in bytes.

    The first call is a warm-up: while a process is idle, the host of a virtual machine reclaims
    the pages that it has freed, so that call incurs additional page faults.
    """
    task = get_current_task()
    call_seconds = time_calls(task.call)
    if call_seconds[0] <= _SLOW_CALL_SECONDS:
        call_seconds = time_calls(task.call, _MIN_ROUND_SECONDS)
    return call_seconds, task.module.get_peak_bytes()
