"""Test-time augmentation and sliding windows, against NumPy references."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnseg import ops
from attnseg.inference.bucketing import pad_to_bucket
from attnseg.inference.options import InferenceOptions
from attnseg.inference.tta import compute_class_scores
from attnseg.models.layers import round_up_to_padding
from tests.arrays import compute_relative_error, make_normal_array, make_pixels
from tests.equations import resize, softmax

PROJECTION = make_normal_array(3, 4) / 100


def apply_pointwise_model(images, sizes):
    return images @ PROJECTION


def apply_context_model(images, sizes):
    """Compute logits that depend on the global mean and on the column index."""
    ramp = jnp.arange(images.shape[2])[:, None] * jnp.arange(4) / 50
    return (images + ops.adaptive_avg_pool(images, 1, sizes)) @ PROJECTION + ramp


def apply_numpy_context_model(image):
    ramp = np.outer(range(image.shape[1]), range(4)) / 50
    return (image + image.mean((0, 1))) @ PROJECTION + ramp


def compute_batch_scores(forward, options, images):
    """Run the images in one batch with extra padding, and remove the padding from the results."""
    shape = [round_up_to_padding(max(x.shape[axis] for x in images) + 40) for axis in (0, 1)]
    batch = pad_to_bucket(images, shape, len(images))
    scores = np.asarray(jax.jit(partial(compute_class_scores, forward, options))(*batch))
    return [y[: x.shape[0], : x.shape[1]] for x, y in zip(images, scores, strict=True)]


@pytest.mark.parametrize("shape", [(1, 1), (31, 200), (64, 64), (65, 129)])
def test_sliding_window_does_not_change_a_pointwise_model(shape):
    image = make_pixels(*shape)
    options = InferenceOptions(window=(64, 64))
    (scores,) = compute_batch_scores(apply_pointwise_model, options, [image])
    assert compute_relative_error(scores, image @ PROJECTION) < 1e-5


@pytest.mark.parametrize("window", [(50, 40), (200, 64)])
def test_sliding_window_handles_different_sizes_in_one_batch(window):
    images = [make_pixels(97, 128), make_pixels(45, 70)]
    options = InferenceOptions(window=window, overlap=0.25)
    batch_scores = compute_batch_scores(apply_context_model, options, images)
    for image, scores in zip(images, batch_scores, strict=True):
        sums = np.zeros(scores.shape)
        counts = np.zeros(scores.shape)
        tops, lefts = (
            {*range(0, length - size, round(size * 0.75)), max(length - size, 0)}
            for length, size in zip(image.shape[:2], window, strict=True)
        )
        for region in [np.s_[y : y + window[0], x : x + window[1]] for y in tops for x in lefts]:
            sums[region] += apply_numpy_context_model(image[region])
            counts[region] += 1
        assert compute_relative_error(scores, sums / counts) < 1e-5


def test_scales_and_flips_sum_probabilities():
    images = [make_pixels(37, 53), make_pixels(60, 21)]
    options = InferenceOptions(scales=(0.5, 1.0, 1.75), flip=True)
    batch_scores = compute_batch_scores(apply_context_model, options, images)
    for image, scores in zip(images, batch_scores, strict=True):
        shape = image.shape[:2]
        expected = 0
        for scale in options.scales:
            for column_step in (1, -1):
                view = resize(image[:, ::column_step], [int(size * scale + 0.5) for size in shape])
                expected += softmax(resize(apply_numpy_context_model(view), shape))[
                    :, ::column_step
                ]
        assert compute_relative_error(scores, expected) < 1e-4


def test_tta_does_not_shift_a_thin_line_near_the_edge():
    def apply_threshold_model(images, sizes):
        return images[..., :2] * np.array([0, 0.1]) + np.array([12, 0])

    image = np.zeros((97, 131, 3), np.uint8)
    image[:, 128] = 255
    options = InferenceOptions(scales=(1.0, 1.5), flip=True, window=(64, 64))
    (scores,) = compute_batch_scores(apply_threshold_model, options, [image])
    np.testing.assert_array_equal(scores.argmax(-1), image[..., 0] > 0)
