"""Locates the files of a built-in dataset, and pairs its images and masks by exact id.

The layout is known, so a missing file is an error. `attnseg.data.folder.pairing` handles unknown
layouts with approximate name matching, which could hide an incomplete copy of a benchmark.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from attnseg.data.downloads import extract_archive
from attnseg.data.files import is_visible, read_lines
from attnseg.data.types import Sample
from attnseg.errors import AttnsegError, require
from attnseg.progress import report_phase

_MAX_REPORTED_ERRORS = 5


def find_directory(root: Path, patterns: Sequence[str], archive_pattern: str) -> Path | None:
    """Find a directory in `root` or, failing that, in its archives, which are extracted.

    Args:
        root: a directory, or an archive.
        patterns: glob patterns relative to `root` or to an archive's top level, in priority order.
        archive_pattern: a glob pattern for the archives in `root`.

    Returns:
        The first matching directory, or None.
    """
    if root.is_file():
        return _match_directory(extract_archive(root), patterns)
    if directory := _match_directory(root, patterns):
        return directory
    for archive in filter(is_visible, sorted(root.glob(archive_pattern))):
        if directory := _match_directory(extract_archive(archive), patterns):
            return directory
    return None


def require_directory(root: Path, patterns: Sequence[str], archive_pattern: str) -> Path:
    """Find a directory as `find_directory` does, and raise `AttnsegError` if there is none.

    Args:
        root: a directory, or an archive.
        patterns: glob patterns for the directory, in priority order.
        archive_pattern: a glob pattern for the archives in `root`.

    Returns:
        The first matching directory.
    """
    directory = find_directory(root, patterns, archive_pattern)
    if directory is None:
        raise AttnsegError(
            f"{root} has no directory {' or '.join(patterns)}, and no archive {archive_pattern} "
            "that contains one. Set the data root to the dataset's directory."
        )
    return directory


def read_ids(path: Path) -> list[str]:
    """Read a split list.

    Args:
        path: a text file of whitespace-separated image ids.

    Returns:
        The ids in file order, without duplicates.
    """
    require(path.is_file(), f"The split list {path} is missing. Extract the dataset again.")
    return list(dict.fromkeys(image_id for line in read_lines(path) for image_id in line.split()))


def index_files(directory: Path, suffixes: Sequence[str]) -> dict[str, Path]:
    """Index the non-hidden files in `directory` and in its direct subdirectories.

    Args:
        directory: the directory to list.
        suffixes: the accepted ends of file names, such as "_leftImg8bit.png", in any letter case.

    Returns:
        The paths by id, which is the file name without the suffix.
    """
    require(directory.is_dir(), f"The directory {directory} is missing. Extract the dataset again.")
    with report_phase(f"Listing {directory}"):
        paths = sorted([*directory.glob("*"), *directory.glob("*/*")])
    files: dict[str, Path] = {}
    for path in paths:
        name = unicodedata.normalize("NFC", path.name)
        suffix = next((suffix for suffix in suffixes if name.lower().endswith(suffix.lower())), "")
        if suffix and is_visible(path) and is_visible(path.parent):
            first_path = files.setdefault(name[: -len(suffix)], path)
            require(
                first_path == path,
                f"{first_path} and {path} have the same name. Remove one of them.",
            )
    return files


def pair_by_id(
    images: dict[str, Path], masks: dict[str, Path], ids: Iterable[str] | None = None
) -> list[Sample]:
    """Pair images with masks, and raise `AttnsegError` if an id lacks either.

    Args:
        images: the image paths by id.
        masks: the mask paths by id.
        ids: the ids to select, in any letter case. The default is every image and every mask.

    Returns:
        The samples, sorted by id.
    """
    file_ids = images.keys() | masks.keys()
    # An exact match takes precedence over a case-insensitive one.
    lookup = {name.casefold(): name for name in file_ids} | {name: name for name in file_ids}
    listed_ids = file_ids if ids is None else ids
    ids = sorted({lookup.get(name) or lookup.get(name.casefold(), name) for name in listed_ids})
    errors = []
    for sample_id in ids:
        if sample_id not in images and sample_id not in masks:
            errors.append(f"{sample_id!r} is listed, but has no image and no mask")
        elif sample_id not in images:
            errors.append(f"{masks[sample_id]} has no image")
        elif sample_id not in masks:
            errors.append(f"{images[sample_id]} has no mask")
    if len(errors) > _MAX_REPORTED_ERRORS:
        errors[_MAX_REPORTED_ERRORS:] = [f"and {len(errors) - _MAX_REPORTED_ERRORS} more"]
    require(not errors, f"{'; '.join(errors)}. Restore the missing files.")
    return [Sample(sample_id, images[sample_id], masks[sample_id]) for sample_id in ids]


def _match_directory(root: Path, patterns: Sequence[str]) -> Path | None:
    for pattern in patterns:
        matches = [
            path for path in root.glob(pattern) if path.is_dir() and "__MACOSX" not in path.parts
        ]
        require(
            len(matches) < 2,
            f"{root} has {len(matches)} directories that match {pattern}. Set the data root to a "
            "directory that contains only one.",
        )
        if matches:
            return matches[0]
    return None
