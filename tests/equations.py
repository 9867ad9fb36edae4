"""NumPy reference implementations. The spatial ones take a single `[H, W, C]` image."""

import math

import numpy as np


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def adaptive_pool(x, bins, reduce=np.mean):
    """Pool to `[bins, bins, C]`, with PyTorch's window boundaries."""

    def make_windows(length):
        return [slice(i * length // bins, math.ceil((i + 1) * length / bins)) for i in range(bins)]

    row_windows, column_windows = map(make_windows, x.shape[:2])
    return np.array(
        [[reduce(x[rows, columns], (0, 1)) for columns in column_windows] for rows in row_windows]
    )


def resize(x, shape):
    """Resize bilinearly, with half-pixel centres."""

    def interpolate(values, length):
        coordinates = (np.arange(length) + 0.5) * len(values) / length - 0.5
        return np.interp(coordinates, range(len(values)), values)

    for axis, length in enumerate(shape):
        x = np.apply_along_axis(interpolate, axis, x, length)
    return x
