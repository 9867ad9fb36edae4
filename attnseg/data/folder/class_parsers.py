"""Parses class lists: tables with a header, lines without one, JSON and YAML.

Every parser raises `AttnsegError` for an invalid or ambiguous list.
"""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from attnseg.data.files import IMAGE_SUFFIXES, normalize_name
from attnseg.data.folder import naming, tables
from attnseg.data.folder.types import MAX_CLASSES, ClassEntry
from attnseg.errors import require
from attnseg.labels import Colour

BACKGROUND_NAMES = ("background", "_background_", "__background__", "bg")
_MAX_LINE_LENGTH = 500

# Regular expressions for lines without a header.
_DELIMITER = r"(?>\s*[,;:|\t]\s*| += +|=)"
_SEPARATOR = rf"(?>{_DELIMITER}| +)"  # A delimiter, or only spaces.
_VALUE = r"(?P<value>-?\d{1,9})"
_NAME = r"(?P<name>.*\S)"
_RGB = rf"[(\[]?\d{{1,3}}{_SEPARATOR}\d{{1,3}}{_SEPARATOR}\d{{1,3}}[)\]]?"
_COLOUR = rf"(?P<colour>#[0-9a-fA-F]{{6}}|{_RGB})"
_CVAT_LINE = rf"{_NAME}:{_COLOUR}?:[^:]*:[^:]*"
_LINE_PATTERNS = (
    _CVAT_LINE,  # car:128,0,0::
    rf"{_VALUE}{_SEPARATOR}{_COLOUR}{_SEPARATOR}{_NAME}",  # 1 128 0 0 car
    rf"{_VALUE}{_SEPARATOR}{_NAME}{_SEPARATOR}{_COLOUR}",  # 1,car,#800000
    rf"{_NAME}{_DELIMITER}{_VALUE}{_DELIMITER}{_COLOUR}",  # car,1,#800000
    rf"{_COLOUR}{_SEPARATOR}{_NAME}",  # 128 0 0 car
    rf"{_NAME}{_SEPARATOR}{_COLOUR}",  # car,128,0,0
    rf"{_VALUE}(?:[.)]| +-) +{_NAME}",  # 1. car
    rf"{_NAME} +[(\[]{_VALUE}[)\]]",  # car (1)
    rf"{_VALUE}{_SEPARATOR}{_NAME}",  # 1=car
    rf"{_NAME}{_SEPARATOR}{_VALUE}",  # car 1
)

# Regular expressions for column headers after `naming.join_words`, in order of precedence.
_CLASS_WORD = r"(class|label|category|object|obj)"
_NAME_HEADERS = (
    rf"{_CLASS_WORD}?(names?|title)",
    rf"{_CLASS_WORD}(es|s)?|categories",
    r"description|meaning",
)
_VALUE_HEADERS = (
    rf"(pixel|mask|gr[ae]y|raster|{_CLASS_WORD})?(values?|level|code)"
    r"|pixel|gr[ae]y(scale)?|intensity",
    rf"({_CLASS_WORD}|train)?(ids?|index|idx|number|num|no|nr)|{_CLASS_WORD}",
)
_COUNT_HEADER = r"count|image|pixels|freq|total|instance|sample|weight|area|^n$"
_COLOUR_HEADER = r"(hex|rgb)?(colou?rs?|rgb|hex)(rgb|hex|code|values?)?"
_CHANNEL_HEADERS = (r"(colou?r)?r(ed)?", r"(colou?r)?g(reen)?", r"(colou?r)?b(lue)?")
_ANY_HEADER = re.compile(
    "|".join([*_NAME_HEADERS, *_VALUE_HEADERS, _COLOUR_HEADER, *_CHANNEL_HEADERS])
)
_HEADER_HINT = (
    "Name the columns 'name' and 'id', and 'colour' or 'r', 'g' and 'b' for colour masks."
)

# The JSON and YAML keys under which a class list may be nested.
_CONTAINER_KEYS = ("id2label", "label2id", "names", "classes", "labels", "categories")


def parse_class_structure(content: Any, source: str) -> list[ClassEntry]:
    """Parse a class list from JSON or YAML.

    Args:
        content: a list of names or of objects, or a mapping between names and ids or colours. It
            may be nested under a key such as "id2label" or "names".
        source: the origin of `content`, for error messages.

    Returns:
        The classes, in the list's order or, for a mapping, in the order of their ids.
    """
    if isinstance(content, dict):
        containers = [content.get(key) for key in _CONTAINER_KEYS]
        content = next((item for item in containers if isinstance(item, dict | list)), content)
    require(
        isinstance(content, dict | list) and 0 < len(content) <= MAX_CLASSES,
        f'{source} must have 1 to {MAX_CLASSES:,} classes, as in {{"0": "sky"}}. Correct it.',
    )
    if isinstance(content, dict):
        rows = [[_format_cell(key), _format_cell(item)] for key, item in content.items()]
        has_id_keys = all(map(_is_integer, content))
        has_colour_keys = all(re.fullmatch(_COLOUR, row[0]) for row in rows)
        rows = [row[::-1] for row in rows] if has_id_keys or has_colour_keys else rows
        has_colours = all(re.fullmatch(_COLOUR, row[1]) for row in rows)
        entries = _parse_table(["name", "colour" if has_colours else "id"], rows, source)
        return sorted(entries, key=lambda entry: entry.value or 0)
    if all(isinstance(item, dict) for item in content):
        header = list(content[0])[: tables.MAX_COLUMNS]
        rows = [[_format_cell(item.get(key)) for key in header] for item in content]
        return _parse_table(header, rows, source)
    return _parse_table(["name"], [[_format_cell(item)] for item in content], source)


def parse_class_text(lines: list[str], source: str) -> list[ClassEntry]:
    """Parse a class list from a text file, with or without a header.

    Args:
        lines: the file's non-blank lines.
        source: the file's path, for error messages.

    Returns:
        The classes, in the file's order.
    """
    lines = tables.remove_blank_rows(lines)
    require(
        len(lines) <= 2 * MAX_CLASSES, f"{source} exceeds the limit of {MAX_CLASSES:,} classes."
    )
    is_cvat = lines and re.fullmatch(_CVAT_LINE, lines[-1][:_MAX_LINE_LENGTH])
    if not is_cvat and (table := tables.find_table(lines, _is_header_row)):
        return _parse_table(*table, source)
    # A line that starts with `#` is a comment, unless it starts with a hex colour.
    lines = [line for line in lines if not re.match(r"#(?![0-9a-fA-F]{6}\b)", line)]
    if len(lines) == 1:
        lines = [name.strip() for name in re.split(r"[,;\t]", lines[0]) if name.strip()]
        is_header = all(_ANY_HEADER.fullmatch(naming.join_words(name)) for name in lines)
        require(not is_header, f"{source} has only a header. Add a row for each class.")
    unquoted_lines = [re.sub(r'""?', lambda quotes: quotes[0][1:], line) for line in lines]
    return parse_class_lines([line.strip(",;\t ") for line in unquoted_lines], source)


def parse_class_lines(lines: list[str], source: str) -> list[ClassEntry]:
    """Parse a class list without a header.

    Args:
        lines: one class per line, all in one format, such as "car", "1=car" or "car 128 0 0". A
            title may precede them.
        source: the origin of `lines`, for error messages.

    Returns:
        The classes, in the order of `lines`.
    """
    require(lines, f"{source} has no classes. List one on each line.")
    require(
        max(map(len, lines)) <= _MAX_LINE_LENGTH,
        f"{source} has a line that exceeds the limit of {_MAX_LINE_LENGTH} characters.",
    )
    candidates = ([re.fullmatch(pattern, line) for line in lines] for pattern in _LINE_PATTERNS)
    matches = max(candidates, key=lambda matches: sum(map(bool, matches)))
    if _are_numbers_part_of_names(lines, [match for match in matches if match]):
        return _parse_names(lines, source)
    entries = []
    for line, match in zip(lines, matches, strict=True):
        context = f"{source} has the line {line!r}"
        if match:
            cells = match.groupdict()
            name = cells["name"].rstrip(",;:=| \t")
            entries.append(_make_entry(name, cells.get("value"), cells.get("colour"), context))
        else:
            is_title = not entries and not re.search(rf"^\d+{_DELIMITER}|{_DELIMITER}\d+$", line)
            require(is_title, f"{context}, whose format differs from the other lines. Correct it.")
    _require_single_column([entry.name for entry in entries], source)
    _reject_duplicate_names(entries, source)
    return entries


def _format_cell(item: Any) -> str:
    """Format a scalar or an RGB triple. Anything else gives "", which fails validation later."""
    if isinstance(item, list) and len(item) == 3 and all(map(_is_integer, item)):
        return " ".join(map(str, item))
    return str(item).strip() if isinstance(item, str | int | float) else ""


def _is_integer(cell: Any) -> bool:
    return isinstance(cell, str | int) and bool(re.fullmatch(r"-?[0-9]{1,9}(\.0)?", str(cell)))


def _is_header_row(cells: list[str]) -> bool:
    has_known_header = any(_ANY_HEADER.fullmatch(naming.join_words(cell)) for cell in cells)
    has_data = any(_is_integer(cell) or re.fullmatch(_COLOUR, cell) for cell in cells)
    return len(cells) > 1 and has_known_header and not has_data


def _parse_table(header: list[str], rows: list[list[str]], source: str) -> list[ClassEntry]:
    """Identify the name, id and colour columns by their headers and content, and read them."""
    keys = [naming.join_words(cell) for cell in header]
    require(rows, f"{source} has no classes. List one on each line.")
    rows = [_align_row(row, keys, source) for row in rows]
    columns = dict(enumerate(zip(*rows, strict=True)))
    numeric_columns = [
        index for index, cells in columns.items() if 2 * sum(map(_is_integer, cells)) > len(rows)
    ]
    colour_columns = _find_colour_columns(keys, numeric_columns)
    text_columns = [index for index in columns if index not in [*numeric_columns, *colour_columns]]
    name_columns = (
        _match_columns(keys, columns, _NAME_HEADERS[:1])
        or _match_columns(keys, text_columns, _NAME_HEADERS)
        or (text_columns if len(text_columns) == 1 else [])
    )
    require(name_columns, f"{source} has no column of names among {header}. {_HEADER_HINT}")
    numeric_columns = [
        index for index in numeric_columns if index not in [name_columns[0], *colour_columns]
    ]
    value_columns = _match_columns(keys, numeric_columns, _VALUE_HEADERS)
    value_columns = value_columns or [index for index in text_columns if keys[index] == "id"]
    if not value_columns and not colour_columns:
        # A single numeric column with an unknown header is the id column if it contains 0 or 1.
        has_id_column = (
            len(numeric_columns) == 1
            and not re.search(_COUNT_HEADER, keys[numeric_columns[0]])
            and {"0", "1"} & set(columns[numeric_columns[0]])
        )
        require(
            not numeric_columns or has_id_column,
            f"{source} has no ids among {header}. {_HEADER_HINT}",
        )
        require(
            not any(re.fullmatch(_COLOUR, columns[index][0]) for index in text_columns),
            f"{source} has colours under an unknown header among {header}. {_HEADER_HINT}",
        )
        value_columns = numeric_columns
    require(
        len({columns[index] for index in value_columns}) < 2,
        f"{source} has several columns of ids: {[header[index] for index in value_columns]}. "
        "Rename the column that has the mask values to 'value'.",
    )
    entries = [
        _make_entry(
            row[name_columns[0]],
            row[value_columns[0]] if value_columns else None,
            " ".join(row[index] for index in colour_columns).strip(),
            f"{source} has the row {row}",
        )
        for row in rows
    ]
    _reject_duplicate_names(entries, source)
    return entries


def _match_columns(
    keys: list[str], indices: Collection[int], patterns: tuple[str, ...]
) -> list[int]:
    """Return the `indices` whose header matches a pattern, for the first pattern with a match."""
    for pattern in patterns:
        if matches := [index for index in indices if re.fullmatch(pattern, keys[index])]:
            return matches
    return []


def _find_colour_columns(keys: list[str], numeric_columns: list[int]) -> list[int]:
    """Return the red, green and blue columns, or one colour column, or none."""
    channels = [_match_columns(keys, numeric_columns, (pattern,)) for pattern in _CHANNEL_HEADERS]
    if all(channels):
        return [indices[0] for indices in channels]
    return _match_columns(keys, range(len(keys)), (_COLOUR_HEADER,))[:1]


def _align_row(row: list[str], keys: list[str], source: str) -> list[str]:
    """Pad a short row. In a long row, rejoin a colour or last cell that had unquoted commas."""
    extra_count = len(row) - len(keys)
    if extra_count <= 0:
        return row + [""] * -extra_count
    colour_columns = _find_colour_columns(keys, []) if extra_count == 2 else []
    index = colour_columns[0] if colour_columns else len(keys) - 1
    cells = row[index : index + extra_count + 1]
    require(
        colour_columns or not any(map(_is_integer, cells)),
        f"{source} has the row {row}, with more cells than its header. Correct it.",
    )
    return [*row[:index], ", ".join(cells), *row[index + extra_count + 1 :]]


def _are_numbers_part_of_names(lines: list[str], matches: list[re.Match[str]]) -> bool:
    """Test whether any numbers in `matches` belong to the names, as in "grade 2" or "2 euro"."""
    if not matches:
        return True
    delimited_count = sum(bool(re.search(_DELIMITER, match[0])) for match in matches)
    if 2 * delimited_count > len(matches) or matches[0].groupdict().get("colour"):
        return False
    if 2 * len(matches) <= len(lines) and len(lines) > 2:
        return True
    has_duplicates = len({match["name"] for match in matches}) < len(matches)
    if re.match(r"\d", matches[0][0]):
        starts_with_background = normalize_name(lines[0]) in BACKGROUND_NAMES
        return len(lines) > len(matches) and (starts_with_background or has_duplicates)
    return has_duplicates or "0" not in {match["value"] for match in matches}


def _parse_names(lines: list[str], source: str) -> list[ClassEntry]:
    has_title = re.fullmatch("|".join(_NAME_HEADERS[:2]), naming.join_words(lines[0]))
    names = lines[1:] if has_title else lines
    _require_single_column(names, source)
    return _parse_table(["name"], [[name] for name in names], source)


def _require_single_column(names: list[str], source: str) -> None:
    """Reject names that are table rows: one has a numeric cell, or nearly all have a delimiter."""
    delimited_names = [name for name in names if re.search(r"[,;|\t]", name)]
    table_rows = [
        name for name in delimited_names if re.search(r"(^|[,;|\t]) *[\d.]+ *[,;|\t]", f"{name},")
    ]
    if len(delimited_names) >= max(2, len(names) - 1):
        table_rows += delimited_names
    require(
        not table_rows,
        f"{source} has several columns in {table_rows[:1]}, and no known header. Add a first line "
        "that names them, such as 'id,name,description'.",
    )


def _make_entry(name: str, value: str | None, colour: str | None, context: str) -> ClassEntry:
    """Validate the cells of one class. `context` is the start of any error message."""
    require(
        name and not name.lower().endswith(IMAGE_SUFFIXES),
        f"{context}, whose class name is empty or is an image's file name. Correct it.",
    )
    require(
        value is None or (_is_integer(value) and -1 <= float(value) < 2**16),
        f"{context}, whose id is not an integer from 0 to 65,535. Correct it.",
    )
    class_id = None if value is None else int(float(value))
    return ClassEntry(name, class_id, _parse_colour(colour, context) if colour else None)


def _parse_colour(text: str, context: str) -> Colour:
    channels = []
    if re.fullmatch(r"#?[0-9a-fA-F]{6}", text):
        channels = list(bytes.fromhex(text.lstrip("#")))
    elif re.fullmatch(rf"(rgb)?{_RGB}", text):
        channels = [int(number) for number in re.findall(r"\d+", text)]
    require(
        channels and max(channels) < 2**8,
        f"{context}, whose colour is neither #rrggbb nor three numbers up to 255. Correct it.",
    )
    red, green, blue = channels
    return red, green, blue


def _reject_duplicate_names(entries: list[ClassEntry], source: str) -> None:
    name_counts = Counter(entry.name for entry in entries if entry.has_only_name)
    duplicates = [name for name, count in name_counts.items() if count > 1]
    require(
        not duplicates,
        f"{source} has duplicate names, such as {duplicates[:3]}. To merge several mask values "
        "into one class, give each line its value, as in 1=car and 2=car.",
    )
