"""Parses delimited text, such as CSV, TSV and Markdown tables, into a header and rows."""

import csv
from collections.abc import Callable

DELIMITERS = "\t;,|"  # In order of precedence.
MAX_COLUMNS = 100  # Further columns are not read.
MAX_HEADER_ROWS = 10  # A header, and any title above it, is within this many rows.


def remove_blank_rows(lines: list[str]) -> list[str]:
    """Remove rows of empty cells, Markdown's separator rows, and Excel's `sep=` line.

    Args:
        lines: the lines of a text file.

    Returns:
        The remaining lines.
    """
    return [line for line in lines if line.strip(',;|\t "-=:') and line[:-1].lower() != "sep="]


def split_row(line: str, delimiter: str) -> list[str]:
    """Split a line into cells, following CSV quoting rules.

    Args:
        line: one line of a table.
        delimiter: the character between cells.

    Returns:
        The stripped cells, without trailing empty ones.
    """
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # A field exceeds the csv module's size limit.
        cells = [line]
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_table(
    lines: list[str], is_header: Callable[[list[str]], bool]
) -> tuple[list[str], list[list[str]]] | None:
    """Find a table whose header is among the first lines. Lines above the header are a title.

    Args:
        lines: the non-blank lines of a text file.
        is_header: tests whether a row's cells are column names.

    Returns:
        The header and the rows below it, without comments and repeated headers, or None if there
        is no table.
    """
    for index, line in reversed(list(enumerate(lines[:MAX_HEADER_ROWS]))):
        delimiter = next((character for character in f"{DELIMITERS} " if character in line), ",")
        header = split_row(line.lstrip("# "), delimiter)
        if not is_header(header) or line in lines[:index]:
            continue
        body = [row for row in lines[index + 1 :] if not row.startswith("# ") and row != line]
        if delimiter == " " and any(character in row for row in body for character in DELIMITERS):
            continue  # The rows use another delimiter, so this line is a title.
        rows = [split_row(row, delimiter) for row in body]
        titles = [split_row(row, delimiter) for row in lines[:index] if not row.startswith("#")]
        if rows and len(rows[0]) > 1 and all(len(title) < len(header) for title in titles):
            return header, rows
    return None
