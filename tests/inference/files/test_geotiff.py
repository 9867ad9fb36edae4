from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from attnseg import AttnsegError
from attnseg.data.datasets import DATASETS
from attnseg.data.image_io import read_image
from attnseg.inference.files.jobs import PredictionJob
from attnseg.inference.files.outputs import OutputWriter
from attnseg.labels import LabelSchema
from tests.rasters import GEO_TAGS, make_raster, save_tiff

DESCRIPTION_TAG = 270
ORIENTATION_TAG = 274
SOFTWARE_TAG = 305
VOC_SCHEMA = DATASETS["voc"].label_schema
CLASSES = {"a": (0, 0, 0), "b": (9, 8, 7)}
STORED_LABELS = make_raster(1, "uint8") % 2


def write_prediction(path, output_directory, label_schema=VOC_SCHEMA, tags=GEO_TAGS):
    """Save a TIFF at `path`, and write its pixel values as the predicted labels."""
    job = PredictionJob(save_tiff(path, STORED_LABELS, extratags=tags), Path(path.stem))
    writer = OutputWriter(output_directory, label_schema)
    writer.prepare_output_directory([job])
    image = read_image(path)
    writer.write(job, image, image[..., 0], None)


@pytest.mark.parametrize(
    ("orientation", "label_schema", "value"),
    [
        *((orientation, VOC_SCHEMA, 1) for orientation in range(1, 9)),
        (1, LabelSchema(CLASSES, {0: 0, 1: 1}, "bits"), 1),
        (1, LabelSchema(CLASSES, {0: 0, 300: 1}), 300),
    ],
)
def test_geotiff_mask_has_the_tags_and_orientation_of_its_image(
    tmp_path, orientation, label_schema, value
):
    tags = [*GEO_TAGS, (ORIENTATION_TAG, "H", 1, orientation, True)]
    write_prediction(tmp_path / "a.tif", tmp_path / "out", label_schema, tags)
    with (
        tifffile.TiffFile(tmp_path / "a.tif") as image,
        tifffile.TiffFile(tmp_path / "out/a.tif") as mask,
    ):
        assert mask.geotiff_metadata == image.geotiff_metadata
        assert mask.geotiff_metadata["ProjectedCSTypeGeoKey"] == 32633
        for code, *_ in tags:
            assert mask.pages[0].tags[code].astuple() == image.pages[0].tags[code].astuple()
        np.testing.assert_array_equal(mask.asarray(), STORED_LABELS[..., 0] * np.uint16(value))
    np.testing.assert_array_equal(
        *(read_image(tmp_path / f"out/a.{x}") > 0 for x in ("png", "tif"))
    )


def test_tiff_without_georeference_gets_only_a_png(tmp_path):
    write_prediction(tmp_path / "a.tif", tmp_path / "out", tags=[])
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.png"]


def test_geotiff_mask_is_replaced_only_if_unedited(tmp_path):
    for _ in range(2):
        write_prediction(tmp_path / "a.tif", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.mask.tif", "a.png", "a.tif"]
    with Image.open(tmp_path / "a.mask.tif") as mask:
        mask.putpixel((0, 0), 5)
        tags = {code: mask.tag_v2[code] for code in (DESCRIPTION_TAG, SOFTWARE_TAG)}
        mask.save(tmp_path / "a.mask.tif", tiffinfo=tags)
    with pytest.raises(AttnsegError, match=r"would replace other files.*a\.mask\.tif"):
        write_prediction(tmp_path / "a.tif", tmp_path)
