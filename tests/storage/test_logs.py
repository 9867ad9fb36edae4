"""TensorBoard event files and metrics.jsonl."""

import io
import math
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from attnseg import AttnsegError
from attnseg.storage.artifacts import Run
from attnseg.storage.events import EventWriter, PngImage
from attnseg.storage.metrics_file import MetricsWriter
from tests.processes import read_logged_events, read_metrics_rows


def test_events_equal_those_of_tensorboardx(tmp_path):
    from tensorboardX import summary

    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    values = {"iou/traffic light": 1.5, "text": "größe", "image": PngImage(png.getvalue(), 5, 4)}
    with closing(EventWriter(Run(tmp_path), 0)) as writer:
        writer.write_values(300, values)
    expected = [
        summary.scalar("iou/traffic light", 1.5).value[0],
        summary.text("text", "größe").value[0],
        summary.image("image", pixels, dataformats="HWC").value[0],
    ]
    assert read_logged_events(tmp_path) == {(value.tag, 300): value for value in expected}
    assert Run(tmp_path).read_curves() == {"iou/traffic_light": {300: 1.5}}


@pytest.mark.parametrize(
    "tail", [b"", bytes(64), b"\x09" + bytes(9), b"\x03" + bytes(11) + b"\xff" * 7]
)
def test_resuming_deletes_later_events_and_a_damaged_tail(tmp_path, tail):
    run = Run(tmp_path)
    with closing(EventWriter(run, 0)) as writer:
        for step in (1, 2, 3):
            writer.write_values(step, {"loss": step})
    with next(run.events_directory.iterdir()).open("ab") as file:
        file.write(tail)
    assert run.read_curves() == {"loss": {1: 1, 2: 2, 3: 3}}
    EventWriter(run, 2).close()
    assert list(read_logged_events(tmp_path)) == [("loss", 1), ("loss", 2)]


@pytest.mark.parametrize(
    "tail",
    ["", '{"step": 2, "lo', '{"step": 2, "loss/a": 2.0}', "\0" * 9, '{"step": 3, "loss/a": 3}\n'],
)
def test_resuming_repairs_metrics_from_the_events(tmp_path, tail):
    run = Run(tmp_path)
    with closing(EventWriter(run, 0)) as writer:
        for step in (1, 2, 3):
            writer.write_values(step, {"loss/a": step})
    run.metrics_file.write_text('{"step": 1, "loss/a": 1.0}\n' + tail)
    writer = MetricsWriter(run, 2)
    assert writer.write_row(2, {"loss/a": 9}) is None
    assert writer.write_row(3, {"a b": math.nan}) == {"step": 3, "a_b": None}
    assert read_metrics_rows(tmp_path) == [
        {"step": 1, "loss/a": 1},
        {"step": 2, "loss/a": 2},
        {"step": 3, "a_b": None},
    ]


@pytest.mark.parametrize("content", ['{"step": 1, "loss": 0.5}\n', '{"step": 1}', "notes"])
def test_foreign_metrics_file_in_an_older_run_is_not_overwritten(tmp_path, content):
    run = Run(tmp_path)
    run.metrics_file.write_text(content)
    with pytest.raises(AttnsegError, match="not written by attnseg"):
        MetricsWriter(run, 2)
    assert run.metrics_file.read_text() == content
