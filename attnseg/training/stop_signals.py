"""Defers termination signals, so that every process stops and saves at the same step."""

import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attnseg.runtime.devices import get_batch_sharding
from attnseg.runtime.distributed import put_on_devices

# The all-reduce of the signals is read this many steps later, so that the host never blocks on it.
_REDUCTION_LAG_STEPS = 2


class StopRequest:
    """A pending request to save a checkpoint and stop training.

    Attributes:
        signal_number: the signal that this process has received, or 0.
        error: the exception that caused the request, or None if a signal caused it.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self.error: Exception | None = None
        self._pending_reductions: deque[jax.Array] = deque()

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Record SIGINT, SIGTERM and SIGHUP inside the `with` block, if in the main thread."""
        previous_handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
                numbers.append(signal.SIGHUP)
            previous_handlers = {
                number: signal.signal(number, self._record_signal) for number in numbers
            }
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def record_error(self, error: Exception) -> None:
        """Request a stop because of an exception. Other processes see it as SIGTERM.

        Args:
            error: the exception to raise after the checkpoint is saved. Only the first is kept.
        """
        self.error = self.error or error
        self.signal_number = self.signal_number or signal.SIGTERM

    def poll_stop_signal(self) -> int:
        """Check for a request in any process. Every process must call this once per step.

        Returns:
            A signal number if training should stop, and otherwise 0. All processes agree.
        """
        if jax.process_count() == 1:
            return self.signal_number
        local_signals = np.full(jax.local_device_count(), self.signal_number, np.int32)
        reductions = self._pending_reductions
        reductions.append(jnp.max(put_on_devices(local_signals, get_batch_sharding())))
        return int(reductions.popleft()) if len(reductions) > _REDUCTION_LAG_STEPS else 0

    def _record_signal(self, number: int, _frame: object) -> None:
        if self.signal_number == number == signal.SIGINT:  # A second Ctrl-C stops without saving.
            raise KeyboardInterrupt
        self.signal_number = number
