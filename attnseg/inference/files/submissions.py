"""Packs predicted masks into archives for the PASCAL VOC and Cityscapes evaluation servers."""

import io
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from attnseg.data.datasets import DATASETS
from attnseg.errors import require, require_choice
from attnseg.filesystem import write_output
from attnseg.inference.files.jobs import PredictionJob
from attnseg.inference.files.outputs import OutputWriter, is_predicted_image

# VOC's competition 6 allows external training data, which any pretrained backbone has used.
_VOC_DIRECTORY = "results/VOC2012/Segmentation/comp6_test_cls"
_ARCHIVE_NAMES = {"voc": "voc_submission.tgz", "cityscapes": "cityscapes_submission.zip"}


def check_submission(server: str, jobs: Sequence[PredictionJob], writer: OutputWriter) -> None:
    """Raise `AttnsegError` if the archive would be invalid or would replace an unrelated file.

    Args:
        server: "voc" or "cityscapes".
        jobs: all input images.
        writer: the writer of their masks.
    """
    require_choice("`submission`", server, _ARCHIVE_NAMES)
    schema = writer.label_schema
    expected_schema = DATASETS[server].label_schema
    require(
        list(schema.classes) == list(expected_schema.classes)
        and schema.values == expected_schema.values,
        f"`submission={server}` needs a model that was trained with that dataset's classes.",
    )
    stem_counts = Counter(job.image.stem for job in jobs)
    duplicate = next((stem for stem, count in stem_counts.items() if count > 1), None)
    require(
        duplicate is None,
        f"Several inputs are named {duplicate!r}, but `submission` needs unique file names.",
    )
    path = writer.output_directory / _ARCHIVE_NAMES[server]
    require(
        not path.exists() or _contains_only_predictions(path),
        f"`submission` would replace {path}, which attnseg did not write. "
        "Choose another `output_directory`.",
    )


def write_submission(server: str, jobs: Sequence[PredictionJob], writer: OutputWriter) -> Path:
    """Pack masks that are already written into the archive that a server expects.

    Args:
        server: "voc" or "cityscapes".
        jobs: all input images.
        writer: the writer of their masks.

    Returns:
        The archive's path, in the output directory.
    """
    mask_paths = {f"{job.image.stem}.png": writer.get_mask_path(job) for job in jobs}
    buffer = io.BytesIO()
    if server == "voc":
        with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
            for name, mask_path in mask_paths.items():
                member = tarfile.TarInfo(f"{_VOC_DIRECTORY}/{name}")
                member.size = mask_path.stat().st_size
                tar.addfile(member, io.BytesIO(mask_path.read_bytes()))
    else:
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, mask_path in mask_paths.items():
                archive.writestr(name, mask_path.read_bytes())
    path = writer.output_directory / _ARCHIVE_NAMES[server]
    write_output(path, buffer.getvalue())
    return path


def _contains_only_predictions(path: Path) -> bool:
    try:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                return all(is_predicted_image(archive.open(name)) for name in archive.namelist())
        with tarfile.open(path) as tar:
            files = (tar.extractfile(member) if member.isfile() else None for member in tar)
            return all(file and is_predicted_image(file) for file in files)
    except (OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error):
        return False
