"""CamVid (Brostow, Fauqueur and Cipolla) in SegNet's 11-class layout."""

from pathlib import Path

from attnseg.data.datasets.locating import index_files, pair_by_id, require_directory
from attnseg.data.files import IMAGE_SUFFIXES, require_root_directory
from attnseg.data.types import Dataset, Sample
from attnseg.labels import make_identity_schema

_CLASSES = {
    "sky": (128, 128, 128),
    "building": (128, 0, 0),
    "pole": (192, 192, 128),
    "road": (128, 64, 128),
    "pavement": (60, 40, 222),
    "tree": (128, 128, 0),
    "sign": (192, 128, 128),
    "fence": (64, 64, 128),
    "car": (64, 0, 128),
    "pedestrian": (64, 64, 0),
    "bicyclist": (0, 128, 192),
}


def list_segnet_layout(root: Path, split: str) -> list[Sample]:
    """List a split in SegNet's layout: images in `<split>/` and masks in `<split>annot/`.

    Args:
        root: a directory or zip archive that contains the layout.
        split: "train", "val" or "test".

    Returns:
        The samples, sorted by id.
    """
    patterns = [f"{prefix}{split}annot" for prefix in ("", "CamVid/", "camvid/", "*/CamVid/")]
    mask_directory = require_directory(root, patterns, "*.zip")
    image_directory = mask_directory.with_name(split)
    return pair_by_id(
        index_files(image_directory, IMAGE_SUFFIXES), index_files(mask_directory, IMAGE_SUFFIXES)
    )


def _list_samples(root: Path | None, split: str) -> list[Sample]:
    return list_segnet_layout(require_root_directory(root, "CamVid"), split)


CAMVID = Dataset(
    name="camvid",
    label_schema=make_identity_schema(_CLASSES, 11, 255),
    splits=("train", "val", "test"),
    list_samples=_list_samples,
    is_video=True,
)
