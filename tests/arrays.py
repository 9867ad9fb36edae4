"""Random arrays and variables, and numerical comparisons."""

import jax
import jax.numpy as jnp
import numpy as np

# The `dafe` options of the recipes, which differ from the paper's defaults in the head class.
RECIPE_DAFE_OPTIONS = {"scaled": True, "add_low": True, "normalised": True}


def make_normal_array(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def make_pixels(*shape, seed=0):
    """Make random uint8 RGB pixels of shape `(*shape, 3)`."""
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def make_random_variables(shapes):
    """Fill a variable tree with random values, so that no scale or bias acts as an identity."""
    rng = np.random.default_rng(0)

    def sample_leaf(path, leaf):
        name = path[-1].key
        if name == "kernel":
            values = rng.standard_normal(leaf.shape, np.float32) / np.prod(leaf.shape[:3]) ** 0.5
        elif name in ("bias", "mean", "class_token", "positions"):
            values = rng.normal(0, 0.2, leaf.shape)
        else:
            values = rng.uniform(0.6, 1.4, leaf.shape)
        return np.asarray(values, np.float32)

    return jax.tree.map_with_path(sample_leaf, shapes)


def pad_with_nan(x):
    """Pad an NHWC array at the bottom and right. Return it and its `[1, 2]` valid sizes."""
    padded = np.pad(x, ((0, 0), (0, 5), (0, 3), (0, 0)), constant_values=np.nan)
    return padded, np.array([x.shape[1:3]])


def convolve_reference(x, kernel, stride=1, dilation=1):
    """Convolve by im2col, which in float64 is much faster than XLA's convolution."""
    size = len(kernel)
    _, height, width, _ = x.shape
    x = jnp.pad(x, [(0, 0), *[(size // 2 * dilation,) * 2] * 2, (0, 0)])
    offsets = range(0, size * dilation, dilation)
    x = jnp.concatenate([x[:, :, j : j + width : stride] for j in offsets], -1)
    x = jnp.concatenate([x[:, i : i + height : stride] for i in offsets], -1)
    return x @ kernel.reshape(x.shape[-1], -1)


def compute_relative_error(actual, expected):
    """Compute the maximum absolute error, divided by the maximum magnitude in `expected`."""
    actual = np.asarray(actual, np.float64)
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


def assert_values_and_gradients_close(function, reference, *arguments, tolerance=2e-5):
    """Compare two functions' outputs, and their VJPs with respect to every argument."""

    def compute_output_and_gradients(candidate):
        def compute_vjp(*arguments):
            y, pull_back = jax.vjp(candidate, *arguments)
            return y, *pull_back(jnp.asarray(make_normal_array(*y.shape, seed=1)))

        return jax.jit(compute_vjp)(*arguments)

    actual_arrays = compute_output_and_gradients(function)
    expected_arrays = compute_output_and_gradients(reference)
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert compute_relative_error(actual, expected) < tolerance
