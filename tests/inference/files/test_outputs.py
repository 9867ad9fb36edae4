import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from attnseg import AttnsegError
from attnseg.data.datasets import DATASETS
from attnseg.inference.files.jobs import PredictionJob
from attnseg.inference.files.outputs import OutputWriter
from attnseg.inference.files.submissions import check_submission, write_submission
from tests.arrays import make_pixels
from tests.files import save_image

LABELS = np.uint8([[0, 13, 18]])
JOB = PredictionJob(Path("berlin_000000_000019_leftImg8bit.png"), Path("berlin/x"))


def write_mask(output_directory, dataset_name):
    writer = OutputWriter(output_directory, DATASETS[dataset_name].label_schema)
    writer.write(JOB, None, LABELS, None)
    return writer


def test_outputs_replace_only_earlier_predictions(tmp_path):
    writer = OutputWriter(tmp_path, DATASETS["voc"].label_schema, overlays=True, confidence=True)
    writer.write(JOB, make_pixels(1, 3), LABELS, LABELS)
    writer.prepare_output_directory([JOB])
    for path in writer.get_paths(JOB).values():
        original_content = path.read_bytes()
        save_image(path, LABELS)
        with pytest.raises(AttnsegError, match="would replace other files"):
            writer.prepare_output_directory([JOB])
        path.write_bytes(original_content)


def test_cityscapes_submission_contains_label_ids(tmp_path):
    path = write_submission("cityscapes", [JOB], write_mask(tmp_path, "cityscapes"))
    with zipfile.ZipFile(path) as archive:
        mask = Image.open(archive.open(JOB.image.name))
        assert mask.mode == "L"
        assert np.asarray(mask).tolist() == [[7, 26, 33]]


def test_voc_submission_contains_palette_masks(tmp_path):
    with tarfile.open(write_submission("voc", [JOB], write_mask(tmp_path, "voc"))) as tar:
        member = tar.extractfile(f"results/VOC2012/Segmentation/comp6_test_cls/{JOB.image}")
        mask = Image.open(io.BytesIO(member.read()))
        assert mask.mode == "P"
        np.testing.assert_array_equal(mask, LABELS)


def test_submission_requires_the_datasets_classes(tmp_path):
    with pytest.raises(AttnsegError, match="that dataset's classes"):
        check_submission("voc", [JOB], write_mask(tmp_path, "cityscapes"))


@pytest.mark.parametrize(("server", "archive_format"), [("voc", "gztar"), ("cityscapes", "zip")])
def test_submission_replaces_only_an_earlier_submission(tmp_path, server, archive_format):
    writer = write_mask(tmp_path / "out", server)
    path = write_submission(server, [JOB], writer)
    check_submission(server, [JOB], writer)
    user_directory = save_image(tmp_path / "masks/a.png", LABELS).parent
    user_archive = shutil.make_archive(tmp_path / "archive", archive_format, user_directory)
    for content in (Path(user_archive).read_bytes(), b"notes"):
        path.write_bytes(content)
        with pytest.raises(AttnsegError, match="which attnseg did not write"):
            check_submission(server, [JOB], writer)
