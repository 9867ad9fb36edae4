"""A run's metrics.jsonl: the scalars of its TensorBoard events, as one JSON object per line."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from attnseg.errors import require
from attnseg.filesystem import add_path_to_os_error
from attnseg.storage.artifacts import Run
from attnseg.storage.events import read_scalar_events, sanitize_tag

MetricsRow = dict[str, Any]  # "step", and scalars by TensorBoard tag.

# A row that attnseg wrote, or what a crash leaves of one: zeros, or a prefix without a newline.
_FIRST_LINE_PATTERN = re.compile(
    rb'\{"step": \d+, "(loss|(trained_on_)?(val|iou|dice|precision|recall))/|\0|(\{"step[^}]*)?\Z'
)


class MetricsWriter:
    """Appends to metrics.jsonl, in which each scalar appears once for each step."""

    def __init__(self, run: Run, start_step: int) -> None:
        """Delete the rows after `start_step`, and restore missing rows from the event files.

        Args:
            run: the run to log to.
            start_step: the number of steps in the checkpoint that training resumes from, or 0.
        """
        self._path = run.metrics_file
        self._existing_keys: set[tuple[int, str]] = set()
        self._truncate_after(start_step)
        # Runs from older releases have no metrics.jsonl, and a crash can lose its last rows.
        for step, scalars in read_scalar_events(run):
            if step <= start_step:
                self.write_row(step, scalars)
                self._existing_keys.update((step, tag) for tag in scalars)

    def write_row(self, step: int, scalars: Mapping[str, float]) -> MetricsRow | None:
        """Append one line, without the scalars of `step` that were logged before resuming.

        Args:
            step: the number of completed training steps.
            scalars: the values by name. NaN and infinity are written as null.

        Returns:
            The row as written, or None if it had no new scalar.
        """
        values = {
            tag: float(value) if math.isfinite(value) else None
            for name, value in scalars.items()
            if (step, tag := sanitize_tag(name)) not in self._existing_keys
        }
        if not values:
            return None
        row = {"step": step, **values}
        with add_path_to_os_error(self._path), self._path.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")
        return row

    def _truncate_after(self, start_step: int) -> None:
        """Truncate at the first line that is incomplete, malformed or after `start_step`."""
        with add_path_to_os_error(self._path), self._path.open("a+b") as file:
            file.seek(0)
            require(
                _FIRST_LINE_PATTERN.match(file.readline()),
                f"{self._path} was not written by attnseg, and training would overwrite it. Move "
                "it, and run again to resume.",
            )
            file.seek(0)
            valid_size = 0
            with suppress(ValueError, TypeError, KeyError):
                for line in file:
                    row = json.loads(line)
                    if not line.endswith(b"\n") or row["step"] > start_step:
                        break
                    self._existing_keys.update((row["step"], tag) for tag in row)
                    valid_size += len(line)
            file.truncate(valid_size)
