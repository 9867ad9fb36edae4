"""Finds and reads the class list of a data set, or of the `data.classes` setting."""

import os
import re
from pathlib import Path

from attnseg.data.files import normalize_name
from attnseg.data.folder import documents, naming
from attnseg.data.folder.class_parsers import (
    parse_class_lines,
    parse_class_structure,
    parse_class_text,
)
from attnseg.data.folder.types import ClassEntry, ClassList, DataDirectory, FileError
from attnseg.errors import AttnsegError, require
from attnseg.filesystem import expand_path

# The class list names of known tools and data sets, in order of precedence.
_KNOWN_FILE_NAMES = (
    *("class_names.txt", "labelmap.txt", "objectinfo150.txt", "objectinfo150.csv", "_classes.csv"),
    *("classes.txt", "classes.csv", "class_dict.csv", "label_colors.txt", "labels.txt"),
    *("label_names.txt", "label_class_dict.csv", "class_dict_seg.csv", "id2label.json"),
)
# A file with one of these stems is a class list only if it parses as one.
_POSSIBLE_STEM = re.compile(
    r"classes|categories|legend|colou?rmap|palette|obj|label2id|id2label|labels"
    r"|(class|label|category)(es|s)?(map(ping)?|names?|list|dict|colou?rs?|ids?|table|index|info)"
)


def find_class_list(directory: DataDirectory) -> ClassList:
    """Read the classes from `data.classes`, or else from a class list file in the data set.

    Args:
        directory: the data set's files, settings and diagnostics.

    Returns:
        The class list, which has no entries if there is none.

    Raises:
        AttnsegError: if the list is invalid, or if several lists contradict each other.
    """
    diagnostics = directory.diagnostics
    if setting := directory.settings.classes:
        class_list = read_class_setting(setting, directory.root)
        if class_list.path:
            diagnostics.used_files.add(class_list.path)
        return class_list
    paths_by_name: dict[str, list[Path]] = {}
    for path in directory.files:
        if path.suffix.lower() in documents.LIST_SUFFIXES and path not in diagnostics.used_files:
            paths_by_name.setdefault(normalize_name(path.name), []).append(path)
    for name in _KNOWN_FILE_NAMES:
        if name in paths_by_name:
            lists = {path: _read_class_file(path) for path in paths_by_name[name]}
            return _merge_class_lists(lists, directory)
    for name, paths in paths_by_name.items():
        if _POSSIBLE_STEM.fullmatch(naming.join_words(Path(name).stem)):
            try:
                lists = {path: _read_class_file(path) for path in paths}
            except FileError as error:  # For example, labels.csv is often a table of images.
                diagnostics.notes.append(f"Not read as a class list: {error}")
            else:
                return _merge_class_lists(lists, directory)
    return ClassList([])


def read_class_setting(setting: str, root: Path) -> ClassList:
    """Parse the value of `data.classes`.

    Args:
        setting: the path of a class list file, or a list's lines joined by commas.
        root: a directory in which to look for the file, after the working directory.

    Returns:
        The class list.
    """
    for path in (expand_path(setting), root / setting):
        if os.path.isfile(path):  # noqa: PTH113 (pathlib raises an error for a long name)
            return ClassList(_read_class_file(path), path)
    require(
        "," in setting,
        f"`data.classes` is {setting!r}; expected an existing file, or comma-separated names.",
    )
    lines = [line.strip() for line in setting.split(",") if line.strip()]
    return ClassList(parse_class_lines(lines, "`data.classes`"))


def read_class_names(setting: str) -> list[str]:
    """Read the names of a model's output channels.

    Args:
        setting: as in `read_class_setting`, or "". The class ids must be consecutive.

    Returns:
        The names in the order of their ids, or an empty list if `setting` is "".
    """
    class_list = read_class_setting(setting, Path()) if setting else ClassList([])
    names = class_list.names_by_id
    require(
        not names or max(names) - min(names) + 1 == len(names) == len(class_list.entries),
        f"The ids in {setting} have gaps or duplicates. Number the classes 0, 1, 2 and so on.",
    )
    return [names[class_id] for class_id in sorted(names)]


def _read_class_file(path: Path) -> list[ClassEntry]:
    try:
        if path.suffix.lower() in documents.STRUCTURED_SUFFIXES:
            return parse_class_structure(documents.read_structured(path), str(path))
        entries = parse_class_text(documents.read_text_lines(path), str(path))
    except AttnsegError as error:
        raise FileError(path, str(error)) from None
    # ADE20K's list omits the value 0, which is its ignore index.
    if normalize_name(path.stem) == "objectinfo150" and all(entry.value for entry in entries):
        return [ClassEntry("void", 0), *entries]
    return entries


def _merge_class_lists(lists: dict[Path, list[ClassEntry]], directory: DataDirectory) -> ClassList:
    """Return the longest of several lists, such as one per split. It must contain the others."""
    longest_path = max(lists, key=lambda path: len(lists[path]))

    def get_definitions(path: Path) -> set[object]:
        return {
            (normalize_name(name), colour or (index if value is None else value))
            for index, (name, value, colour) in enumerate(lists[path])
        }

    for path in lists:
        if not get_definitions(path) <= get_definitions(longest_path):
            raise FileError(
                path,
                f"{path} and {longest_path} give different classes. Export all images together "
                "or, if one list is correct for every mask, select it with `data.classes=FILE`.",
            )
    directory.diagnostics.used_files.update(lists)
    return ClassList(lists[longest_path], longest_path)
