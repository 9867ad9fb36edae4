"""labelme's JSON: one file of shapes for each image."""

import base64
import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeInt

from attnseg.data.folder.documents import Schema, validate_content
from attnseg.data.folder.pairing import ImageIndex
from attnseg.data.folder.types import FileError
from attnseg.data.formats.shapes import (
    NO_AREA,
    AnnotationFile,
    ClassName,
    ImageAnnotation,
    make_size,
)
from attnseg.data.image_io import open_image
from attnseg.data.read_errors import translate_read_errors
from attnseg.data.types import Shape
from attnseg.errors import AttnsegError

NAME = "labelme"
# The minimum number of points of each shape type that labelme rasterizes.
_MIN_POINT_COUNTS = {"polygon": 3, "oriented_rectangle": 4, "rectangle": 2, "circle": 2, "point": 1}
_MIN_POINT_COUNTS |= {"line": 2, "linestrip": 2, "mask": 1}


class _Shape(Schema):
    label: ClassName
    points: list[tuple[float, float]]
    shape_type: str | None = None
    mask: str | None = None  # A PNG in base64.


class _Document(Schema):
    shapes: list[_Shape]
    path: str | None = Field(None, alias="imagePath")
    height: NonNegativeInt | None = Field(None, alias="imageHeight")
    width: NonNegativeInt | None = Field(None, alias="imageWidth")


def has_signature(content: Any) -> bool:
    """Detect a labelme file.

    Args:
        content: a parsed JSON file.

    Returns:
        True if it has the structure of this format.
    """
    return isinstance(content, dict) and "shapes" in content


def read_annotations(path: Path, content: Any, image_index: ImageIndex) -> AnnotationFile:
    """Read a labelme file. An invalid one raises `FileError`.

    Its image is the one with the same stem, or else `imagePath`. If both exist, they must agree.

    Args:
        path: the file.
        content: its parsed JSON.
        image_index: the dataset's images.

    Returns:
        The image's shapes, in file order.
    """
    document = validate_content(_Document, content, path, "labelme structure")
    image_path = os.path.normpath(path.parent / (document.path or path.stem).replace("\\", "/"))
    references = [str(path.with_suffix("")), image_path]
    by_name, by_path = (image_index.find_images(reference, path) for reference in references)
    if len(by_name) == len(by_path) == 1 and by_name[0].stem != by_path[0].stem:
        raise FileError(
            path,
            f"{path} is named after {by_name[0]}, but its imagePath is {by_path[0]}. Correct it.",
        )
    if len(by_path) == 1 and by_path[0] in by_name:
        references.reverse()
    shapes = [
        Shape(shape.label, f"shape {number}", *_read_geometry(shape, path))
        for number, shape in enumerate(document.shapes, 1)
    ]
    size = make_size(document.height, document.width)
    return AnnotationFile(path, [ImageAnnotation(references, size, shapes)], is_sidecar=True)


def _read_geometry(shape: _Shape, path: Path) -> tuple[str, Any]:
    kind = shape.shape_type or "polygon"
    if kind not in _MIN_POINT_COUNTS or len(shape.points) < _MIN_POINT_COUNTS[kind]:
        return NO_AREA, f"of the type {kind!r} with {len(shape.points)} points"
    if kind != "mask":
        return "labelme", (kind, np.array(shape.points[: 2 if kind == "circle" else None]), None)
    try:
        with translate_read_errors(f"a mask in {path}"):
            covered = np.asarray(open_image(io.BytesIO(base64.b64decode(shape.mask or ""))))
    except AttnsegError as error:
        raise FileError(path, str(error)) from None
    return "labelme", (kind, np.array(shape.points), np.atleast_3d(covered)[..., 0] > 0)
