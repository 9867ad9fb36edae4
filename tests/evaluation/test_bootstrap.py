import dataclasses

import numpy as np
import pytest
from scipy import stats

from attnseg import AttnsegError
from attnseg.evaluation.bootstrap import choose_block_length
from attnseg.evaluation.scores import compare_scores, compute_seed_margin
from tests.scores import make_confusion_matrices, make_scores


def make_model_scores(accuracy, **options):
    return make_scores(make_confusion_matrices(accuracy, **options))


def compute_reference_miou(matrices):
    total = np.sum(matrices, 0)
    return 100 * np.mean(np.diag(total) / (total.sum(0) + total.sum(1) - np.diag(total)))


def compute_scipy_interval(statistic, image_count):
    options = {"vectorized": False, "method": "percentile", "n_resamples": 4000, "rng": 0}
    return stats.bootstrap([np.arange(image_count)], statistic, **options).confidence_interval


def test_intervals_match_scipy_bootstrap():
    first = np.array(list(make_confusion_matrices(0.7)))
    second = np.array(list(make_confusion_matrices(0.68, seed=1)))
    expected = compute_scipy_interval(lambda i: compute_reference_miou(first[i]), 40)
    expected_paired = compute_scipy_interval(
        lambda i: compute_reference_miou(first[i]) - compute_reference_miou(second[i]), 40
    )
    assert make_scores(first).miou_interval == pytest.approx(expected, abs=0.5)
    comparison = compare_scores([(make_scores(first), make_scores(second))])
    assert comparison.interval == pytest.approx(expected_paired, abs=0.1)


def test_interval_coverage_is_near_the_confidence_level():
    true_miou = 100 * 0.7 / (2 - 0.7)
    intervals = [make_model_scores(0.7, seed=i, data_seed=i).miou_interval for i in range(100)]
    assert 88 <= sum(low < true_miou < high for low, high in intervals) <= 99


def test_block_bootstrap_keeps_the_interval_width_for_repeated_frames():
    scenes = list(make_confusion_matrices(0.7, image_count=60))
    frame_scores = make_scores(matrix for matrix in scenes for _ in range(4))
    block_scores = dataclasses.replace(frame_scores, block_length=choose_block_length(240))
    expected_width = np.ptp(make_scores(scenes).miou_interval)
    assert np.ptp(frame_scores.miou_interval) == pytest.approx(expected_width / 2, rel=0.1)
    assert np.ptp(block_scores.miou_interval) == pytest.approx(expected_width, rel=0.25)


def test_paired_bootstrap_detects_a_difference_within_overlapping_intervals():
    model = make_model_scores(0.7, seed=0)
    worse_model = make_model_scores(0.68, seed=1)
    equal_model = make_model_scores(0.7, seed=2)
    assert model.miou_interval.low < worse_model.miou < model.miou
    assert compare_scores([(model, worse_model)]).verdict == "better"
    assert compare_scores([(worse_model, model)]).verdict == "worse"
    assert compare_scores([(model, equal_model)]).verdict == "within noise"
    assert compare_scores([(model, model)]).verdict == "within noise"
    assert compare_scores([(model, worse_model)], seed_margin=5).verdict == "within noise"


def test_seed_margin_of_two_models_matches_a_paired_t_test():
    miou = np.array([[60.0, 63.0, 61.5], [59.0, 62.5, 59.5]])
    low, high = stats.ttest_rel(*miou).confidence_interval()
    scores = make_model_scores(0.7)  # Identical scores have no variance between images.
    interval = compare_scores([(scores, scores)] * 3, compute_seed_margin(miou)).interval
    assert interval == pytest.approx([(low - high) / 2, (high - low) / 2])


def test_single_image_has_no_interval():
    scores = make_model_scores(0.7, image_count=1)
    assert scores.miou_interval is None
    assert "interval" not in scores.format_summary()
    with pytest.raises(AttnsegError, match="two or more"):
        compare_scores([(scores, scores)])


@pytest.mark.parametrize("options", [{"image_count": 1}, {"data_seed": 1}])
def test_compare_scores_rejects_different_data(options):
    with pytest.raises(AttnsegError, match="different images or labels"):
        compare_scores([(make_model_scores(0.7, **options), make_model_scores(0.7))])
