"""Lists dataset files, reads text lists, and computes the fingerprints that key the caches."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from attnseg.data.types import Sample
from attnseg.errors import AttnsegError, require
from attnseg.progress import report_phase

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".ppm", ".pgm")
_SYSTEM_NAMES = ("__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information")


def require_root_directory(root: Path | None, dataset_name: str) -> Path:
    """Raise `AttnsegError` unless the data root is set and exists.

    Args:
        root: the data root, which is a directory or an archive. None if it is not set.
        dataset_name: the dataset's name, for the message.

    Returns:
        `root`.
    """
    if root is None:
        raise AttnsegError(
            f"The data root is not set. Give the directory or archive of {dataset_name} with "
            "`data.root=DIR` or, for evaluation, with `data_root=DIR`."
        )
    require(
        root.exists(), f"{root} does not exist. Set the data root to the path of {dataset_name}."
    )
    return root


def read_lines(path: Path) -> list[str]:
    """Read a text file.

    Args:
        path: a UTF-8 file, with or without a byte order mark.

    Returns:
        Its non-blank lines, without surrounding whitespace.
    """
    encoding_error = f"{path} is not UTF-8 text. Save it again in that encoding."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise AttnsegError(encoding_error) from None
    require("\0" not in text, encoding_error)  # UTF-16 text can be valid UTF-8 with null bytes.
    return [line.strip() for line in text.splitlines() if line.strip()]


def walk_files(root: Path, on_skip: Callable[[Path, str], None] | None = None) -> list[Path]:
    """List files recursively, following symbolic links.

    Args:
        root: the directory to list.
        on_skip: called with the path and the reason for each skipped entry: hidden and system
            files, run directories, link cycles and special files.

    Returns:
        The regular files and the broken links, sorted by path.
    """
    files: list[Path] = []
    on_skip = on_skip or (lambda _path, _reason: None)

    def visit_directory(directory: Path, ancestors: frozenset[Path]) -> None:
        entries = list(os.scandir(directory))
        if ancestors and {"run.json", "events"} <= {entry.name for entry in entries}:
            on_skip(directory, "it is a run directory")
            return
        ancestors |= {directory.resolve()}
        for entry in entries:
            path = Path(entry)
            if not is_visible(entry) or entry.name in _SYSTEM_NAMES:
                on_skip(path, "it is hidden, or a system file")
            elif entry.is_dir() and path.resolve() in ancestors:
                on_skip(path, "it links to a parent directory")
            elif entry.is_dir():
                visit_directory(path, ancestors)
            elif entry.is_file() or not path.exists():  # A broken link is reported when it is read.
                files.append(path)
            else:
                on_skip(path, "it is not a regular file")

    with report_phase(f"Listing {root}"):
        visit_directory(root, frozenset())
        return sorted(files, key=str)


def select_files(root: Path, files: Sequence[Path], pattern: str, field: str) -> list[Path]:
    """Filter files by a glob pattern, and raise `AttnsegError` if none matches.

    Args:
        root: the data root.
        files: the candidates, all below `root`.
        pattern: a relative path or glob pattern, which may match at any depth.
        field: the config field that `pattern` comes from, for error messages.

    Returns:
        The files that match, or that are below a directory that matches.
    """
    components = Path(pattern).parts
    require(
        components and ".." not in components and not Path(pattern).is_absolute(),
        f"`{field}` is {pattern!r}; expected a directory or a pattern below the data root.",
    )
    # pathlib accepts "**" only as a complete path component.
    valid_pattern = re.sub(r"(?<=[^/*])\*+|\*+(?=[^/*])", "*", pattern)
    with report_phase(f"Searching {root} for {pattern}"):
        matches = {root / pattern, *root.rglob(valid_pattern)}
    selected = [path for path in files if path in matches or not matches.isdisjoint(path.parents)]
    require(selected, f"`{field}` is {pattern!r}, which matches no usable file in {root}.")
    return selected


def is_visible(path: Path | os.DirEntry[str]) -> bool:
    """Test whether a file is visible. Hidden files include `.DS_Store` and `._a.jpg`.

    Args:
        path: a file or directory.

    Returns:
        True unless its name starts with a dot.
    """
    return not path.name.startswith(".")


def normalize_name(text: str) -> str:
    """Normalize a name for comparisons that ignore letter case and Unicode composition.

    Args:
        text: a file or class name.

    Returns:
        Its case-folded NFC form.
    """
    return unicodedata.normalize("NFC", text).casefold()


def fingerprint_files(paths: Iterable[Path], *settings: object) -> str:
    """Compute a cache key from the paths, sizes and timestamps of files, without reading them.

    Args:
        paths: the files that the cache entry depends on.
        *settings: other inputs of the entry. Their `repr` is hashed, so use built-in types.

    Returns:
        20 hexadecimal digits.
    """
    digest = hashlib.sha256(repr(settings).encode())
    for path in paths:
        try:
            file_stat = path.stat()
        except OSError:  # A broken link is reported when it is read.
            file_stat = path.lstat()
        # ctime changes even when a copy preserves mtime.
        timestamps = (file_stat.st_mtime_ns, file_stat.st_ctime_ns)
        file_key = (str(path.absolute()), file_stat.st_size, *timestamps)
        digest.update(repr(file_key).encode())
    return digest.hexdigest()[:20]


def fingerprint_samples(samples: Sequence[Sample], *settings: object) -> str:
    """Compute a cache key from the ids, files and shape mask values of `samples`.

    Args:
        samples: the samples that the cache entry depends on.
        *settings: as in `fingerprint_files`.

    Returns:
        20 hexadecimal digits.
    """
    files = dict.fromkeys(path for sample in samples for path in sample.files)
    sample_keys = [(sample.id, str(sample.image), str(sample.mask)) for sample in samples]
    mask_values = [[shape.value for shape in sample.shapes] for sample in samples]
    with report_phase(f"Checking {len(files):,} files for changes"):
        return fingerprint_files(files, sample_keys, mask_values, *settings)


def compute_short_hash(data: bytes | np.ndarray) -> str:
    """Hash file contents or pixels.

    Args:
        data: bytes, or a C-contiguous array.

    Returns:
        The first 16 hexadecimal digits of the SHA-256 digest.
    """
    return hashlib.sha256(data).hexdigest()[:16]  # type: ignore[arg-type]
