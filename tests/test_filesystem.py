import errno
from unittest import mock

import pytest

from attnseg import AttnsegError
from attnseg.filesystem import create_cache_entry


def test_create_cache_entry_reports_file_system_without_locks(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    with pytest.raises(AttnsegError, match=r"entry \(No locks\). Set ATTNSEG_CACHE"):
        create_cache_entry(tmp_path / "entry", print)
