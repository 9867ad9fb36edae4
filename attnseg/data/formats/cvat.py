"""CVAT for images 1.1: one XML file of polygons, ellipses and RLE masks."""

from pathlib import Path
from typing import Annotated, Any
from xml.etree.ElementTree import Element

import numpy as np
from pydantic import BeforeValidator, NonNegativeInt

from attnseg.data.folder.documents import Schema, validate_content
from attnseg.data.folder.types import ClassEntry
from attnseg.data.formats.shapes import (
    NO_AREA,
    AnnotationFile,
    ClassName,
    ImageAnnotation,
    PixelCount,
    make_size,
)
from attnseg.data.rasterization import make_ellipse_points
from attnseg.data.types import Shape

NAME = "CVAT XML"


class _Image(Schema):
    name: str
    height: NonNegativeInt = 0
    width: NonNegativeInt = 0
    subset: str = ""


class _Shape(Schema):
    label: ClassName
    z_order: int = 0


class _Polygon(Schema):
    points: Annotated[
        list[tuple[float, float]],
        BeforeValidator(lambda text: [point.split(",") for point in text.split(";") if point]),
    ]


class _Ellipse(Schema):
    cx: float
    cy: float
    rx: float
    ry: float
    rotation: float = 0


class _Mask(Schema):
    rle: Annotated[list[PixelCount], BeforeValidator(lambda text: text.split(","))]
    top: int
    left: int
    height: PixelCount
    width: PixelCount


def has_signature(root: Element) -> bool:
    """Detect a "CVAT for images" export.

    Args:
        root: the root element of an XML file.

    Returns:
        True if it has the structure of this format.
    """
    return root.tag == "annotations" and root.find("image") is not None


def read_annotations(path: Path, root: Element) -> AnnotationFile:
    """Read a CVAT file. An invalid one raises `FileError`.

    Args:
        path: the file, for messages.
        root: its root element.

    Returns:
        Each image's shapes in z-order, and the declared labels.
    """
    names = [(element.text or "").strip() for element in root.iterfind("meta/*/labels/label/name")]
    label_types = [
        label.findtext("type", "any") for label in root.iterfind("meta/*/labels/label[name]")
    ]
    images = [_read_image(element, path) for element in root.iterfind("image")]
    classes = [
        name for name, kind in zip(names, label_types, strict=False) if name and kind != "tag"
    ]
    entries = [ClassEntry(name, value) for value, name in enumerate(classes, 1)]
    return AnnotationFile(path, images, entries)


def _read_image(element: Element, path: Path) -> ImageAnnotation:
    image = validate_content(_Image, element.attrib, path, "CVAT image")
    shapes = []
    for number, child in enumerate(element, 1):
        if child.tag != "tag":  # A tag is an image-level label.
            name = f"shape {number} of {image.name}"
            shape = validate_content(_Shape, child.attrib, path, name)
            shapes.append(
                (shape.z_order, Shape(shape.label, name, *_read_geometry(child, path, name)))
            )
    sorted_shapes = [shape for _, shape in sorted(shapes, key=lambda pair: pair[0])]
    size = make_size(image.height, image.width)
    return ImageAnnotation([image.name], size, sorted_shapes, image.subset)


def _read_geometry(element: Element, path: Path, name: str) -> tuple[str, Any]:
    if element.tag == "polygon":
        points = validate_content(_Polygon, element.attrib, path, name).points
        if len(points) < 3:
            return NO_AREA, "a polygon with fewer than three points"
        return "polygon", np.array(points)
    if element.tag == "ellipse":
        ellipse = validate_content(_Ellipse, element.attrib, path, name)
        centre = (ellipse.cx, ellipse.cy)
        return "polygon", make_ellipse_points(centre, (ellipse.rx, ellipse.ry), ellipse.rotation)
    if element.tag == "mask":
        mask = validate_content(_Mask, element.attrib, path, name)
        return "cvat_rle", (mask.top, mask.left, (mask.height, mask.width), mask.rle)
    return NO_AREA, f"a <{element.tag}>"
