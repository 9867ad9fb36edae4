"""Joins the other processes of a distributed job, as configured by Slurm or the environment."""

import os
import re
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from attnseg.errors import AttnsegError, StoppedBySignal, get_first_line, require
from attnseg.progress import report_status, show_progress

_HEARTBEAT_TIMEOUT_SECONDS = 30  # If one process is unresponsive for this long, the others exit.
_LOOPBACK_PREFIXES = ("localhost:", "127.", "[::1]:")


@contextmanager
def join_process_group() -> Iterator[None]:
    """Initialize `jax.distributed` if the job has several processes.

    Inside the `with` block, only process 0 prints results and progress. All print errors.
    """
    if _count_processes() < 2:
        yield
        return
    from attnseg.runtime.distributed import all_gather_objects, is_main_process

    try:
        _initialize_distributed()
        all_gather_objects(None)  # Open the collective connections while all processes are ready.
        with (
            redirect_stdout(sys.stdout if is_main_process() else None),
            show_progress(is_main_process()),
        ):
            yield
        all_gather_objects(None)
    except StoppedBySignal:
        time.sleep(2 * is_main_process())  # The others crash if the coordinator exits first.
        raise
    except AttnsegError:
        raise
    except (RuntimeError, ValueError) as error:
        cause = get_first_line(error)
        if not any(word in cause for word in ("Gloo", "NCCL", "UNAVAILABLE")):
            raise
        message = f"Another process has ended ({cause}). Run the same command again to resume."
        raise AttnsegError(message) from None


def is_in_process_group() -> bool:
    """Test whether this process belongs to a distributed job, without importing JAX.

    Returns:
        True if `jax.distributed` is initialized.
    """
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def exit_without_cleanup(exit_code: int) -> None:
    """Exit immediately. After a failure, JAX's shutdown barrier would deadlock.

    Args:
        exit_code: the process's exit status.
    """
    with suppress(OSError):  # The streams may be closed pipes.
        if isinstance(sys.exception(), Exception):
            traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(exit_code)


def select_task_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Divide a Slurm node's GPUs among its tasks.

    By default JAX takes only the GPU with the task's local index, even if that leaves other GPUs
    idle or is not visible.

    Args:
        environment: the task's environment variables.

    Returns:
        Indices into `CUDA_VISIBLE_DEVICES`, or None to keep JAX's default.
    """
    visible_count = len(re.findall(r"[^,]+", environment.get("CUDA_VISIBLE_DEVICES", "")))
    node_gpu_count = int(environment.get("SLURM_GPUS_ON_NODE", 0))
    if not (visible_count and node_gpu_count) or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    if visible_count < node_gpu_count:  # Slurm has assigned them, as with --gpus-per-task.
        return list(range(visible_count))
    task_count = _count_node_tasks(environment)
    require(
        visible_count % task_count == 0,
        f"A node's {visible_count} GPUs cannot be divided evenly among {task_count} tasks. "
        "Change --ntasks-per-node.",
    )
    gpus_per_task = visible_count // task_count
    first_index = int(environment["SLURM_LOCALID"]) * gpus_per_task
    return list(range(first_index, first_index + gpus_per_task))


def _count_processes() -> int:
    """Read the process count. Only `srun` sets Slurm's variable, not `sbatch` or `salloc`."""
    text = os.environ.get("JAX_NUM_PROCESSES") or os.environ.get("SLURM_STEP_NUM_TASKS") or "1"
    require(text.isdigit(), f"JAX_NUM_PROCESSES is {text!r}; it must be a positive integer.")
    return int(text)


def _count_node_tasks(environment: Mapping[str, str]) -> int:
    """Parse Slurm's list, in which `4(x2),1` means two nodes with 4 tasks and one node with 1."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    task_counts = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
    return task_counts[int(environment["SLURM_NODEID"])]


def _initialize_distributed() -> None:
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM.
    # Sharded autotuning needs all processes to compile the same programs, and evaluation does not.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.getenv('XLA_FLAGS', '')}"
    if "JAX_NUM_PROCESSES" in os.environ:
        options = _read_coordinator_options()
    else:
        options = {"local_device_ids": select_task_gpus(os.environ)}
    report_status(f"Joining {_count_processes()} processes. To run alone, set JAX_NUM_PROCESSES=1.")
    # Python's own SIGINT handler would not run until `initialize` returns.
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    jax.distributed.initialize(**options, heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS)
    signal.signal(signal.SIGINT, previous_handler)
    device_counts = set(Counter(device.process_index for device in jax.devices()).values())
    require(
        len(device_counts) == 1,
        f"The processes have {sorted(device_counts)} devices. Give each the same number.",
    )


def _read_coordinator_options() -> dict[str, Any]:
    address = os.getenv("JAX_COORDINATOR_ADDRESS", "")
    rank = os.getenv("JAX_PROCESS_ID", "")
    require(
        ":" in address and rank.isdigit() and int(rank) < _count_processes(),
        "With JAX_NUM_PROCESSES, set JAX_COORDINATOR_ADDRESS to the HOST:PORT of process 0, and "
        "JAX_PROCESS_ID to this process's zero-based index.",
    )
    return {
        "coordinator_address": address,
        "coordinator_bind_address": address if address.startswith(_LOOPBACK_PREFIXES) else None,
        "num_processes": _count_processes(),
        "process_id": int(rank),
        "cluster_detection_method": "deactivate",
    }
