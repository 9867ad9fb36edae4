"""Loads VOC with OpenCV and a `DataLoader`, as PyTorch segmentation toolkits do."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from benchmarks.workloads import IGNORE_INDEX

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_PADDING_RGB = (124, 116, 104)  # The ImageNet mean.


class VocDataset(Dataset):
    """The RGB images and labels of one split."""

    def __init__(self, root: Path, split: str) -> None:
        self.root = root
        self.ids = (root / f"ImageSets/Segmentation/{split}.txt").read_text().split()
        self.image_paths = {path.stem: path for path in (root / "JPEGImages").iterdir()}

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        image_id = self.ids[index]
        image = cv2.imread(str(self.image_paths[image_id]), cv2.IMREAD_COLOR_RGB)
        return image, np.array(Image.open(self.root / f"SegmentationClass/{image_id}.png"))


class AugmentedVocDataset(VocDataset):
    """The training split, randomly scaled by 0.5 to 2, cropped, flipped and colour-jittered.

    An item is the image, the label, and a mask that is False on the padding.
    """

    def __init__(self, root: Path, crop_size: tuple[int, ...]) -> None:
        super().__init__(root, "train")
        self.crop_size = crop_size

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        image, label = super().__getitem__(index)
        rng = np.random.default_rng()
        scaled_size = (np.array(label.shape) * rng.uniform(0.5, 2)).astype(int)
        height, width = np.minimum(scaled_size, self.crop_size)
        top, left = rng.integers(scaled_size - (height, width) + 1)
        window = np.s_[top : top + height, left : left + width]
        image = cv2.resize(image, scaled_size[::-1])[window]
        label = cv2.resize(label, scaled_size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)[window]
        if rng.random() < 0.5:
            image = cv2.flip(image, 1)
            label = cv2.flip(label, 1)
        # The three colour adjustments are composed into one affine transform.
        brightness, contrast, saturation = rng.uniform(0.75, 1.25, 3)
        matrix = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA_WEIGHTS)
        offset = brightness * (1 - contrast) * 127.5
        image = cv2.transform(image, np.c_[matrix, [offset] * 3])

        def pad_to_crop_size(x: np.ndarray, value: object) -> np.ndarray:
            padding = (0, self.crop_size[0] - height, 0, self.crop_size[1] - width)
            return cv2.copyMakeBorder(x, *padding, cv2.BORDER_CONSTANT, value=value)

        valid_mask = pad_to_crop_size(np.ones_like(label), 0).astype(bool)
        image = pad_to_crop_size(image, _PADDING_RGB)
        return image, pad_to_crop_size(label, IGNORE_INDEX), valid_mask


def make_training_loader(
    root: Path, crop_size: tuple[int, ...], batch_size: int, step_count: int
) -> DataLoader:
    """Create a loader of `step_count` shuffled batches of augmented crops."""
    dataset = AugmentedVocDataset(root, crop_size)
    sampler = RandomSampler(dataset, num_samples=batch_size * step_count)
    return _make_loader(dataset, BatchSampler(sampler, batch_size, drop_last=True))


def make_evaluation_loader(root: Path) -> DataLoader:
    """Create a loader that batches only equal-sized images, since padding would change logits."""
    dataset = VocDataset(root, "val")
    indices_by_size = defaultdict(list)
    for index, image_id in enumerate(dataset.ids):
        with Image.open(dataset.image_paths[image_id]) as image:
            indices_by_size[image.size].append(index)
    batch_size = 16 if torch.cuda.is_available() else 1
    batches = [
        batch
        for indices in indices_by_size.values()
        for batch in BatchSampler(indices, batch_size, drop_last=False)
    ]
    return _make_loader(dataset, batches)


def _make_loader(dataset: VocDataset, batch_sampler: Iterable[list[int]]) -> DataLoader:
    cv2.setNumThreads(0)
    has_gpu = torch.cuda.is_available()
    return DataLoader(
        dataset,
        batch_sampler=batch_sampler,
        # Without a GPU, a second worker would only compete with the model for cores.
        num_workers=min(len(os.sched_getaffinity(0)), 16) if has_gpu else 1,
        multiprocessing_context="fork",
        pin_memory=has_gpu,
        persistent_workers=True,
    )
