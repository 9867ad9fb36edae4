import dataclasses
import json

import numpy as np
import pytest

from attnseg.data.datasets import DATASETS
from attnseg.data.split_cache import open_split
from attnseg.evaluation.metrics import confusion_matrix
from attnseg.evaluation.scores import Scores, read_scores
from tests.files import save_image, write_cityscapes
from tests.scores import make_confusion_matrices, make_scores


def compute_scores(truth, prediction, classes="abc"):
    confusion = confusion_matrix(np.uint8(truth), np.uint8(prediction), len(classes))
    return Scores(confusion, classes, "", {})


def test_miou_excludes_an_absent_class_unless_it_is_predicted():
    scores = compute_scores([0, 0, 1, 1, 255], [0, 1, 1, 1, 2])
    assert scores.miou == pytest.approx(58.33, abs=0.005)
    assert scores.iou["c"] is None
    assert scores.pixel_accuracy == 75
    assert compute_scores([0, 0, 1, 1], [0, 2, 1, 1]).miou == pytest.approx(50)


def test_dice_precision_and_recall_match_per_pixel_counts():
    # Class c is never predicted, d is only predicted, and e is absent from both.
    rng = np.random.default_rng(0)
    truth = rng.choice([0, 1, 2, 255], 1000, p=[0.5, 0.2, 0.2, 0.1])
    prediction = rng.choice([0, 1, 3], 1000)
    scores = compute_scores(truth, prediction, "abcde")

    expected_dice = []
    for index, name in enumerate("abcde"):
        is_true = truth == index
        is_predicted = (prediction == index) & (truth != 255)
        precision = 100 * is_true[is_predicted].mean() if is_predicted.any() else None
        recall = 100 * is_predicted[is_true].mean() if is_true.any() else None
        total = is_true.sum() + is_predicted.sum()
        expected_dice.append(200 * (is_true & is_predicted).sum() / total if total else None)
        assert scores.precision[name] == pytest.approx(precision)
        assert scores.recall[name] == pytest.approx(recall)
    assert list(scores.dice.values()) == pytest.approx(expected_dice)
    assert expected_dice[2:] == [0, 0, None]
    assert scores.mean_dice == pytest.approx(np.mean(expected_dice[:4]))


def test_format_table_has_a_column_per_metric():
    scores = compute_scores([0, 0, 0, 0, 1], [0, 0, 0, 0, 0])
    assert scores.format_table().splitlines() == [
        "class     IoU    Dice  precision  recall",
        "a       80.00   88.89      80.00  100.00",
        "b        0.00    0.00          -    0.00",
        "c      absent       -          -       -",
    ]
    assert repr(scores) == "Scores(miou=40.00, mean_dice=44.44, pixel_accuracy=80.00)"
    assert "TRAINED ON" in dataclasses.replace(scores, trained_on_count=3).format_table()


def test_json_round_trip_is_independent_of_image_order(tmp_path):
    scores = make_scores(make_confusion_matrices(0.7), trained_on_count=3)
    reversed_overlaps = dict(reversed(scores.image_overlaps.items()))
    path = tmp_path / "scores.json"
    path.write_text(dataclasses.replace(scores, image_overlaps=reversed_overlaps).to_json())
    assert path.read_text() == scores.to_json()
    assert read_scores(path) == scores
    assert scores != make_scores(make_confusion_matrices(0.6), trained_on_count=3)


def test_read_scores_accepts_files_without_dice_precision_and_recall(tmp_path):
    scores = make_scores(make_confusion_matrices(0.7))
    fields = json.loads(scores.to_json())
    for name in ("mean_dice", "dice", "precision", "recall"):
        assert list(fields).index(name) == list(fields).index("iou") + 1
        assert fields.pop(name) == getattr(scores, name)
    path = tmp_path / "scores.json"
    path.write_text(json.dumps(fields))
    assert read_scores(path).dice == scores.dice


def test_cityscapes_scores_equal_the_official_scripts(tmp_path):
    from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official
    from cityscapesscripts.helpers.labels import trainId2label

    split = open_split(DATASETS["cityscapes"], str(write_cityscapes(tmp_path)), "val")
    classes = split.dataset.label_schema.classes
    label_ids = np.uint8([trainId2label[index].id for index in range(19)])
    rng = np.random.default_rng(0)
    confusion = 0
    prediction_paths = []
    for example in split:
        random_labels = rng.integers(0, 17, example.label.shape, np.uint8)
        is_correct = (rng.random(random_labels.shape) < 0.7) & (example.label != 255)
        prediction = np.where(is_correct, example.label, random_labels)
        confusion += confusion_matrix(example.label, prediction, 19)
        path = save_image(tmp_path / f"out/{example.id}.png", label_ids[prediction])
        prediction_paths.append(str(path))
    scores = Scores(confusion, list(classes), "", {})

    official.args.evalInstLevelScore = False
    official.args.quiet = True
    official.args.JSONOutput = False
    truth_paths = [str(sample.mask) for sample in split.samples]
    reference = official.evaluateImgLists(prediction_paths, truth_paths, official.args)
    assert scores.miou == pytest.approx(100 * reference["averageScoreClasses"], abs=1e-9)
    for name, iou in scores.iou.items():
        expected = 100 * reference["classScores"][name]
        assert (np.nan if iou is None else iou) == pytest.approx(expected, abs=1e-9, nan_ok=True)
    assert list(classes.values()) == [trainId2label[index].color for index in range(19)]
