"""Downloads archives to the cache directory, and extracts them there."""

import itertools
import math
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from attnseg.data.files import fingerprint_files
from attnseg.errors import AttnsegError, require
from attnseg.filesystem import create_cache_entry, get_cache_directory, lock_cache_entry
from attnseg.progress import report_phase, report_status, track_progress

_CHUNK_BYTES = 2**20


class Download(NamedTuple):
    """A remote archive."""

    name: str  # The file name in the cache.
    checksum: str  # In the format "algorithm:hex_digest".
    urls: tuple[str, ...]  # Mirrors, tried in order.


class _DownloadProgress:
    """Adapts `track_progress` to the progress bar interface that pooch calls."""

    def __init__(self, description: str) -> None:
        self.total = 0  # Bytes. pooch sets it before the first update, to 0 if it is unknown.
        self._chunks = self._track_chunks(description)

    def update(self, _byte_count: int) -> None:
        """Count one chunk.

        Args:
            _byte_count: unused, since pooch always passes the nominal chunk size.
        """
        next(self._chunks)

    def reset(self) -> None:
        """Do nothing. pooch calls this after the last chunk."""

    def close(self) -> None:
        """Stop the progress output."""
        self._chunks.close()

    def _track_chunks(self, description: str) -> Generator[int, None, None]:
        if self.total:
            chunk_count = math.ceil(self.total / _CHUNK_BYTES)
            yield from track_progress(itertools.count(), f"{description} (MiB)", chunk_count)
        else:
            with report_phase(description):
                yield from itertools.count()


def download_archive(archive: Download) -> Path:
    """Download `archive` unless it is cached. Concurrent callers wait for a single download.

    Args:
        archive: the file name, checksum and URLs.

    Returns:
        The path of the cached file, which exists only once its checksum has been verified.
    """
    path = get_cache_directory("downloads") / archive.name
    if not path.exists():
        with lock_cache_entry(path):
            if not path.exists():
                _download_from_mirrors(archive, path)
    return path


def extract_archive(archive: Path) -> Path:
    """Extract `archive` into the cache, unless this version of it has been extracted already.

    Args:
        archive: a zip or tar file, optionally compressed.

    Returns:
        The cache directory that contains its files.
    """
    directory = get_cache_directory("unpacked") / fingerprint_files([archive])
    try:
        return create_cache_entry(directory, partial(_extract_files, archive))
    except (shutil.ReadError, tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise AttnsegError(f"Cannot unpack {archive} ({error}). Download it again.") from None


def _download_from_mirrors(archive: Download, path: Path) -> None:
    """Use pooch's downloader directly: `pooch.retrieve` always logs to standard error."""
    import pooch  # Imported lazily, because it is slow and rarely needed.

    algorithm, _, expected_digest = archive.checksum.partition(":")
    partial_path = path.with_name(f"partial-{path.name}")
    failures = []
    for url in archive.urls:
        report_status(f"Downloading {url}")
        progress: Any = _DownloadProgress(f"Downloading {archive.name}")
        downloader = pooch.HTTPDownloader(progressbar=progress, chunk_size=_CHUNK_BYTES)
        try:
            with closing(progress):
                downloader(url, str(partial_path), None)
            with report_phase(f"Verifying the checksum of {archive.name}"):
                digest = pooch.file_hash(str(partial_path), algorithm)
            if digest == expected_digest:
                partial_path.replace(path)
                return
            failures.append(f"{url} (its checksum is not {archive.checksum})")
        except OSError as error:
            failures.append(f"{url} ({error})")
        finally:
            partial_path.unlink(missing_ok=True)
    raise AttnsegError(
        f"Could not download {' or '.join(failures)}. Try again, or download {archive.name} "
        "to a directory manually and set `data.root=DIR`."
    )


def _extract_files(archive: Path, directory: Path) -> None:
    report_status(f"Unpacking {archive}")
    with report_phase(f"Unpacking {archive.name}"):
        if archive.suffix == ".zip":  # shutil confines a zip file's members to `directory`.
            shutil.unpack_archive(archive, directory)
        elif hasattr(tarfile, "data_filter"):
            shutil.unpack_archive(archive, directory, filter="data")
        else:
            _extract_regular_files(archive, directory)


def _extract_regular_files(archive: Path, directory: Path) -> None:
    """Extract a tar file safely before Python 3.11.4, whose tarfile has no extraction filters."""
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isdir():
                continue
            member_path = Path(member.name.lstrip("/"))
            require(
                member.isfile() and ".." not in member_path.parts,
                f"Cannot unpack {archive}: {member.name} is a link, a device or a path outside the "
                "archive. If you trust it, unpack it manually and use that directory.",
            )
            member.name = str(member_path)
            tar.extract(member, directory, set_attrs=False)
