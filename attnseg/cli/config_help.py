"""Lists the recipes and the config fields for `attnseg train --help`, from their source files."""

import ast
import io
import textwrap
import tokenize
from collections.abc import Iterator
from pathlib import Path

from attnseg.config_loader import get_default_fields, list_recipes
from attnseg.configs import base

_LINE_WIDTH = 100
_DESCRIPTION_COLUMN = 40


def format_config_help() -> str:
    """Describe every recipe and every config field.

    Returns:
        Multi-line text with each recipe's summary, and each field's default and description.
    """
    base_path = Path(base.__file__)
    lines = ["recipes, for --config:"]
    for name in list_recipes():
        docstring = ast.get_docstring(ast.parse(base_path.with_stem(name).read_text())) or ""
        lines.append(_format_entry(name, docstring.partition("\n\n")[0]))
    lines += ["", "fields, for --config.FIELD=VALUE, with the defaults that the recipes modify:"]
    defaults = get_default_fields()
    for name, description in _read_field_comments(base_path.read_text()):
        term = f"{name}={_format_value(defaults[name])}" if name in defaults else f"{name}.*"
        lines.append(_format_entry(term, description))
    return "\n".join(lines)


def _read_field_comments(source: str) -> Iterator[tuple[str, str]]:
    """Yield each field and each commented section, with the comment beside or above it."""
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = {token.start[0]: token for token in tokens if token.type == tokenize.COMMENT}

    def get_comment(line_number: int) -> str:
        first_line = line_number
        while first_line - 1 in comments and comments[first_line - 1].line.lstrip()[0] == "#":
            first_line -= 1
        line_numbers = (index for index in range(first_line, line_number + 1) if index in comments)
        return " ".join(comments[index].string.lstrip("# ") for index in line_numbers)

    def visit(section: ast.Dict, prefix: str) -> Iterator[tuple[str, str]]:
        for key, value in zip(section.keys, section.values, strict=True):
            assert isinstance(key, ast.Constant)
            name = f"{prefix}{key.value!s}"
            # On one line with its section, a field shares the section's comment.
            comment = "" if prefix and key.lineno == section.lineno else get_comment(key.lineno)
            if comment or not isinstance(value, ast.Dict):
                yield name, comment
            if isinstance(value, ast.Dict):
                yield from visit(value, f"{name}.")

    dictionaries = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Dict))
    return visit(max(dictionaries, key=lambda node: len(list(ast.walk(node)))), "")


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_format_value, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _format_entry(term: str, description: str) -> str:
    first_column = f"  {term}  ".ljust(_DESCRIPTION_COLUMN)
    wrapped = textwrap.fill(
        " ".join(description.split()),
        _LINE_WIDTH,
        initial_indent=first_column,
        subsequent_indent=" " * _DESCRIPTION_COLUMN,
    )
    return wrapped or first_column.rstrip()
