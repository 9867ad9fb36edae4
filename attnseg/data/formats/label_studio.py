"""Label Studio's JSON and JSON-MIN exports of brushes, polygons and ellipses, and brush PNGs."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any
from urllib.parse import unquote

import numpy as np
from pydantic import AliasChoices, Field, PositiveInt

from attnseg.data.files import IMAGE_SUFFIXES
from attnseg.data.folder.documents import Schema, validate_content
from attnseg.data.folder.types import FileError
from attnseg.data.formats.shapes import NO_AREA, AnnotationFile, ImageAnnotation
from attnseg.data.rasterization import make_ellipse_points
from attnseg.data.types import Shape

NAME = "Label Studio"
_LABEL_KEYS = ("brushlabels", "polygonlabels", "ellipselabels", "rectanglelabels", "keypointlabels")
# The annotator is an id, an email address, or empty. The control tag's name follows.
_BRUSH_FILE = re.compile(
    r"task-(?P<task>\d+)-annotation-(?P<annotation>\d+)-by-(\d*|[^@]+@.+?\.[A-Za-z]+)-[^-]+"
    r"-(?P<label>.+)-\d+\.png"
)

BrushFiles = Mapping[tuple[int, int], list[Shape]]  # By the ids of the task and the annotation.


class _Value(Schema):
    """A region. Its coordinates are percentages of the image's size."""

    labels: list[str] = Field([], validation_alias=AliasChoices(*_LABEL_KEYS, "labels"))
    rle: list[Annotated[int, Field(ge=0, le=255)]] | None = None
    points: list[tuple[float, float]] | None = None
    x: float | None = None
    y: float = 0
    radius_x: float | None = Field(None, alias="radiusX")
    radius_y: float = Field(0, alias="radiusY")
    rotation: float = 0


class _Result(Schema):
    id: str = ""
    value: _Value = _Value.model_construct()
    original_height: PositiveInt | None = None
    original_width: PositiveInt | None = None


class _Annotation(Schema):
    id: int = 0
    result: list[_Result]
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(Schema):
    id: int = 0
    data: dict[str, Any]
    annotations: Sequence[_Annotation] = ()


def has_signature(content: Any) -> bool:
    """Detect a JSON or JSON-MIN export.

    Args:
        content: a parsed JSON file.

    Returns:
        True if it has the structure of this format.
    """
    first_task = content[0] if isinstance(content, list) and content else None
    return isinstance(first_task, dict) and (
        isinstance(first_task.get("data"), dict) or "annotation_id" in first_task
    )


def index_brush_files(files: Sequence[Path]) -> BrushFiles:
    """Find the PNGs of a "Brush labels to PNG" export, by their names.

    Args:
        files: all files below the data root.

    Returns:
        A bitmap shape for each PNG, grouped by task id and annotation id.
    """
    brushes = defaultdict(list)
    for path in files:
        if match := _BRUSH_FILE.fullmatch(path.name):
            shape = Shape(match["label"], path.name, "bitmap_file", (path, 0))
            brushes[int(match["task"]), int(match["annotation"])].append(shape)
    return brushes


def read_annotations(path: Path, content: list[Any], brush_files: BrushFiles) -> AnnotationFile:
    """Read a Label Studio export. An invalid one raises `FileError`.

    Args:
        path: the file, for messages.
        content: its parsed JSON.
        brush_files: the result of `index_brush_files`.

    Returns:
        Each task's shapes, from the JSON or else from its PNGs. Unannotated tasks are omitted.
    """
    brushes_by_task = defaultdict(list)
    for (task_id, _), shapes in brush_files.items():
        brushes_by_task[task_id].append(shapes)
    images = []
    for number, task_fields in enumerate(content, 1):
        task = validate_content(
            _Task, _expand_minimal_task(task_fields), path, f"task (number {number})"
        )
        annotations = [
            annotation for annotation in task.annotations if not annotation.was_cancelled
        ]
        annotations = [entry for entry in annotations if entry.ground_truth] or annotations
        brushes = brushes_by_task[task.id]
        if len(annotations or brushes) > 1:
            raise FileError(
                path,
                f"{path} has several annotations for task {task.id}. Set one as the ground truth.",
            )
        results = annotations[0].result if annotations else []
        sizes = [(result.original_height, result.original_width) for result in results]
        size = next(((height, width) for height, width in sizes if height and width), None)
        shapes = _read_shapes(results, size, f"task {task.id}")
        if not shapes and len(brushes) == 1:
            shapes = brushes[0]
        if annotations or shapes:
            images.append(ImageAnnotation(_get_image_references(task, path), size, shapes))
    return AnnotationFile(path, images)


def _expand_minimal_task(task_fields: Any) -> Any:
    """Convert a JSON-MIN task, whose data and results are top-level keys, to the full format."""
    if not isinstance(task_fields, dict) or isinstance(task_fields.get("data"), dict):
        return task_fields
    lists = [values for values in task_fields.values() if isinstance(values, list)]
    values = [value for values in lists for value in values if isinstance(value, dict)]
    results = [value | {"value": value} for value in values]
    annotations = [{"result": results}] if task_fields.get("annotation_id") else []
    return {"id": task_fields.get("id", 0), "data": task_fields, "annotations": annotations}


def _get_image_references(task: _Task, path: Path) -> list[str]:
    """Return the image's path, and its name without the 8-digit prefix that an upload gets."""
    for value in task.data.values():
        url = re.sub(r"^.*\?d=|\?.*", "", value[:4096]) if isinstance(value, str) else ""
        if (file := PurePosixPath(unquote(url))).suffix.lower() in IMAGE_SUFFIXES:
            return [str(file), re.sub(r"^[0-9a-f]{8}-", "", file.name)]
    raise FileError(path, f"{path} has task {task.id}, whose data names no image file. Correct it.")


def _read_shapes(results: list[_Result], size: tuple[int, int] | None, name: str) -> list[Shape]:
    """Read the regions. A separate <Labels> tag repeats a region, labelled, with the same id."""
    labelled_ids = {result.id for result in results if result.id and result.value.labels}
    shapes = []
    for number, result in enumerate(results, 1):
        value = result.value
        is_region = value.rle is not None or value.points is not None or value.x is not None
        if value.labels or (is_region and result.id not in labelled_ids):
            label = value.labels[0].strip() if len(value.labels) == 1 else ""
            geometry = (
                _read_geometry(value, size) if label else (NO_AREA, "without exactly one label")
            )
            shapes.append(Shape(label, f"region {number} of {name}", *geometry))
    return shapes


def _read_geometry(value: _Value, size: tuple[int, int] | None) -> tuple[str, Any]:
    if value.rle is not None:
        return "label_studio_rle", bytes(value.rle)
    if value.points and len(value.points) >= 3:
        return "relative_polygon", np.array(value.points) / 100
    if value.radius_x is not None and value.x is not None and size:
        percentages = np.array([[value.x, value.y], [value.radius_x, value.radius_y]])
        centre, radii = percentages * size[::-1] / 100
        return "polygon", make_ellipse_points(centre, radii, value.rotation)
    return NO_AREA, "only a box or a point"
