"""Reports training metrics: as progress output, TensorBoard events, metrics.jsonl and callbacks."""

import io
import math
import time
from collections.abc import Callable, Mapping
from typing import Self

import jax
import numpy as np
from tqdm import tqdm

from attnseg.data.visualization import draw_predictions
from attnseg.errors import require
from attnseg.evaluation.evaluator import Evaluation
from attnseg.evaluation.scores import Scores
from attnseg.filesystem import write_file_atomically
from attnseg.labels import LabelSchema
from attnseg.progress import can_draw_bars, report_status
from attnseg.runtime.distributed import all_gather_objects, is_main_process
from attnseg.storage.artifacts import Run
from attnseg.storage.events import EventWriter, PngImage
from attnseg.storage.metrics_file import MetricsRow, MetricsWriter
from attnseg.training.objectives import Metrics

Observer = Callable[[MetricsRow], object]

DIVERGENCE_HINT = (
    "That step was not saved. Lower `optimizer.learning_rate`, and train in a new `workdir`."
)
_BAR_FORMAT = "{percentage:3.0f}%|{bar}| step {n}/{total}, {remaining} left{postfix}"
_MAX_STEPS_IN_FLIGHT = 2  # The host dispatches at most this many steps ahead of the device.
_TRAINED_ON_PREFIX = "trained_on_"  # Tag prefix if the validation split has training images.


class Monitor:
    """Averages the metrics of training steps, and reports them. Use it as a context manager."""

    def __init__(self, run: Run, steps: range, batch_size: int, observer: Observer) -> None:
        """Open the run's logs, and delete their entries after `steps.start`.

        Args:
            run: the run to log to. Only the main process writes.
            steps: the 0-based indices of the remaining steps.
            batch_size: the number of crops per step, over all devices.
            observer: called with each new row of metrics.jsonl.
        """
        self._run = run
        self._final_step = steps.stop
        self._batch_size = batch_size
        self._observer = observer
        self._metrics_writer = MetricsWriter(run, steps.start) if is_main_process() else None
        self._event_writer = EventWriter(run, steps.start) if is_main_process() else None
        self._evaluated_steps = read_evaluated_steps(run)
        self._reported_step = steps.start
        self._unreported_metrics: dict[int, Metrics] = {}
        # The first step includes start-up costs and has already run, so it is not timed.
        self._restart_timer(steps.start + 1)
        self._bar = None
        if can_draw_bars():
            self._bar = tqdm(
                total=steps.stop, initial=steps.start, bar_format=_BAR_FORMAT, smoothing=0.05
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._event_writer:
            self._event_writer.close()

    def add_step(self, step: int, metrics: Metrics, data_wait_seconds: float) -> None:
        """Queue a step's metrics, without copying them to the host. Duplicates are ignored.

        Args:
            step: the number of completed steps, including this one.
            metrics: its scalars, which the device may still be computing.
            data_wait_seconds: the time that the step waited for its batch.
        """
        if step <= self._reported_step or step in self._unreported_metrics:
            return
        self._unreported_metrics[step] = metrics
        self._data_wait_seconds += data_wait_seconds
        if earlier_metrics := self._unreported_metrics.get(step - _MAX_STEPS_IN_FLIGHT):
            earlier_metrics["total"].block_until_ready()
        if self._bar is not None:
            self._bar.update()

    def report_steps(self, step: int, learning_rate: float) -> None:
        """Log the mean of the queued metrics, or raise `AttnsegError` if a loss is not finite.

        Args:
            step: the number of completed steps.
            learning_rate: the backbone's learning rate in that step.
        """
        if not self._unreported_metrics:
            return
        history = jax.device_get(self._unreported_metrics)
        for queued_step, metrics in history.items():
            require(
                math.isfinite(metrics["total"]),
                f"The loss is {metrics['total']} at step {queued_step}. {DIVERGENCE_HINT}",
            )
        scalars = {}
        for name in history[step]:
            values = np.array([metrics[name] for metrics in history.values()], np.float32)
            scalars[f"loss/{name}"] = float(values.mean())
        scalars["learning_rate"] = learning_rate
        status = f"loss {scalars['loss/total']:.3f}"
        remaining_time = "?"
        if (timed_step_count := step - self._timer_step) > 0:
            step_seconds = (time.monotonic() - self._timer_start) / timed_step_count
            throughput = self._batch_size / step_seconds
            wait_fraction = self._data_wait_seconds / timed_step_count / step_seconds
            scalars |= {"images_per_second": throughput, "data_wait": wait_fraction}
            status = f"{throughput:.1f} images/s, {wait_fraction:.1%} waiting for data, {status}"
            remaining_time = tqdm.format_interval(step_seconds * (self._final_step - step))
        self._reported_step = step
        self._unreported_metrics = {}
        self._write_metrics(step, scalars, {})
        if self._bar is not None:
            self._bar.set_postfix_str(status)
        else:
            report_status(f"step {step}/{self._final_step}, {remaining_time} left, {status}")

    def report_evaluation(
        self, step: int, evaluation: Evaluation, label_schema: LabelSchema
    ) -> None:
        """Log validation scores and sample predictions, unless `step` already has them.

        Args:
            step: the number of completed steps.
            evaluation: the result on the validation split.
            label_schema: provides the colours of the predictions.
        """
        scores = evaluation.scores
        report_status(f"step {step}: {scores.format_summary()}")
        if not is_main_process() or step in self._evaluated_steps:
            return
        image = draw_predictions(evaluation.samples, label_schema, evaluation.image_format)
        png_buffer = io.BytesIO()
        image.save(png_buffer, "PNG")
        write_file_atomically(self._run.predictions_file, png_buffer.getvalue())
        prefix = _TRAINED_ON_PREFIX if scores.trained_on_count else ""
        scalars = {prefix + name: value for name, value in _collect_scalars(scores).items()}
        attachments: dict[str, str | PngImage] = {
            f"{prefix}val/predictions": PngImage(png_buffer.getvalue(), *image.size),
            f"{prefix}val/protocol": scores.protocol,
        }
        self._write_metrics(step, scalars, attachments)

    def _write_metrics(
        self, step: int, scalars: Mapping[str, float], attachments: Mapping[str, str | PngImage]
    ) -> None:
        """Write `scalars` to every destination, and `attachments` to TensorBoard alone."""
        if self._metrics_writer and self._event_writer:
            row = self._metrics_writer.write_row(step, scalars)
            self._event_writer.write_values(step, {**attachments, **scalars})
            if row:
                self._observer(row)
        self._restart_timer(step)

    def _restart_timer(self, step: int) -> None:
        self._timer_step = step
        self._timer_start = time.monotonic()
        self._data_wait_seconds = 0.0


def read_evaluated_steps(run: Run) -> set[int]:
    """Find the steps whose validation scores are logged. Every process must call this.

    Args:
        run: the run to read.

    Returns:
        The step numbers, as the main process reads them.
    """
    curves = run.read_curves() if is_main_process() else {}
    steps = {*curves.get("val/miou", ()), *curves.get(f"{_TRAINED_ON_PREFIX}val/miou", ())}
    return all_gather_objects(steps)[0]


def _collect_scalars(scores: Scores) -> dict[str, float]:
    """Return the scores by TensorBoard tag, without those that are undefined."""
    scalars = {
        "val/miou": scores.miou,
        "val/mean_dice": scores.mean_dice,
        "val/pixel_accuracy": scores.pixel_accuracy,
    }
    if interval := scores.miou_interval:
        scalars |= {"val/miou_low": interval.low, "val/miou_high": interval.high}
    class_scores = {
        "iou": scores.iou,
        "dice": scores.dice,
        "precision": scores.precision,
        "recall": scores.recall,
    }
    for metric, values in class_scores.items():
        scalars |= {
            f"{metric}/{name}": value for name, value in values.items() if value is not None
        }
    return scalars
