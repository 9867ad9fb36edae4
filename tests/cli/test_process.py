"""Start-up of the command line: help, imports and process-wide settings."""

import logging
import os
import subprocess
import sys
from unittest import mock

import pytest

from attnseg.cli import process
from attnseg.cli.main import launch, main
from attnseg.config_loader import get_default_fields, list_recipes


def run_python(script, **environment):
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_train_help_lists_every_recipe_and_field(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    words = capsys.readouterr().out.split()
    assert set(list_recipes()) <= set(words)
    assert get_default_fields().keys() <= {word.partition("=")[0] for word in words}
    index = words.index("optimizer.warmup_steps=0")
    assert "warm-up" in " ".join(words[index : index + 12]).lower()


def test_parsing_does_not_import_jax_and_the_compilation_cache_is_still_enabled(tmp_path):
    script = """
import os, sys
from attnseg.cli import main, process
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
main.parse_arguments(["train", "--config=demo", "--config.seed=1"])
process.enable_compilation_cache()
assert "jax" not in sys.modules
import jax
print(jax.config.jax_compilation_cache_dir, jax.config.jax_persistent_cache_min_compile_time_secs)
"""
    output = run_python(script, ATTNSEG_CACHE=str(tmp_path))
    assert output.split() == [str(tmp_path.resolve() / "compiled"), "0.1"]


@pytest.fixture
def isolated_process(monkeypatch):
    """Replace everything that `configure_process` changes, and return the mock of `os.execv`."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "stdout", mock.Mock())
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(process, "gc", mock.Mock())
    monkeypatch.setattr(process, "warnings", mock.Mock())
    for name in ("absl", "asyncio"):
        monkeypatch.setattr(logging.getLogger(name), "filters", [])
    monkeypatch.setattr(os, "execv", mock.Mock())
    return os.execv


@pytest.mark.parametrize(
    ("command", "has_gpu", "is_restarted"),
    [
        ("train --config=demo", False, True),
        ("train --config=demo", True, False),
        ("train --help", False, False),
        ("--version", False, False),
    ],
)
def test_interpreter_restarts_only_to_run_a_model_on_the_cpu(
    isolated_process, monkeypatch, command, has_gpu, is_restarted
):
    monkeypatch.setattr(process, "has_cuda_plugin", lambda: True)
    monkeypatch.setattr(process, "_has_cuda_driver", lambda: has_gpu)
    monkeypatch.setattr(sys, "argv", ["attnseg", *command.split()])
    monkeypatch.setattr(sys, "orig_argv", ["python", *sys.argv])
    monkeypatch.setattr("attnseg.cli.main.main", lambda argv: 0)
    with pytest.raises(SystemExit):
        launch()
    assert isolated_process.called == is_restarted
    assert os.environ.get("JAX_PLATFORMS") == (None if has_gpu else "cpu")


def test_library_errors_are_hidden_only_for_a_failed_write(isolated_process, caplog):
    process.configure_process(runs_model=False)
    logger = logging.getLogger("asyncio")
    logger.error("Task failed", exc_info=OSError(28, "No space left on device"))
    logger.error("Unrelated failure")
    assert caplog.messages == ["Unrelated failure"]
