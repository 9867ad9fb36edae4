"""Cityscapes (Cordts et al. 2016): the fine annotations, in the benchmark's 19 classes."""

from pathlib import Path

from attnseg.data.datasets.locating import index_files, pair_by_id, require_directory
from attnseg.data.files import require_root_directory
from attnseg.data.types import Dataset, Sample
from attnseg.labels import LabelSchema

# The name and colour of each evaluated label id. The other ids up to 33 map to the ignore index.
_CLASSES = {
    7: ("road", (128, 64, 128)),
    8: ("sidewalk", (244, 35, 232)),
    11: ("building", (70, 70, 70)),
    12: ("wall", (102, 102, 156)),
    13: ("fence", (190, 153, 153)),
    17: ("pole", (153, 153, 153)),
    19: ("traffic light", (250, 170, 30)),
    20: ("traffic sign", (220, 220, 0)),
    21: ("vegetation", (107, 142, 35)),
    22: ("terrain", (152, 251, 152)),
    23: ("sky", (70, 130, 180)),
    24: ("person", (220, 20, 60)),
    25: ("rider", (255, 0, 0)),
    26: ("car", (0, 0, 142)),
    27: ("truck", (0, 0, 70)),
    28: ("bus", (0, 60, 100)),
    31: ("train", (0, 80, 100)),
    32: ("motorcycle", (0, 0, 230)),
    33: ("bicycle", (119, 11, 32)),
}


def _list_samples(root: Path | None, split: str) -> list[Sample]:
    data_root = require_root_directory(root, "Cityscapes")

    def index_package(package: str, suffix: str) -> dict[str, Path]:
        patterns = [f"{package}/{split}", f"*/{package}/{split}"]
        directory = require_directory(data_root, patterns, f"{package}_trainvaltest.zip")
        return index_files(directory, [suffix])

    images = index_package("leftImg8bit", "_leftImg8bit.png")
    masks = index_package("gtFine", "_gtFine_labelIds.png")
    return pair_by_id(images, masks)


_CLASS_INDICES = {label_id: index for index, label_id in enumerate(_CLASSES)}
CITYSCAPES = Dataset(
    name="cityscapes",
    label_schema=LabelSchema(dict(_CLASSES.values()), dict.fromkeys(range(34)) | _CLASS_INDICES),
    splits=("train", "val"),  # The test labels are not public.
    list_samples=_list_samples,
)
