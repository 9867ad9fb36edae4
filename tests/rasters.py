"""Writes multi-band and high-bit-depth images, as in microscopy and remote sensing."""

import numpy as np
import tifffile

from tests.files import make_mask, save_image

# Pixel scale, tie point, and the GeoKey directory with its double and ASCII parameters.
GEO_TAGS = [
    (33550, "d", 3, (0.5, 0.5, 0), True),
    (33922, "d", 6, (0, 0, 0, 500_000, 4_000_000, 0), True),
    (34735, "H", 12, (1, 1, 0, 2, 1026, 34737, 6, 0, 3072, 0, 1, 32633), True),
    (34736, "d", 1, (298.25,), True),
    (34737, "s", 0, " UTM |", True),
]


def make_raster(channel_count, dtype, shape=(20, 24), seed=0):
    """Return noise that fills an integer type, or floats from 0 to 1."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return rng.random((*shape, channel_count)).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, (*shape, channel_count), dtype, endpoint=True)


def save_tiff(path, samples, **options):
    """Write `[H, W, C]` as GDAL does by default: contiguous and min-is-black."""
    path.parent.mkdir(parents=True, exist_ok=True)
    defaults = {"photometric": "minisblack", "metadata": None}
    if samples.shape[-1] == 1:
        samples = samples[..., 0]
    else:
        defaults["planarconfig"] = "contig"
    tifffile.imwrite(path, samples, **defaults | options)
    return path


def write_four_band_pairs(root, seeds, shape=(64, 64)):
    """Write 12-bit GeoTIFFs of noise, of which only the fourth band depends on the label."""
    for seed in seeds:
        label = make_mask(range(2), shape, seed)[1]
        image = make_raster(4, np.uint16, shape, seed) >> 4
        image[..., 3] = image[..., 3] // 8 + 1500 * label.astype(np.uint16) + 500
        save_tiff(root / f"images/scene{seed}.tif", image, extratags=GEO_TAGS)
        save_image(root / f"masks/scene{seed}.png", label)
    return root
