from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnseg import AttnsegError
from attnseg.losses import (
    LossOptions,
    border_targets,
    compute_class_weights,
    compute_total_loss,
    cross_entropy,
    dice_loss,
    focal_loss,
)
from tests.arrays import assert_values_and_gradients_close, make_normal_array
from tests.equations import sigmoid, softmax

HEAD = SimpleNamespace(num_classes=3, aux_weight=0.4, border_weight=0.5)
LABELS = np.random.default_rng(0).integers(0, 3, (1, 16, 16), np.uint8)


def make_outputs(**channel_counts):
    return {
        name: make_normal_array(1, 16, 16, count, seed=index)
        for index, (name, count) in enumerate(channel_counts.items())
    }


def test_cross_entropy_averages_over_labelled_pixels():
    logits = make_normal_array(1, 1, 3, 4)
    labels = np.array([[[2, 255, 0]]], np.uint8)
    p = softmax(logits)[0, 0]
    assert cross_entropy(logits, labels) == pytest.approx(-np.log(p[0, 2] * p[2, 0]) / 2, 1e-5)


def test_cross_entropy_with_class_weights_is_a_weighted_mean():
    weights = compute_class_weights([900, 0, 100, 225], 0.5)
    np.testing.assert_allclose(weights, [1, 30, 3, 2])
    logits = make_normal_array(1, 1, 3, 4)
    labels = np.array([[[2, 255, 0]]], np.uint8)
    p = softmax(logits)[0, 0]
    expected = -(3 * np.log(p[0, 2]) + np.log(p[2, 0])) / 4
    assert cross_entropy(logits, labels, class_weights=weights) == pytest.approx(expected, 1e-5)
    assert cross_entropy(logits, np.full_like(labels, 255), weights) == 0


def test_cross_entropy_rejects_wrong_number_of_class_weights():
    with pytest.raises(AttnsegError, match=r"`class_weights` has shape \(2,\), but .* 3 classes"):
        cross_entropy(make_normal_array(1, 16, 16, 3), LABELS, np.ones(2))


def test_cross_entropy_accepts_class_weights_as_list():
    logits = make_normal_array(1, 16, 16, 3)
    expected = cross_entropy(logits, LABELS, np.array([1.0, 2.0, 3.0]))
    assert cross_entropy(logits, LABELS, [1.0, 2.0, 3.0]) == expected


@pytest.mark.parametrize("num_classes", [256, 300])
def test_losses_of_uint8_labels_match_int32_with_more_than_255_classes(num_classes):
    head = SimpleNamespace(num_classes=num_classes)
    outputs = make_outputs(out=num_classes, border=1)
    labels = np.tile(np.repeat([100, 255], 8), (1, 16, 1))
    _, actual = compute_total_loss(head, outputs, jnp.asarray(labels, jnp.uint8), None)
    _, expected = compute_total_loss(head, outputs, jnp.asarray(labels, jnp.int32), None)
    assert actual == expected


@pytest.mark.parametrize(("min_fraction", "kept_count"), [(0.1, 2), (0.5, 3), (0.8, 4), (1, 5)])
def test_ohem_keeps_pixels_below_threshold_and_at_least_min_fraction(min_fraction, kept_count):
    p = np.array([0.2, 0.6, 0.8, 0.9, 0.95, 0.01])
    logits = np.log(np.stack([p, 1 - p], -1)).repeat(8, 0)[None, None]
    labels = np.array([0, 0, 0, 0, 0, 255], np.uint8).repeat(8)[None, None]
    loss = cross_entropy(logits, labels, hard_pixels=min_fraction)
    assert loss == pytest.approx(-np.log(p[:kept_count]).mean(), 1e-5)


def test_ohem_propagates_nan():
    logits = np.full((1, 8, 8, 2), np.nan, np.float32)
    labels = np.zeros((1, 8, 8), np.uint8)
    compute_loss = jax.jit(lambda logits, labels: cross_entropy(logits, labels, hard_pixels=0.25))
    assert np.isnan(compute_loss(logits, labels))


def test_dice_loss_averages_over_classes_present_in_batch():
    labels = np.random.default_rng(0).choice(np.array([0, 1, 3, 255], np.uint8), (2, 9, 13))

    def compute_expected(logits):
        p = jax.nn.softmax(jax.image.resize(logits, (*labels.shape, 4), "bilinear"))[labels != 255]
        masks = {index: labels[labels != 255] == index for index in (0, 1, 3)}
        scores = [
            2 * p[mask, index].sum() / (p[:, index] + mask).sum() for index, mask in masks.items()
        ]
        return 1 - sum(scores) / 3

    logits = make_normal_array(2, 5, 7, 4)
    assert_values_and_gradients_close(lambda x: dice_loss(x, labels), compute_expected, logits)


def test_focal_loss_matches_formula():
    p = sigmoid(np.array([1.0, -0.5]))
    expected = -0.25 * (1 - p[0]) ** 2 * np.log(p[0]) - 0.75 * p[1] ** 2 * np.log(1 - p[1])
    targets = np.array([[[1, 0, 1]]], bool)
    loss_mask = np.array([[[1, 1, 0]]], bool)
    loss = focal_loss(np.array([[[1.0, -0.5, 9.0]]]), targets, counted=loss_mask)
    assert loss == pytest.approx(expected / 2, 1e-5)


@pytest.mark.parametrize(
    ("row", "valid_width", "border_columns", "masked_columns"),
    [
        pytest.param([0] * 10 + [1] * 10, 20, range(6, 14), [], id="class boundary"),
        pytest.param([0] * 8 + [255] * 5 + [1] * 7, 20, range(4, 17), [], id="ignored outline"),
        pytest.param([0] * 8 + [255] * 12, 20, range(4, 12), range(12, 20), id="ignored region"),
        pytest.param([0] * 12 + [255] * 8, 12, [], range(12, 20), id="padding"),
        pytest.param(
            [0] * 11 + [1] + [255] * 8, 12, range(7, 12), range(12, 20), id="boundary near padding"
        ),
    ],
)
def test_border_targets_dilates_boundaries_and_masks_padding_and_ignored_pixels(
    row, valid_width, border_columns, masked_columns
):
    labels = np.tile(np.array(row, np.uint8), (1, 10, 1))
    sizes = jnp.array([[10, valid_width]])
    targets, loss_mask = border_targets(labels, sizes=sizes, void=255)
    assert np.flatnonzero(targets[0, 5]).tolist() == list(border_columns)
    assert np.flatnonzero(~loss_mask[0, 5]).tolist() == list(masked_columns)


def test_total_loss_selects_losses_by_output_name():
    outputs = make_outputs(out=3, aux2=3, border1=1, embedding=8, teacher_logits=3)
    expected = {
        "out": cross_entropy(outputs["out"], LABELS),
        "aux2": cross_entropy(outputs["aux2"], LABELS),
        "border1": focal_loss(outputs["border1"][..., 0], *border_targets(LABELS)),
    }
    total, terms = compute_total_loss(HEAD, outputs, LABELS, None)
    assert terms == expected
    expected_total = expected["out"] + 0.4 * expected["aux2"] + 0.5 * expected["border1"]
    np.testing.assert_allclose(total, expected_total, 1e-5)
    default_total, _ = compute_total_loss(SimpleNamespace(num_classes=3), outputs, LABELS, None)
    np.testing.assert_allclose(default_total, sum(expected.values()), 1e-5)


@pytest.mark.parametrize(
    ("channel_counts", "message"),
    [
        ({"logits": 3}, r"outputs \['logits'\]; expected one named 'out'"),
        ({"out": 4}, r"'out' has shape \(1, 16, 16, 4\); expected \[N, h, w, 3\]"),
        ({"out": 3, "aux1": 8}, r"'aux1' has shape .*; expected \[N, h, w, 3\]"),
        ({"out": 3, "border": 3}, r"'border' has shape .*; expected \[N, h, w, 1\]"),
    ],
)
def test_total_loss_rejects_invalid_outputs(channel_counts, message):
    with pytest.raises(AttnsegError, match=message):
        compute_total_loss(HEAD, make_outputs(**channel_counts), LABELS, None)


def test_total_loss_applies_ohem_and_dice_only_to_main_output():
    x = make_normal_array(1, 16, 16, 3) + 2 * np.eye(3, dtype=np.float32)[LABELS]
    options = LossOptions(hard_pixels=0.25, dice=2)
    main_loss = cross_entropy(x, LABELS, hard_pixels=0.25) + 2 * dice_loss(x, LABELS)
    total, _ = compute_total_loss(HEAD, {"out": x, "aux": x}, LABELS, None, options)
    np.testing.assert_allclose(total, main_loss + 0.4 * cross_entropy(x, LABELS), 1e-5)


@pytest.mark.parametrize("options", [LossOptions(), LossOptions(np.ones(3), 0.25, 1)])
@pytest.mark.parametrize("scale", [1, 1e4])
def test_total_loss_and_gradients_are_zero_if_all_pixels_are_ignored(scale, options):
    outputs = {name: scale * x for name, x in make_outputs(out=3, aux=3, border1=1).items()}
    labels = np.full_like(LABELS, 255)
    compute_loss_and_gradients = jax.value_and_grad(
        lambda outputs: compute_total_loss(HEAD, outputs, labels, None, options)[0]
    )
    loss, gradients = jax.jit(compute_loss_and_gradients)(outputs)
    assert loss == 0
    assert all((gradient == 0).all() for gradient in gradients.values())
