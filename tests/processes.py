"""Runs commands as subprocesses with the tiny backbones, and reads what a run has logged.

This module is also the subprocesses' entry point.
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.commands import make_train_command

TIMEOUT_SECONDS = 300  # Only a hung test reaches this.


def make_process_command(workdir, root, **train_fields):
    """Make a training command that logs every step and uses dropout."""
    train_fields = {"batch_size": 4, "log_every": 1} | train_fields
    fields = {f"train.{name}": value for name, value in train_fields.items()}
    return make_train_command(workdir, root, fields | {"model.apam.dropout": 0.1})


class Process(subprocess.Popen):
    """An attnseg command whose standard output and error go to `log_path`."""

    def __init__(self, arguments, log_path, **environment):
        self._log_path = log_path
        with log_path.open("w") as log_file:
            super().__init__(
                [sys.executable, "-m", "tests.processes", *arguments],
                cwd=Path(__file__).parents[1],
                env=os.environ | environment,
                stdout=log_file,
                stderr=log_file,
            )

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_until(self, condition):
        """Block until `condition()` is true or the process has exited."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition() and self.poll() is None:
            assert time.monotonic() < deadline, self.log
            time.sleep(0.001)

    def wait_for_exit(self):
        """Return the exit status. Kill the process after the timeout."""
        try:
            return self.wait(TIMEOUT_SECONDS)
        finally:
            self.kill()


def start_process_pair(arguments, log_directory, **environment):
    """Start the two processes of one distributed job, on the loopback interface."""
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("gloo listens on the host name's address, which is not loopback here")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    environment |= {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_NUM_PROCESSES": "2",
        "no_proxy": "127.0.0.1",
    }
    return [
        Process(arguments, log_directory / f"{index}.log", **environment, JAX_PROCESS_ID=str(index))
        for index in range(2)
    ]


def read_logged_events(workdir):
    """Parse the event files with tensorboardX, and assert that each (tag, step) key is unique."""
    from tensorboardX.proto.event_pb2 import Event

    entries = []
    for path in sorted((workdir / "events").iterdir()):
        data = path.read_bytes()
        while data:  # A record is 12 bytes of header, the event, and 4 bytes of checksum.
            event_end = 12 + int.from_bytes(data[:8], "little")
            event = Event.FromString(data[12:event_end])
            entries += [((value.tag, event.step), value) for value in event.summary.value]
            data = data[event_end + 4 :]
    assert max(Counter(key for key, _ in entries).values()) == 1
    return dict(entries)


def read_curve(workdir, name):
    """Return one scalar's values by step, and assert that the events and metrics.jsonl agree."""
    curve = {
        step: value.simple_value
        for (tag, step), value in read_logged_events(workdir).items()
        if tag == name
    }
    rows = [row for row in read_metrics_rows(workdir) if name in row]
    assert [row["step"] for row in rows] == list(curve)
    assert [row[name] for row in rows] == pytest.approx(list(curve.values()), rel=1e-6)
    return curve


def read_metrics_rows(workdir):
    lines = (workdir / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def read_final_scores(workdir):
    return json.loads((workdir / "final_scores.json").read_text())


if __name__ == "__main__":
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=0")  # Prevents a re-exec.
    from attnseg.cli.main import launch
    from tests.tiny import add_tiny_backbones

    add_tiny_backbones()
    launch()
