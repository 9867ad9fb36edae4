"""Every command on four 16-bit bands, where the label depends on the fourth alone."""

import json
import shutil

import jax
import numpy as np
import onnxruntime
import pytest
import tifffile
from PIL import Image

import attnseg
from attnseg import ImageFormat
from attnseg.cli.main import main
from attnseg.image_format import convert_to_levels
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.storage.artifacts import Bundle, Run
from attnseg.training.resuming import choose_image_format
from attnseg.training.state import transfer_weights
from tests.arrays import compute_relative_error, make_pixels, make_random_variables
from tests.commands import make_train_command, run_evaluate
from tests.files import save_image
from tests.rasters import make_raster, save_tiff, write_four_band_pairs
from tests.storage.test_released import RELEASED

FIELDS = {
    "data.name": "folder",
    "model.head": "fcn",
    "model.fcn.width": 8,
    "model.output_stride": 8,
    "model.frozen": "backbone",
    "augment.crop": "64,64",
    "augment.scale_range": "1,1",
    "augment.vertical_flip": True,
    "augment.rotate90": True,
    "train.steps": 300,
    "train.batch_size": 4,
}
TWELVE_BIT_FORMAT = ImageFormat(4, "uint16", [(0, 4080)] * 4)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bands")
    write_four_band_pairs(directory / "data/train", range(8))
    write_four_band_pairs(directory / "data/val", range(8, 10))
    assert main(make_train_command(directory / "run", directory / "data", FIELDS)) == 0
    return directory


def test_training_learns_from_the_fourth_band(directory, tmp_path):
    assert attnseg.load(directory / "run")[0].image_format == TWELVE_BIT_FORMAT
    assert run_evaluate(directory / "run", tmp_path, f"--report={tmp_path / 'a.html'}")["miou"] > 90


def test_bundle_predicts_georeferenced_masks_and_rejects_rgb_images(directory, tmp_path, capsys):
    assert main(["export", f"--workdir={directory / 'run'}", f"--out={tmp_path / 'bundle'}"]) == 0
    inputs = [
        directory / "data/val/images",
        save_image(tmp_path / "photo.png", make_pixels(64, 64)),
    ]
    options = [f"--workdir={tmp_path / 'bundle'}", f"--out={tmp_path}/out", "--overlays"]
    assert main(["predict", *options, *map(str, inputs)]) == 1
    assert "photo.png has 8-bit RGB, but the model takes 4 bands" in capsys.readouterr().err
    with tifffile.TiffFile(tmp_path / "out/scene8.tif") as tiff:
        assert tiff.geotiff_metadata["ModelTiepoint"][3:5] == [500_000, 4_000_000]
        expected = np.asarray(Image.open(directory / "data/val/masks/scene8.png"))
        assert (tiff.asarray() == expected).mean() > 0.9


def test_exported_graphs_accept_raw_samples(directory, tmp_path):
    images = attnseg.read_image(directory / "data/val/images/scene8.tif")[None]
    for name in ("model.onnx", "model.stablehlo"):
        options = [f"--workdir={directory / 'run'}", f"--out={tmp_path / name}", "--size=64"]
        assert main(["export", *options]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.stablehlo").read_bytes()))
    expected = attnseg.apply(*attnseg.load(directory / "run"), images)
    for logits in (session.run(None, {"images": images})[0], exported.call(images)):
        assert compute_relative_error(logits, expected) < 1e-4
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["image_format"])
    assert ImageFormat(**metadata) == TWELVE_BIT_FORMAT


def test_resumed_run_keeps_its_intensity_range(directory, tmp_path):
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    Run(tmp_path / "run").final_scores_file.unlink()
    for path in write_four_band_pairs(tmp_path / "data/val", (10, 11)).glob("images/scene1*"):
        save_tiff(path, tifffile.imread(path) << 4)
    assert main(make_train_command(tmp_path / "run", tmp_path / "data", FIELDS)) == 0
    assert Run(tmp_path / "run").read_metadata().image_format == TWELVE_BIT_FORMAT


def test_format_2_run_keeps_the_high_byte_of_16_bit_rgb():
    dataset_format = ImageFormat(3, "uint16", [(0, 4080)] * 3)
    image_format = choose_image_format(dataset_format, Run(RELEASED / "run2").read_metadata())
    image = make_raster(3, "uint16")
    assert np.abs(convert_to_levels(image, image_format) - (image >> 8)).max() < 1


def test_fine_tuning_adapts_rgb_and_rejects_other_band_counts(directory):
    source = Bundle(RELEASED / "bundle1")
    arguments = source.read_metadata().model | {"image_format": TWELVE_BIT_FORMAT}
    initial_variables = make_random_variables(get_variable_shapes(build_model(**arguments)))
    classes = source.read_metadata().classes
    variables = transfer_weights(initial_variables, arguments, classes, source)
    stem = variables["params"]["backbone"]["stem"]
    expected = source.read_weights()["params/backbone/stem/kernel"].sum(2)
    assert stem["kernel"].shape[2] == 4
    assert compute_relative_error(stem["kernel"].sum(2), expected) < 1e-5
    with pytest.raises(attnseg.AttnsegError, match=r"takes 4 bands of uint16, but .* 8-bit RGB"):
        transfer_weights(
            initial_variables, source.read_metadata().model, [], Run(directory / "run")
        )
