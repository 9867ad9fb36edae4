"""Trains the DeepLabV3+ of segmentation_models.pytorch on CamVid for a fixed wall-clock time."""

import time
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import attnseg
from attnseg.constants import MEAN_RGB, STD_RGB
from attnseg.data.datasets import DATASETS
from attnseg.data.loader import load_training_batches
from attnseg.data.split_cache import Split, open_split
from attnseg.data.transforms import Augmentation
from attnseg.losses import OHEM_PROBABILITY_THRESHOLD, compute_class_weights
from benchmarks.pytorch.tuning import DEVICE, make_autocast, transfer_as_nchw
from benchmarks.runner import select_fastest
from benchmarks.workloads import IGNORE_INDEX

TrainStep = Callable[[dict, float], float]  # Maps a batch and a learning-rate factor to the loss.
LossFunction = Callable[[Tensor, Tensor], Tensor]

_BATCH_SIZE = 8
_CROP_SIZE = (256, 256)
_OUTPUT_STRIDE = 16  # The input's height and width must be multiples of this.
# The learning rates of the encoder and of the head.
_LEARNING_RATES = (1e-3, 1e-3)
_TUNED_LEARNING_RATES = (5e-4, 2e-3)
_TUNED_WARM_UP_STEPS = 15
_AUTOTUNING_SECONDS = 2  # Per dtype.


def train_and_evaluate(seconds: float, root: str, is_tuned: bool) -> tuple[float, int, str]:
    """Train for `seconds`, and return the val mIoU, the number of steps and the compute dtype.

    `is_tuned` enables attnseg's loss, class-aware cropping, learning rates and warm-up.
    """
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    split = open_split(DATASETS["camvid"], root, "train")
    augmentation = Augmentation(
        _CROP_SIZE, (0.75, 1.5), flip=True, colour_jitter=0.25, rare_crops=0.5 if is_tuned else 0.0
    )
    batches = load_training_batches(split, augmentation, _BATCH_SIZE, 0, range(10**7))
    compute_loss = _make_loss_function(split, is_tuned)
    class_count = len(split.dataset.label_schema.classes)
    dtype = _select_fastest_dtype(class_count, compute_loss, next(iter(batches)))
    model = _create_model(class_count)
    train_step = _make_train_step(model, compute_loss, dtype, is_tuned)
    warm_up_steps = _TUNED_WARM_UP_STEPS if is_tuned else 1
    step_count = _run_training_loop(train_step, batches, seconds, warm_up_steps)
    return _compute_miou(model, open_split(DATASETS["camvid"], root, "val")), step_count, dtype


def _create_model(class_count: int) -> nn.Module:
    """Create DeepLabV3+ with torchvision's ResNet-18 weights, the default of smp and attnseg."""
    model = smp.DeepLabV3Plus("resnet18", encoder_weights=None, classes=class_count)
    resnet = timm.create_model("resnet18.tv_in1k", pretrained=True)
    model.encoder.load_state_dict(resnet.state_dict())
    return model.to(DEVICE, memory_format=torch.channels_last)


def _make_loss_function(split: Split, is_tuned: bool) -> LossFunction:
    """Return cross-entropy, with class weights, OHEM and Dice loss if `is_tuned`."""
    cross_entropy = partial(F.cross_entropy, ignore_index=IGNORE_INDEX)
    if not is_tuned:
        return cross_entropy
    class_weights = torch.from_numpy(compute_class_weights(split.class_pixels, 0.3)).to(DEVICE)
    dice_loss = smp.losses.DiceLoss("multiclass", ignore_index=IGNORE_INDEX)

    def compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
        losses = cross_entropy(logits, labels, reduction="none")
        is_labelled = labels != IGNORE_INDEX
        # OHEM keeps at least the hardest quarter of the pixels, estimated on a subsampled grid.
        upper_quartile = losses.detach()[:, ::8, ::8].quantile(0.75)
        min_loss = upper_quartile.clamp(max=-np.log(OHEM_PROBABILITY_THRESHOLD))
        weights = class_weights[labels * is_labelled] * (is_labelled & (losses >= min_loss))
        return (losses * weights).sum() / weights.sum() + dice_loss(logits.contiguous(), labels)

    return compute_loss


def _make_train_step(
    model: nn.Module, compute_loss: LossFunction, dtype: str, is_tuned: bool
) -> TrainStep:
    head_params = [*model.decoder.parameters(), *model.segmentation_head.parameters()]
    param_groups = [{"params": model.encoder.parameters()}, {"params": head_params}]
    optimizer = torch.optim.AdamW(param_groups, fused=True)
    learning_rates = _TUNED_LEARNING_RATES if is_tuned else _LEARNING_RATES

    def train_step(batch: dict, learning_rate_factor: float) -> float:
        for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = learning_rate * learning_rate_factor
        with make_autocast(dtype):
            logits = model(_normalize_images(batch["image"]))
        loss = compute_loss(logits.float(), torch.tensor(batch["label"], device=DEVICE).long())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return train_step


def _select_fastest_dtype(class_count: int, compute_loss: LossFunction, batch: dict) -> str:
    def make_call(dtype: str) -> Callable[[], float]:
        model = _create_model(class_count)
        return partial(_make_train_step(model, compute_loss, dtype, is_tuned=False), batch, 1)

    return select_fastest(("float32", "bfloat16"), make_call, _AUTOTUNING_SECONDS)


def _run_training_loop(
    train_step: TrainStep, batches: Iterable[dict], seconds: float, warm_up_steps: int
) -> int:
    """Train for `seconds`, and return the number of steps.

    The polynomial schedule follows wall-clock time, so that it reaches zero on any machine.
    """
    deadline = time.monotonic() + seconds
    iterator = iter(batches)
    step_count = 0
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        step_count += 1
        warm_up_factor = min(step_count / warm_up_steps, 1)
        train_step(next(iterator), warm_up_factor * (remaining_seconds / seconds) ** 0.9)
    return step_count


@torch.no_grad()
def _compute_miou(model: nn.Module, split: Split) -> float:
    model.eval()
    confusion = 0
    for example in split:
        height, width = example.label.shape
        padding = (0, -width % _OUTPUT_STRIDE, 0, -height % _OUTPUT_STRIDE)
        logits = model(F.pad(_normalize_images(example.image[None]), padding, "reflect"))
        prediction = logits[0, :, :height, :width].argmax(0).cpu().numpy()
        confusion += attnseg.confusion_matrix(example.label, prediction, logits.shape[1])
    return attnseg.mean_iou(confusion)


def _normalize_images(images: np.ndarray) -> Tensor:
    return transfer_as_nchw((torch.tensor(images) - torch.tensor(MEAN_RGB)) / torch.tensor(STD_RGB))
