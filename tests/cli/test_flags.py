import shlex

import pytest

from attnseg.cli.flags import format_flags
from attnseg.cli.main import parse_arguments


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Choose another `workdir`.", "Choose another --workdir."),
        ("Set `data.ignore=0` or `output_path`.", "Set --config.data.ignore=0 or --out."),
        ("Clear it with `model.start_from=`.", "Clear it with --config.model.start_from=."),
        ("a`b=c.png needs `data.ignore=0`.", "a`b=c.png needs --config.data.ignore=0."),
        ("Run `attnseg check` on `my_file`.", "Run `attnseg check` on `my_file`."),
    ],
)
def test_format_flags_rewrites_only_known_names(message, expected):
    assert format_flags(message) == expected


def test_suggested_value_is_quoted_for_the_shell():
    value = "0=bare soil,#ff0000=farmer's $HOME;crop"
    words = shlex.split(format_flags(f"`data.classes={value}`"), comments=True)
    assert parse_arguments(["check", ".", *words]).overrides == {"data.classes": value}
