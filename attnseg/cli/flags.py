"""Rewrites the Python argument names in a message as command-line flags."""

import re
import shlex

_FLAGS = {
    **{
        name: f"--{name}"
        for name in (
            *("backbone", "batch_size", "checkpoint", "classes", "compare", "crop", "data_root"),
            *("flip", "format", "head", "output_stride", "overlap", "report", "scales", "seeds"),
            *("size", "split", "submission", "target", "tile", "trained_on", "window", "workdir"),
        )
    },
    "hlo_directory": "--hlo",
    "json_path": "--json",
    "list_file": "--list",
    "output_directory": "--out",
    "output_path": "--out",
    "seed": "--config.seed",
    "sheet": "--sheet",
}
_FIELD_PATTERN = r"(?:augment|data|eval|loss|model|optimizer|train)(?:\.\w+)+"
_REFERENCE = re.compile(rf"`({_FIELD_PATTERN}|{'|'.join(_FLAGS)})(?:=([^`]*))?`")


def format_flags(message: str) -> str:
    """Replace each backticked argument or config field in `message` with its flag.

    Args:
        message: text from the library, such as "Set `data.root=my data`, or change `workdir`."

    Returns:
        Text for a shell user: "Set --config.data.root='my data', or change --workdir."
    """

    def replace(match: re.Match[str]) -> str:
        name, value = match.groups()
        flag = _FLAGS.get(name, f"--config.{name}")
        return flag if value is None else f"{flag}={shlex.quote(value) if value else ''}"

    return _REFERENCE.sub(replace, message)
