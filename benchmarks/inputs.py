"""Synthetic images and datasets, and the paths of the files that the participants share."""

import hashlib
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.workloads import CLASS_COUNT, IGNORE_INDEX, Workload

# Heights and widths, in approximately the proportions in which they occur in VOC.
_VOC_SIZES = [
    *((375, 500), (333, 500), (500, 375), (375, 500), (334, 500), (375, 500)),
    *((500, 333), (281, 500), (375, 500), (366, 488), (333, 500), (400, 500)),
]
_TRAINING_IMAGE_COUNT = 64


def make_batch(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    """Generate the workload's images `[N, H, W, 3]` and labels `[N, H, W]`."""
    examples = (make_example(workload.size, seed) for seed in range(workload.image_count))
    images, labels = zip(*examples, strict=True)
    return np.stack(images), np.stack(labels)


def make_example(size: tuple[int, ...], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Generate multi-scale noise, which compresses like a photograph, and a 5x5 grid of labels."""
    rng = np.random.default_rng(seed)
    height, width = size
    image = np.zeros((height, width, 3), np.float32)
    for cell_size, amplitude in ((64, 0.6), (16, 0.2), (4, 0.1), (1, 0.06)):
        noise = rng.integers(0, 256, (height // cell_size + 1, width // cell_size + 1, 3), np.uint8)
        image += amplitude * np.asarray(Image.fromarray(noise).resize((width, height)), np.float32)
    label_grid = rng.choice([*range(CLASS_COUNT), IGNORE_INDEX], (5, 5)).astype(np.uint8)
    label = Image.fromarray(label_grid).resize((width, height), Image.Resampling.NEAREST)
    return image.astype(np.uint8), np.array(label)


def list_forward_pass_shapes(workload: Workload) -> list[tuple[int, ...]]:
    """Return the batch size, height and width of each forward pass in one call."""
    if workload.task != "evaluation":
        return [(workload.image_count, *workload.size)]
    batch_size = 2 if workload.uses_tta else 1  # TTA adds the flipped image.
    return [
        (batch_size, *(int(length * scale + 0.5) for length in _get_voc_size(index)))
        for index in range(workload.image_count)
        for scale in workload.scales
    ]


def ensure_voc_dataset(workload: Workload, directory: Path) -> Path:
    """Return the root of the workload's dataset in VOC's layout, writing it if necessary."""
    val_count = workload.image_count if workload.task == "evaluation" else 1
    root = directory / f"voc{val_count}"
    if not root.exists():
        sizes = [_get_voc_size(index) for index in range(max(val_count, _TRAINING_IMAGE_COUNT))]
        write_voc_dataset(root, sizes, val_count)
    return root


def write_voc_dataset(
    root: Path, sizes: list[tuple[int, int]], val_count: int, image_suffix: str = "jpg"
) -> None:
    """Write one training example per size. The first `val_count` also form the val split."""
    for name in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (root / name).mkdir(parents=True)
    for index, size in enumerate(sizes):
        image, label = map(Image.fromarray, make_example(size, index))
        image.save(root / f"JPEGImages/{index}.{image_suffix}", quality=95)
        label.save(root / f"SegmentationClass/{index}.png")
    for split, count in (("train", len(sizes)), ("val", val_count)):
        (root / f"ImageSets/Segmentation/{split}.txt").write_text("\n".join(map(str, range(count))))


def get_flax_weights_path(workload: Workload, directory: Path) -> Path:
    """Return the path of the Flax weights, which workloads with the same network share."""
    return directory / f"{_hash_repr(workload.model_arguments)}.npz"


def get_pytorch_weights_path(workload: Workload, directory: Path) -> Path:
    """Return the path of the same weights as a PyTorch state dict."""
    return get_flax_weights_path(workload, directory).with_suffix(".pt")


def get_attention_choice_path(workload: Workload, directory: Path) -> Path:
    """Return the path of the file that names PyTorch's fastest attention implementation."""
    return directory / f"{_hash_repr(workload)}.txt"


def get_workload_path(directory: Path) -> Path:
    """Return the path of the pickled `Workload` that the PyTorch training script reads."""
    return directory / "workload.pickle"


def _hash_repr(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _get_voc_size(index: int) -> tuple[int, int]:
    return _VOC_SIZES[index % len(_VOC_SIZES)]
