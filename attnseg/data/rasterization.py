"""Rasterizes shapes into a mask. The cost of a shape depends on its area, not the image's."""

import math
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from attnseg.data import rle
from attnseg.data.image_io import read_image
from attnseg.data.types import Shape
from attnseg.errors import AttnsegError

MAX_PERIMETER = 10_000_000  # The limit for one shape, in pixels.
_LABELME_LINE_WIDTH = 10
_LABELME_POINT_RADIUS = 5

Size = tuple[int, int]  # Height and width.


class Region(NamedTuple):
    """The pixels that a shape covers, within its bounding box."""

    top: int
    left: int
    covered: np.ndarray  # Boolean, with the shape of the bounding box.


def rasterize_shapes(shapes: list[Shape], size: Size) -> tuple[np.ndarray, list[Shape]]:
    """Draw shapes into an instance map. An invalid shape raises ValueError.

    Args:
        shapes: in drawing order: later shapes cover earlier ones.
        size: the image's height and width.

    Returns:
        The `[H, W]` 1-based index of the topmost shape at each pixel, or 0 where there is none; and
        the shapes that are empty or outside the image.
    """
    dtype = np.uint8 if len(shapes) < 2**8 else np.int32
    # All shapes come from one format. COCO's runs are column-major, and labelme draws with Pillow.
    kind = shapes[0].kind if shapes else ""
    instance_map: Any = np.zeros(size, dtype, "F" if kind.startswith("coco") else "C")
    instance_map = Image.fromarray(instance_map).copy() if kind == "labelme" else instance_map
    empty_shapes = []
    for instance_id, shape in enumerate(shapes, 1):
        try:
            is_drawn = _draw_shape(instance_map, shape, instance_id, size)
        except AttnsegError:
            raise
        except ValueError as error:
            raise ValueError(f"{shape.name}: {error}") from None
        if not is_drawn:
            empty_shapes.append(shape)
    return np.ascontiguousarray(instance_map), empty_shapes


def make_ellipse_points(centre: Any, radii: Any, rotation_degrees: float) -> np.ndarray:
    """Approximate an ellipse by a polygon.

    Args:
        centre: x and y, in pixels.
        radii: the semi-axes along x and y before the rotation, in pixels.
        rotation_degrees: the clockwise rotation about the centre.

    Returns:
        `[360, 2]` x and y coordinates.
    """
    angles = np.radians(np.arange(360))
    rotation = np.exp(1j * np.radians(rotation_degrees))
    points = (radii[0] * np.cos(angles) + 1j * radii[1] * np.sin(angles)) * rotation
    return np.stack([points.real, points.imag], 1) + centre


def _draw_shape(instance_map: Any, shape: Shape, instance_id: int, size: Size) -> bool:
    """Draw one shape, and return False if it is empty or outside the image."""
    if shape.kind == "labelme":
        kind, points, bitmap = shape.geometry
        return _draw_labelme_shape(instance_map, kind, points, bitmap, instance_id)
    if shape.kind == "coco_polygons":
        return _draw_coco_polygons(instance_map, shape.geometry, instance_id)
    if shape.kind == "coco_rle":
        return _draw_coco_rle(instance_map, shape.geometry, instance_id)
    if region := _RASTERIZERS[shape.kind](shape.geometry, size):
        top, left, covered = region
        instance_map[top : top + covered.shape[0], left : left + covered.shape[1]][covered] = (
            instance_id
        )
    return region is not None


def _draw_labelme_shape(
    instance_map: Image.Image, kind: str, points: np.ndarray, bitmap: Any, instance_id: int
) -> bool:
    """Draw with Pillow in full-image coordinates, which reproduces labelme's pixels exactly."""
    if kind in ("circle", "point"):
        radius = math.dist(*points) if kind == "circle" else _LABELME_POINT_RADIUS
        points = points[0] + np.array([[-radius], [radius]])
    if not _intersects_image([points], (instance_map.height, instance_map.width)):
        return False
    if kind == "mask":
        instance_map.paste(
            instance_id, (int(points[0, 0]), int(points[0, 1])), Image.fromarray(bitmap)
        )
        return bitmap.any()
    draw = ImageDraw.Draw(instance_map)
    corners = [*points.min(0), *points.max(0)]
    if kind in ("circle", "point"):
        draw.ellipse(corners, instance_id, instance_id)
    elif kind == "rectangle":
        draw.rectangle(corners, instance_id, instance_id)
    elif kind in ("line", "linestrip"):
        draw.line(points.ravel().tolist(), instance_id, _LABELME_LINE_WIDTH)
    else:
        draw.polygon(points.ravel().tolist(), instance_id, instance_id)
    return True


def _intersects_image(polygons: list[np.ndarray], size: Size) -> bool:
    """Test whether the bounding box of `polygons`, each `[N, 2]` in x and y, overlaps the image.

    Raises ValueError if they are far outside it, or if their perimeter exceeds `MAX_PERIMETER`.
    """
    xs, ys = (polygons[0] if len(polygons) == 1 else np.concatenate(polygons)).T.tolist()
    left = min(xs)
    right = max(xs)
    top = min(ys)
    bottom = max(ys)
    if max(-left, -top, right, bottom) > 100 * sum(size):
        raise ValueError("it lies far outside its image")
    may_exceed_perimeter = len(xs) * (right - left + bottom - top) > MAX_PERIMETER
    if may_exceed_perimeter and np.abs(np.diff([xs, ys])).sum() > MAX_PERIMETER:
        raise ValueError(f"its perimeter exceeds the limit of {MAX_PERIMETER:,} pixels")
    return right >= 0 and bottom >= 0 and left < size[1] and top < size[0]


def _rasterize_polygon(points: np.ndarray, size: Size) -> Region | None:
    """Cover the pixels whose centres are inside the polygon, by the even-odd rule."""
    if not _intersects_image([points], size):
        return None
    left, top = np.clip(np.ceil(points.min(0) - 0.5), 0, size[::-1]).astype(int).tolist()
    right, bottom = np.clip(np.ceil(points.max(0) - 0.5), 0, size[::-1]).astype(int).tolist()
    starts = points
    ends = np.roll(points, -1, 0)
    first_rows, last_rows = np.sort(
        np.clip(np.ceil([starts[:, 1] - 0.5, ends[:, 1] - 0.5]), top, bottom).astype(int), 0
    )
    row_counts = last_rows - first_rows
    edges = np.repeat(np.arange(len(points)), row_counts)
    rows = np.arange(len(edges)) + (last_rows - row_counts.cumsum())[edges]
    x_steps, y_steps = (ends - starts)[edges].T
    crossings = starts[edges, 0] + (rows + 0.5 - starts[edges, 1]) * x_steps / y_steps
    columns = np.clip(np.ceil(crossings - 0.5), left, right).astype(int)
    toggles = np.zeros((bottom - top, right - left + 1), bool)
    np.logical_xor.at(toggles, (rows - top, columns - left), True)
    return Region(top, left, np.logical_xor.accumulate(toggles, 1)[:, :-1])


def _rasterize_relative_polygon(points: np.ndarray, size: Size) -> Region | None:
    return _rasterize_polygon(points * size[::-1], size)


def _draw_coco_polygons(
    instance_map: np.ndarray, polygons: list[np.ndarray], instance_id: int
) -> bool:
    """Draw from pycocotools' run lengths. Its `merge` and `decode` each take O(image) time."""
    height, width = instance_map.shape
    if not _intersects_image(polygons, (height, width)):
        return False
    coordinates = [polygon.ravel().tolist() for polygon in polygons]
    for encoded in coco_mask.frPyObjects(coordinates, height, width):
        _draw_column_runs(instance_map, rle.decode_coco_counts(encoded["counts"]), instance_id)
    return True


def _draw_coco_rle(
    instance_map: np.ndarray, geometry: tuple[Size, str | list[int]], instance_id: int
) -> bool:
    size, counts = geometry
    if size != instance_map.shape:
        raise ValueError(
            f"its RLE is for the size {list(size)}; expected {list(instance_map.shape)}"
        )
    lengths = rle.decode_coco_counts(counts.encode()) if isinstance(counts, str) else counts
    rle.check_run_lengths(lengths, instance_map.size)
    _draw_column_runs(instance_map, lengths, instance_id)
    return any(lengths[1::2])


def _draw_column_runs(instance_map: np.ndarray, lengths: list[int], instance_id: int) -> None:
    """Draw the foreground (odd-numbered) runs on the column-major `instance_map`."""
    flat_map = instance_map.T.reshape(-1)
    bounds = list(accumulate(lengths))
    for start, end in zip(bounds[::2], bounds[1::2], strict=False):
        flat_map[start:end] = instance_id


def _rasterize_cvat_rle(geometry: tuple[int, int, Size, list[int]], size: Size) -> Region | None:
    top, left, box_size, counts = geometry
    if box_size[0] > size[0] + 1 or box_size[1] > size[1] + 1:
        raise ValueError(f"its size {list(box_size)} exceeds the image's {list(size)}")
    rle.check_run_lengths(counts, math.prod(box_size))
    covered = (np.arange(len(counts)) % 2 == 1).repeat(counts).reshape(box_size)
    return _clip_region(Region(top, left, covered), size)


def _rasterize_label_studio_rle(encoded: bytes, size: Size) -> Region | None:
    return _binarize_layer(rle.decode_label_studio_alpha(encoded, size), size)


def _rasterize_bitmap_file(geometry: tuple[Path, int], size: Size) -> Region | None:
    path, threshold = geometry
    return _binarize_layer(read_image(path)[..., :3].max(2), size, threshold)


def _binarize_layer(levels: np.ndarray, size: Size, threshold: int = 0) -> Region | None:
    """Binarize at `threshold` or, if it is 0, at half the maximum (for anti-aliased brushes)."""
    if levels.shape != size:
        raise ValueError(f"its size is {list(levels.shape)}; expected {list(size)}")
    covered = levels >= threshold if threshold else levels > levels.max() / 2
    return _clip_region(Region(0, 0, covered), size)


def _clip_region(region: Region, size: Size) -> Region | None:
    top, left, covered = region
    rows = slice(max(-top, 0), max(size[0] - top, 0))
    columns = slice(max(-left, 0), max(size[1] - left, 0))
    covered = covered[rows, columns]
    return Region(max(top, 0), max(left, 0), covered) if covered.any() else None


_RASTERIZERS: dict[str, Callable[[Any, Size], Region | None]] = {
    "polygon": _rasterize_polygon,
    "relative_polygon": _rasterize_relative_polygon,
    "cvat_rle": _rasterize_cvat_rle,
    "label_studio_rle": _rasterize_label_studio_rle,
    "bitmap_file": _rasterize_bitmap_file,
}
