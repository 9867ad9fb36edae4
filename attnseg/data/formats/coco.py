"""COCO's JSON: polygons and RLE masks for many images."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeInt

from attnseg.data.folder.documents import Schema, validate_content
from attnseg.data.folder.types import ClassEntry, FileError
from attnseg.data.formats.shapes import (
    NO_AREA,
    AnnotationFile,
    ClassName,
    ImageAnnotation,
    PixelCount,
    make_size,
)
from attnseg.data.types import Shape

NAME = "COCO"

_Id = Annotated[int | str, Field(union_mode="left_to_right")]  # "7" and 7.0 parse as 7.


class _Image(Schema):
    id: _Id
    file_name: str
    height: NonNegativeInt | None = None
    width: NonNegativeInt | None = None
    split: str | None = None


class _Category(Schema):
    id: _Id
    name: ClassName


class _Rle(Schema):
    size: tuple[int, int]
    counts: list[PixelCount] | str


class _Annotation(Schema):
    id: Any = None
    image_id: _Id
    category_id: _Id
    segmentation: list[list[float]] | list[float] | list[list[list[float]]] | _Rle | None = None
    bbox: list[float] | None = None
    area: Annotated[float, Field(allow_inf_nan=True)] | None = None


class _Document(Schema):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[Any]  # Validated one by one, to name the invalid one.


def has_signature(content: Any) -> bool:
    """Detect COCO instance annotations, as opposed to captions or panoptic segments.

    Args:
        content: a parsed JSON file.

    Returns:
        True if it has the structure of this format.
    """
    if not (isinstance(content, dict) and {"images", "annotations"} <= content.keys()):
        return False
    first_items = content["annotations"][:1] if isinstance(content["annotations"], list) else []
    return not any(
        isinstance(item, dict) and {"caption", "segments_info"} & {*item} for item in first_items
    )


def read_annotations(path: Path, content: Any) -> AnnotationFile:
    """Read a COCO file. An invalid one raises `FileError`.

    Args:
        path: the file, for messages.
        content: its parsed JSON.

    Returns:
        Each image's shapes, largest first, and the categories.
    """
    document = validate_content(_Document, content, path, "COCO structure")
    _require_unique_ids([image.id for image in document.images], "image", path)
    categories = {(category.id, category.name) for category in document.categories}
    _require_unique_ids([category_id for category_id, _ in categories], "category", path)
    names = {category.id: category.name for category in document.categories}
    image_ids = {image.id for image in document.images}
    shapes = defaultdict(list)
    used_ids = set()
    for index, fields in enumerate(document.annotations):
        annotation_id = fields.get("id", index) if isinstance(fields, dict) else index
        name = f"annotation {annotation_id!s:.40}"
        annotation = validate_content(_Annotation, fields, path, name)
        for field, known_ids in (("image_id", image_ids), ("category_id", names)):
            if (value := getattr(annotation, field)) not in known_ids:
                message = f"{path} has {name}, whose {field} {value!r} is undefined. Correct it."
                raise FileError(path, message)
        try:
            shape = Shape(names[annotation.category_id], name, *_read_geometry(annotation))
        except ValueError as error:
            raise FileError(path, f"{path} has {name}, {error}. Correct it.") from None
        shapes[annotation.image_id].append((_get_area(annotation), shape))
        used_ids.add(annotation.category_id)
    images = [
        ImageAnnotation(
            [image.file_name],
            make_size(image.height, image.width),
            # Smaller shapes are drawn on top.
            [shape for _, shape in sorted(shapes[image.id], key=lambda pair: -pair[0])],
            image.split or "",
        )
        for image in document.images
    ]
    classes = [
        ClassEntry(name, category_id if isinstance(category_id, int) else None)
        for category_id, name in names.items()
        if category_id != 0 or category_id in used_ids  # Roboflow's 0 is only a supercategory.
    ]
    return AnnotationFile(path, images, classes)


def _require_unique_ids(ids: list[int | str], kind: str, path: Path) -> None:
    if repeated := [value for value, count in Counter(ids).items() if count > 1]:
        raise FileError(
            path,
            f"{path} repeats the {kind} ids {repeated[:5]}, so its annotations are ambiguous. Give "
            f"each {kind} a unique id or, if several exports were merged, keep them separate.",
        )


def _read_geometry(annotation: _Annotation) -> tuple[str, Any]:
    """Return `Shape.kind` and `Shape.geometry`, or raise ValueError for an invalid polygon."""
    segmentation: Any = annotation.segmentation
    if isinstance(segmentation, _Rle):
        return "coco_rle", (segmentation.size, segmentation.counts)
    if not segmentation:
        return NO_AREA, "only a box"
    is_flat = isinstance(segmentation[0], float)
    coordinate_lists = (
        [segmentation]
        if is_flat or {len(coordinates) for coordinates in segmentation} == {2}
        else segmentation
    )
    arrays = [
        np.array(coordinates, float)
        for coordinates in coordinate_lists
        if _has_coordinate_pairs(coordinates)
    ]
    polygons = [array.reshape(-1, 2) for array in arrays if array.size >= 6]
    if not polygons:
        return NO_AREA, "a polygon with fewer than three points"
    xs, ys = np.concatenate(polygons).T.tolist()
    _require_pixel_coordinates([min(xs), min(ys), max(xs), max(ys)], annotation.bbox or [])
    return "coco_polygons", polygons


def _has_coordinate_pairs(coordinates: list[Any]) -> bool:
    """Return False for an empty polygon, and raise ValueError unless it consists of x, y pairs."""
    is_nested = bool(coordinates) and isinstance(coordinates[0], list)
    if any(len(point) != 2 for point in coordinates) if is_nested else len(coordinates) % 2:
        raise ValueError("whose polygon does not consist of x and y coordinates")
    return bool(coordinates)


def _require_pixel_coordinates(bounds: list[float], bbox: list[float]) -> None:
    """Reject a polygon whose `bounds` (x0, y0, x1, y1) are fractions, or a multiple of `bbox`."""
    if 0 < max(bounds) <= 1.05 and any(value % 1 for value in bounds):
        raise ValueError("whose polygon is in fractions of the image; COCO's are in pixels")
    if (
        len(bbox) != 4
        or min(bbox[2:]) <= 0
        or max(bbox[:2]) <= 2
        or min(*bbox[:2], *bounds[2:]) < 0
    ):
        return
    corners = [bbox[0], bbox[1], bbox[0] + bbox[2], bbox[1] + bbox[3]]
    if any(
        max(abs(a - b) for a, b in zip(bounds, box, strict=True)) <= 3 for box in (corners, bbox)
    ):
        return  # Some tools write the corners as `bbox`.
    scales = [bounds[axis + 2] / corners[axis + 2] for axis in (0, 1)]
    is_multiple = all(
        abs(bounds[axis] - scale * corners[axis]) <= scale * (1 + corners[axis] / 100)
        for axis, scale in enumerate(scales)
    )
    if is_multiple and any(not 0.9 < scale < 1.1 for scale in scales):
        raise ValueError(
            f"whose polygon is its bbox scaled by {scales[0]:.3g} and {scales[1]:.3g}, so one of "
            "them is not in this image's pixels"
        )


def _get_area(annotation: _Annotation) -> float:
    if annotation.area and math.isfinite(annotation.area):
        return annotation.area
    return math.prod(annotation.bbox[-2:]) if annotation.bbox else 0.0
