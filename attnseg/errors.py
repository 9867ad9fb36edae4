"""Exceptions for invalid input and for interruptions, and the checks that raise them.

A message names a Python argument or a config field in backticks, as in `batch_size` or
`data.root=DIR`. The command line rewrites each of these as the corresponding flag.
"""

from collections.abc import Collection

_MAX_CAUSE_LENGTH = 200


class AttnsegError(ValueError):
    """An error that the user can correct. The command line prints it without a traceback."""


class StoppedBySignal(BaseException):
    """A signal stopped the work, and no progress was lost. `args[0]` is the signal number."""


def get_first_line(error: BaseException) -> str:
    """Shorten an exception's message, for quoting as the cause in another message.

    Args:
        error: any exception.

    Returns:
        At most 200 characters of the first line of its message.
    """
    return str(error).partition("\n")[0][:_MAX_CAUSE_LENGTH]


def require(condition: object, message: str) -> None:
    """Raise `AttnsegError` unless `condition` is true.

    Args:
        condition: any value, tested for truth.
        message: the error message.
    """
    if not condition:
        raise AttnsegError(message)


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `AttnsegError` unless `value` is in `choices`.

    Args:
        name: the parameter's name, for the message.
        value: its value.
        choices: the valid values.
    """
    choice_list = ", ".join(map(str, choices))
    require(value in choices, f"{name} is {value!r}; choose one of: {choice_list}.")


def require_positive(**values: float) -> None:
    """Raise `AttnsegError` unless every value is greater than 0.

    Args:
        **values: the values, by parameter name.
    """
    for name, value in values.items():
        require(value > 0, f"{name} is {value}; it must be above 0.")


def require_non_negative(**values: float) -> None:
    """Raise `AttnsegError` unless every value is at least 0.

    Args:
        **values: the values, by parameter name.
    """
    for name, value in values.items():
        require(value >= 0, f"{name} is {value}; it must be 0 or more.")
