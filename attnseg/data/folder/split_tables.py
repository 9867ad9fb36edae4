"""Parses text lists, tables, JSON and YAML into rows of image names, grouped by split."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from attnseg.data.folder import documents, naming, tables

SPLIT_HEADER = re.compile(r"(data)?(split|subset|partition)s?(name)?")
# A column with one of these headers defines splits only if one of its cells is a split name.
_POSSIBLE_SPLIT_HEADER = re.compile(r"(data)?set|usage|phase|stage|fold|group|mode")
_ID_HEADER = re.compile(
    r"(image|img|file|case|sample)s?(id|name|file|filename|path)?s?|id|name|path"
)
_BOOLEANS = {
    "1": True,
    "true": True,
    "yes": True,
    "0": False,
    "false": False,
    "no": False,
    "": False,
}
_MAX_DISTINCT_SPLIT_VALUES = 20

Row = list[str]
SplitParser = Callable[[str], str]  # Returns the split that a name denotes, or "".


class RowGroup(NamedTuple):
    """The rows of one file that belong to one split.

    Attributes:
        name: the split's name as it occurs in the file, or "" if the file does not group its rows.
        rows: the cells of each row.
        is_explicit: whether the file lists image names under `name`. False if it refers to
            directories or other files instead, as YOLO's YAML does.
    """

    name: str
    rows: list[Row]
    is_explicit: bool = True


def read_row_groups(path: Path, parse_split: SplitParser) -> list[RowGroup]:
    """Read a file that may assign images to splits.

    Args:
        path: a file with one of `documents.LIST_SUFFIXES`.
        parse_split: returns the split that a header, key or cell denotes, or "".

    Returns:
        One group for each split in the file, or a single unnamed group with all of its rows.

    Raises:
        FileError: if the file cannot be parsed.
    """
    if path.suffix.lower() in documents.TEXT_SUFFIXES:
        rows = _read_text_rows(path)
    else:
        content = documents.read_structured(path)
        if isinstance(content, dict) and content.get("generator") == "attnseg":
            return []  # A scores file also lists images, but defines no split.
        for key in ("splits", "split", "images"):
            if isinstance(content, dict) and isinstance(content.get(key), dict | list):
                content = content[key]
        if isinstance(content, list) and len(content) == 1 and isinstance(content[0], dict):
            content = content[0] if any(map(parse_split, content[0])) else content
        if isinstance(content, dict) and any(map(parse_split, content)):
            return _read_split_mapping(content, path, parse_split)
        rows = _convert_to_rows(content)
    groups = _group_rows(rows, parse_split)
    row_groups = [RowGroup(name, group_rows) for name, group_rows in groups.items() if group_rows]
    return row_groups or [RowGroup("", rows, is_explicit=False)]


def find_id_column(row: Row) -> int | None:
    """Find the column of image names in a header.

    Args:
        row: the cells of a row that may be a header.

    Returns:
        The column index, or None if `row` is not a header.
    """
    for column, cell in enumerate(row):
        if _ID_HEADER.fullmatch(naming.join_words(cell)):
            return column
    has_pandas_index = len(row) == 2 and not row[0]  # pandas leaves its index column unnamed.
    return 1 if has_pandas_index else None


def _read_text_rows(path: Path) -> list[Row]:
    lines = [line for line in documents.read_text_lines(path) if not line.startswith("# ")]
    lines = tables.remove_blank_rows(lines)
    delimiter = max(
        tables.DELIMITERS, key=lambda character: sum(character in line for line in lines)
    )
    return [tables.split_row(line, delimiter) for line in lines]


def _read_split_mapping(
    content: dict[str, Any], path: Path, parse_split: SplitParser
) -> list[RowGroup]:
    """Read `{split: entries}`, where an entry is an image, a directory or a text file of images."""
    groups = []
    for key, value in content.items():
        # A numeric value is an image count or a fraction.
        is_path = isinstance(value, str) and not re.fullmatch(r"[\d.]+", value)
        is_split_value = (is_path or isinstance(value, dict)) and parse_split(key)
        if not (is_split_value or isinstance(value, list)):
            continue
        rows = []
        for row in _convert_to_rows([value] if is_path else value):
            list_path = path.parent / row[0]
            is_list_file = row[0].endswith(".txt") and os.path.isfile(list_path)  # noqa: PTH113
            rows += _read_text_rows(list_path) if is_list_file else [row]
        has_image_names = isinstance(value, list) and bool(rows) and "/" not in rows[0][0]
        groups.append(RowGroup(key, rows, has_image_names))
    return groups


def _convert_to_rows(content: Any) -> list[Row]:
    """Convert a list of names, lists or objects, or a mapping keyed by names, to a table."""

    def format_cells(items: Iterable[Any]) -> Row:
        return [str(item) if isinstance(item, str | int | float) else "" for item in items]

    if isinstance(content, dict):
        return [
            format_cells([key, *(item.values() if isinstance(item, dict) else [item])])
            for key, item in content.items()
        ]
    if not isinstance(content, list) or not content:
        return []
    if all(isinstance(item, dict) for item in content):
        header = list(content[0])[: tables.MAX_COLUMNS]
        rows = [header, *(format_cells(map(item.get, header)) for item in content)]
    else:
        rows = [format_cells(item if isinstance(item, list) else [item]) for item in content]
    return [row for row in rows if any(row)]


def _group_rows(rows: list[Row], parse_split: SplitParser) -> dict[str, list[Row]]:
    """Group by section headings, one column per split, boolean columns, or a split column."""
    if rows and all(len(row) == 1 for row in rows) and parse_split(rows[-1][0].rpartition(" ")[2]):
        rows = [row[0].rsplit(None, 1) or row for row in rows]  # Lines such as "001 train".
    column_count = max(len(rows[-1]) if rows else 0, 2)
    header_index = next(
        (
            index
            for index, row in enumerate(rows[: tables.MAX_HEADER_ROWS])
            if len(row) >= column_count
        ),
        None,
    )
    if header_index is None:
        return _group_by_headings(rows, parse_split)
    header, *body = (row[: tables.MAX_COLUMNS] for row in rows[header_index:])
    body = [row + [""] * (len(header) - len(row)) for row in body]
    if all(map(parse_split, header)):
        return {
            name: [[row[column]] for row in body if row[column]]
            for column, name in enumerate(header)
        }
    return _group_by_split_columns(header, body, parse_split)


def _group_by_headings(rows: list[Row], parse_split: SplitParser) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = defaultdict(list)
    heading = ""
    for row in rows:
        if len(row) == 1 and not re.search(r"\d", row[0]) and parse_split(row[0]):
            heading = row[0]
        elif heading:
            groups[heading].append(row)
    return groups if len(groups) > 1 else {}


def _group_by_split_columns(
    header: Row, body: list[Row], parse_split: SplitParser
) -> dict[str, list[Row]]:
    """Group by the columns that give each row's split, and remove those columns."""
    row_splits, split_columns = _read_boolean_columns(header, body) or _read_split_column(
        header, body, parse_split
    )
    if not row_splits:
        return {}
    is_headerless = len(row_splits) > len(body)
    header, *body = (
        [cell for column, cell in enumerate(row) if column not in split_columns]
        for row in [header, *body]
    )
    has_id_column = not is_headerless and find_id_column(header) is not None
    if not (has_id_column or is_headerless) and all(cell.isdigit() for row in body for cell in row):
        return {}  # The table has the image count of each split.
    groups: dict[str, list[Row]] = defaultdict(lambda: [header] if has_id_column else [])
    for split, row in zip(row_splits, [header, *body] if is_headerless else body, strict=True):
        groups[split].append(row)
    groups.pop("", None)
    return groups


def _read_boolean_columns(header: Row, body: list[Row]) -> tuple[list[str], list[int]] | None:
    """Return each row's split and the indices of columns such as `is_valid`, if any exist."""
    column_splits = {
        column: naming.get_name_split(title)
        for column, title in enumerate(header)
        if naming.is_split_name(re.sub(r"(?i)^is[_ -]?", "", title))
        and all(row[column].lower() in _BOOLEANS for row in body)
    }
    if not column_splits:
        return None
    if "train" not in column_splits.values():
        default_split = "train"
    else:
        default_split = "val" if set(column_splits.values()) == {"train"} else ""

    def get_row_split(row: Row) -> str:
        splits = {
            split for column, split in column_splits.items() if _BOOLEANS[row[column].lower()]
        }
        return next((split for split in ("test", "val", "train") if split in splits), default_split)

    return list(map(get_row_split, body)), list(column_splits)


def _read_split_column(
    header: Row, body: list[Row], parse_split: SplitParser
) -> tuple[list[str], list[int]]:
    """Return the split column's cells and index. A split name in `header` counts as a cell."""
    for column, title in enumerate(header):
        cells = [row[column] for row in body]
        values = set(cells) - {""}
        key = naming.join_words(title)
        # A value with a digit, such as test_01, is an image name.
        splits = {parse_split(value) for value in values if not re.search(r"\d", value)} - {""}
        is_plausible = (
            len(splits) > 1
            or _POSSIBLE_SPLIT_HEADER.fullmatch(key)
            or all(map(parse_split, values))
        )
        if SPLIT_HEADER.fullmatch(key) or (
            splits and is_plausible and len(values) <= _MAX_DISTINCT_SPLIT_VALUES
        ):
            return [title, *cells] if parse_split(title) else cells, [column]
    return [], []
