"""Inferring one image format for a data set, and keeping the format of a resumed run."""

import imagecodecs
import numpy as np
import tifffile

from attnseg.data.folder.scan import scan_dataset
from attnseg.data.folder.types import DataSettings, ResumedRun
from attnseg.data.split_cache import open_split
from attnseg.image_format import ImageFormat
from tests.arrays import make_pixels
from tests.files import save_image
from tests.folders import SHAPE, run_scan, write_pairs


def test_fourth_band_of_a_nearly_white_image_is_not_dropped_as_alpha(tmp_path):
    images = {}
    for seed, path in enumerate(
        sorted((write_pairs(tmp_path, image_template="{}.tif")).glob("*.tif"))
    ):
        image = np.dstack([make_pixels(*SHAPE, seed=seed), make_pixels(*SHAPE, seed=9)[..., 0]])
        image[: 22 * (seed == 0)] = 255
        tifffile.imwrite(path, image)
        images[path.stem] = image
    for example in open_split(run_scan(tmp_path).make_dataset(), "", "all"):
        np.testing.assert_array_equal(example.image, images[example.id])


def test_resumed_rgb_run_accepts_mixed_sample_types(tmp_path):
    write_pairs(tmp_path)
    pixels = make_pixels(*SHAPE).astype(np.uint16)
    save_image(tmp_path / "images/a.png", pixels[..., 0] << 4)
    transparent = np.dstack([pixels, pixels[..., 0]]) << 8
    (tmp_path / "images/b.png").write_bytes(imagecodecs.png_encode(transparent))
    assert run_scan(tmp_path).diagnostics.errors
    scan = scan_dataset(str(tmp_path), DataSettings(), resumed=ResumedRun({}, ImageFormat()))
    assert scan.make_dataset().image_format == ImageFormat()
