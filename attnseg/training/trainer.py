"""The training loop, with its logging, checkpoints and validation."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

import jax
from clu.parameter_overview import count_parameters
from ml_collections import ConfigDict

from attnseg.data.loader import load_training_batches
from attnseg.data.split_cache import Split
from attnseg.data.transforms import Augmentation
from attnseg.errors import StoppedBySignal, require
from attnseg.evaluation.evaluator import evaluate_split, predict_largest_image
from attnseg.evaluation.scores import Scores
from attnseg.image_format import RGB_FORMAT
from attnseg.inference.options import InferenceOptions
from attnseg.models.factory import build_model, get_backbone_name
from attnseg.progress import report_phase, report_status
from attnseg.runtime.devices import describe_devices, get_batch_sharding, is_cpu_target
from attnseg.runtime.distributed import is_main_process, put_on_devices
from attnseg.runtime.memory import TRAINING_OOM_HINT, get_peak_bytes, require_memory
from attnseg.storage.artifacts import Run
from attnseg.storage.checkpoints import CheckpointWriter, check_checkpoint_writable
from attnseg.storage.metadata import Metadata
from attnseg.storage.metrics_file import MetricsRow
from attnseg.training.builders import build_schedule, build_train_step
from attnseg.training.monitor import DIVERGENCE_HINT, Monitor, Observer, read_evaluated_steps
from attnseg.training.objectives import Batch, Metrics
from attnseg.training.state import create_state, is_finite, restore_state
from attnseg.training.step import TrainState
from attnseg.training.stop_signals import StopRequest

# Runs of up to this many remaining steps reach validation and a save soon, so they skip preflight.
_MAX_STEPS_WITHOUT_PREFLIGHT = 100


class _StepResult(NamedTuple):
    """A step's outputs. One assignment replaces them all, so `KeyboardInterrupt` cannot mix two."""

    step: int  # The number of completed steps.
    state: TrainState
    metrics: Metrics
    data_wait_seconds: float


class Trainer:
    """Owns the training state of one run, and advances it to `train.steps`."""

    def __init__(
        self,
        config: ConfigDict,
        run: Run,
        metadata: Metadata,
        stored_step_count: int,
        train_split: Split,
        val_split: Split,
        stop_request: StopRequest,
        observer: Observer | None,
    ) -> None:
        """Compile the step, and create or restore the state. Nothing is written yet.

        Args:
            config: a validated config whose automatic fields are resolved.
            run: the run to write to, which the caller has locked.
            metadata: the contents for its run.json.
            stored_step_count: `train.steps` in run.json. A larger value in `config` extends it.
            train_split: the training data.
            val_split: the validation data.
            stop_request: polled after every step.
            observer: called with each new row of metrics.jsonl.
        """
        self._config = config
        self._run = run
        self._metadata = metadata
        self._train_split = train_split
        self._val_split = val_split
        self._stop_request = stop_request
        self._observer = observer
        self._step_indices = range(run.get_step(), config.train.steps)
        self._saved_step = self._step_indices.start
        self._is_extension_pending = config.train.steps > stored_step_count
        self._model = build_model(**metadata.model)
        self._schedule = build_schedule(config)
        self._train_step = build_train_step(config, self._model, train_split.class_pixels)
        self._latest_result = _StepResult(
            self._step_indices.start, self._compile_and_load_state(), {}, 0.0
        )
        self._report_setup(stored_step_count)

    def train(self, save_on_interrupt: bool) -> Scores:
        """Run the remaining steps, evaluate the last one, and mark the run as finished.

        Args:
            save_on_interrupt: whether a `KeyboardInterrupt` saves the last completed step.

        Returns:
            The validation scores of the last step.
        """
        self._evaluate_if_missing()
        with closing(self._run_steps()) as completed_steps:
            with report_phase("Running the first step"):
                first_step = list(islice(completed_steps, 1))
                jax.block_until_ready(self._latest_result.state)
            if not self._is_extension_pending:
                self._write_metadata()
            if len(self._step_indices) > _MAX_STEPS_WITHOUT_PREFLIGHT:
                self._run_preflight_checks()
            with self._open_writers() as (checkpoints, monitor):
                try:
                    for step in chain(first_step, completed_steps):
                        self._finish_step(step, monitor, checkpoints)
                except KeyboardInterrupt:
                    if save_on_interrupt:
                        self._save_after_interrupt(monitor, checkpoints)
                    raise
                scores = self._evaluate(monitor, checkpoints)
        if is_main_process():
            self._run.write_final_scores(scores.to_json())
        return scores

    def _compile_and_load_state(self) -> TrainState:
        """Compile the step in a thread while loading the state; both mostly release the GIL."""
        with report_phase("Tracing the model"):
            state_shapes = self._train_step.state_shapes
        with ThreadPoolExecutor(1) as executor:
            compilation = executor.submit(self._compile_step)
            if self._step_indices.start > 0:
                state = restore_state(self._run, state_shapes)
            else:
                state = create_state(
                    self._config,
                    self._metadata.model,
                    self._metadata.classes,
                    self._train_step.optimizer,
                )
            with report_phase("Compiling the training step"):
                compilation.result()
        return state

    def _compile_step(self) -> None:
        """Compile the step, and require that its peak memory is available."""
        if not self._step_indices:
            return
        label_shape = (self._config.train.batch_size, *self._config.augment.crop)
        program = self._train_step.lower(label_shape).compile()
        devices_sharing_memory = jax.local_device_count() if is_cpu_target() else 1
        require_memory(devices_sharing_memory * get_peak_bytes(program), TRAINING_OOM_HINT)

    def _run_steps(self) -> Generator[int, None, None]:
        """Dispatch each remaining step, update `_latest_result`, and yield the step's number."""
        if not self._step_indices:
            return
        config = self._config
        dataset = load_training_batches(
            self._train_split.convert_images(self._model.image_format),
            Augmentation.from_config(config, self._model.image_format),
            config.train.batch_size,
            config.seed,
            self._step_indices,
            config.data.workers,
            (jax.process_index(), jax.process_count()),
        )
        host_batches: Any = iter(dataset)
        try:
            device_batches = _prefetch_to_devices(host_batches)
            for index in self._step_indices:
                wait_start = time.monotonic()
                batch = next(device_batches)
                wait_seconds = (
                    time.monotonic() - wait_start if index > self._step_indices.start else 0.0
                )
                state, metrics = self._train_step(self._latest_result.state, batch, index)
                self._latest_result = _StepResult(index + 1, state, metrics, wait_seconds)
                yield index + 1
        finally:
            # Stop the loader's threads. Older versions of grain do so only on garbage collection.
            if hasattr(host_batches, "close"):
                host_batches.close()

    def _finish_step(self, step: int, monitor: Monitor, checkpoints: CheckpointWriter) -> None:
        """Log, save, stop and evaluate, in that order, if `step` or a stop request requires it."""
        options = self._config.train
        monitor.add_step(step, self._latest_result.metrics, self._latest_result.data_wait_seconds)
        signal_number = self._stop_request.poll_stop_signal()
        is_final_step = step == self._step_indices.stop
        should_evaluate = step % options.eval_every == 0 and not is_final_step
        should_save = (
            signal_number
            or should_evaluate
            or is_final_step
            or step % options.checkpoint_every == 0
        )
        if should_save or step % options.log_every == 0 or step == 1:
            monitor.report_steps(step, self._schedule(step - 1))
        if should_save:
            self._save_checkpoint(checkpoints)
        if signal_number:
            _wait_for_checkpoint(checkpoints)
            raise StoppedBySignal(signal_number)
        if should_evaluate:
            self._evaluate(monitor, checkpoints)

    def _save_checkpoint(self, checkpoints: CheckpointWriter) -> None:
        step = self._latest_result.step
        state = self._latest_result.state
        with report_phase("Saving a checkpoint"):
            require(
                is_finite(state), f"The weights are not finite after step {step}. {DIVERGENCE_HINT}"
            )
            if self._is_extension_pending:
                self._commit_extension()
            self._saved_step = step
            checkpoints.save_latest(step, state.variables, state.optimizer)

    def _save_after_interrupt(self, monitor: Monitor, checkpoints: CheckpointWriter) -> None:
        """Save the last completed step, if its state still exists."""
        step, state, metrics, data_wait_seconds = self._latest_result
        # An interrupt inside the step's call loses the result, after the input has been donated.
        is_donated = any(array.is_deleted() for array in jax.tree.leaves(state))
        # Saving is collective, and other processes are not interrupted at the same step.
        if is_donated or step == self._saved_step or jax.process_count() > 1:
            return
        monitor.add_step(step, metrics, data_wait_seconds)
        monitor.report_steps(step, self._schedule(step - 1))
        self._save_checkpoint(checkpoints)
        _wait_for_checkpoint(checkpoints)

    def _commit_extension(self) -> None:
        """Store the larger `train.steps`, just before the first checkpoint of the extension.

        Before this call, only the logs have changed. final_scores.json is deleted first, so that
        after a crash it never describes another `train.steps` or other weights.
        """
        if is_main_process():
            self._run.final_scores_file.unlink(missing_ok=True)
        self._write_metadata()
        self._is_extension_pending = False

    def _write_metadata(self) -> None:
        if is_main_process():
            self._run.write_metadata(self._metadata)

    def _run_preflight_checks(self) -> None:
        """Fail now if validation would run out of memory, or a checkpoint out of disk space."""
        state = self._latest_result.state
        options = InferenceOptions.from_config(self._config.eval)
        with report_phase("Checking that validation fits in memory"):
            predict_largest_image(
                self._model, state.variables, self._val_split, options, self._config.eval.batch_size
            )
        with report_phase("Checking that a checkpoint can be written"):
            check_checkpoint_writable(self._run, state.variables, state.optimizer)

    def _evaluate_if_missing(self) -> None:
        """Evaluate the restored step, if training stopped between saving and evaluating it."""
        step = self._step_indices.start
        was_due = self._step_indices and step > 0 and step % self._config.train.eval_every == 0
        if was_due and step not in read_evaluated_steps(self._run):
            with self._open_writers() as (checkpoints, monitor):
                self._evaluate(monitor, checkpoints)

    def _evaluate(self, monitor: Monitor, checkpoints: CheckpointWriter) -> Scores:
        """Evaluate the latest step, log its scores, and update the best checkpoint."""
        step = self._latest_result.step
        variables = self._latest_result.state.variables
        _wait_for_checkpoint(checkpoints)
        evaluation = evaluate_split(
            self._model,
            variables,
            self._val_split,
            InferenceOptions.from_config(self._config.eval),
            self._metadata.train_hashes,
            self._config.eval.batch_size,
            get_stop_signal=lambda: self._stop_request.signal_number,
        )
        with report_phase("Saving the best checkpoint"):
            checkpoints.save_if_best(step, variables, evaluation.scores.miou)
        monitor.report_evaluation(step, evaluation, self._metadata.label_schema)
        return evaluation.scores

    @contextmanager
    def _open_writers(self) -> Iterator[tuple[CheckpointWriter, Monitor]]:
        batch_size = self._config.train.batch_size
        with (
            CheckpointWriter(self._run, self._val_split.digest) as checkpoints,
            Monitor(self._run, self._step_indices, batch_size, self._notify_observer) as monitor,
        ):
            yield checkpoints, monitor

    def _notify_observer(self, row: MetricsRow) -> None:
        """Call the observer. An exception becomes a stop request, so that no step is lost."""
        try:
            if self._observer is not None:
                self._observer(row)
        except Exception as error:
            self._stop_request.record_error(error)

    def _report_setup(self, stored_step_count: int) -> None:
        model_config = self._config.model
        backbone = get_backbone_name(model_config.head, model_config.backbone)
        initialization = "pretrained" if model_config.pretrained else "random"
        origin = model_config.start_from or f"a {initialization} backbone"
        parameter_count = count_parameters(self._latest_result.state.variables["params"])
        report_status(
            f"Model: {model_config.head} on {backbone}, from {origin}, "
            f"{parameter_count / 1e6:.1f} M parameters"
        )
        if (image_format := self._model.image_format) != RGB_FORMAT:
            distinct_ranges = dict.fromkeys(image_format.intensity_ranges or [(0, 255)])
            range_list = ", ".join(f"{low:g} to {high:g}" for low, high in distinct_ranges)
            report_status(f"Input: {image_format.describe()}, from {range_list}")
        report_status(f"Device: {describe_devices()}, computing in {self._model.dtype}")
        crop_height, crop_width = self._config.augment.crop
        report_status(
            f"Training: {self._step_indices.stop} steps of {self._config.train.batch_size} crops "
            f"of {crop_height}x{crop_width}, at scale {model_config.scale:g}"
        )
        start_step = self._step_indices.start
        status = f"resuming after step {start_step}" if start_step else "new"
        report_status(f"Run: {self._run.directory}, {status}")
        if self._is_extension_pending:
            report_status(
                f"Extending the run from {stored_step_count} to {self._step_indices.stop} steps. "
                "On the new schedule, the learning rate resumes at "
                f"{self._schedule(start_step):.3g}."
            )


def _wait_for_checkpoint(checkpoints: CheckpointWriter) -> None:
    with report_phase("Saving a checkpoint"):
        checkpoints.wait_until_saved()


def _prefetch_to_devices(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Start each batch's transfer to the devices one step before it is needed."""
    queue: deque[Batch] = deque()
    for batch in batches:
        queue.append(put_on_devices(batch, get_batch_sharding()))
        if len(queue) > 1:
            yield queue.popleft()
    yield from queue
