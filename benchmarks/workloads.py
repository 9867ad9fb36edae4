"""The networks, tasks and input sizes that are benchmarked on a CPU and on a GPU."""

from dataclasses import dataclass, replace
from typing import Any, Literal

CLASS_COUNT = 21
IGNORE_INDEX = 255
# Both frameworks train with SGD and these settings.
LEARNING_RATE = 1e-3
WEIGHT_DECAY = 5e-4
TOTAL_STEPS = 10_000

# The head options of the VOC and Cityscapes recipes. Dropout costs almost nothing, and is disabled
# so that the two frameworks' losses are comparable.
_HEAD_OPTIONS = {
    "apam": {"output_stride": 8, "dropout": 0.0},
    "dafe": {"output_stride": 32, "scaled": True, "add_low": True, "normalised": True},
}
# The overrides of the CamVid recipes.
_REDUCED_WIDTH_OPTIONS = {
    "apam": {"output_stride": 16, "width": 128, "bases": 8, "decoder_width": 128},
    "dafe": {"width": 64, "key_width": 16, "classifier_expansion": 0, "border_width": 8},
}
# The overrides of the recipe voc_apam_dinov2s.
_DINOV2_OPTIONS = {"width": 256, "low_stage": 1, "decoder_width": 128}
_TTA_SCALES = (0.75, 1.0, 1.25)


@dataclass(frozen=True)
class Workload:
    """What one benchmark computes.

    Attributes:
        task: the operation to time. Except for "train.py", `attnseg_tasks` and `pytorch.tasks`
            each implement it as `prepare_<task>`.
        head: "apam" or "dafe".
        backbone: a ResNet's name, or "dinov2s".
        dtype: the compute dtype.
        image_count: the batch size or, for an evaluation, the size of the split.
        size: the image height and width. An evaluation runs on VOC's mix of sizes, and uses this
            only to autotune PyTorch's attention.
        has_reduced_width: whether the head has the channel counts of the CamVid recipes.
        scales: the scales of test-time augmentation (TTA). More than one also enables flipping.
        dice_weight: the weight of the Dice loss, which the PyTorch baseline does not implement.
    """

    task: Literal["train_step", "inference", "evaluation", "train.py"]
    head: str
    backbone: str
    dtype: str
    image_count: int
    size: tuple[int, ...] = ()
    has_reduced_width: bool = False
    scales: tuple[float, ...] = (1.0,)
    dice_weight: float = 0.0

    @property
    def model_arguments(self) -> dict[str, Any]:
        """The arguments from which both frameworks build the network."""
        return (
            {"head": self.head, "backbone": self.backbone, "num_classes": CLASS_COUNT}
            | _HEAD_OPTIONS[self.head]
            | (_REDUCED_WIDTH_OPTIONS[self.head] if self.has_reduced_width else {})
            | (_DINOV2_OPTIONS if self.backbone == "dinov2s" else {})
        )

    @property
    def is_training(self) -> bool:
        return self.task in ("train_step", "train.py")

    @property
    def uses_tta(self) -> bool:
        return len(self.scales) > 1

    @property
    def name(self) -> str:
        """The row label, as in docs/performance.md."""
        backbone = self.backbone.replace("resnet", "R").replace("dinov2s", "DINOv2-S")
        network = f"{self.head} {backbone}"
        if self.has_reduced_width:
            network += " narrow"
        if self.dice_weight:
            network += " with Dice"
        if self.task == "evaluation":
            tta = f", TTA ({len(self.scales)} scales, flip)" if self.uses_tta else ""
            return f"{network}: evaluate.py, {self.image_count} images{tta}"
        task = "training step" if self.task == "train_step" else self.task
        return f"{network}: {task}, {'x'.join(map(str, (self.image_count, *self.size)))}"


GPU_REPORT_WORKLOADS = {
    "apam step": Workload("train_step", "apam", "resnet101", "bfloat16", 8, (512, 512)),
    "apam inference": Workload("inference", "apam", "resnet101", "bfloat16", 1, (512, 512)),
    "dafe step": Workload("train_step", "dafe", "resnet101", "bfloat16", 8, (512, 512)),
    "dafe inference": Workload("inference", "dafe", "resnet101", "bfloat16", 1, (512, 512)),
    "dinov2 step": Workload("train_step", "apam", "dinov2s", "bfloat16", 16, (518, 518)),
    "dinov2 inference": Workload("inference", "apam", "dinov2s", "bfloat16", 1, (518, 518)),
}


def list_workloads(suite: str, has_gpu: bool) -> list[Workload]:
    """Return the workloads of one suite of `python -m benchmarks`, for both heads."""
    make_suites = _make_gpu_suites if has_gpu else _make_cpu_suites
    return [workload for head in _HEAD_OPTIONS for workload in make_suites(head).get(suite, [])]


def shrink_workload(workload: Workload) -> Workload:
    """Return a version of a GPU workload that a CPU runs in seconds."""
    return replace(
        workload,
        backbone="dinov2s" if workload.backbone == "dinov2s" else "resnet18",
        dtype="float32",
        image_count=2,
        size=(56, 56),
        has_reduced_width=True,
    )


def _make_cpu_suites(head: str) -> dict[str, list[Workload]]:
    large = Workload("inference", head, "resnet50", "float32", 1, (512, 512))
    small = replace(large, backbone="resnet18", size=(161, 225))
    reduced_width = replace(large, backbone="resnet18", has_reduced_width=True)
    train_step = replace(large, task="train_step", image_count=2, size=(256, 256))
    # At full width, dafe's attention alone would take a minute per image of this size.
    high_resolution = replace(large if head == "apam" else reduced_width, size=(1024, 2048))
    crop_size = (256, 256) if head == "apam" else (192, 192)
    return {
        "quick": [small],
        "training": [train_step],
        "inference": [
            large,
            replace(large, image_count=16, size=(256, 256)),
            high_resolution,
            small,
        ],
        "precision": [replace(workload, dtype="bfloat16") for workload in (large, train_step)],
        "memory": [replace(train_step, size=(512, 512))] if head == "dafe" else [],
        "commands": [
            replace(reduced_width, task="train.py", image_count=8, size=crop_size),
            replace(reduced_width, task="evaluation", image_count=24),
            replace(reduced_width, task="evaluation", image_count=4, scales=_TTA_SCALES),
        ],
    }


def _make_gpu_suites(head: str) -> dict[str, list[Workload]]:
    large = Workload("inference", head, "resnet101", "bfloat16", 1, (512, 512))
    small = replace(large, backbone="resnet18", size=(161, 225))
    train_step = replace(large, task="train_step", image_count=8)
    return {
        "quick": [train_step if head == "apam" else replace(large, image_count=8)],
        "training": [train_step, replace(train_step, image_count=16)],
        "inference": [
            large,
            replace(large, image_count=16),
            replace(large, size=(1024, 2048)),
            small,
        ],
        "memory": [train_step] if head == "dafe" else [],
        "commands": [
            replace(large, task="train.py", image_count=16),
            replace(large, task="evaluation", image_count=512),
            replace(large, task="evaluation", image_count=128, scales=_TTA_SCALES),
        ],
    }
