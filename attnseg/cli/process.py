"""Process-wide settings. Only the command line changes them; the library never does."""

import ctypes
import gc
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attnseg.cli.flags import format_flags
from attnseg.filesystem import get_cache_directory
from attnseg.progress import write_line
from attnseg.runtime.gpu_specs import has_cuda_plugin

GPU_MEMORY_FRACTION = 0.9  # JAX's allocation limit. The CUDA libraries need the remainder.
_HUGE_PAGES_TUNABLE = "glibc.malloc.hugetlb"
# After a failed write, orbax logs a traceback for every array. attnseg reports the cause once.
_WRITE_FAILURE_PATTERN = re.compile(
    r"OS error \d+|os_error_code=|\[Errno (27|28|122)\]|Event loop is closed"
)


def configure_process(runs_model: bool) -> None:
    """Set up a process that runs one command. It may be re-executed, so call this first.

    Args:
        runs_model: whether the command runs a model, and so benefits from huge pages on the CPU.
    """
    has_plugin = has_cuda_plugin()
    has_driver = has_plugin and os.environ.get("JAX_PLATFORMS") != "cpu" and _has_cuda_driver()
    if runs_model and not has_driver:
        _restart_with_huge_pages()
    if has_plugin and not has_driver:  # Opening the plugin without a driver can crash.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    allocate_gpu_memory_on_demand()
    # Importing and tracing create millions of long-lived objects, which every collection visits.
    gc.set_threshold(100_000)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _suppress_duplicate_errors()


def allocate_gpu_memory_on_demand() -> None:
    """Leave unused GPU memory to other processes. By default, JAX preallocates 75% of it."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX rejects both names at once.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(GPU_MEMORY_FRACTION))


def enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache, without importing JAX.

    A cache directory that the user has configured is kept.
    """
    jax = sys.modules.get("jax")
    # On several GPUs, cuDNN attention embeds a host address that differs in every process.
    settings: dict[str, Any] = {"jax_remove_custom_partitioning_ptr_from_cache_key": True}
    user_directory = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if (jax.config.values["jax_compilation_cache_dir"] if jax else user_directory) is None:
        settings["jax_compilation_cache_dir"] = str(get_cache_directory("compiled"))
        settings["jax_persistent_cache_min_compile_time_secs"] = 0.1
    for name, value in settings.items():
        if jax:
            jax.config.update(name, value)
        else:  # JAX reads these variables when it is imported.
            os.environ[name.upper()] = str(value)


@contextmanager
def print_warnings() -> Iterator[None]:
    """Print attnseg's logged warnings to standard error, with flags in place of argument names."""
    logger = logging.getLogger("attnseg")
    handler = _FlagFormattingHandler()
    was_propagating = logger.propagate
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = was_propagating


class _FlagFormattingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Print the message above any progress bars."""
        write_line(format_flags(record.getMessage()))


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _restart_with_huge_pages() -> None:
    """Re-execute the interpreter, since glibc reads its tunables only at start-up.

    XLA:CPU allocates a step's temporary memory in every call. With 4 KiB pages, the page faults can
    take longer than the step.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    arguments = sys.argv[1:]
    is_command_line_intact = arguments and sys.orig_argv[-len(arguments) :] == arguments
    if sys.platform == "linux" and is_command_line_intact and _HUGE_PAGES_TUNABLE not in tunables:
        os.environ["GLIBC_TUNABLES"] = f"{tunables}:{_HUGE_PAGES_TUNABLE}=1".lstrip(":")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _suppress_duplicate_errors() -> None:
    """Hide the libraries' reports of failures that attnseg's own error messages describe."""

    def is_unrelated_to_write_failure(record: logging.LogRecord) -> bool:
        exception = record.exc_info[1] if record.exc_info else ""
        return not _WRITE_FAILURE_PATTERN.search(f"{record.getMessage()} {exception}")

    def report_unraisable(unraisable: Any) -> None:
        if not _WRITE_FAILURE_PATTERN.search(str(unraisable.exc_value)):
            sys.__unraisablehook__(unraisable)

    warnings.filterwarnings("ignore", module="PIL")
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(is_unrelated_to_write_failure)
    sys.unraisablehook = report_unraisable
