"""A synthetic dataset of shapes. Colours are random, so only the geometry determines the class."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from attnseg.data.datasets.camvid import list_segnet_layout
from attnseg.data.types import Dataset, Sample
from attnseg.filesystem import create_cache_entry, get_cache_directory
from attnseg.labels import make_identity_schema
from attnseg.progress import track_progress

_IMAGE_SIZE = 128
_SPLIT_SIZES = {"train": 512, "val": 32, "test": 32}
_CLASSES = {
    "background": (30, 30, 30),
    "disc": (230, 159, 0),
    "square": (86, 180, 233),
    "triangle": (0, 158, 115),
}
_VERTEX_COUNTS = {1: 60, 2: 4, 3: 3}  # Each class index is drawn as a regular polygon.


def _draw_scene(rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """Return an image and its mask: 2 to 4 bright shapes, one per quadrant, on dark noise."""
    size = (_IMAGE_SIZE, _IMAGE_SIZE)
    image = Image.fromarray(rng.integers(0, 110, (4, 4, 3), np.uint8)).resize(size)
    mask = Image.new("L", size)
    for quadrant in rng.permutation(4)[: rng.integers(2, 5)]:
        label = int(rng.integers(1, len(_CLASSES)))
        x, y = (np.array(divmod(quadrant, 2)) + rng.uniform(0.4, 0.6, 2)) * _IMAGE_SIZE / 2
        bounding_circle = (x, y, rng.uniform(20, 30))
        rotation_degrees = rng.uniform(0, 360)
        colour = tuple(rng.integers(110, 256, 3).tolist())
        polygon = (bounding_circle, _VERTEX_COUNTS[label], rotation_degrees)
        ImageDraw.Draw(image).regular_polygon(*polygon, colour)
        ImageDraw.Draw(mask).regular_polygon(*polygon, label)
    noisy_image = np.asarray(image) + rng.normal(0, 8, (*size, 3))
    return Image.fromarray(noisy_image.clip(0, 255).astype(np.uint8)), mask


def _write_split(split: str, directory: Path) -> None:
    rng = np.random.default_rng(list(split.encode()))  # The split's name is the seed.
    image_directory = directory / split
    mask_directory = directory / f"{split}annot"
    image_directory.mkdir()
    mask_directory.mkdir()
    sample_count = _SPLIT_SIZES[split]
    for index in track_progress(range(sample_count), f"Generating demo {split}", sample_count):
        image, mask = _draw_scene(rng)
        file_name = f"{split}_{index:03}.png"
        image.save(image_directory / file_name, compress_level=1)
        mask.save(mask_directory / file_name, compress_level=1)


def _list_samples(root: Path | None, split: str) -> list[Sample]:
    directory = root or create_cache_entry(
        get_cache_directory("demo") / f"{split}-1", partial(_write_split, split)
    )
    return list_segnet_layout(directory, split)


DEMO = Dataset(
    name="demo",
    label_schema=make_identity_schema(_CLASSES),
    splits=tuple(_SPLIT_SIZES),
    list_samples=_list_samples,
)
