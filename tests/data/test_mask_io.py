"""Reading mask files as class indices."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from attnseg import AttnsegError
from attnseg.data import mask_io
from attnseg.data.datasets import DATASETS
from attnseg.data.image_io import decode_image
from attnseg.data.types import Sample
from tests.arrays import make_pixels
from tests.files import save_image

VOC_SCHEMA = DATASETS["voc"].label_schema
LABELS = np.uint8([[0, 1], [15, 255]])


def read_mask_file(path, label_schema):
    return mask_io.read_mask(Sample("", path, path), label_schema)


@pytest.mark.parametrize("mode", ["P", "L", "LA", "RGB", "RGBA", "I;16"])
def test_read_mask_returns_indices_in_every_image_mode(tmp_path, mode):
    mask = Image.fromarray(LABELS)
    if mode == "P":
        mask.putpalette(make_pixels(256).tobytes())
    path = save_image(tmp_path / "m.png", mask.convert(mode))
    np.testing.assert_array_equal(read_mask_file(path, VOC_SCHEMA), LABELS)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        (
            "m.png",
            np.uint8([[0, 21, 21]]),
            "m.png has labels out of range: 21 in 2 pixels. .*0 to 20, 255",
        ),
        ("m.png", np.uint16([[0, 256, 999]]), "256 in 1 pixel, 999 in"),
        ("m.png", make_pixels(2, 2), "m.png has labels out of range: #[0-9a-f]{6} in 1 pixel"),
        ("m.jpg", LABELS, "m.jpg is a JPEG"),
    ],
)
def test_invalid_mask_error_names_file_and_values(tmp_path, name, values, message):
    with pytest.raises(AttnsegError, match=message):
        read_mask_file(save_image(tmp_path / name, values), VOC_SCHEMA)


def test_cityscapes_label_ids_map_to_train_ids(tmp_path):
    path = save_image(tmp_path / "m.png", np.uint8([[7, 26, 33, 0]]))
    assert read_mask_file(path, DATASETS["cityscapes"].label_schema).tolist() == [[0, 13, 18, 255]]


@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, -1)])
def test_exif_orientation_applies_to_images_and_masks(tmp_path, orientation, rotation_count):
    values = np.arange(6, dtype=np.uint8).reshape(2, 3)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save_image(tmp_path / "a.png", values, exif=exif)
    np.testing.assert_array_equal(
        decode_image(path.read_bytes())[..., 0], np.rot90(values, rotation_count)
    )
    np.testing.assert_array_equal(
        read_mask_file(path, VOC_SCHEMA), np.rot90(values, rotation_count)
    )


def test_read_mask_decodes_real_sbd_mat_file(real_data):
    sbd = real_data / "sbd/dataset"
    mask = read_mask_file(sbd / "cls/2008_000051.mat", VOC_SCHEMA)
    assert mask.shape == decode_image((sbd / "img/2008_000051.jpg").read_bytes()).shape[:2]
    assert len(np.unique(mask)) > 1
