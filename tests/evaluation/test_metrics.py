import numpy as np
import pytest
from scipy.ndimage import binary_erosion

from attnseg import AttnsegError
from attnseg.evaluation.metrics import compute_boundary_overlaps, confusion_matrix
from tests.files import make_mask


def test_confusion_matrix_is_exact_beyond_float32_precision():
    mask = np.ones((4097, 4097), np.uint8)
    confusion = confusion_matrix(mask, mask, 2)
    assert confusion[1, 1] == 16_785_409
    assert confusion.dtype == np.int64


@pytest.mark.parametrize("dtype", [bool, np.uint64, np.float32])
def test_confusion_matrix_accepts_integer_values_of_any_dtype(dtype):
    truth, prediction = np.array([[0, 1, 1], [0, 0, 1]], dtype)
    assert confusion_matrix(truth, prediction, 2).tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("truth", "prediction", "message"),
    [
        ([0, 1], [0], r"truth has shape \(2,\) and prediction has shape \(1,\)"),
        ([0, 3], [0, 1], "truth has values from 0 to 3"),
        ([0, 1], [0, 255], "prediction has values from 0 to 255"),
        ([0, 1.7], [0, 1], "truth has fractional values"),
    ],
)
def test_confusion_matrix_names_the_invalid_argument(truth, prediction, message):
    with pytest.raises(AttnsegError, match=message):
        confusion_matrix(truth, prediction, 3)


def test_boundary_overlaps_match_per_class_erosion():
    truth = make_mask([0, 1, 2, 255], (90, 120))[1]
    prediction = np.roll(truth % 3, (2, 5), (0, 1))

    def find_boundary(mask):
        # The boundary width is 2% of the 150-pixel diagonal.
        return mask & ~binary_erosion(mask, np.ones((3, 3)), iterations=3)

    boundaries = [
        (find_boundary(truth == index), find_boundary((prediction == index) & (truth != 255)))
        for index in range(4)
    ]
    expected = [[(a & b).sum() for a, b in boundaries], [(a | b).sum() for a, b in boundaries]]
    np.testing.assert_array_equal(compute_boundary_overlaps(truth, prediction, 4), expected)
