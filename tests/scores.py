"""Scores of synthetic predictions with a known pixel accuracy."""

import numpy as np

from attnseg.evaluation.metrics import compute_overlaps, confusion_matrix
from attnseg.evaluation.scores import Scores

PIXELS_PER_IMAGE = 400


def make_confusion_matrices(accuracy, image_count=40, seed=0, classes=3, data_seed=0):
    """Yield one matrix per image. Each image offsets `accuracy` by up to 0.25."""
    data_rng = np.random.default_rng(data_seed)
    prediction_rng = np.random.default_rng([1, seed])
    for _ in range(image_count):
        truth = data_rng.integers(0, classes, PIXELS_PER_IMAGE)
        accuracy_offset = data_rng.uniform(-0.25, 0.25)
        is_correct = prediction_rng.random(PIXELS_PER_IMAGE) < accuracy + accuracy_offset
        yield confusion_matrix(truth, np.where(is_correct, truth, (truth + 1) % classes), classes)


def make_scores(matrices, classes="abc", trained_on_count=0):
    matrices = list(matrices)
    overlaps = {f"image{index:03}": compute_overlaps(x) for index, x in enumerate(matrices)}
    return Scores(sum(matrices), list(classes), "synthetic", overlaps, trained_on_count)
