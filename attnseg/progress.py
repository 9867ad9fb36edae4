"""Status lines and progress bars on standard error, enabled for the duration of one call."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_logger = logging.getLogger("attnseg")
_is_enabled: ContextVar[bool | None] = ContextVar("is_progress_enabled", default=None)
_status_formatter: ContextVar[Callable[[str], str]] = ContextVar("status_formatter", default=str)

_DELAY_SECONDS = 2.0  # A shorter phase prints nothing.
_LINE_INTERVAL_SECONDS = 30.0  # Between the status lines of one phase in a log file.


@contextmanager
def show_progress(is_enabled: bool = True) -> Iterator[None]:
    """Enable or disable progress output in the current thread, inside the `with` block.

    Args:
        is_enabled: if False, status messages go to the logger `attnseg` at level INFO instead,
            and nested blocks cannot enable the output again.
    """
    token = _is_enabled.set(is_enabled and _is_enabled.get() is not False)
    try:
        with preserve_root_logger():
            yield
    finally:
        _is_enabled.reset(token)


@contextmanager
def use_status_formatter(formatter: Callable[[str], str]) -> Iterator[None]:
    """Transform the status lines that are printed inside the `with` block.

    Args:
        formatter: takes a message, and returns the text to print.
    """
    token = _status_formatter.set(formatter)
    try:
        yield
    finally:
        _status_formatter.reset(token)


@contextmanager
def preserve_root_logger() -> Iterator[None]:
    """Keep absl, which tfds and orbax log to, from calling `logging.basicConfig`.

    absl calls it if the root logger has no handler, after which the user's own call has no effect.
    The temporary handler is the one that `logging` falls back to anyway, so the output is the same.
    """
    root_logger = logging.getLogger()
    with ExitStack() as stack:
        if not root_logger.handlers:
            handler = logging.lastResort or logging.NullHandler()
            root_logger.addHandler(handler)
            stack.callback(root_logger.removeHandler, handler)
        yield


def can_draw_bars() -> bool:
    """Test whether progress bars are shown.

    Returns:
        True if progress output is enabled, and standard error is a terminal or a notebook cell.
    """
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return bool(_is_enabled.get()) and (is_notebook or sys.stderr.isatty())


def report_status(message: str) -> None:
    """Print a status line if progress output is enabled, and otherwise log it at level INFO.

    Args:
        message: the text, without a trailing newline.
    """
    if _is_enabled.get():
        write_line(_status_formatter.get()(message))
    else:
        _logger.info("%s", message)


def write_line(message: str) -> None:
    """Print a line to standard error, above any progress bars.

    Args:
        message: the text, without a trailing newline.
    """
    with suppress(OSError):  # Ctrl-C also closes a pipe, and the checkpoint must still be saved.
        tqdm.write(message, sys.stderr)


@contextmanager
def report_phase(description: str) -> Iterator[None]:
    """Show the elapsed time of a `with` block that has no countable steps, once it is slow.

    Args:
        description: what the block does, such as "Compiling the training step".
    """
    with _monitor_phase(description, None):
        yield


def track_progress(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Iterate with a progress bar, or with periodic status lines if standard error is a file.

    Args:
        items: the iterable to consume.
        description: what the loop does, such as "Evaluating".
        total: the number of items.

    Yields:
        The elements of `items`.
    """
    with _monitor_phase(description, total) as advance:
        for item in items:
            yield item
            advance()


@contextmanager
def _monitor_phase(description: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Report progress from a background thread, and yield a function that counts one item."""
    completed_count = 0
    is_finished = threading.Event()
    start_time = time.monotonic()

    def advance() -> None:
        nonlocal completed_count
        completed_count += 1

    def draw_bar() -> None:
        bar_format = "{desc} [{elapsed}]" if total is None else None
        with tqdm(
            desc=description, total=total, bar_format=bar_format, leave=False, delay=_DELAY_SECONDS
        ) as bar:
            bar.miniters = 0  # Redraw the elapsed time even if no item was completed.
            while not is_finished.wait(0.25):
                bar.update(completed_count - bar.n)

    def write_lines() -> None:
        timeout = _DELAY_SECONDS
        while not is_finished.wait(timeout):
            count = "" if total is None else f": {completed_count:,} of {total:,}"
            write_line(
                f"{description}{count} [{tqdm.format_interval(time.monotonic() - start_time)}]"
            )
            timeout = _LINE_INTERVAL_SECONDS

    if not _is_enabled.get():
        yield advance
        return
    thread = threading.Thread(target=draw_bar if can_draw_bars() else write_lines, daemon=True)
    thread.start()
    try:
        yield advance
    finally:
        is_finished.set()
        thread.join()
