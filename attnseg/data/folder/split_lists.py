"""Finds the files that assign images to splits, and resolves their rows to images."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from attnseg.data.files import IMAGE_SUFFIXES, normalize_name
from attnseg.data.folder import documents, naming, tables
from attnseg.data.folder.pairing import ImageIndex
from attnseg.data.folder.split_tables import (
    SPLIT_HEADER,
    Row,
    find_id_column,
    read_row_groups,
)
from attnseg.data.folder.types import SPLITS, DataDirectory, FileError, format_setting

_OTHER_VOC_TASKS = ("main", "layout", "action")  # The siblings of VOC's ImageSets/Segmentation.
_MAX_PROBED_BYTES = 2**24  # A larger file is opened only if its name suggests a split.
_MAX_SPLIT_NAME_LENGTH = 39


class _Priority(IntEnum):
    """The precedence among several lists for one split. The lowest value is selected."""

    CONFIGURED = 0  # `data.splits` names the file.
    EXPLICIT = 1  # The file's name or content is a split name.
    INFERRED = 2  # The file counts as a list only if most of its rows match images.


class _SplitList(NamedTuple):
    path: Path
    split: str  # One of `SPLITS`, or an unrecognized name.
    rows: list[Row]
    priority: _Priority


class _ResolvedList(NamedTuple):
    source: _SplitList
    matches: dict[str, list[Path]]  # The images that match each name in the list.

    @property
    def images(self) -> set[Path]:
        return {image for images in self.matches.values() for image in images}


def read_split_lists(directory: DataDirectory, index: ImageIndex) -> dict[str, list[Path]]:
    """Read the split lists of a data set. VOC's detection lists apply only if there is no other.

    Args:
        directory: the data set's files, settings and diagnostics.
        index: its images.

    Returns:
        The images of each split that has a list.

    Raises:
        FileError: if two lists of equal priority give different images for one split.
    """
    paths = [path for path in directory.files if path.suffix.lower() in documents.LIST_SUFFIXES]
    segmentation_paths = [
        path for path in paths if path.parent.name.lower() not in _OTHER_VOC_TASKS
    ]
    detection_paths = [
        path for path in paths if path.parent.name.lower() == "main" and path.stem in SPLITS
    ]
    lists = _resolve_lists(segmentation_paths, directory, index)
    lists = lists or _resolve_lists(detection_paths, directory, index)
    for name in sorted(lists.keys() - set(SPLITS)):
        path = lists.pop(name)[0].source.path
        directory.diagnostics.add_error(
            path,
            f"{path} lists images under {name!r}, which is not train, val or test. Specify its "
            f"split, as in {format_setting('data.splits', f'{name}=test')}.",
        )
    # Without a training list, an unlisted image is trained on, so every held-out list must apply.
    return {
        split: _select_images(candidates, directory, merge_all="train" not in lists)
        for split, candidates in lists.items()
    }


def _resolve_lists(
    paths: Sequence[Path], directory: DataDirectory, index: ImageIndex
) -> dict[str, list[_ResolvedList]]:
    """Return each split's lists that match images, and report explicit lists that match none."""
    resolver = _RowResolver(index)
    lists: dict[str, list[_ResolvedList]] = defaultdict(list)
    unmatched_lists = []
    for split_list in _read_lists(paths, directory, index):
        is_explicit = split_list.priority != _Priority.INFERRED
        if not is_explicit and split_list.split in index.splits:
            continue
        matches = dict(resolver.resolve_rows(split_list))
        has_match = list(map(bool, matches.values()))
        if any(has_match) and (is_explicit or (has_match[0] and 2 * sum(has_match) > len(matches))):
            lists[split_list.split].append(_ResolvedList(split_list, matches))
        elif matches and is_explicit and split_list.split in SPLITS:
            unmatched_lists.append((split_list, next(iter(matches))))
    for (path, split, *_), example_name in unmatched_lists:
        # Test images are often distributed separately. That is safe if the training set is defined.
        if split in index.splits or (split == "test" and "train" in {*lists, *index.splits}):
            directory.diagnostics.add_skipped(path, f"its {split} list names none of the images")
        else:
            directory.diagnostics.add_error(
                path,
                f"{path} lists names such as {example_name!r}, but none matches an image. Correct "
                "the names.",
            )
    return lists


def _select_images(
    candidates: list[_ResolvedList], directory: DataDirectory, merge_all: bool
) -> list[Path]:
    """Return the images of the list with the highest priority, and report its invalid rows.

    With `merge_all`, the images of the other lists are added, unless `data.splits` chose a list.
    """
    diagnostics = directory.diagnostics
    selected = min(candidates, key=lambda candidate: candidate.source.priority)
    path, split, _, priority = selected.source
    images = selected.images
    extra_images = set()
    for candidate in candidates:
        other_path = candidate.source.path
        # One file may have several groups for a split, such as `testA` and `testB`.
        is_compatible = other_path == path or candidate.images == images
        if not is_compatible and candidate.source.priority == priority:
            value = f"{other_path.relative_to(directory.root)}={split}"
            raise FileError(
                path,
                f"{path} and {other_path} both list {split} images. Choose one, as in "
                f"{format_setting('data.splits', value)}.",
            )
        if is_compatible or (merge_all and priority != _Priority.CONFIGURED):
            diagnostics.used_files.add(other_path)
            extra_images |= candidate.images - images
        else:
            diagnostics.add_skipped(other_path, f"{path.name} lists the {split} split")
    for name, matches in selected.matches.items():
        if not matches and directory.settings.unpaired == "skip":
            diagnostics.add_skipped(path, "a row names no image")
        elif len(matches) != 1:
            diagnostics.add_error(
                path,
                f"{path} lists {name!r}, which matches {len(matches)} images; expected 1. Correct "
                "the row, or remove it if it is a title.",
            )
    listed_images = [matches[0] for matches in selected.matches.values() if len(matches) == 1]
    return listed_images + sorted(extra_images)


def _read_lists(
    paths: Sequence[Path], directory: DataDirectory, index: ImageIndex
) -> Iterator[_SplitList]:
    """Yield the candidate lists in the files that have not been read for another purpose."""
    diagnostics = directory.diagnostics
    splits_by_name = directory.settings.splits_by_name
    # YOLO's YAML defines both the classes and the splits, so it is read a second time.
    excluded = {
        path for path in diagnostics.used_files if path.suffix not in documents.YAML_SUFFIXES
    }
    excluded |= {item.path for item in (*diagnostics.errors, *diagnostics.skipped)}
    for path in paths:
        if path in excluded:
            continue
        names = (path.relative_to(directory.root).as_posix(), path.name, path.stem)
        keys = map(normalize_name, names)
        configured_split = next((splits_by_name[key] for key in keys if key in splits_by_name), "")
        if configured_split or not index.has_stem(path.stem):  # Skips per-image sidecar files.
            yield from _read_list_file(path, configured_split, directory, index)


def _read_list_file(
    path: Path, configured_split: str, directory: DataDirectory, index: ImageIndex
) -> Iterator[_SplitList]:
    parse_split = partial(_parse_split_name, splits_by_name=directory.settings.splits_by_name)
    words = naming.tokenize_name(path.stem)
    is_named_after_split = naming.is_split_name(path.stem) and "trainval" not in "".join(words)
    # A name such as `splits.csv` indicates a split table, unless directories define the splits.
    is_split_table = any(map(SPLIT_HEADER.fullmatch, words)) and not index.splits - {""}
    file_split = configured_split or naming.get_name_split(path.stem)
    if not file_split and path.parent != directory.root:
        file_split = parse_split(path.parent.name)
    if not file_split and naming.is_ambiguous_split_name(path.stem):
        file_split = path.stem
    if not (
        file_split
        or is_split_table
        or (path.is_file() and path.stat().st_size <= _MAX_PROBED_BYTES)
    ):
        return
    try:
        groups = read_row_groups(path, parse_split)
    except FileError as error:
        if is_named_after_split or configured_split or is_split_table:
            directory.diagnostics.add_error(path, str(error))
        return
    if is_split_table and not file_split and not any(group.name for group in groups):
        directory.diagnostics.add_error(
            path,
            f"{path} appears to define splits, in a format that attnseg cannot read. Use a table "
            "with the columns 'image' and 'split', or lists named train.txt and val.txt.",
        )
    may_be_free_text = path.suffix.lower() == ".txt" and not is_split_table
    for name, rows, is_explicit in groups:
        if configured_split:
            priority = _Priority.CONFIGURED
        elif is_named_after_split or (is_explicit and parse_split(name) and not may_be_free_text):
            priority = _Priority.EXPLICIT
        else:
            priority = _Priority.INFERRED
        if split := parse_split(name) or name or file_split:
            yield _SplitList(path, split, rows, priority)


def _parse_split_name(name: str, splits_by_name: dict[str, str]) -> str:
    """Return the split of `name` if it is in `data.splits` or is a split name, or else ""."""
    if configured_split := splits_by_name.get(normalize_name(name)):
        return configured_split
    is_split = len(name) <= _MAX_SPLIT_NAME_LENGTH and naming.is_split_name(name)
    return naming.get_name_split(name) if is_split else ""


class _RowResolver:
    """Finds the images that the rows of a split list refer to."""

    def __init__(self, index: ImageIndex) -> None:
        self._index = index

    def resolve_rows(self, split_list: _SplitList) -> Iterator[tuple[str, list[Path]]]:
        """Yield each name with its matching images, skipping a header and any title above it."""
        rows = split_list.rows
        id_column = 0
        for row_index, row in enumerate(rows[: tables.MAX_HEADER_ROWS]):
            column = find_id_column(row)
            if row[:1] != [""] and self._resolve_row(row, 0, split_list):
                break
            if column is not None or (len(row) == 1 and _is_title(row[0])):
                id_column = column or 0
                rows = split_list.rows[row_index + 1 :]
        if rows is split_list.rows and self._is_flat_list(rows, split_list):
            rows = [[cell] for row in rows for cell in row if cell]
        for row in rows:
            yield from self._resolve_row(row, id_column, split_list) or [(", ".join(row), [])]

    def _is_flat_list(self, rows: list[Row], split_list: _SplitList) -> bool:
        """Test whether every cell is an image name, so that `rows` are not a table."""
        cells = [cell for row in rows for cell in row]
        if len(rows) == 1 and len(cells) > 2:
            return True
        is_numbered = all(map(str.isdigit, cells)) and len(set(cells)) == len(cells)
        return is_numbered and all(self._find_images(cell, split_list) for cell in cells)

    def _resolve_row(
        self, row: Row, id_column: int, split_list: _SplitList
    ) -> list[tuple[str, list[Path]]]:
        """Match a row as one name, as cells, as space-separated words, or as a directory."""
        for cells in ([",".join(row)], row, row[0].split() if len(row) == 1 else []):
            # An integer may be a row number or a class, so it is a name only in the id column.
            names = [cell for cell in cells if cell and not cell.isdigit()]
            names += [cell for cell in cells[id_column : id_column + 1] if cell.isdigit()]
            matches = [
                (name, images) for name in names if (images := self._find_images(name, split_list))
            ]
            if matches:
                # A later cell with another directory or suffix is the path of the image's mask.
                first_name = matches[0][0]
                first_path = PureWindowsPath(first_name)
                return [
                    (name, images)
                    for name, images in matches
                    if (path := PureWindowsPath(name)).parent == first_path.parent
                    and path.suffix == first_path.suffix
                    and name.isdigit() == first_name.isdigit()
                ]
        directory_images = self._find_directory_images(row[0]) if len(row) == 1 else []
        return [(str(image), [image]) for image in directory_images]

    def _find_images(self, name: str, split_list: _SplitList) -> list[Path]:
        if matches := self._index.find_images(name, split_list.path, split_list.split):
            return matches
        path = PureWindowsPath(name)
        stem = path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name
        return self._images_by_loose_key.get(_make_loose_key(stem), [])

    def _find_directory_images(self, path: str) -> Sequence[Path]:
        """Return the images below the longest matching, non-generic suffix of `path`."""
        names = [normalize_name(name) for name in PureWindowsPath(path).parts if name != ".."][-4:]
        for start in range(len(names)):
            suffix = names[start:]
            if start and not (
                naming.get_subset_words(suffix) or any(map(naming.get_name_split, suffix))
            ):
                break
            if images := self._images_by_directory.get(tuple(suffix)):
                return images
        return []

    @cached_property
    def _images_by_loose_key(self) -> dict[tuple[str, ...], list[Path]]:
        images = defaultdict(list)
        for image in self._index.images:
            images[_make_loose_key(image.stem)].append(image)
        images.pop((), None)
        return images

    @cached_property
    def _images_by_directory(self) -> dict[tuple[str, ...], list[Path]]:
        """The images by each contiguous subsequence of their five innermost directory names."""
        images = defaultdict(list)
        for image in self._index.images:
            names = tuple(map(normalize_name, image.parts[-6:-1]))
            for key in {names[start:end] for end in range(len(names) + 1) for start in range(end)}:
                images[key].append(image)
        return images


def _make_loose_key(stem: str) -> tuple[str, ...]:
    """Remove role words and leading zeros, so that `6`, `006_image` and `006_mask` are equal."""
    words = naming.make_pairing_keys(stem).without_role_words
    return tuple(word.lstrip("0") if word.isdigit() else word for word in words)


def _is_title(text: str) -> bool:
    has_split_word = bool(naming.get_name_split(text))
    return text.startswith("#") or (has_split_word and not re.search(r"[\d/]|\.\w", text))
