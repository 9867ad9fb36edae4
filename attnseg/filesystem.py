"""User paths, atomic writes and the cache directory."""

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from attnseg.errors import AttnsegError, require


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`, which a shell does not do after `=`.

    Args:
        path: a path from the user. An unknown `~name` is kept, where `Path.expanduser` would raise.

    Returns:
        The expanded path, which may be relative.
    """
    return Path(os.path.expanduser(path))  # noqa: PTH111


def resolve_symlinks(path: Path) -> Path:
    """Resolve symbolic links, and raise `AttnsegError` for a loop of them.

    Args:
        path: any path. It need not exist.

    Returns:
        The absolute path of the links' target.
    """
    target = Path(os.path.realpath(path))
    require(not target.is_symlink(), f"{path} is a loop of symbolic links. Choose another path.")
    return target


def is_stream(path: Path) -> bool:
    """Test whether a path must be written in place, because it cannot be replaced.

    Args:
        path: an output path.

    Returns:
        True for a device, a pipe, or this process's standard output or standard error.
    """
    return path.is_char_device() or path.is_fifo() or bool(_find_standard_descriptor(path))


@contextmanager
def add_path_to_os_error(path: object) -> Iterator[None]:
    """Set the file name of any `OSError` in the `with` block. ENOSPC, for example, has none.

    Args:
        path: the file or directory to name.
    """
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_file_atomically(path: Path, content: str | bytes, durable: bool = False) -> None:
    """Write a temporary file and rename it to `path`, so that no reader sees partial content.

    Args:
        path: the file to create or replace.
        content: bytes, or text to encode as UTF-8.
        durable: call `fsync` before the rename, so that the content survives a power failure.
    """
    temporary_path = path.with_name(f".{os.getpid()}-{threading.get_ident()}.partial")
    try:
        with add_path_to_os_error(path):
            with temporary_path.open("wb") as file:
                file.write(_encode_text(content))
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_output(path: Path, content: str | bytes) -> None:
    """Write an output that the user named: a stream in place, and a file atomically.

    Args:
        path: a file, a symbolic link to one, or a stream such as `/dev/stdout`.
        content: bytes, or text to encode as UTF-8.
    """
    if not is_stream(path):
        write_file_atomically(resolve_symlinks(path), content)
        return
    sys.stdout.flush()
    descriptor = _find_standard_descriptor(path)
    with (
        add_path_to_os_error(path),
        open(descriptor or path, "wb", closefd=not descriptor) as stream,
    ):
        stream.write(_encode_text(content))


@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Build a file or directory at a temporary path, and move it to `path` if the block succeeds.

    The working directory or a mount point cannot be renamed, so its files are replaced one by one.

    Args:
        path: the final location.

    Yields:
        The temporary path, which does not exist yet.
    """
    target = resolve_symlinks(path)
    is_immovable = target == Path.cwd() or os.path.ismount(target)
    parent = target if is_immovable else target.parent
    parent.mkdir(parents=True, exist_ok=True)
    with (
        add_path_to_os_error(path),
        tempfile.TemporaryDirectory(dir=parent, prefix=".partial-") as staging_directory,
    ):
        staged_path = Path(staging_directory, "staged")
        yield staged_path
        if is_immovable:
            for file in staged_path.iterdir():
                file.replace(target / file.name)
        elif target.is_dir():
            _replace_directory(staged_path, target, backup=Path(staging_directory, "backup"))
        else:
            staged_path.replace(target)


def get_cache_directory(name: str) -> Path:
    """Create a subdirectory of the cache with mode 0700, since cached programs are executed.

    Args:
        name: the subdirectory's name.

    Returns:
        Its absolute path, under `$ATTNSEG_CACHE`, `$XDG_CACHE_HOME/attnseg` or `~/.cache/attnseg`.
    """
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    directory = Path(os.environ.get("ATTNSEG_CACHE") or user_cache / "attnseg").expanduser() / name
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory.resolve()


@contextmanager
def lock_cache_entry(entry: Path) -> Iterator[None]:
    """Hold an inter-process lock on a cache entry, waiting for it if necessary.

    Args:
        entry: the entry's file or directory. It need not exist.
    """
    try:
        lock = FileLock(f"{entry}.lock").acquire()
    except OSError as error:
        raise AttnsegError(
            f"Cannot lock {entry} ({error.strerror}). Set ATTNSEG_CACHE to a writable directory "
            "on a file system that supports locks."
        ) from None
    with lock:
        yield


def create_cache_entry(directory: Path, write_content: Callable[[Path], object]) -> Path:
    """Create a cache directory atomically, unless it exists.

    Args:
        directory: the entry's final location.
        write_content: fills the empty temporary directory that it is given.

    Returns:
        `directory`.
    """
    with lock_cache_entry(directory):
        if not directory.exists():
            temporary_directory = directory.with_name(f"partial-{directory.name}")
            shutil.rmtree(temporary_directory, ignore_errors=True)  # A killed process may leave it.
            temporary_directory.mkdir()
            try:
                write_content(temporary_directory)
                temporary_directory.rename(directory)
            finally:
                shutil.rmtree(temporary_directory, ignore_errors=True)
    return directory


def _find_standard_descriptor(path: Path) -> int | None:
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _replace_directory(source: Path, target: Path, backup: Path) -> None:
    shutil.copymode(target, source)
    try:
        target.rename(backup)
        source.rename(target)
    finally:
        if not target.exists():
            backup.rename(target)


def _encode_text(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content
