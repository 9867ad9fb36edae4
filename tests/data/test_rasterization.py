"""Rasterizing polygons and RLE masks, against reference implementations."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from attnseg.data.rasterization import make_ellipse_points, rasterize_shapes
from attnseg.data.types import Shape

SIZE = (37, 53)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # In pycocotools.


def rasterize_shape(kind, geometry, size=SIZE):
    return rasterize_shapes([Shape("", "shape", kind, geometry)], size)[0]


def make_polygon(rng):
    """Return a random polygon, which may be tiny, self-intersecting or partly off the image."""
    spread = rng.choice([1, 8, 60])
    points = rng.uniform(0, SIZE[::-1]) + rng.uniform(-spread, spread, (rng.integers(3, 9), 2))
    return points.round(rng.choice([0, 1, 2]))


def test_coco_polygons_and_rle_equal_pycocotools():
    rng = np.random.default_rng(0)
    for _ in range(300):
        polygons = [make_polygon(rng) for _ in range(rng.integers(1, 4))]
        coordinates = [polygon.ravel().tolist() for polygon in polygons]
        rle = coco_mask.merge(coco_mask.frPyObjects(coordinates, *SIZE))
        expected = coco_mask.decode(rle)
        np.testing.assert_array_equal(rasterize_shape("coco_polygons", polygons), expected)
        np.testing.assert_array_equal(
            rasterize_shape("coco_rle", (SIZE, rle["counts"].decode())), expected
        )


def test_polygons_cover_the_pixels_whose_centres_are_inside():
    rng = np.random.default_rng(1)
    y, x = np.mgrid[: SIZE[0], : SIZE[1]] + 0.5
    for _ in range(200):
        points = make_polygon(rng) + rng.uniform(0.001, 0.004, 2)  # No centre is on an edge.
        expected = np.zeros(SIZE, bool)
        for (x0, y0), (x1, y1) in zip(points, np.roll(points, 1, 0), strict=True):
            if y0 != y1:
                expected ^= ((y0 < y) != (y1 < y)) & (x < x0 + (y - y0) * (x1 - x0) / (y1 - y0))
        np.testing.assert_array_equal(rasterize_shape("polygon", points), expected)


def test_more_than_255_labelme_polygons_equal_separate_drawings():
    rng = np.random.default_rng(2)
    polygons = [make_polygon(rng) for _ in range(300)]
    expected = np.zeros(SIZE)
    for instance_id, points in enumerate(polygons, 1):
        layer = Image.new("L", SIZE[::-1])
        ImageDraw.Draw(layer).polygon(list(map(tuple, points)), outline=1, fill=1)
        expected[np.asarray(layer) > 0] = instance_id
    shapes = [Shape("", "", "labelme", ("polygon", points, None)) for points in polygons]
    np.testing.assert_array_equal(rasterize_shapes(shapes, SIZE)[0], expected)


def test_rotated_ellipse_matches_its_equation():
    y, x = np.mgrid[: SIZE[0], : SIZE[1]] + 0.5 - np.reshape([18, 25], (2, 1, 1))
    # The major axis points down and to the right.
    expected = ((x + y) / 20.5) ** 2 + ((y - x) / 7.2) ** 2 < 2
    actual = rasterize_shape("polygon", make_ellipse_points((25, 18), (20.5, 7.2), 45))
    np.testing.assert_array_equal(actual, expected)


def test_label_studio_rle_decodes_reference_brush():
    encoded = bytes.fromhex("00000030391bfc6013ffdb008ffe300bffe0")
    expected = [[0, 1, 1, 0], [0, 0, 1, 0], [1, 1, 1, 1]]
    np.testing.assert_array_equal(rasterize_shape("label_studio_rle", encoded, (3, 4)), expected)


@pytest.mark.parametrize(
    ("kind", "geometry", "message"),
    [
        ("coco_rle", (SIZE, [5, 5]), "its RLE has 10 pixels; expected 1,961"),
        ("coco_rle", (SIZE, [1962, -1]), "negative run length -1"),
        ("coco_rle", (SIZE, "55"), "its RLE has 10 pixels"),
        ("coco_rle", (SIZE, "b'55'"), "not a COCO string"),
        ("coco_rle", (SIZE[::-1], [1961]), r"for the size \[53, 37\]"),
        ("cvat_rle", (0, 0, (2, 2), [1, 9]), "its RLE has 10 pixels; expected 4"),
        ("label_studio_rle", (4 * 1961).to_bytes(4) + bytes(9), "truncated"),
        ("polygon", np.array([[0, 0], [1e9, 0], [5, 5]]), "far outside"),
        ("polygon", np.tile([[0, 0], [5000, 5000]], (1000, 1)), "limit of 10,000,000"),
    ],
)
def test_invalid_shapes_are_rejected(kind, geometry, message):
    with pytest.raises(ValueError, match=message):
        rasterize_shape(kind, geometry)
