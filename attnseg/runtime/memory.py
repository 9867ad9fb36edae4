"""Memory limits, the memory that a compiled program needs, and out-of-memory (OOM) errors."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

from attnseg.errors import AttnsegError, get_first_line, require
from attnseg.runtime.devices import get_target, is_cpu_target

TRAINING_OOM_HINT = (
    "Set `model.rematerialise=True` (gradient checkpointing), raise `train.accumulate` (gradient "
    "accumulation), or lower `train.batch_size` or `augment.crop`. If the run has a checkpoint, "
    "every change except the first needs a new `workdir`."
)
INFERENCE_OOM_HINT = (
    "Lower `batch_size` or `tile`, or use fewer `scales`. For validation during training, these "
    "are `eval.batch_size`, `eval.tile` and `eval.scales`."
)
_SHARED_GPU_HINT = (
    "If nvidia-smi shows another process on this GPU, stop it, or choose another GPU with "
    "CUDA_VISIBLE_DEVICES. Otherwise the batch is too large. "
)
_PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The keys are the controller names in `_PROCESS_CGROUP_FILE`: empty in cgroup v2, "memory" in v1.
_LIMIT_FILE_NAMES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def get_memory_limit() -> float:
    """Get the memory capacity of one device.

    Returns:
        The limit in bytes, or infinity if it is unknown. On a CPU, this is the minimum of the
        physical memory and the cgroup limits that a container or a Slurm job sets.
    """
    if not is_cpu_target():
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or math.inf
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical_bytes, *_read_cgroup_limits()])


def get_peak_bytes(program: jax.stages.Compiled) -> int:
    """Get the memory that a program needs on one device, according to the compiler.

    Args:
        program: a compiled program.

    Returns:
        The bytes of its arguments, temporary buffers and outputs. Donated buffers count once.
    """
    analysis: Any = program.memory_analysis()
    output_bytes = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return analysis.argument_size_in_bytes + analysis.temp_size_in_bytes + output_bytes


def require_memory(required_bytes: int, hint: str) -> None:
    """Raise `AttnsegError` unless `required_bytes` is below the device's memory limit.

    Linux would overcommit the memory, and later kill the process without an error message.

    Args:
        required_bytes: the memory that one batch needs.
        hint: the end of the error message, which says how to use less.
    """
    limit_bytes = get_memory_limit()
    require(
        required_bytes < limit_bytes,
        f"Out of memory: a batch needs at least {required_bytes / 2**30:.1f} GiB, but the device "
        f"has {limit_bytes / 2**30:.1f} GiB. {hint}",
    )


@contextmanager
def translate_oom_error(hint: str) -> Iterator[None]:
    """Convert an out-of-memory error in the `with` block to an `AttnsegError`.

    Args:
        hint: the end of the error message, which says how to use less memory.

    Yields:
        None.
    """
    try:
        yield
    except Exception as error:
        if not is_oom_error(error):
            raise
        gpu_hint = _SHARED_GPU_HINT if get_target().platform == "cuda" else ""
        raise AttnsegError(f"Out of memory ({get_first_line(error)}). {gpu_hint}{hint}") from None


def is_oom_error(error: Exception) -> bool:
    """Detect an out-of-memory error. XLA has no exception type for it, so this reads the message.

    Args:
        error: any exception, including one in which a library wraps XLA's error.

    Returns:
        True for an out-of-memory error that is not yet an `AttnsegError`.
    """
    match = re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", get_first_line(error))
    return isinstance(error, MemoryError) or bool(match and not isinstance(error, AttnsegError))


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits, in bytes, of this process's cgroup and its ancestors."""
    text = _PROCESS_CGROUP_FILE.read_text() if _PROCESS_CGROUP_FILE.exists() else ""
    for controller, cgroup in re.findall(r"(?m)^\d+:(|memory):/(.*)", text):
        for directory in (cgroup, *Path(cgroup).parents):
            path = _CGROUP_ROOT / controller / directory / _LIMIT_FILE_NAMES[controller]
            with suppress(OSError, ValueError):  # Without a limit, the file is absent or "max".
                yield int(path.read_text())
