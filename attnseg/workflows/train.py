"""The training workflow, `attnseg.train`."""

from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from attnseg.config_loader import normalize_config
from attnseg.errors import require
from attnseg.image_format import reset_warnings
from attnseg.progress import report_phase, show_progress
from attnseg.storage.artifacts import Run
from attnseg.training.config_checks import check_frozen_encoder

if TYPE_CHECKING:
    from attnseg.evaluation.scores import Scores


def train(
    config: ConfigDict,
    workdir: str | PathLike[str],
    *,
    observer: Callable[[dict[str, Any]], object] | None = None,
    progress: bool = True,
    handle_signals: bool = False,
) -> "Scores":
    """Train a model, or resume the run in `workdir` from its latest checkpoint.

    A finished run is not trained again, unless `train.steps` is larger than its stored value.
    After a `KeyboardInterrupt`, call this function again to resume.

    Args:
        config: the result of `attnseg.load_config`, optionally edited. It is not modified.
        workdir: the run directory, for checkpoints, metrics and scores.
        observer: called with each new row of `metrics.jsonl`, in the main process; for example
            `wandb.log`. If it raises, training saves a checkpoint and re-raises the exception.
        progress: whether to print status lines and progress bars to standard error.
        handle_signals: whether to handle SIGINT, SIGTERM and SIGHUP during training by saving a
            checkpoint and raising `attnseg.errors.StoppedBySignal`. It needs the main thread.

    Returns:
        The validation scores of the last step.
    """
    config = normalize_config(config)
    require(
        observer is None or callable(observer),
        f"`observer` is {observer!r}; expected a function that takes a dict of metrics.",
    )
    require(
        isinstance(workdir, str | PathLike),
        f"`workdir` is {workdir!r}; expected the path of a directory.",
    )
    run = Run(workdir)
    run.check_directory()
    check_frozen_encoder(config, ["model.frozen"], False)  # It may have been edited after loading.
    reset_warnings()
    with show_progress(progress):
        with report_phase("Importing JAX and the data loader"):
            from attnseg.training.loop import run_training

        return run_training(config, run, observer=observer, handle_signals=handle_signals)
