import numpy as np
import pytest

import attnseg
from attnseg.data.datasets import DATASETS
from attnseg.data.split_cache import open_split
from attnseg.evaluation.evaluator import evaluate_split
from attnseg.evaluation.metrics import compute_overlaps
from attnseg.inference.batch_prediction import compute_confusion_matrices
from attnseg.inference.options import InferenceOptions
from attnseg.models.factory import build_model, get_variable_shapes
from tests.arrays import make_random_variables
from tests.files import write_camvid


@pytest.fixture(scope="module")
def network():
    model = build_model(head="fcn", backbone="resnet18", num_classes=11, output_stride=32, width=8)
    return model, make_random_variables(get_variable_shapes(model))


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    shapes = [(40, 56), (33, 71), (20, 20)]
    root = write_camvid(tmp_path_factory.mktemp("data"), [("val", 7)], shapes)
    return open_split(DATASETS["camvid"], str(root), "val")


def test_confusion_matrix_is_independent_of_batch_size(network, split):
    counts = np.zeros((256, 11), int)  # Row 255 collects the ignored pixels.
    for example in split:
        prediction = np.asarray(attnseg.apply(*network, example.image)).argmax(-1)
        np.add.at(counts, (example.label, prediction), 1)
    assert counts.any(0).sum() > 1  # More than one class is predicted.
    expected = counts[:11]
    for batch_size in (1, 2, 4):
        scores = evaluate_split(*network, split, InferenceOptions(), [], batch_size).scores
        np.testing.assert_array_equal(scores.confusion, expected)
        assert len(scores.image_overlaps) == 7
        assert scores.block_length == 2  # CamVid consists of video frames.
        total_overlaps = sum(scores.image_overlaps.values())
        np.testing.assert_array_equal(total_overlaps, compute_overlaps(expected))


def test_tiled_evaluation_counts_each_pixel_once(network, split):
    counts = np.zeros((256, 11), int)

    def count_pixels(example, prediction):
        np.add.at(counts, (example.label, prediction), 1)

    options = InferenceOptions(tile=32)
    scores = evaluate_split(*network, split, options, [], on_prediction=count_pixels).scores
    assert "tile" in scores.protocol
    np.testing.assert_array_equal(scores.confusion, counts[:11])


@pytest.mark.parametrize(("num_classes", "dtype"), [(255, np.uint8), (300, np.uint16)])
def test_device_confusion_matrix_counts_the_last_class_but_not_the_ignore_index(num_classes, dtype):
    values = np.array([0, num_classes - 1, np.iinfo(dtype).max], dtype)
    rng = np.random.default_rng(0)
    labels = rng.choice(values, (2, 9, 7))
    predictions = rng.choice(values[:2], (2, 9, 7))
    expected = [attnseg.confusion_matrix(labels[i], predictions[i], num_classes) for i in range(2)]
    np.testing.assert_array_equal(
        compute_confusion_matrices(labels, predictions, num_classes), expected
    )


def test_protocol_describes_the_data_and_the_options(network, split):
    train_hashes = [split.hashes[0][0], split.hashes[1][1], "0" * 16]
    scores = evaluate_split(*network, split, InferenceOptions(crop=16), train_hashes).scores
    # About a twelfth of the pixels have the ignore index.
    assert 0.8 * 7 * 16**2 < scores.confusion.sum() <= 7 * 16**2
    assert scores.protocol == (
        "camvid val, 7 images, 2 OF THEM TRAINED ON; "
        "whole image, single scale, no flip, scored on a 16x16 centre crop; float32"
    )
