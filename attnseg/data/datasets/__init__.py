"""The registry of built-in datasets, keyed by `data.name`."""

from attnseg.data.datasets.camvid import CAMVID
from attnseg.data.datasets.cityscapes import CITYSCAPES
from attnseg.data.datasets.demo import DEMO
from attnseg.data.datasets.voc import VOC, VOC_SBD
from attnseg.data.types import Dataset
from attnseg.errors import require_choice

DATASETS = {dataset.name: dataset for dataset in (CAMVID, CITYSCAPES, DEMO, VOC, VOC_SBD)}


def get_builtin_dataset(name: str) -> Dataset:
    """Look up a built-in dataset.

    Args:
        name: the value of `data.name`. The caller handles "folder", whose dataset is inferred from
            the user's files by `attnseg.data.folder`.

    Returns:
        The dataset's definition. No file is read.
    """
    require_choice("`data.name`", name, (*DATASETS, "folder"))
    return DATASETS[name]
