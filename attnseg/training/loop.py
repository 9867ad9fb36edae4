"""Starts, resumes or extends a training run. `Trainer` runs its steps."""

from contextlib import nullcontext

from ml_collections import ConfigDict

from attnseg.data.split_cache import Split, open_split
from attnseg.errors import StoppedBySignal, require
from attnseg.evaluation.scores import Scores, read_scores
from attnseg.progress import report_status
from attnseg.runtime.distributed import (
    all_gather_objects,
    is_main_process,
    require_equal_across_processes,
)
from attnseg.runtime.memory import TRAINING_OOM_HINT, translate_oom_error
from attnseg.storage.artifacts import Run, open_artifact
from attnseg.storage.lock import lock_run
from attnseg.storage.metadata import Metadata
from attnseg.training.auto_config import resolve_config_and_dataset
from attnseg.training.builders import check_config
from attnseg.training.model_config import get_model_arguments
from attnseg.training.monitor import Observer
from attnseg.training.resuming import (
    choose_image_format,
    get_stored_step_count,
    read_resumable_metadata,
    require_same_data,
)
from attnseg.training.stop_signals import StopRequest
from attnseg.training.trainer import Trainer


def run_training(
    config: ConfigDict, run: Run, observer: Observer | None = None, handle_signals: bool = False
) -> Scores:
    """Train until `train.steps`. A new run writes no file until its first step has succeeded.

    Args:
        config: a complete config. It is not modified.
        run: the run to start, to resume, or to extend if `train.steps` exceeds its stored value.
        observer: called with each new row of metrics.jsonl. An exception from it is re-raised
            after a checkpoint has been saved.
        handle_signals: whether SIGINT, SIGTERM and SIGHUP save a checkpoint and raise
            `StoppedBySignal`.

    Returns:
        The validation scores of the last step.
    """
    # A finished run is only read, so it needs no lock and its directory may be read-only.
    is_read_only = run.is_finished() and config.train.steps <= get_stored_step_count(
        run.read_metadata()
    )
    needs_lock = is_main_process() and not is_read_only
    stop_request = StopRequest()
    try:
        with lock_run(run) if needs_lock else nullcontext(), translate_oom_error(TRAINING_OOM_HINT):
            trainer = _prepare_trainer(config, run, is_read_only, stop_request, observer)
            if trainer is None:
                return _report_finished_run(run)
            with stop_request.handle_signals() if handle_signals else nullcontext():
                scores = trainer.train(save_on_interrupt=not handle_signals)
        report_status(scores.format_table())
        report_status(f"Finished. Sample predictions are in {run.predictions_file}")
        # A request that arrived after the last step must still stop a caller that trains more runs.
        if signal_number := max(all_gather_objects(stop_request.signal_number)):
            raise StoppedBySignal(signal_number)
        return scores
    except (StoppedBySignal, KeyboardInterrupt):
        if run.has_results() and not run.is_finished():
            report_status(f"Stopped, with step {run.get_step()} saved. Run it again to resume.")
        if stop_request.error is None:
            raise
    raise stop_request.error


def _prepare_trainer(
    config: ConfigDict,
    run: Run,
    is_read_only: bool,
    stop_request: StopRequest,
    observer: Observer | None,
) -> Trainer | None:
    """Validate the config and the data, and create the trainer; None if the run is finished."""
    config, dataset = resolve_config_and_dataset(
        config, run.read_metadata() if run.has_results() else None
    )
    check_config(config)
    stored_metadata = read_resumable_metadata(run, config.to_dict(), allow_extension=True)
    train_split = open_split(dataset, config.data.root, config.data.train_split)
    stored_step_count = config.train.steps
    if stored_metadata:
        require_same_data(run, stored_metadata, train_split.digest)
        stored_step_count = get_stored_step_count(stored_metadata)
    if run.is_finished() and config.train.steps == stored_step_count:
        return None
    require(
        not is_read_only, f"Another process has just changed {run.directory}. Start training again."
    )
    val_split = open_split(dataset, config.data.root, config.data.val_split)
    require_equal_across_processes(
        config={name: section for name, section in config.to_dict().items() if name != "data"},
        data=(train_split.digest, val_split.digest),
        run_directory=(run.directory, run.get_step()),
    )

    if stored_metadata and run.get_step():
        train_hashes = stored_metadata.train_hashes
    else:
        train_hashes = _collect_train_hashes(config, train_split)
    image_format = choose_image_format(dataset.image_format, stored_metadata)
    metadata = Metadata(
        config=config.to_dict(),
        model=get_model_arguments(config, len(dataset.label_schema.classes), image_format),
        label_schema=dataset.label_schema,
        train_digest=train_split.digest,
        train_hashes=train_hashes,
        generated_split=dataset.generated_split,
        band_file_count=1 + len(train_split.samples[0].extra_bands),
    )
    return Trainer(
        config, run, metadata, stored_step_count, train_split, val_split, stop_request, observer
    )


def _report_finished_run(run: Run) -> Scores:
    scores = read_scores(run.final_scores_file)
    step_count = get_stored_step_count(run.read_metadata())
    report_status(f"step {step_count}: {scores.format_summary()}")
    report_status(
        f"{run.directory} has finished its {step_count} steps. To train it for longer, raise "
        f"the step count, for example with `train.steps={2 * step_count}`."
    )
    return scores


def _collect_train_hashes(config: ConfigDict, split: Split) -> list[str]:
    """Return the hashes of the training images, including those of `model.start_from`."""
    source_path = config.model.start_from
    inherited = open_artifact(source_path).read_metadata().train_hashes if source_path else []
    return sorted(set(inherited).union(*split.hashes))
