"""An exclusive lock on a run directory, which the kernel releases even if the process is killed."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from attnseg.errors import AttnsegError
from attnseg.storage.artifacts import Run

logger = logging.getLogger(__name__)


class RunLockedError(AttnsegError):
    """Another process, or another thread, is training in the run directory."""


@contextmanager
def lock_run(run: Run) -> Iterator[None]:
    """Hold the run's lock inside the `with` block, or raise `RunLockedError` without waiting.

    Args:
        run: the run. If its directory is created here and stays empty, it is removed on exit.
    """
    lock_path = run.directory / "run.lock"
    is_new_directory = not run.directory.exists()
    run.directory.mkdir(parents=True, exist_ok=True)
    with lock_path.open("a") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous holder may have deleted the file between `open` and `flock`.
            is_acquired = lock_path.stat().st_ino == os.fstat(lock_file.fileno()).st_ino
        except (BlockingIOError, FileNotFoundError):
            is_acquired = False
        except OSError as error:
            logger.warning(
                "Cannot lock %s (%s). Ensure that no other process trains in it.",
                run.directory,
                error,
            )
            is_acquired = True
        if not is_acquired:
            raise RunLockedError(
                f"Another process is training in {run.directory}. Stop it, or choose another "
                "`workdir`."
            )
        try:
            yield
        finally:
            with suppress(OSError):
                if lock_path.stat().st_size == 0:  # A file with contents belongs to the user.
                    lock_path.unlink()
                if is_new_directory:
                    run.directory.rmdir()
