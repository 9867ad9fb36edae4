"""Style rules that ruff does not check."""

import ast
import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]


def parse_files(*directories):
    for directory in directories:
        for path in sorted((CHECKOUT / directory).rglob("*.py")):
            yield path.relative_to(CHECKOUT), ast.parse(path.read_text())


def list_public_functions(node):
    for child in node.body:
        if isinstance(child, ast.FunctionDef) and not child.name.startswith("_"):
            yield child
        elif isinstance(child, ast.ClassDef) and not child.name.startswith("_"):
            yield from list_public_functions(child)


def find_missing_documentation(function):
    docstring = ast.get_docstring(function) or ""
    if not docstring:
        return ["a docstring"]
    if any("property" in ast.unparse(decorator) for decorator in function.decorator_list):
        return []
    names = [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]
    arguments_section = docstring.partition("Args:")[2]
    missing = [
        name
        for name in names
        if name not in ("self", "cls")
        and not re.search(rf"(?m)^\s+([*\w]+, )*\**{name}(, [*\w]+)*:", arguments_section)
    ]
    return_type = ast.unparse(function.returns)
    if return_type not in ("None", "NoReturn", "Iterator[None]") and not re.search(
        "Returns:|Yields:", docstring
    ):
        missing.append("Returns")
    return missing


def is_multiple_assignment(node):
    if not isinstance(node, ast.Assign):
        return False
    target = node.targets[0]
    if len(node.targets) > 1:
        return True
    if not (isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)):
        return False
    is_swap = set(map(ast.unparse, target.elts)) == set(map(ast.unparse, node.value.elts))
    return not is_swap


@pytest.mark.parametrize(
    ("docstring", "expected"),
    [("", ["a docstring"]), ("Add.", ["a", "Returns"]), ("Add.\nArgs:\n  a: x.\nReturns: y.", [])],
)
def test_missing_documentation_is_detected(docstring, expected):
    function = ast.parse(f"def add(a) -> int: {docstring!r}").body[0]
    assert find_missing_documentation(function) == expected


def test_public_functions_document_their_arguments_and_results():
    problems = [
        f"{path}:{function.lineno} {function.name} lacks {', '.join(missing)}"
        for path, module in parse_files("attnseg")
        for function in list_public_functions(module)
        if (missing := find_missing_documentation(function))
    ]
    assert not problems, "\n".join(problems)


def test_each_line_has_one_assignment():
    problems = [
        f"{path}:{node.lineno}"
        for path, module in parse_files("attnseg", "benchmarks", "configs", "tests")
        for node in ast.walk(module)
        if is_multiple_assignment(node)
    ]
    assert not problems, "\n".join(problems)


def test_library_messages_name_no_flags():
    problems = [
        f"{path}:{node.lineno}"
        for path, module in parse_files("attnseg")
        if "cli" not in path.parts
        for node in ast.walk(module)
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and re.search(r"(^|\s)--[a-z]", node.value)
        and node.value != "profile --target"  # The name of a command's mode.
        and "\n\n" not in node.value  # A docstring may describe a command.
    ]
    assert not problems, "\n".join(problems)
