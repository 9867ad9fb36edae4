import io
import logging
import threading

import pytest

from attnseg import progress
from attnseg.progress import report_phase, report_status, show_progress, track_progress


class RecordingStream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal = is_terminal
        self.has_description = threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        length = super().write(text)
        if "Working" in text:
            self.has_description.set()
        return length


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("is_countable", [False, True])
def test_blocked_phase_is_reported_before_it_ends(monkeypatch, is_terminal, is_countable):
    stream = RecordingStream(is_terminal)
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0.01)
    with show_progress():
        if is_countable:
            for _ in track_progress([None], "Working", 7):
                assert stream.has_description.wait(60)
        else:
            with report_phase("Working"):
                assert stream.has_description.wait(60)
    assert ("\r" in stream.getvalue()) == is_terminal
    assert not is_countable or ("0/7" if is_terminal else "0 of 7") in stream.getvalue()


def test_short_phase_prints_nothing(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 600)
    with show_progress(), report_phase("Working"):
        assert list(track_progress("ab", "Working", 2)) == ["a", "b"]
    assert capsys.readouterr().err == ""


def test_disabled_progress_is_logged_even_in_a_nested_call(capsys, caplog):
    with caplog.at_level(logging.INFO, "attnseg"), show_progress(False), show_progress():
        report_status("hidden")
    with show_progress():
        report_status("shown")
    assert capsys.readouterr().err == "shown\n"
    assert caplog.messages == ["hidden"]
