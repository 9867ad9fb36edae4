"""A run's TensorBoard event files, in which resuming never duplicates a step."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from attnseg.filesystem import add_path_to_os_error

if TYPE_CHECKING:
    from attnseg.storage.artifacts import Run

Curve = dict[int, float]  # The values of one scalar, by step.

_RECORD_HEADER_SIZE = 12  # A TFRecord starts with its payload's length in 8 bytes, and a checksum.
_RECORD_FOOTER_SIZE = 4  # It ends with the payload's checksum.


class PngImage(NamedTuple):
    """An RGB image, encoded as PNG."""

    data: bytes  # The contents of a PNG file.
    width: int  # In pixels.
    height: int


class _Event(NamedTuple):
    step: int
    scalars: dict[str, float]
    end_offset: int  # In its file, in bytes.


class EventWriter:
    """Writes each event synchronously, so that the events before a checkpoint are never lost."""

    def __init__(self, run: "Run", start_step: int) -> None:
        """Delete the events after `start_step`, and open a new event file.

        Args:
            run: the run to log to.
            start_step: the number of steps in the checkpoint that training resumes from, or 0.
        """
        from tensorboard.summary.writer.record_writer import RecordWriter  # Slow to import.

        run.events_directory.mkdir(exist_ok=True)
        for path in _list_event_files(run):
            offsets = (event.end_offset for event in _read_events(path) if event.step <= start_step)
            os.truncate(path, max(offsets, default=0))
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._path = run.events_directory / f"events.out.tfevents.{seconds}.{nanoseconds:09}"
        self._file = self._path.open("wb")
        self._record_writer = RecordWriter(self._file)
        self._write_event(file_version="brain.Event:2")
        # This makes a running TensorBoard discard the deleted steps too.
        self._write_event(step=start_step + 1, session_log={"status": "START"})

    def write_values(self, step: int, values: Mapping[str, float | str | PngImage]) -> None:
        """Write one event, so that a crash keeps all of `values` or none.

        Args:
            step: the number of completed training steps.
            values: scalars, texts and images, by tag.
        """
        summaries = [_make_summary(sanitize_tag(name), value) for name, value in values.items()]
        self._write_event(step=step, summary={"value": summaries})

    def close(self) -> None:
        """Close the event file."""
        with add_path_to_os_error(self._path):
            self._file.close()

    def _write_event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), **fields)
        with add_path_to_os_error(self._path):
            self._record_writer.write(event.SerializeToString())
            self._file.flush()
            os.fsync(self._file.fileno())


def sanitize_tag(name: str) -> str:
    """Convert a metric's name to a valid TensorBoard tag.

    Args:
        name: any text, such as "iou/traffic light".

    Returns:
        The name with underscores for invalid characters, such as "iou/traffic_light".
    """
    return re.sub(r"[^-/\w.]", "_", name).lstrip("/")


def read_scalar_events(run: "Run") -> Iterator[tuple[int, dict[str, float]]]:
    """Iterate over the events that hold scalars, in the order in which they were written.

    Args:
        run: the run to read.

    Yields:
        The step, and the scalars by tag.
    """
    for path in _list_event_files(run):
        yield from ((event.step, event.scalars) for event in _read_events(path) if event.scalars)


def read_curves(run: "Run") -> dict[str, Curve]:
    """Read the history of every logged scalar.

    Args:
        run: the run to read.

    Returns:
        For each tag, its values in the order of their steps, up to a finished run's final step.
    """
    curves: dict[str, Curve] = defaultdict(dict)
    # An extension that fails before its first checkpoint leaves events after the final step.
    final_step = run.get_step() if run.is_finished() else 0
    for step, scalars in read_scalar_events(run):
        if 0 < final_step < step:
            continue
        for tag, value in scalars.items():
            curves[tag][step] = value
    return {tag: dict(sorted(curve.items())) for tag, curve in curves.items()}


def _make_summary(tag: str, value: float | str | PngImage) -> dict[str, Any]:
    """Return the fields of a `Summary.Value` message."""
    if isinstance(value, PngImage):
        size = {"height": value.height, "width": value.width, "colorspace": 3}  # 3 means RGB.
        return {"tag": tag, "image": {**size, "encoded_image_string": value.data}}
    if isinstance(value, str):
        tensor = {
            "dtype": "DT_STRING",
            "tensor_shape": {"dim": [{"size": 1}]},
            "string_val": [value.encode(errors="replace")],
        }
        metadata = {"plugin_data": {"plugin_name": "text"}}
        return {"tag": f"{tag}/text_summary", "tensor": tensor, "metadata": metadata}
    return {"tag": tag, "simple_value": float(value)}


def _list_event_files(run: "Run") -> list[Path]:
    return sorted(run.events_directory.glob("*tfevents*"))


def _read_events(path: Path) -> Iterator[_Event]:
    """Yield the events of one file, up to the first that is incomplete or malformed."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    data = path.read_bytes()
    offset = 0
    with suppress(DecodeError):
        # A size of 0 ends the loop, since a crash can leave zeros.
        while size := int.from_bytes(data[offset : offset + 8], "little"):
            payload_start = offset + _RECORD_HEADER_SIZE
            offset = payload_start + size + _RECORD_FOOTER_SIZE
            if offset > len(data):
                return
            event = Event.FromString(data[payload_start : payload_start + size])
            values = [value for value in event.summary.value if value.HasField("simple_value")]
            yield _Event(event.step, {value.tag: value.simple_value for value in values}, offset)
