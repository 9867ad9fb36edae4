"""Times attnseg's input pipeline and PyTorch's `DataLoader`, each pinned to one core."""

import os
import re
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from benchmarks import inputs, runner
from benchmarks.results import ATTNSEG, Row, make_row

_BATCH_SIZE = 8
_WARM_UP_BATCH_COUNT = 8  # Untimed, to exclude start-up and the batches prefetched during it.
_TOTAL_STEPS = 10**6


def measure_rows(directory: Path, voc_root: Path | None, name_pattern: str) -> list[Row]:
    """Run the benchmarks that match `name_pattern`. Without `voc_root`, use synthetic JPEGs."""
    if voc_root is None:
        voc_root = directory / "jpeg_dataset"
        inputs.write_voc_dataset(voc_root, [(375, 500)] * 64, val_count=1)
    png_root = directory / "png_dataset"
    inputs.write_voc_dataset(png_root, [(1024, 2048)] * 8, val_count=1, image_suffix="png")
    # The dataset root, the crop size and the number of timed batches.
    arguments_by_name = {
        "Input pipeline, one core: VOC JPEGs to 512x512": (voc_root, (512, 512), 100),
        "Input pipeline, one core: 1024x2048 PNGs to 512x1024": (png_root, (512, 1024), 8),
    }
    rows = []
    for name, arguments in arguments_by_name.items():
        if not re.search(name_pattern, name):
            continue
        seconds = {}
        for participant, time_loader in ((ATTNSEG, _time_attnseg), ("eager", _time_pytorch)):
            with runner.start_process(runner.HUGE_PAGES_ENVIRONMENT) as call_in_process:
                call_in_process(os.sched_setaffinity, 0, {min(os.sched_getaffinity(0))})
                seconds[participant] = call_in_process(time_loader, *arguments)
        rows.append(make_row(name, seconds, is_main=False, crops_per_second=1 / seconds[ATTNSEG]))
    return rows


def _time_attnseg(root: Path, crop_size: tuple[int, int], batch_count: int) -> float:
    from attnseg.data.datasets import DATASETS
    from attnseg.data.loader import load_training_batches
    from attnseg.data.split_cache import open_split
    from attnseg.data.transforms import Augmentation

    augmentation = Augmentation(crop_size, (0.5, 2.0), flip=True, colour_jitter=0.25)
    split = open_split(DATASETS["voc"], str(root), "train")
    batches = load_training_batches(split, augmentation, _BATCH_SIZE, 0, range(_TOTAL_STEPS))
    return _measure_seconds_per_crop(batches, batch_count)


def _time_pytorch(root: Path, crop_size: tuple[int, int], batch_count: int) -> float:
    from benchmarks.pytorch.data import make_training_loader

    batches = make_training_loader(root, crop_size, _BATCH_SIZE, _TOTAL_STEPS)
    return _measure_seconds_per_crop(batches, batch_count)


def _measure_seconds_per_crop(batches: Iterable[object], batch_count: int) -> float:
    iterator = iter(batches)
    for _ in islice(iterator, _WARM_UP_BATCH_COUNT):
        pass
    start_time = time.perf_counter()
    loaded_count = sum(1 for _ in islice(iterator, batch_count))
    return (time.perf_counter() - start_time) / (loaded_count * _BATCH_SIZE)
