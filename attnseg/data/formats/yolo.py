"""YOLO's segmentation labels: a text file for each image, with a class and a polygon per line."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from attnseg.data.files import normalize_name
from attnseg.data.folder import documents
from attnseg.data.folder.class_lists import find_class_list
from attnseg.data.folder.class_parsers import BACKGROUND_NAMES, parse_class_structure
from attnseg.data.folder.pairing import ImageIndex
from attnseg.data.folder.types import (
    MAX_CLASSES,
    ClassEntry,
    ClassList,
    DataDirectory,
    Diagnostics,
    FileError,
)
from attnseg.data.formats.shapes import NO_AREA, AnnotationFile, ImageAnnotation
from attnseg.data.formats.unsupported import BOXES_HINT, UnsupportedFormat
from attnseg.data.types import Shape
from attnseg.progress import track_progress

NAME = "YOLO polygons"
_SEPARATOR = re.compile(r"[\s,;]+")
_SIGNATURE = re.compile(rb"^\W*\d+(\.0)?([ \t,;]+-?\d[\d.e-]*){4}", re.MULTILINE)
_SIGNATURE_BYTES = 1024


class _Line(documents.Schema):
    class_id: Annotated[int, Field(ge=0, lt=MAX_CLASSES)]
    coordinates: list[Annotated[float, Field(ge=-0.5, le=1.5)]]  # Fractions of the image's size.


def find_label_files(paths: Sequence[Path], index: ImageIndex) -> list[Path]:
    """Find YOLO label files.

    Args:
        paths: the candidate files.
        index: the dataset's images.

    Returns:
        The text files with an image's stem, and those in the same directories that contain YOLO
        rows. The list is empty if no file contains such rows.
    """
    text_files = [path for path in paths if path.suffix.lower() == ".txt"]
    named_after_images = {path for path in text_files if index.has_stem(path.stem)}
    directories = {path.parent for path in named_after_images}
    labels = [
        path
        for path in text_files
        if path in named_after_images or (path.parent in directories and _has_signature(path))
    ]
    return labels if any(map(_has_signature, labels)) else []


def read_annotations(
    paths: Sequence[Path], directory: DataDirectory, diagnostics: Diagnostics
) -> list[AnnotationFile]:
    """Read YOLO label files, and name their classes from the class list.

    Args:
        paths: the result of `find_label_files`.
        directory: the data root's files, the `data.*` settings, and the diagnostics to add to.
        diagnostics: receives the errors of invalid files.

    Returns:
        One entry for each valid file, with its shapes sorted largest first.
    """
    directory.diagnostics.used_files.update(paths)
    class_list, is_yaml = _read_class_list(directory)
    names = class_list.names_by_id
    classes = [ClassEntry(name, class_id + 1) for class_id, name in names.items()]
    files = []
    for path in track_progress(paths, "Reading YOLO labels", len(paths)):
        with diagnostics.collect_errors(path):
            lines = [line for line in documents.read_text_lines(path) if line.strip(",;\t ")]
            shapes = [
                _read_line(line, f"row {number}", path, names)
                for number, line in enumerate(lines, 1)
            ]
            shapes.sort(key=_compute_area, reverse=True)  # Smaller shapes are drawn on top.
            image_directory_parts = [
                "images" if name == "labels" else name for name in path.parts[:-1]
            ]
            image = ImageAnnotation([str(Path(*image_directory_parts, path.stem))], None, shapes)
            files.append(AnnotationFile(path, [image], classes, is_sidecar=True))
    if not (is_yaml or diagnostics.errors):
        _reject_shifted_names(class_list, files, directory.root)
    return files


def _has_signature(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(_SIGNATURE.search(file.read(_SIGNATURE_BYTES).replace(b"\0", b"")))
    return False


def _reject_shifted_names(
    class_list: ClassList, files: Sequence[AnnotationFile], root: Path
) -> None:
    """Reject a class list whose first line is a title or the background, which shifts all ids."""
    entries, path = class_list
    labels = {shape.label for file in files for shape in file.images[0].shapes}
    if len(entries) < 2 or entries[0].value is not None or entries[0].name not in labels:
        return
    is_background = normalize_name(entries[0].name) in BACKGROUND_NAMES
    has_one_unused_name = path and len(labels) == len(entries) - 1
    if entries[-1].name not in labels and (is_background or has_one_unused_name):
        raise FileError(
            path or root,
            f"{path or '`data.classes`'} gives YOLO's class 0 the name {entries[0].name!r}, and no "
            f"shape is {entries[-1].name!r}. If the first name is a title or the background, "
            "remove it. If it is class 0, number the names, as in 0=roof.",
        )


def _read_class_list(directory: DataDirectory) -> tuple[ClassList, bool]:
    """Return `data.classes`, the YAML's `names` or a class list, and whether it is the YAML's."""
    entries_by_path: dict[Path, list[ClassEntry]] = {}
    for path in directory.files:
        if path.suffix.lower() in documents.YAML_SUFFIXES:
            content: Any = documents.read_structured(path)
            if isinstance(content, dict) and "kpt_shape" in content:
                raise UnsupportedFormat(path, "YOLO keypoints", BOXES_HINT)
            if isinstance(content, dict) and "names" in content and not directory.settings.classes:
                entries_by_path[path] = parse_class_structure(
                    {"names": content["names"]}, str(path)
                )
    directory.diagnostics.used_files.update(entries_by_path)
    if len(set(map(tuple, entries_by_path.values()))) > 1:
        raise FileError(
            next(iter(entries_by_path)),
            f"{' and '.join(map(str, entries_by_path))} list different classes. Select one with "
            "`data.classes=FILE`.",
        )
    if entries_by_path:
        path, entries = next(iter(entries_by_path.items()))
        return ClassList(entries, path), True
    class_list = find_class_list(directory)
    return class_list if class_list.entries else directory.model_classes, False


def _read_line(line: str, name: str, path: Path, class_names: dict[int, str]) -> Shape:
    class_id, *coordinates = _SEPARATOR.split(line.strip(",;\t "))
    content = {"class_id": class_id, "coordinates": coordinates}
    row = documents.validate_content(_Line, content, path, name)
    if class_names and row.class_id not in class_names:
        raise FileError(
            path,
            f"{path} has the class {row.class_id} in {name}, which the class list lacks. Add it.",
        )
    label = class_names.get(row.class_id, str(row.class_id))
    if len(coordinates) < 6:
        return Shape(label, name, NO_AREA, "only a box")
    if len(coordinates) % 2:
        raise FileError(path, f"{path} has an odd number of coordinates in {name}. Correct it.")
    return Shape(label, name, "relative_polygon", np.reshape(row.coordinates, (-1, 2)))


def _compute_area(shape: Shape) -> float:
    """Compute a polygon's area with the shoelace formula."""
    if shape.kind == NO_AREA:
        return 0.0
    x, y = shape.geometry.T
    return abs(x[:-1] @ y[1:] - y[:-1] @ x[1:] + x[-1] * y[0] - y[-1] * x[0]) / 2
