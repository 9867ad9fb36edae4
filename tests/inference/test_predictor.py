import itertools
from pathlib import Path
from unittest import mock

import flax.linen as nn
import numpy as np
import pytest
from PIL import Image

import attnseg
from attnseg import AttnsegError, ImageFormat, InferenceOptions, Predictor
from attnseg.data.mask_io import encode_mask_image
from attnseg.inference import predictor as predictor_module
from attnseg.workflows.predict import predict
from tests.arrays import make_pixels
from tests.equations import softmax
from tests.files import save_image
from tests.inference.networks import make_network

BUNDLE = Path(__file__).parents[1] / "storage/released/bundle2"
IMAGE = make_pixels(24, 40)


class GlobalMeanHead(nn.Module):
    """Averages over the whole array, so padding would change its output."""

    num_classes: int

    @nn.compact
    def __call__(self, stages, ctx):
        x = stages["stage4"] - stages["stage4"].mean((1, 2), keepdims=True)
        return {"out": attnseg.Conv(self.num_classes, name="classifier")(x, ctx)}


@pytest.fixture(scope="module")
def network():
    return make_network("fcn")


@pytest.fixture(scope="module")
def predictor(network):
    predictor = Predictor(*network)
    predictor.predict(IMAGE)  # The first shape is the unpadded one.
    return predictor


def compute_reference_mask(network, image):
    return np.asarray(attnseg.apply(*network, image)).argmax(-1)


def test_predict_matches_the_argmax_and_softmax_of_apply(network, predictor):
    logits = np.asarray(attnseg.apply(*network, IMAGE))
    mask = predictor.predict(IMAGE)
    assert isinstance(mask, np.ndarray)
    assert mask.dtype == np.uint8
    assert len(np.unique(mask)) > 1
    np.testing.assert_array_equal(mask, logits.argmax(-1))
    mask, confidence = predictor.predict_with_confidence(IMAGE)
    np.testing.assert_array_equal(mask, logits.argmax(-1))
    np.testing.assert_allclose(confidence, softmax(logits).max(-1), atol=0.51 / 255)
    assert predictor.classes == ["0", "1", "2"]


def test_predict_accepts_equivalent_representations(predictor, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # The Orientation tag: rotate clockwise to display.
    path = save_image(tmp_path / "rotated.png", np.rot90(IMAGE), exif=exif)
    opaque = np.dstack([IMAGE, np.full(IMAGE.shape[:2], 255, np.uint8)])
    expected = predictor.predict(IMAGE)
    for image in (path, str(path), Image.open(path), opaque, IMAGE + 0.2, IMAGE.tolist()):
        np.testing.assert_array_equal(predictor.predict(image), expected)
    grey = IMAGE[..., 0]
    expected = predictor.predict(np.dstack([grey] * 3))
    for image in (grey, grey[..., None], Image.fromarray(grey)):
        np.testing.assert_array_equal(predictor.predict(image), expected)


def test_predict_keeps_the_batch_axis(predictor):
    images = make_pixels(3, 24, 40)
    np.testing.assert_array_equal(predictor.predict(images), [*map(predictor.predict, images)])
    assert predictor.predict(images[:1]).shape == (1, 24, 40)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("missing.jpg", "is missing.jpg, which does not exist"),
        (Path(), "is a directory"),
        (IMAGE / 255, "is float64 from 0 to 1, but the model takes uint8 from 0 to 255"),
        (IMAGE * np.uint16(16), "is uint16 from 0 to 4080"),
        (np.moveaxis(IMAGE, -1, 0), r"has shape \(3, 24, 40\).*Move the channel axis"),
        (np.dstack([IMAGE, IMAGE]), r"has shape \(24, 40, 6\); expected \[height, width, 3\]"),
        (IMAGE[:0], r"has shape \(0, 40, 3\)"),
        (["a.jpg", "b.jpg"], "has type list.*predict_many"),
        ([IMAGE, IMAGE[1:]], "has type list.*predict_many"),
        ([Image.fromarray(IMAGE)] * 2, "is a list of PIL images.*predict_many"),
        (None, "has type NoneType"),
    ],
)
def test_predict_names_the_invalid_argument(predictor, image, message):
    with pytest.raises(AttnsegError, match=f"^`image` .*{message}"):
        predictor.predict(image)


def test_constructor_names_the_invalid_argument(network):
    model, variables = network
    for arguments, message in [
        ({"variables": variables["params"]}, '`variables` has no "params"'),
        ({"options": {"flip": True}}, "`options` has type dict"),
        ({"batch_size": None}, "`batch_size` is None"),
        ({"batch_size": -1}, "`batch_size` is -1"),
    ]:
        with pytest.raises(AttnsegError, match=message):
            Predictor(model, **{"variables": variables, **arguments})


def test_many_sizes_reuse_one_padded_executable(network):
    predictor = Predictor(*network)
    shapes = [IMAGE.shape[:2], *itertools.product((20, 37, 64), (9, 50, 63))]
    spy = mock.Mock(wraps=predictor_module.predict_batch)
    with mock.patch.object(predictor_module, "predict_batch", spy):
        masks = [predictor.predict(make_pixels(*shape)) for shape in shapes]
    assert [mask.shape for mask in masks] == shapes
    batch_shapes = {call.args[-2].shape[1:3] for call in spy.call_args_list}
    assert batch_shapes == {IMAGE.shape[:2], (128, 128)}
    expected = compute_reference_mask(network, make_pixels(*shapes[5]))
    np.testing.assert_array_equal(masks[5], expected)


def test_custom_head_gets_unpadded_images():
    network = make_network(GlobalMeanHead)
    predictor = Predictor(*network)
    predictor.predict(make_pixels(16, 16))
    np.testing.assert_array_equal(predictor.predict(IMAGE), compute_reference_mask(network, IMAGE))


def test_predict_many_keeps_the_order_with_batches_and_tiles(network, tmp_path):
    options = InferenceOptions(tile=48)
    shapes = [(20, 30), (100, 90), (64, 64), (20, 30), (5, 5)]
    images = [make_pixels(*shape, seed=index) for index, shape in enumerate(shapes)]
    expected = [*map(Predictor(*network, options).predict, images)]
    sources = [save_image(tmp_path / "a.png", images[0]), Image.fromarray(images[1]), *images[2:]]
    masks = Predictor(*network, options, batch_size=2).predict_many(iter(sources))
    for mask, expected_mask in zip(masks, expected, strict=True):
        np.testing.assert_array_equal(mask, expected_mask)


def test_predict_many_is_lazy_and_copies_a_reused_buffer(predictor):
    seeds = itertools.count()

    def generate_frames():
        frame = np.empty_like(IMAGE)
        for seed in seeds:
            frame[:] = make_pixels(24, 40, seed=seed)
            yield frame

    np.testing.assert_array_equal(
        next(predictor.predict_many(generate_frames())), predictor.predict(IMAGE)
    )
    assert next(seeds) < 50


def test_predict_many_names_the_invalid_element(predictor):
    assert list(predictor.predict_many([])) == []
    for images, message in [
        ("a.jpg", "expected an iterable"),
        (IMAGE, "which is one image"),
        (IMAGE[..., :1], "which is one image"),
        (np.dstack([IMAGE, IMAGE[..., 0]]), "which is one image"),
        ([IMAGE, IMAGE / 255], r"`images\[1\]` is float64"),
        ([IMAGE[None]], r"`images\[0\]` is a batch"),
    ]:
        with pytest.raises(AttnsegError, match=message):
            list(predictor.predict_many(images))


def test_predict_reads_all_band_files(tmp_path):
    predictor = Predictor(*make_network("fcn", image_format=ImageFormat(2)), band_file_count=2)
    paths = [save_image(tmp_path / f"case_000{band}.png", IMAGE[..., band]) for band in range(2)]
    np.testing.assert_array_equal(predictor.predict(paths[0]), predictor.predict(IMAGE[..., :2]))


def test_loaded_predictor_matches_the_written_masks(tmp_path, capsys):
    path = save_image(tmp_path / "images/photo.jpg", make_pixels(70, 90))
    options = {"flip": True, "tile": 48}
    mask_paths = predict(BUNDLE, path.parent, tmp_path / "masks", **options, progress=False)
    assert mask_paths == [tmp_path / "masks/photo.png"]
    assert capsys.readouterr().err == ""
    predictor = Predictor.load(BUNDLE, **options)
    schema = attnseg.load_legend(BUNDLE)
    assert predictor.options == InferenceOptions(**options)
    assert predictor.classes == list(schema.classes)
    expected = encode_mask_image(predictor.predict(path), schema)
    np.testing.assert_array_equal(Image.open(mask_paths[0]), expected)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "`inputs` is empty"),
        (IMAGE, {}, "use attnseg.Predictor"),
        ("a.jpg", {"submission": "ade"}, "`submission` is 'ade'"),
        ("a.jpg", {"head": "mine:Head"}, "`head` has no effect"),
    ],
)
def test_predict_workflow_rejects_invalid_arguments(tmp_path, inputs, options, message):
    with pytest.raises(AttnsegError, match=message):
        predict(BUNDLE, inputs, tmp_path / "masks", **options)
    assert not (tmp_path / "masks").exists()
