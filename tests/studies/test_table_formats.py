"""The Markdown, CSV and LaTeX output of one table."""

import csv
import io

from attnseg.studies.table_formats import Column, Table, format_csv, format_latex, format_markdown

TABLE = Table(
    "A 95% title",
    "a_caption",
    [
        Column("Name", ["<b>a&b</b>|\nc", "=1+1", "[x] \\input{y}"]),
        Column("Delta", [-1.26, None, 2.0], "+.1f"),
        Column("Range", [(-2.0, 0.5), None, None]),
    ],
)


def test_markdown_escapes_text_and_aligns_numbers():
    assert format_markdown(TABLE).splitlines()[2:7] == [
        "| Name | Delta | Range |",
        "| --- | ---: | ---: |",
        r"| \<b\>a\&b\</b\>\| c | -1.3 | -2.0 to 0.5 |",
        "| =1+1 |  |  |",
        r"| \[x\] \\input{y} | +2.0 |  |",
    ]


def test_csv_splits_intervals_and_escapes_formulas():
    assert list(csv.reader(io.StringIO(format_csv(TABLE)))) == [
        ["Name", "Delta", "Range, low", "Range, high", "Caption"],
        ["<b>a&b</b>|\nc", "-1.26", "-2.0", "0.5", "a_caption"],
        ["'=1+1", "", "", "", "a_caption"],
        ["[x] \\input{y}", "2.0", "", "", "a_caption"],
    ]


def test_latex_escapes_text_and_uses_math_mode_for_numbers():
    lines = format_latex(TABLE).splitlines()
    assert lines[1] == r"\caption{A 95\% title. a\_caption}"
    assert lines[6].startswith(r"\textless{}b\textgreater{}a\&b")
    assert lines[6].endswith(r"\textbar{} c & $-1.3$ & $-2.0$ to $0.5$ \\")
    assert lines[8] == r"{[}x] \textbackslash{}input\{y\} & $+2.0$ &  \\"
