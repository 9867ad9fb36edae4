"""Formats a table as Markdown, CSV or LaTeX, with the escaping that each format needs."""

import csv
import io
import re
from collections.abc import Callable
from typing import NamedTuple

Cell = str | float | tuple[float, float] | None  # A tuple is an interval, and None is empty.

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these two would be read as arguments of the preceding line break.
    "[": "{[}",
    "*": "{*}",
}


class Column(NamedTuple):
    """One column of a table."""

    title: str
    cells: list[Cell]
    number_format: str = ".1f"  # A format specification, for Markdown and LaTeX.

    @property
    def is_text(self) -> bool:
        """Return whether any cell is a string, in which case the column is left-aligned."""
        return any(isinstance(cell, str) for cell in self.cells)


class Table(NamedTuple):
    """A table that is independent of any output format."""

    title: str
    caption: str
    columns: list[Column]  # All have the same number of cells.


def format_markdown(table: Table) -> str:
    """Format a table as GitHub-flavoured Markdown.

    Args:
        table: the table.

    Returns:
        The title as a heading, the table, and the caption as a paragraph.
    """
    header, *rows = _format_rows(table, _escape_markdown, number_template="{}")
    separator = ["---" if column.is_text else "---:" for column in table.columns]
    lines = "".join(f"| {' | '.join(row)} |\n" for row in (header, separator, *rows))
    return f"### {_escape_markdown(table.title)}\n\n{lines}\n{_escape_markdown(table.caption)}\n"


def format_latex(table: Table) -> str:
    """Format a table as LaTeX.

    Args:
        table: the table.

    Returns:
        A `table` environment, which needs the packages booktabs and adjustbox.
    """
    formatted_rows = _format_rows(table, _escape_latex, number_template="${}$")
    header, *rows = (" & ".join(row) + r" \\" for row in formatted_rows)
    alignment = "".join("l" if column.is_text else "r" for column in table.columns)
    lines = (
        r"\begin{table}\centering",
        rf"\caption{{{_escape_latex(f'{table.title}. {table.caption}')}}}",
        rf"\begin{{adjustbox}}{{max width=\linewidth}}\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}\end{adjustbox}",
        r"\end{table}",
    )
    return "\n".join(lines) + "\n"


def format_csv(table: Table) -> str:
    """Format a table as CSV, with numbers rounded to four decimals.

    Args:
        table: the table.

    Returns:
        The CSV text. An interval occupies two columns. The last column repeats the caption, so
        that a row that is copied elsewhere keeps its evaluation protocol.
    """
    columns = [part for column in table.columns for part in _split_interval_column(column)]
    row_count = len(columns[0].cells) if columns else 0
    columns.append(Column("Caption", [table.caption] * row_count))
    rows = zip(*([column.title, *column.cells] for column in columns), strict=True)
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_format_csv_cell, row) for row in rows)
    return buffer.getvalue()


def _format_rows(
    table: Table, escape_text: Callable[[str], str], number_template: str
) -> list[tuple[str, ...]]:
    """Format every cell, and return the header row followed by the other rows."""

    def format_cell(cell: Cell, number_format: str) -> str:
        if isinstance(cell, tuple):
            return " to ".join(format_cell(bound, number_format) for bound in cell)
        if isinstance(cell, str):
            return escape_text(cell)
        return "" if cell is None else number_template.format(format(cell, number_format))

    columns = [
        [format_cell(cell, column.number_format) for cell in (column.title, *column.cells)]
        for column in table.columns
    ]
    return list(zip(*columns, strict=True))


def _split_interval_column(column: Column) -> list[Column]:
    """Split intervals into lower-bound and upper-bound columns. Keep any other column as it is."""
    if not any(isinstance(cell, tuple) for cell in column.cells):
        return [column]
    intervals = [cell if isinstance(cell, tuple) else (None, None) for cell in column.cells]
    return [
        Column(f"{column.title}, low", [low for low, _ in intervals]),
        Column(f"{column.title}, high", [high for _, high in intervals]),
    ]


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))


def _format_csv_cell(cell: Cell) -> Cell:
    """Round a number, or prefix text that a spreadsheet would evaluate as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return round(cell, 4) if isinstance(cell, float) else cell
