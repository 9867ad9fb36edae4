"""Reads text, JSON, YAML and XML files with size and nesting limits, and validates the content.

Every function raises `FileError` for a file that is unreadable, invalid or over a limit.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from xml.etree.ElementTree import Element, ParseError

import pydantic_core
import yaml
from defusedxml import ElementTree
from pydantic import BaseModel, ConfigDict, ValidationError

from attnseg.data.files import read_lines
from attnseg.data.folder.types import FileError
from attnseg.errors import AttnsegError, get_first_line

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".names")
YAML_SUFFIXES = (".yaml", ".yml")
STRUCTURED_SUFFIXES = (".json", ".jsonl", *YAML_SUFFIXES)
LIST_SUFFIXES = (*TEXT_SUFFIXES, *STRUCTURED_SUFFIXES)

_MAX_NESTING_DEPTH = 200  # pydantic's JSON parser has the same limit.
_MAX_MEBIBYTES = {".json": 1024, ".xml": 1024, ".yaml": 4, ".yml": 4}
_MAX_TEXT_MEBIBYTES = 64


class Schema(BaseModel):
    """The base class of the annotation formats' schemas. Unknown keys are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)


SchemaType = TypeVar("SchemaType", bound=Schema)


def validate_content(schema: type[SchemaType], content: Any, path: Path, name: str) -> SchemaType:
    """Validate parsed content against a schema.

    Args:
        schema: the expected structure.
        content: the parsed file, or one element of it.
        path: the file, for the error message.
        name: a description of `content` for the error message, such as "annotation 7".

    Returns:
        The validated instance of `schema`.
    """
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        # A union reports one error per member. The deepest is that of the closest member.
        detail = max(error.errors(), key=lambda detail: len(detail["loc"]))
        keys = [str(key) for key in detail["loc"] if "[" not in str(key)]
        location = f" at {'.'.join(keys)}" if keys else ""
        value = "" if detail["type"] == "missing" else f", not {detail['input']!r:.40}"
        raise FileError(
            path, f"{path} has an invalid {name}{location}: {detail['msg']}{value}. Correct it."
        ) from None


def read_text_lines(path: Path) -> list[str]:
    """Read a UTF-8 text file.

    Args:
        path: the file.

    Returns:
        Its non-blank lines, stripped.
    """
    with _check_size_and_translate_errors(path):
        return read_lines(path)


def read_structured(path: Path) -> Any:
    """Parse a JSON, JSON Lines or YAML file.

    Args:
        path: a file with one of `STRUCTURED_SUFFIXES`.

    Returns:
        The content. Every YAML scalar is a string, so that an id such as 010 is not read as octal.
    """
    with _check_size_and_translate_errors(path):
        encoded = path.read_bytes()
        if path.suffix.lower() == ".json":
            return pydantic_core.from_json(encoded.decode(json.detect_encoding(encoded)))
        if path.suffix.lower() == ".jsonl":
            return list(map(pydantic_core.from_json, read_lines(path)))
        depth = 0
        for event in yaml.parse(encoded, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_NESTING_DEPTH:
                raise ValueError(f"its nesting exceeds the limit of {_MAX_NESTING_DEPTH} levels")
        return yaml.load(encoded, yaml.BaseLoader)


def read_xml(path: Path) -> Element:
    """Parse an XML file, rejecting entity declarations.

    Args:
        path: the file.

    Returns:
        The root element.
    """
    with _check_size_and_translate_errors(path):
        return ElementTree.parse(path).getroot()


@contextmanager
def _check_size_and_translate_errors(path: Path) -> Iterator[None]:
    limit = _MAX_MEBIBYTES.get(path.suffix.lower(), _MAX_TEXT_MEBIBYTES)
    try:
        if path.stat().st_size > limit * 2**20:
            raise AttnsegError(
                f"{path} exceeds the limit of {limit:,} MiB. Split it into smaller files."
            )
        yield
    except AttnsegError as error:
        raise FileError(path, str(error)) from None
    except (OSError, ValueError, LookupError, RecursionError, ParseError, yaml.YAMLError) as error:
        cause = get_first_line(ValueError(" ".join(str(error).split())))
        cause = cause.replace(
            "recursion limit", f"the limit of {_MAX_NESTING_DEPTH} nesting levels"
        )
        raise FileError(path, f"Cannot read {path} ({cause}). Correct it.") from None
