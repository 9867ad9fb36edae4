"""The PyTorch participants, with the same outputs as those in `benchmarks.attnseg_tasks`.

`mode` is "eager", "compiled" (with `torch.compile`), or "dense" (eager, with dense attention).
"""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from benchmarks import inputs
from benchmarks.pytorch import training
from benchmarks.pytorch.data import make_evaluation_loader
from benchmarks.pytorch.networks import Logits
from benchmarks.pytorch.tuning import (
    DEVICE,
    compile_function,
    load_optimized_model,
    make_autocast,
    transfer_as_nchw,
)
from benchmarks.runner import read_peak_resident_bytes
from benchmarks.workloads import CLASS_COUNT, LEARNING_RATE, TOTAL_STEPS, WEIGHT_DECAY, Workload

_LABEL_VALUE_COUNT = 256  # Labels are uint8, including the ignore index.


def prepare_train_step(
    workload: Workload, directory: Path, mode: str
) -> Callable[..., Callable[[], list[float]]]:
    """Prepare SGD steps. The output, computed after timing, is the loss and momentum norm."""
    train_step, optimizer = make_train_step(workload, directory, mode)
    images, labels = (torch.from_numpy(x).to(DEVICE) for x in inputs.make_batch(workload))
    valid_mask = torch.ones_like(labels, dtype=torch.bool)

    def compute_momentum_norm() -> float:
        buffers = (state["momentum_buffer"] for state in optimizer.state.values())
        return math.hypot(*(buffer.double().norm().item() for buffer in buffers))

    def run_steps(step_count: int = 1) -> Callable[[], list[float]]:
        for _ in range(step_count):
            loss = train_step(images, labels, valid_mask)
        loss_value = loss.item()  # Waits for the device.
        return lambda: [loss_value, compute_momentum_norm()]

    return run_steps


def make_train_step(
    workload: Workload, directory: Path, mode: str
) -> tuple[Callable[[Tensor, Tensor, Tensor], Tensor], Optimizer]:
    """Return `train_step(images, labels, valid_mask) -> loss` and its optimizer."""
    model = load_optimized_model(workload, directory, use_dense_attention=mode == "dense")
    optimizer, scheduler = training.make_optimizer(
        model, LEARNING_RATE, 1, WEIGHT_DECAY, TOTAL_STEPS
    )
    aux_weight = 0.4 if workload.head == "apam" else 1

    def compute_loss(images: Tensor, labels: Tensor, valid_mask: Tensor) -> Tensor:
        with make_autocast(workload.dtype):
            logits = model(images)
        return training.compute_total_loss(logits, labels.long(), valid_mask, aux_weight)

    objective = compile_function(compute_loss, workload) if mode == "compiled" else compute_loss

    def train_step(images: Tensor, labels: Tensor, valid_mask: Tensor) -> Tensor:
        loss = objective(
            transfer_as_nchw(images),
            labels.to(DEVICE, non_blocking=True),
            valid_mask.to(DEVICE, non_blocking=True),
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        return loss.detach()

    return train_step, optimizer


def prepare_inference(workload: Workload, directory: Path, mode: str) -> Callable[[], Tensor]:
    """Prepare the forward pass of one batch. The output is the logits `[N, H, W, K]`."""
    model = _load_inference_model(workload, directory, mode)
    images = transfer_as_nchw(torch.from_numpy(inputs.make_batch(workload)[0]))

    @torch.no_grad()
    def compute_logits() -> Tensor:
        logits = model(images)["out"].movedim(1, 3)
        torch.get_device_module(DEVICE).synchronize()
        return logits

    return compute_logits


def prepare_evaluation(workload: Workload, directory: Path, mode: str) -> Callable[[], Tensor]:
    """Prepare the evaluation of the val split. The output is the confusion matrix."""
    model = _load_inference_model(workload, directory, mode)
    loader = make_evaluation_loader(inputs.ensure_voc_dataset(workload, directory))

    def compute_class_scores(images: Tensor) -> Tensor:
        """Return the logits or, with TTA, the sum of the probabilities over scales and flips."""
        if not workload.uses_tta:
            return model(images)["out"]
        size = images.shape[2:]
        probability_sum = torch.zeros(())
        images_and_flips = torch.cat([images, images.flip(3)]).float()
        for scale in workload.scales:
            scaled_size = [int(length * scale + 0.5) for length in size]
            scaled_images = F.interpolate(images_and_flips, scaled_size, mode="bilinear")
            logits = model(scaled_images.contiguous(memory_format=torch.channels_last))["out"]
            if scale != 1:
                logits = F.interpolate(logits, size, mode="bilinear")
            probability_sum = probability_sum + logits.softmax(1)
        return probability_sum[: len(images)] + probability_sum[len(images) :].flip(3)

    @torch.no_grad()
    def compute_confusion_matrix() -> Tensor:
        counts = torch.zeros(_LABEL_VALUE_COUNT * CLASS_COUNT, dtype=torch.int64, device=DEVICE)
        for images, labels in loader:
            # `max` is faster than `argmax`.
            predictions = compute_class_scores(transfer_as_nchw(images)).max(1).indices
            indices = labels.to(DEVICE, non_blocking=True).long() * CLASS_COUNT + predictions
            counts += indices.flatten().bincount(minlength=len(counts))
        return counts.view(_LABEL_VALUE_COUNT, CLASS_COUNT)[:CLASS_COUNT].cpu()

    return compute_confusion_matrix


def convert_to_numpy(output: Tensor | list[float]) -> np.ndarray:
    """Copy a task's output to the host."""
    return torch.as_tensor(output).cpu().numpy()


def get_peak_bytes() -> int:
    """Return the peak memory of the GPU allocator or, on a CPU, of the process."""
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else read_peak_resident_bytes()


def release_memory() -> None:
    """Free the allocator's cached GPU memory for other processes."""
    if DEVICE == "cuda":
        torch.cuda.empty_cache()


def _load_inference_model(
    workload: Workload, directory: Path, mode: str
) -> Callable[[Tensor], Logits]:
    model = load_optimized_model(workload, directory)
    return compile_function(model, workload) if mode == "compiled" else model
