"""Training augmentation and the centre crop."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnseg import ImageFormat
from attnseg.data.transforms import Augmentation, crop_centre
from attnseg.data.types import Example
from tests.arrays import make_pixels
from tests.equations import resize
from tests.files import make_mask


def make_example(shape, channel_count=3, dtype="uint8"):
    """Return an example in which every band's level is its label."""
    label = make_pixels(*shape)[..., 0] // 2
    level_scale = 1 if dtype == "uint8" else 16
    ranges = () if dtype == "uint8" else [(0, 255 * level_scale)] * channel_count
    image = np.dstack([label.astype(dtype) * level_scale] * channel_count)
    return Example("", image, label), ImageFormat(channel_count, dtype, ranges)


@given(st.integers(1, 90), st.integers(1, 90), st.integers(0, 1000))
def test_mask_stays_aligned_and_has_no_new_labels(height, width, seed):
    label = make_mask([0, 2], (height, width), seed)[1]
    example = Example("", np.stack([label * 100] * 3, -1), label)
    augment = Augmentation((32, 48), (0.5, 2.0), flip=True, rare_crops=0.5)
    crop = augment(example, np.random.default_rng(seed))
    valid = np.s_[: crop["size"][0], : crop["size"][1]]
    assert set(np.unique(crop["label"][valid])) <= {0, 2}
    assert (crop["label"] != 255).sum() == crop["size"].prod()
    # The nearest pixel has at least a quarter of a bilinear sample's weight.
    assert np.abs(crop["image"][valid][..., 0] - 100.0 * crop["label"][valid]).max() <= 151


@pytest.mark.parametrize("scale", [0.5, 1.0, 1.75])
def test_scaling_matches_reference_resize_and_flips_image_with_mask(scale):
    example = Example("", make_pixels(20, 28), make_pixels(20, 28)[..., 0] // 16)
    size = (int(20 * scale), int(28 * scale))
    augment = Augmentation(size, scale_choices=(scale,), flip=True)
    rows, columns = (((np.arange(length) + 0.5) / scale).astype(int) for length in size)
    directions = set()
    for seed in range(8):
        crop = augment(example, np.random.default_rng(seed))
        expected = resize(example.image, size)
        errors = {step: np.abs(crop["image"][:, ::step] - expected).max() for step in (1, -1)}
        direction = min(errors, key=errors.get)
        directions.add(direction)
        assert errors[direction] <= 1.001
        np.testing.assert_array_equal(
            crop["label"][:, ::direction], example.label[rows][:, columns]
        )
    assert directions == {1, -1}


@pytest.mark.parametrize("rare_fraction", [0, 0.5, 1])
def test_rare_crops_target_small_class_but_not_tiny_or_ignored_regions(rare_fraction):
    label = np.zeros((300, 400), np.uint8)
    label[20:30, 370:380] = 1
    label[280:284, 10:14] = 2  # Below the minimum area.
    label[280:290, 380:390] = 255
    example = Example("", make_pixels(300, 400), label)
    rng = np.random.default_rng(0)
    augment = Augmentation((32, 32), (0.5, 2.0), flip=True, rare_crops=rare_fraction)
    crops = np.stack([augment(example, rng)["label"] for _ in range(300)])
    frequencies = [(crops == value).any((1, 2)).mean() for value in (1, 2, 255)]
    np.testing.assert_allclose(frequencies, [0.97 * rare_fraction, 0, 0], atol=0.06)


def test_rare_crop_accepts_fully_ignored_mask():
    example = Example("", make_pixels(40, 40), np.full((40, 40), 255, np.uint8))
    crop = Augmentation((8, 8), rare_crops=1)(example, np.random.default_rng(0))
    assert crop["size"].tolist() == [8, 8]


def test_padding_is_the_mean_colour():
    crop = Augmentation((50, 60))(Example("", *make_mask(range(5))), np.random.default_rng(0))
    assert crop["image"][-1, -1].tolist() == [124, 116, 104]


def test_colour_jitter_changes_only_the_image():
    example = Example("", *make_mask(range(5)))
    crop = Augmentation((40, 56), colour_jitter=0.3)(example, np.random.default_rng(0))
    np.testing.assert_array_equal(crop["label"], example.label)
    assert 1 < np.abs(crop["image"] - example.image.astype(int)).mean() < 60


def test_crop_centre_resizes_shorter_edge_and_keeps_centre():
    label = np.tile(np.arange(8, dtype=np.uint8), (4, 1))
    crop = crop_centre(Example("", make_pixels(4, 8), label), 8)
    assert crop.label[0].tolist() == [2, 2, 3, 3, 4, 4, 5, 5]


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [({"vertical_flip": True}, 2), ({"rotate90": True}, 4), ({"rotate90": True, "flip": True}, 8)],
)
def test_flips_and_rotations_give_exact_symmetries(options, expected_count):
    example, _ = make_example((5, 7))
    label = example.label
    symmetries = [np.rot90(mask, count) for mask in (label, label[::-1]) for count in range(4)]
    indices = set()
    for seed in range(60):
        crop = Augmentation((8, 9), **options)(example, np.random.default_rng(seed))
        valid = tuple(map(slice, crop["size"]))
        np.testing.assert_array_equal(crop["image"][valid][..., 0], crop["label"][valid])
        matches = [np.array_equal(crop["label"][valid], symmetry) for symmetry in symmetries]
        indices.add(matches.index(True))
    assert len(indices) == expected_count
    assert ("rotate90" in options) or indices == {0, 4}


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32"])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4, 5, 16])
def test_every_format_gives_aligned_levels(channel_count, dtype):
    example, image_format = make_example((20, 40), channel_count, dtype)
    options = {"flip": True, "vertical_flip": True, "rotate90": True, "image_format": image_format}
    for seed in range(4):
        crop = Augmentation((16, 24), **options)(example, np.random.default_rng(seed))
        valid = tuple(map(slice, crop["size"]))
        assert (crop["image"][valid] == crop["label"][valid][..., None]).all()
        augment = Augmentation((16, 24), (0.5, 2), colour_jitter=0.3, **options)
        image = augment(example, np.random.default_rng(seed))["image"]
        assert image.shape == (16, 24, channel_count)
        assert image.dtype == image_format.level_format.dtype


@pytest.mark.parametrize("is_tall", [False, True])
@pytest.mark.parametrize(("length", "scale"), [(64, 1), (64, 1 / 625), (40_000, 1)])
def test_long_images_stay_within_opencv_4_size_limit(monkeypatch, is_tall, length, scale):
    def warp_with_limit(image, matrix, size, warp=cv2.warpAffine, **options):
        assert max(*image.shape, *size) < 32_767
        return warp(image, matrix, size, **options)

    monkeypatch.setattr(cv2, "warpAffine", warp_with_limit)
    step = -1 if is_tall else 1
    example, _ = make_example((3, 40_000)[::step])
    augment = Augmentation((3, length)[::step], scale_choices=(scale,), flip=True)
    for seed in range(4):
        crop = augment(example, np.random.default_rng(seed))
        valid = tuple(map(slice, crop["size"]))
        np.testing.assert_array_equal(crop["image"][valid][..., 0], crop["label"][valid])
