"""Downloading archives from an HTTP server on the loopback interface."""

import hashlib
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest

from attnseg import AttnsegError
from attnseg.data.datasets import DATASETS, voc
from attnseg.data.downloads import download_archive
from attnseg.data.split_cache import open_split
from attnseg.progress import show_progress
from tests.files import write_sbd, write_voc


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        """Keep the access log out of the captured standard error."""


@pytest.fixture
def served_directory(tmp_path, monkeypatch):
    """Serve both VOC archives. Each one's first URL returns 404, and its second URL works."""
    directory = tmp_path / "served"
    source_directory = tmp_path / "source"
    write_voc(source_directory)
    write_sbd(source_directory)
    handler = partial(QuietHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        base_url = f"http://127.0.0.1:{server.server_port}"
        for constant, member, archive_format, algorithm in (
            ("VOC_ARCHIVE", "VOCdevkit", "tar", "sha256"),
            ("SBD_ARCHIVE", "benchmark_RELEASE", "gztar", "md5"),
        ):
            archive = getattr(voc, constant)
            path = directory / archive.name
            created = shutil.make_archive(directory / "a", archive_format, source_directory, member)
            shutil.move(created, path)
            checksum = f"{algorithm}:{hashlib.new(algorithm, path.read_bytes()).hexdigest()}"
            urls = (f"{base_url}/missing", f"{base_url}/{archive.name}")
            monkeypatch.setattr(voc, constant, archive._replace(checksum=checksum, urls=urls))
        monkeypatch.setenv("ATTNSEG_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield directory
        server.shutdown()


def test_both_archives_download_once_and_silently(served_directory, capfd):
    split = open_split(DATASETS["vocsbd"], "", "train_aug")
    assert [example.id for example in split] == list("abde")
    assert capfd.readouterr() == ("", "")
    shutil.rmtree(served_directory)
    assert len(open_split(DATASETS["vocsbd"], "", "train_aug")) == 4


def test_file_with_wrong_checksum_is_rejected_and_not_cached(served_directory):
    archive = served_directory / voc.VOC_ARCHIVE.name
    content = archive.read_bytes()
    archive.write_bytes(content[:-1])
    with pytest.raises(AttnsegError, match=r"404.*checksum is not sha256"):
        open_split(DATASETS["voc"], "", "val")
    archive.write_bytes(content)
    assert len(open_split(DATASETS["voc"], "", "val")) == 1


def test_interrupted_download_leaves_no_file_and_is_retried(served_directory, tmp_path):
    def send_prefix(_handler, source, destination):
        destination.write(source.read(99))

    with (
        mock.patch.object(QuietHandler, "copyfile", send_prefix),
        pytest.raises(AttnsegError, match=r"Could not download.*Try again"),
    ):
        open_split(DATASETS["voc"], "", "val")
    assert all(path.suffix == ".lock" for path in (tmp_path / "cache/downloads").iterdir())
    assert len(open_split(DATASETS["voc"], "", "val")) == 1


def test_concurrent_callers_download_once(served_directory):
    archive = voc.VOC_ARCHIVE._replace(urls=voc.VOC_ARCHIVE.urls[1:])
    with (
        mock.patch.object(QuietHandler, "log_request") as log_request,
        ThreadPoolExecutor(4) as pool,
    ):
        assert len(set(pool.map(download_archive, [archive] * 4))) == 1
    assert log_request.call_count == 1


def test_slow_download_reports_progress(served_directory, monkeypatch, capsys):
    def send_with_pause(_handler, source, destination):
        destination.write(source.read(2048))
        time.sleep(0.3)
        destination.write(source.read())

    monkeypatch.setattr(QuietHandler, "copyfile", send_with_pause)
    monkeypatch.setattr("attnseg.data.downloads._CHUNK_BYTES", 1024)
    monkeypatch.setattr("attnseg.progress._DELAY_SECONDS", 0.05)
    with show_progress():
        download_archive(voc.VOC_ARCHIVE)
    assert f"Downloading {voc.VOC_ARCHIVE.name} (MiB): " in capsys.readouterr().err
