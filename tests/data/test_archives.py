"""Archive extraction."""

import io
import shutil
import tarfile

import pytest

from attnseg import AttnsegError
from attnseg.data.downloads import extract_archive


@pytest.fixture(autouse=True, params=["with filters", "without filters"])
def extraction_filters(request, monkeypatch):
    """Run each test with and without tarfile's extraction filters, added in Python 3.11.4."""
    if request.param == "without filters":
        unpack_archive = shutil.unpack_archive
        monkeypatch.delattr(tarfile, "data_filter", raising=False)
        monkeypatch.setattr(shutil, "unpack_archive", lambda *paths: unpack_archive(*paths))


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_extract_archive_writes_members(tmp_path, archive_format):
    (tmp_path / "data/images").mkdir(parents=True)
    (tmp_path / "data/images/a.txt").write_text("content")
    archive = shutil.make_archive(tmp_path / "archive", archive_format, tmp_path / "data")
    assert (extract_archive(tmp_path / archive) / "images/a.txt").read_text() == "content"


@pytest.mark.parametrize(
    ("name", "member_type"),
    [("../outside", tarfile.REGTYPE), ("link", tarfile.SYMTYPE), ("pipe", tarfile.FIFOTYPE)],
)
def test_extract_archive_rejects_special_files_and_path_traversal(tmp_path, name, member_type):
    member = tarfile.TarInfo(name)
    member.type = member_type
    member.linkname = str(tmp_path)
    with tarfile.open(tmp_path / "archive.tar", "w") as tar:
        tar.addfile(member, io.BytesIO())
    with pytest.raises(AttnsegError, match=f"Cannot unpack .*{name}"):
        extract_archive(tmp_path / "archive.tar")
