"""Selects each operation's implementation from the target platform and the operands."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from attnseg.errors import require_choice
from attnseg.runtime.devices import get_target, use_target

_REFERENCE_NAME = "xla"  # The implementation that supports every target and operand.


class Implementation(NamedTuple):
    """One algorithm for an operation.

    Attributes:
        name: identifies it in `prefer_implementations`.
        function: computes the operation from its operands.
        platform: the only `Target.platform` on which it is selected, or None for any.
        is_supported: takes the operands, and returns False if `function` is invalid for them or
            slower than an implementation of lower priority.
    """

    name: str
    function: Callable[..., Any]
    platform: str | None = None
    is_supported: Callable[..., bool] = lambda *operands: True


# Each operation's implementations in priority order. The modules of `ops` fill it on import.
OPERATIONS: dict[str, tuple[Implementation, ...]] = {}


def register_operation(
    name: str, *implementations: Implementation, reference: Callable[..., Any]
) -> None:
    """Add an operation to `OPERATIONS`.

    Args:
        name: the operation's name.
        *implementations: its optimized implementations, highest priority first.
        reference: the fallback, which supports every target and operand.
    """
    OPERATIONS[name] = (*implementations, Implementation(_REFERENCE_NAME, reference))


def select_implementation(operation: str, *operands: Any) -> Implementation:
    """Select an operation's implementation for the current target.

    Args:
        operation: a key of `OPERATIONS`.
        *operands: the operation's arguments.

    Returns:
        The implementation of highest priority that supports the target and `operands`.
    """
    target = get_target()
    preferred_name = dict(target.overrides).get(operation)
    candidates = sorted(OPERATIONS[operation], key=lambda entry: entry.name != preferred_name)
    return next(
        candidate
        for candidate in candidates
        if candidate.platform in (None, target.platform) and candidate.is_supported(*operands)
    )


def call_operation(operation: str, *operands: Any) -> Any:
    """Run an operation with the implementation that `select_implementation` returns.

    Args:
        operation: a key of `OPERATIONS`.
        *operands: the operation's arguments.

    Returns:
        The operation's result.
    """
    return select_implementation(operation, *operands).function(*operands)


def prefer_implementations(overrides: Mapping[str, str]) -> AbstractContextManager[Any]:
    """Give the named implementations the highest priority, for the operands that they support.

    Args:
        overrides: maps operation names to implementation names.

    Returns:
        A context manager in which the overrides apply.
    """
    for operation, name in overrides.items():
        require_choice("operation", operation, OPERATIONS)
        names = [implementation.name for implementation in OPERATIONS[operation]]
        require_choice(f"The implementation of {operation}", name, names)
    return use_target(get_target()._replace(overrides=tuple(sorted(overrides.items()))))
